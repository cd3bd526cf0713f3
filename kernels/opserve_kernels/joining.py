"""Concat, split and concat's gradient: all copy rows between a whole and its parts."""

import math
from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from opserve_kernels.jit import Ints, kernel
from opserve_kernels.vector import Emitter, Value, emitted
from opserve_schema import budget
from opserve_schema.arrays import Concat, ConcatGrad, Split
from opserve_schema.dtypes import BYTES, Array, aligned_empty

_THIN_BYTES = 256  # NumPy calls memmove for each row, which only longer rows repay
_MANY_ROWS = 1024
_MOVE_BYTES = (1, 2, 4, 8, 16, 32, 64)
_BLOCK_BYTES = 1 << 14  # of the whole, which stays in the L1 cache while the parts take turns


def concat(op: Concat) -> Array:
    dtype = op.inputs[0].dtype
    budget.spend_on(op.output_shape, dtype.itemsize)
    whole = aligned_empty(op.output_shape, dtype)
    sizes = [part.shape[op.axis] for part in op.inputs]
    if not _copy_thin_rows(whole, op.inputs, sizes, op.axis, joins=True):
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
    if not _copy_thin_rows(whole, parts, sizes, axis, joins=False):
        for part, size, end in zip(parts, sizes, accumulate(sizes), strict=True):
            if part is not None:
                part[...] = whole[(*[slice(None)] * axis, slice(end - size, end))]
    return parts


def _copy_thin_rows(
    whole: Array, parts: Sequence[Array | None], sizes: Sequence[int], axis: int, joins: bool
) -> bool:
    """Does the copy if rows are many and some are short, and tells whether it did."""
    rows = math.prod(whole.shape[:axis])
    unit = math.prod(whole.shape[axis + 1 :]) * whole.itemsize
    if (
        rows < _MANY_ROWS
        or not whole.size
        or whole.dtype == BYTES
        or min(sizes) * unit > _THIN_BYTES
    ):
        return False
    if not all(array is None or array.flags.c_contiguous for array in [whole, *parts]):
        return False
    addresses = [0 if part is None else part.ctypes.data for part in parts]
    _copy_rows(whole.ctypes.data, np.array(addresses), np.array(sizes) * unit, rows, joins)
    return True


@emitted
def _copy_block(
    v: Emitter, to: list[Value], origin: list[Value], rows: Value, width: Value
) -> None:
    """Copies `rows` rows between two (address, step) pairs, by moves of the largest size that fits.

    The last move of a row ends with the row, and may overlap the one before it.
    """
    fitting = v.integer(0)
    for size in _MOVE_BYTES:
        fitting = (width > size - 1).choose(v.integer(size), fitting)
    for size in v.cases(fitting, _MOVE_BYTES):
        for single in v.cases(width < size + 1, [0, 1]):
            with v.loop(rows, unrolls=bool(single)) as row:
                target, source = to[0] + row * to[1], origin[0] + row * origin[1]
                if not single:
                    with v.loop(
                        width - size if size == _MOVE_BYTES[-1] else v.integer(1), size
                    ) as at:
                        v.move(target + at, source + at, size)
                v.move(target + width - size, source + width - size, size)


@kernel()
def _copy_rows(whole: int, parts: Ints, widths: Ints, rows: int, joins: bool) -> None:
    """Takes addresses, and widths in bytes. A part at address 0 is skipped."""
    total = widths.sum()
    block = max(_BLOCK_BYTES // total, 16)
    for first in range(0, rows, block):
        at = whole + first * total
        for index in range(len(parts)):
            width = widths[index]
            if parts[index]:
                inside, apart = (at, total), (parts[index] + first * width, width)
                to, origin = (inside, apart) if joins else (apart, inside)
                _copy_block(to, origin, min(block, rows - first), width)
            at += width
