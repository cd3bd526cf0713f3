"""Functions of each element. A chain of them is one pass over memory.

A block stays in the L1 cache while each link of the chain takes its turn on it.
Nothing is compiled for a particular chain.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from opserve_kernels.codegen.emit import emitted
from opserve_kernels.codegen.functions import vector_functions
from opserve_kernels.codegen.jit import FLOAT_DTYPES, wide
from opserve_kernels.codegen.routine import FloatsOut, Words, Worker, routine
from opserve_kernels.codegen.threads import claim, own_part
from opserve_kernels.codegen.vector import Emitter, Mask, Value
from opserve_kernels.ops.moving import broadcast_to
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
from opserve_kernels.planner.draft import Action, Draft, Step
from opserve_kernels.planner.plan import Run
from opserve_kernels.planner.program import BYTE_WORK, PerWorker, Program
from opserve_schema import budget
from opserve_schema.ops.functions import FUNCTIONS, Function
from opserve_schema.ops.operands import FLOATS
from opserve_schema.tensors.dtypes import SLICE, Array, Shape

SO_FAR = -1
"""In a link, the result of the link before it."""
_BLOCK_BYTES = 1 << 13  # three such blocks fit the L1 cache
_FEW_CHANNELS, _FEWEST_ROWS = 64, 16  # a shorter row's start costs more than its vectors
_CHEAP = {"add", "sub", "mul", "div", "max", "min", "relu", "relu6", "hard_swish", "hard_sigmoid"}
# `where` is the sum of these two. Adding -0.0 changes no number.
_HALVES_OF_WHERE = {
    "if_set": Function(FLOATS, lambda m, x, flag: m.where(flag > 0, x, -0.0)),
    "if_clear": Function(FLOATS, lambda m, x, flag: m.where(flag > 0, -0.0, x)),
}


def _round_away(m: Any, x: Any) -> Any:
    """Ties go away from zero, as in TFLite."""
    return m.where(m.equal(m.abs(x - m.rint(x)), 0.5), x + 0.5 * m.sign(x), m.rint(x))


JOINED = {("sigmoid", "mul"): "times_sigmoid"}
"""Links that exporters write for one function, and one link that gives their very bits."""
LINKS = (
    FUNCTIONS
    | _HALVES_OF_WHERE
    | {
        "round_away": Function(FLOATS, _round_away),
        "times_sigmoid": Function(FLOATS, lambda m, x: x * FUNCTIONS["sigmoid"].formula(m, x)),
    }
)
_ON_FLOATS = [name for name, function in LINKS.items() if FLOATS in function.kinds]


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
            pays = is_narrow and math.prod(row) * _FEWEST_ROWS <= math.prod(shape)
            inputs.append(broadcast_to(draft, x, row) if pays else x)
        draft.add(self, inputs, step.outputs)

    def prepare(self, program: Program, step: Step) -> None:
        (y,) = step.outputs
        if y.dtype.kind != "f":
            program.host(
                partial(by_numpy, step, partial(FUNCTIONS[self.links[0].function].formula, np))
            )
            return
        views = list(map(View.of, [*step.inputs, y]))
        axes, columns = merge_axes(y.shape, views), _BLOCK_BYTES // y.dtype.itemsize
        rows = max(columns // axes[-1].size, 1) if axes else 1
        sweep, tasks = plan_sweep(views, axes, (rows, columns))
        functions, firsts, seconds = zip(*self.links, strict=True)
        codes = list(map(_ON_FLOATS.index, functions))
        job = _Job(sweep, codes, firsts, seconds, PerWorker(y.dtype, math.prod(sweep.block)))
        program.overwrite_one_of([x for x in step.inputs if x.shape == y.shape], y)
        program.call(_run_chain, y.dtype, job, tasks, BYTE_WORK * y.nbytes * len(self.links))


@np.errstate(all="ignore")  # dividing an integer by zero gives zero
def by_numpy(step: Step, function: Callable[..., Array], run: Run) -> None:
    arrays = list(map(run.array, [*step.inputs, *step.outputs]))
    modes: Any = [["readonly"]] * len(step.inputs) + [["writeonly"]]
    flags: Any = ["external_loop", "buffered", "refs_ok"]
    with np.nditer(arrays, flags, modes, buffersize=SLICE) as slices:
        for *given, made in slices:
            budget.spend()
            made[...] = function(*given)


def _row_reader(v: Emitter, block: Block, row: Value) -> Callable[[Value, Mask | None], Value]:
    """A repeated value is first spread over a vector, so that the loop has no branch."""
    start, repeats = v.pointer(block.address + row * block.row_step), block.column_step.equals(0)
    start, step = repeats.choose(v.spilled(v.splat(start)), start), repeats.choose(v.integer(0), 1)
    return lambda column, mask: v.load(start + column * step, mask)


def _arity(function: Function) -> int:
    return function.formula.__code__.co_argcount - 1


@emitted
def _apply_link(
    v: Emitter, floats: Value, code: Value, y: Block, first: Block, second: Block, extent: Extent
) -> None:
    """Writes one function of two blocks to `y`, which either may be. It stays inside them all.

    Along a row, a block is dense, or it has no step and repeats one value.
    """
    functions = vector_functions(v)
    with v.loop(extent.rows) as row:
        readers = [_row_reader(v, block, row) for block in (first, second)]
        target = v.pointer(y.address + row * y.row_step)

        def apply(function: Function, column: Value, mask: Mask | None) -> None:
            arguments = [read(column, mask) for read in readers[: _arity(function)]]
            value = function.formula(functions, *arguments)
            value = value.choose(v.constant(1), 0) if function.gives_bool else value
            v.store(target + column, value, mask)

        for index in v.cases(code, range(len(_ON_FLOATS))):
            function = LINKS[_ON_FLOATS[index]]
            # Computing a mask costs as much as a cheap function, so whole vectors go without.
            is_cheap = _ON_FLOATS[index] in _CHEAP
            whole = extent.columns & v.integer(-v.lanes) if is_cheap else v.integer(0)
            if is_cheap:
                with v.loop(whole, v.lanes, unrolls=True) as column:
                    apply(function, column, None)
            with v.loop(extent.columns - whole, v.lanes) as rest:
                apply(function, whole + rest, v.first(extent.columns - whole - rest))


class _Job(NamedTuple):
    sweep: Sweep
    functions: Words
    firsts: Words
    seconds: Words
    so_far: FloatsOut  # scratch, for a block


@routine(*FLOAT_DTYPES)
def _run_chain(job: _Job, worker: Worker) -> None:
    """Only the last link writes the output, which may so take the place of an input."""
    sweep, scratch, last = job.sweep, own_part(job.so_far, worker), len(job.functions) - 1
    so_far = Block(wide(scratch.ctypes.data), sweep.block[1] * scratch.itemsize, scratch.itemsize)
    task = claim(worker)
    while task >= 0:
        for block in blocks_of(sweep, task):
            extent = extent_of(sweep, block)
            for link in range(last + 1):
                first, second = job.firsts[link], job.seconds[link]
                _apply_link(
                    scratch,
                    job.functions[link],
                    locate(sweep, len(sweep.starts) - 1, block) if link == last else so_far,
                    so_far if first == SO_FAR else locate(sweep, first, block),
                    so_far if second == SO_FAR else locate(sweep, second, block),
                    extent,
                )
        task = claim(worker)
