"""Cast. A kernel has the pairs of dtypes that models use, and NumPy the rest of the 144."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any, NamedTuple

import numpy as np

from opserve_kernels.codegen.jit import FLOAT32, ArrayOf, helper
from opserve_kernels.codegen.routine import Trouble, Worker, routine
from opserve_kernels.codegen.threads import claim
from opserve_kernels.planner.draft import Action, Draft, Step, lowers
from opserve_kernels.planner.plan import Run
from opserve_kernels.planner.program import BYTE_WORK, Program
from opserve_schema import budget
from opserve_schema.errors import InvalidArgument
from opserve_schema.ops.elementwise import Cast
from opserve_schema.tensors.dtypes import NAMES, SLICE, Array, DType, Shape, ceil_div
from opserve_schema.tensors.tensor import Operand

_TASK = 1 << 15  # elements
_FROM_UINT8, _FROM_INT8, _FROM_INT32, _FROM_INT64, _TO_BOOL, _TO_INT8, _TO_UINT8 = range(7)
_NATIVE_PAIRS = {
    ("bool", "float32"): _FROM_UINT8,
    ("uint8", "float32"): _FROM_UINT8,
    ("int8", "float32"): _FROM_INT8,
    ("int32", "float32"): _FROM_INT32,
    ("int64", "float32"): _FROM_INT64,
    ("float32", "bool"): _TO_BOOL,
    ("float32", "int8"): _TO_INT8,
    ("float32", "uint8"): _TO_UINT8,
}


class _Job(NamedTuple):
    """The input and the output, each as every dtype that it may have."""

    pair: int
    size: int
    uint8s: Annotated[Any, ArrayOf(np.uint8)]
    int8s: Annotated[Any, ArrayOf(np.int8)]
    int32s: Annotated[Any, ArrayOf(np.int32)]
    int64s: Annotated[Any, ArrayOf(np.int64)]
    float32s: Annotated[Any, ArrayOf(np.float32)]
    floats_out: Annotated[Any, ArrayOf(np.float32, writable=True)]
    bools_out: Annotated[Any, ArrayOf(np.bool_, writable=True)]
    bytes_out: Annotated[Any, ArrayOf(np.uint8, writable=True)]


@helper
def _assign(y: Array, x: Array, start: int, stop: int) -> None:
    for index in range(np.uint64(start), np.uint64(stop)):  # unsigned, or it is not vectorised
        y[index] = x[index]


@helper
def _assign_bytes(y: Array, x: Array, start: int, stop: int, least: int) -> None:
    low, high, nans = np.float32(least), np.float32(least + 255), False
    for index in range(np.uint64(start), np.uint64(stop)):
        value = x[index]
        nans |= value != value
        value = value if value > low else low
        y[index] = np.int32(value if value < high else high)
    if nans:
        raise Trouble


@routine()
def _convert(job: _Job, worker: Worker) -> None:
    task = claim(worker)
    while task >= 0:
        start, stop = task * _TASK, min((task + 1) * _TASK, job.size)
        if job.pair == _FROM_UINT8:
            _assign(job.floats_out, job.uint8s, start, stop)
        elif job.pair == _FROM_INT8:
            _assign(job.floats_out, job.int8s, start, stop)
        elif job.pair == _FROM_INT32:
            _assign(job.floats_out, job.int32s, start, stop)
        elif job.pair == _FROM_INT64:
            _assign(job.floats_out, job.int64s, start, stop)
        elif job.pair == _TO_BOOL:
            _assign(job.bools_out, job.float32s, start, stop)
        else:
            _assign_bytes(job.bytes_out, job.float32s, start, stop, -128 * (job.pair == _TO_INT8))
        task = claim(worker)


@dataclass(frozen=True)
class Conversion(Action):
    name = "cast"
    source: DType
    target: DType
    axes: Shape = ()
    """The caller's axis for each of ours, if they were moved. An error gives a NaN's index."""

    def permuted(self, order: Shape) -> "Conversion":
        return replace(self, axes=tuple(self.axes[at] for at in order) if self.axes else order)

    def prepare(self, program: Program, step: Step) -> None:
        (x,), (y,) = step.inputs, step.outputs
        if (pair := (x.dtype.name, y.dtype.name)) in _NATIVE_PAIRS:
            job = _Job(_NATIVE_PAIRS[pair], y.size, x, x, x, x, x, y, y, y)
            program.call(_convert, None, job, ceil_div(y.size, _TASK), BYTE_WORK * y.nbytes)
            return
        convert: Callable[[Array, Array], None] = _round
        if y.dtype.kind in "iu":
            convert = partial(_saturate, axes=self.axes)
        if x.dtype.kind != "f" and np.can_cast(x.dtype, y.dtype):
            convert = np.copyto
        program.host(lambda run: convert(run.array(y), run.array(x)))

    def mend(self, run: Run, step: Step) -> None:
        _saturate(
            run.array(step.outputs[0]), run.array(step.inputs[0]), self.axes
        )  # which finds the NaN


@np.errstate(over="ignore", invalid="ignore")
def _round(y: Array, x: Array) -> None:
    y[...] = x


def _saturate(y: Array, x: Array, axes: Shape) -> None:
    """Casts first: a float may round the largest integer up, so clipping first would wrap."""
    _round(y, x)
    bounds = np.iinfo(y.dtype)
    exactly = np.float64 if x.dtype.kind == "f" else int
    for start in range(0, x.size, SLICE):
        budget.spend()
        given, made = (array.reshape(-1)[start : start + SLICE] for array in (x, y))
        if (nans := given != given).any():
            index = [int(at) for at in np.unravel_index(start + nans.argmax(), x.shape)]
            index = [index[at] for at in np.argsort(axes)] or index
            raise InvalidArgument(
                f"holds NaN at {index}, which has no {NAMES[y.dtype]} value", "input"
            )
        made[given <= exactly(bounds.min)] = bounds.min
        made[given >= exactly(bounds.max)] = bounds.max


def converted(draft: Draft, x: Operand, dtype: DType) -> Operand:
    return x if x.dtype == dtype else draft.apply(Conversion(x.dtype, dtype), [x], x.shape, dtype)


def widened(draft: Draft, x: Operand) -> Operand:
    """Kernels compute float16 in float32."""
    return converted(draft, x, FLOAT32) if x.dtype == np.float16 else x


@lowers(Cast)
def _cast(draft: Draft, op: Cast) -> Operand:
    return converted(draft, op.input, op.dtype)
