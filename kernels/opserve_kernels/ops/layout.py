"""Brings float arrays into the dtype and layout that vector kernels read, and back."""

import math

import numpy as np

from opserve_host.memory import aligned_empty
from opserve_kernels.codegen.jit import FLOAT_DTYPES, VECTORS, Floats, FloatsOut, kernel
from opserve_kernels.codegen.vector import Emitter, Value, emitted
from opserve_schema import budget
from opserve_schema.ops.window import Geometry
from opserve_schema.tensors.dtypes import Array, DType, Shape

_VECTOR_BYTES = VECTORS.bytes


def allocate(shape: Shape, dtype: DType) -> Array:
    """Charges the budget, then allocates. The kernel that fills it charges for the work."""
    budget.spend(memory=budget.elements(shape) * dtype.itemsize)
    return aligned_empty(shape, dtype)


def contiguous(array: Array, dtype: DType) -> Array:
    """`array` as kernels read it: row-major, aligned and of `dtype`."""
    if array.dtype == dtype and array.flags.c_contiguous and array.flags.aligned:
        return array
    copy = allocate(array.shape, dtype)
    copy[...] = array
    return copy


def working_dtype(dtype: DType) -> DType:
    """float16 is summed in float32."""
    return FLOAT_DTYPES[0] if dtype.itemsize == 2 else dtype


def rounded(result: Array, dtype: DType) -> Array:
    """A result in its working dtype, as `dtype`."""
    if result.dtype == dtype:
        return result
    with np.errstate(over="ignore"):
        return contiguous(result, dtype)


def as_channels_last(geometry: Geometry) -> Geometry:
    return geometry._replace(layout=geometry.layout._replace(channels_first=False))


def swap_last_two(array: Array, batch: int, rows: int, columns: int) -> Array:
    """A contiguous `[batch, rows, columns]` as `[batch, columns, rows]`."""
    if 1 in (rows, columns):
        return array.reshape(batch, columns, rows)
    swapped = allocate((batch, columns, rows), array.dtype)
    _transpose(array.reshape(-1), swapped.reshape(-1), batch, rows, columns)
    return swapped


def to_channels_last(array: Array) -> Array:
    batch, channels, *sizes = array.shape
    return swap_last_two(array, batch, channels, math.prod(sizes)).reshape(batch, *sizes, channels)


def to_channels_first(array: Array) -> Array:
    batch, *sizes, channels = array.shape
    return swap_last_two(array, batch, math.prod(sizes), channels).reshape(batch, channels, *sizes)


@emitted
def _transpose_square(
    v: Emitter, x: Value, y: Value, at: list[Value], steps: list[Value], left: list[Value]
) -> None:
    """Moves one square, of which `left` rows and columns may remain."""
    x, y = x + at[0], y + at[1]
    rows, columns = left
    half = v.lanes // 2
    zipped = [lane // 2 + lane % 2 * v.lanes for lane in range(v.lanes)]
    for whole in v.cases((rows > v.lanes - 1) & (columns > v.lanes - 1), [0, 1]):
        reads, writes = (None, None) if whole else (v.first(columns), v.first(rows))
        # Rows past the edge read the first row again, and are masked out of every store.
        sources = [x + steps[0] * row for row in range(v.lanes)]
        if not whole:
            sources = [(rows > row).choose(source, x) for row, source in enumerate(sources)]
        square = [v.load(source, reads) for source in sources]
        for _ in range(half.bit_length()):
            square = [
                v.shuffle(square[row], square[row + half], [lane + part for lane in zipped])
                for row in range(half)
                for part in (0, half)
            ]
        for column, vector in enumerate(square):
            with v.when(columns > column):
                v.store(y + steps[1] * column, vector, writes)


@kernel(FLOAT_DTYPES)
def _transpose(x: Floats, y: FloatsOut, batch: int, rows: int, columns: int) -> None:
    lanes = _VECTOR_BYTES // x.itemsize
    # The longer axis goes outside, so that both arrays are walked once, in a few streams.
    long, short = max(rows, columns), min(rows, columns)
    band = 16 * lanes
    for start in range(0, batch * rows * columns, rows * columns):
        for outer in range(0, long, band):
            for j in range(0, short, lanes):
                for i in range(outer, min(outer + band, long), lanes):
                    row, column = (i, j) if rows >= columns else (j, i)
                    at = (start + row * columns + column, start + column * rows + row)
                    _transpose_square(x, y, at, (columns, rows), (rows - row, columns - column))
