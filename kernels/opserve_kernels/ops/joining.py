"""Concat, split and concat's gradient: all copy rows between a whole and its parts."""

import math
from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from opserve_host.memory import aligned_empty
from opserve_kernels.codegen import threads
from opserve_kernels.ops.interleave import copy_rows
from opserve_schema import budget
from opserve_schema.ops.arrays import Concat, ConcatGrad, Split
from opserve_schema.tensors.dtypes import BYTES, Array

_THIN_BYTES = 256  # NumPy calls memmove for each row, which only longer rows repay
_MANY_ROWS = 1024


def concat(op: Concat) -> Array:
    dtype = op.inputs[0].dtype
    budget.spend_on(op.output_shape, dtype.itemsize)
    whole = aligned_empty(op.output_shape, dtype)
    sizes = [part.shape[op.axis] for part in op.inputs]
    if not _copy_by_kernel(whole, op.inputs, sizes, op.axis, joins=True):
        np.concatenate(op.inputs, op.axis, out=whole)
    return whole


def split(op: Split) -> list[Array]:
    return [part for part in _cut(op.input, op.parts, op.axis, None) if part is not None]


def concat_grad(op: ConcatGrad) -> list[Array | None]:
    return _cut(op.grad, [shape[op.axis] for shape in op.input_shapes], op.axis, op.needed)


def _cut(
    whole: Array, sizes: Sequence[int], axis: int, needed: Sequence[bool] | None
) -> list[Array | None]:
    parts: list[Array | None] = []
    for index, size in enumerate(sizes):
        shape = (*whole.shape[:axis], size, *whole.shape[axis + 1 :])
        wanted = needed is None or needed[index]
        budget.spend_on(shape if wanted else (), whole.itemsize)
        parts.append(aligned_empty(shape, whole.dtype) if wanted else None)
    if not _copy_by_kernel(whole, parts, sizes, axis, joins=False):
        for part, size, end in zip(parts, sizes, accumulate(sizes), strict=True):
            if part is not None:
                part[...] = whole[(*[slice(None)] * axis, slice(end - size, end))]
    return parts


def _copy_by_kernel(
    whole: Array, parts: Sequence[Array | None], sizes: Sequence[int], axis: int, joins: bool
) -> bool:
    """Does the copy if it is large or has many short rows, and tells whether it did."""
    unit = math.prod(whole.shape[axis + 1 :]) * whole.itemsize
    thin = math.prod(whole.shape[:axis]) >= _MANY_ROWS and min(sizes) * unit <= _THIN_BYTES
    suits = (
        (thin or threads.is_shared(threads.BYTE_WORK * whole.nbytes))
        and whole.size > 0
        and whole.dtype != BYTES
        and all(array is None or array.flags.c_contiguous for array in [whole, *parts])
    )
    if suits:
        copy_rows(whole, parts, tuple(size * unit for size in sizes), joins)
    return suits
