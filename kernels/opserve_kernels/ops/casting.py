"""Cast. NumPy does it, since there are 144 pairs of dtypes and each is as fast as a copy."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from opserve_kernels.codegen.jit import FLOAT32
from opserve_kernels.planner.draft import Action, Draft, Step, lowers
from opserve_kernels.planner.program import Program
from opserve_schema import budget
from opserve_schema.errors import InvalidArgument
from opserve_schema.ops.elementwise import Cast
from opserve_schema.tensors.dtypes import NAMES, SLICE, Array, DType, Shape
from opserve_schema.tensors.tensor import Operand


@dataclass(frozen=True)
class Conversion(Action):
    name = "cast"
    source: DType
    target: DType

    def permuted(self, order: Shape) -> Action | None:
        """Not where it may refuse a NaN, whose index the caller must be able to find."""
        return None if self.source.kind == "f" and self.target.kind in "iu" else self

    def prepare(self, program: Program, step: Step) -> None:
        (x,), (y,) = step.inputs, step.outputs
        convert: Callable[[Array, Array], None] = _saturate if y.dtype.kind in "iu" else _round
        if x.dtype.kind != "f" and np.can_cast(x.dtype, y.dtype):
            convert = np.copyto
        program.host(lambda run: convert(run.array(y), run.array(x)))


@np.errstate(over="ignore", invalid="ignore")
def _round(y: Array, x: Array) -> None:
    y[...] = x


def _saturate(y: Array, x: Array) -> None:
    """Casts first: a float may round the largest integer up, so clipping first would wrap."""
    _round(y, x)
    bounds = np.iinfo(y.dtype)
    exactly = np.float64 if x.dtype.kind == "f" else int
    for start in range(0, x.size, SLICE):
        budget.spend()
        given, made = (array.reshape(-1)[start : start + SLICE] for array in (x, y))
        if (nans := given != given).any():
            index = [int(at) for at in np.unravel_index(start + nans.argmax(), x.shape)]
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
