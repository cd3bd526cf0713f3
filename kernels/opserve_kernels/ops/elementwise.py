"""Functions of each element. A chain of them is one pass over memory.

A block of the output stays in the L1 cache while each link of the chain takes its turn on it.
Nothing is compiled for a particular chain.
"""

import math
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from opserve_kernels.codegen.emit import emitted
from opserve_kernels.codegen.jit import FLOAT_DTYPES
from opserve_kernels.codegen.routine import Words, Worker, routine
from opserve_kernels.codegen.threads import claim
from opserve_kernels.codegen.vector import Emitter, Mask, Value, Variable
from opserve_kernels.ops.casting import converted, widened
from opserve_kernels.ops.moving import broadcast_to, reshaped
from opserve_kernels.ops.sweep import (
    Block,
    Extent,
    Sweep,
    View,
    blocks_of,
    extent_of,
    locate,
    merge_axes,
    plan_sweep,
)
from opserve_kernels.planner.draft import Action, Draft, Step, lowers
from opserve_kernels.planner.plan import Run
from opserve_kernels.planner.program import BYTE_WORK, Program
from opserve_schema import budget
from opserve_schema.ops.elementwise import Affine, Binary, Round, Unary, broadcast
from opserve_schema.ops.functions import BINARY, FUNCTIONS
from opserve_schema.tensors.dtypes import SLICE, Shape
from opserve_schema.tensors.tensor import Operand

SO_FAR = -1
"""In a link, the result of the link before it."""
_BLOCK_BYTES = 1 << 13  # three such blocks fit the L1 cache
_FEW_CHANNELS = 16
_CODES = {name: code for code, name in enumerate(FUNCTIONS)}


class Link(NamedTuple):
    """A function, and its arguments among the step's inputs. A unary one has the same twice."""

    function: str
    first: int
    second: int


@dataclass(frozen=True)
class Chain(Action):
    """Its inputs have the rank of its output, and broadcast."""

    name = "elementwise"
    links: tuple[Link, ...]

    def permuted(self, order: Shape) -> "Chain":
        return self

    def expand(self, draft: Draft, step: Step) -> None:
        """Repeats a value for each of a few channels along a row, so that vectors are full."""
        shape, inputs = step.outputs[0].shape, []
        for x in step.inputs:
            row = (*x.shape[:-2], *shape[-2:])
            is_narrow = x.ndim > 1 and 1 < x.shape[-1] < _FEW_CHANNELS
            pays = is_narrow and math.prod(row) * _FEW_CHANNELS <= math.prod(shape)
            inputs.append(broadcast_to(draft, x, row) if pays else x)
        draft.add(self, inputs, step.outputs)

    def prepare(self, program: Program, step: Step) -> None:
        (y,) = step.outputs
        if y.dtype.kind != "f":
            program.host(partial(_on_integers, step, self.links[0].function))
            return
        views = list(map(View.of, [*step.inputs, y]))  # so that SO_FAR names the output
        axes, columns = merge_axes(y.shape, views), _BLOCK_BYTES // y.dtype.itemsize
        rows = max(columns // axes[-1].size, 1) if axes else 1
        sweep, tasks = plan_sweep(views, axes, (rows, columns))
        functions, firsts, seconds = zip(*self.links, strict=True)
        job = _Job(
            sweep,
            functions=[_CODES[name] for name in functions],
            firsts=[index % len(views) for index in firsts],
            seconds=[index % len(views) for index in seconds],
        )
        program.call(_run_chain, y.dtype, job, tasks, BYTE_WORK * y.nbytes * len(self.links))


def _on_integers(step: Step, function: str, run: Run) -> None:
    arrays = list(map(run.array, [*step.inputs, *step.outputs]))
    modes: Any = [["readonly"]] * len(step.inputs) + [["writeonly"]]
    with np.nditer(arrays, ["external_loop", "buffered"], modes, buffersize=SLICE) as slices:
        for *given, made in slices:
            budget.spend()
            made[...] = FUNCTIONS[function].formula(np, *given)


def mapped(draft: Draft, function: str, x: Operand, other: Operand | None = None) -> Operand:
    """Adds a chain of one link."""
    shape = broadcast(x.shape, other.shape) if other else x.shape
    inputs = [
        reshaped(draft, widened(draft, each), (1,) * (len(shape) - each.ndim) + each.shape)
        for each in filter(None, (x, other))
    ]
    chain = Chain((Link(function, 0, len(inputs) - 1),))
    return converted(draft, draft.apply(chain, inputs, shape), x.dtype)


@lowers(Unary)
def _unary(draft: Draft, op: Unary) -> Operand:
    return mapped(draft, op.function, op.input)


@lowers(Binary)
def _binary(draft: Draft, op: Binary) -> Operand:
    return mapped(draft, op.function, op.input, op.other)


@lowers(Round)
def _round(draft: Draft, op: Round) -> Operand:
    return mapped(draft, "round", op.input) if op.input.dtype.kind == "f" else op.input


@lowers(Affine)
def _affine(draft: Draft, op: Affine) -> Operand:
    y = op.input
    trailing = (1,) * (y.ndim - 1 - op.axis % y.ndim) if y.ndim else ()
    for function, values in (("mul", op.scale), ("add", op.shift)):
        shape = values.shape and values.shape + trailing
        y = mapped(draft, function, y, reshaped(draft, values, shape))
    return y


def _vector_math(v: Emitter) -> SimpleNamespace:
    """NumPy's functions, as far as the formulas use them."""
    exact = {"abs": "fabs", "floor": "floor", "ceil": "ceil", "rint": "rint", "sqrt": "sqrt"}
    by_lane = {"exp": "exp", "log": "log", "tanh": "tanh", "erf": "erf", "power": "pow"}
    return SimpleNamespace(
        where=Value.choose,
        isnan=Value.is_nan,
        **{name: partial(v.exact, symbol) for name, symbol in exact.items()},
        **{name: partial(v.by_lane, symbol) for name, symbol in by_lane.items()},
    )


def _pointer(v: Emitter, block: Block, row: Value, column: Value) -> Value:
    return v.pointer(block.address + row * block.row_step + column * block.column_step)


def _read(v: Emitter, block: Block, row: Value, column: Value, mask: Mask) -> Value:
    pointer, value = _pointer(v, block, row, column), Variable(v.constant(0))
    for broadcasts in v.cases(block.column_step.equals(0), [False, True]):
        value.value = v.splat(pointer) if broadcasts else v.load(pointer, mask)
    return value.value


@emitted
def _apply_link(
    v: Emitter, floats: Value, code: Value, y: Block, first: Block, second: Block, extent: Extent
) -> None:
    """Writes one function of two blocks to `y`, which either may be. It stays inside them all.

    Along a row, a block is dense, or it has no step and repeats one value.
    """
    names, functions = list(FUNCTIONS), _vector_math(v)
    with v.loop(extent.rows) as row, v.loop(extent.columns, v.lanes) as column:
        mask = v.first(extent.columns - column)
        result = Variable(x := _read(v, first, row, column, mask))
        other = _read(v, second, row, column, mask)
        for index in v.cases(code, range(len(names))):
            arguments = (x, other) if names[index] in BINARY else (x,)
            result.value = FUNCTIONS[names[index]].formula(functions, *arguments)
        v.store(_pointer(v, y, row, column), result.value, mask)


class _Job(NamedTuple):
    sweep: Sweep
    functions: Words
    firsts: Words
    seconds: Words


@routine(*FLOAT_DTYPES)
def _run_chain(job: _Job, worker: Worker) -> None:
    sweep = job.sweep
    task = claim(worker)
    while task >= 0:
        for block in blocks_of(sweep, task):
            y, extent = locate(sweep, len(sweep.starts) - 1, block), extent_of(sweep, block)
            for link in range(len(job.functions)):
                first = locate(sweep, job.firsts[link], block)
                second = locate(sweep, job.seconds[link], block)
                _apply_link(sweep.floats, job.functions[link], y, first, second, extent)
        task = claim(worker)
