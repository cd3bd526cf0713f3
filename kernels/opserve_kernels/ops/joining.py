"""Concat, split and concat's gradient: all copy rows between a whole and its parts."""

import math
from dataclasses import dataclass, replace
from itertools import accumulate

from opserve_kernels.ops.interleave import interleave
from opserve_kernels.ops.strided import copy
from opserve_kernels.ops.sweep import View
from opserve_kernels.planner.draft import Action, Draft, Operands, Step, lowers
from opserve_kernels.planner.program import Program
from opserve_schema.ops.arrays import Concat, ConcatGrad, Split
from opserve_schema.tensors.dtypes import Shape
from opserve_schema.tensors.tensor import Operand


@dataclass(frozen=True)
class Parts(Action):
    """Joins its inputs, or cuts its input into those outputs that are not None."""

    name = "interleave"
    axis: int
    sizes: Shape
    joins: bool

    def permuted(self, order: Shape) -> "Parts":
        return replace(self, axis=order.index(self.axis))

    def prepare(self, program: Program, step: Step) -> None:
        (whole,), parts = (step.outputs, step.inputs) if self.joins else (step.inputs, step.outputs)
        if not whole.dtype.hasobject:
            unit = math.prod(whole.shape[self.axis + 1 :]) * whole.dtype.itemsize
            interleave(program, whole, parts, [size * unit for size in self.sizes], self.joins)
            return
        for part, start in zip(parts, accumulate(self.sizes, initial=0), strict=False):
            if part:
                views = View.of(whole).starting(self.axis, start), View.of(part)
                copy(program, part.shape, *(views if self.joins else views[::-1]))


@lowers(Concat)
def _concat(draft: Draft, op: Concat) -> Operand:
    shape = op.description.result.shape
    axis = op.axis % len(shape)
    sizes = tuple(part.shape[axis] for part in op.inputs)
    return draft.apply(Parts(axis, sizes, joins=True), op.inputs, shape)


def _cut(draft: Draft, whole: Operand, axis: int, shapes: list[Shape], parts: Operands) -> Operands:
    sizes = tuple(shape[axis] for shape in shapes)
    draft.add(Parts(axis % whole.ndim, sizes, joins=False), [whole], parts)
    return parts


@lowers(Split)
def _split(draft: Draft, op: Split) -> Operands:
    parts = op.description.result
    return _cut(draft, op.input, op.axis, [part.shape for part in parts], parts)


@lowers(ConcatGrad)
def _concat_grad(draft: Draft, op: ConcatGrad) -> Operands:
    return _cut(draft, op.grad, op.axis, list(op.input_shapes), op.description.result)
