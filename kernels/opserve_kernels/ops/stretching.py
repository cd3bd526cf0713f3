"""Resizes a picture to the bits of Pillow's antialiased bilinear filter.

Each output is a weighted sum of the inputs under a triangle: across, rounded to bytes, and then
down. Summing down suits vectors, so for the first pass strips of rows are turned on their side.
"""

import functools
import math
from typing import Annotated, Any

import numpy as np

from opserve_kernels.codegen.emit import emitted
from opserve_kernels.codegen.integers import Integers
from opserve_kernels.codegen.jit import ArrayOf, BytesOut, helper, kernel
from opserve_kernels.codegen.vector import Emitter, Value, Variable
from opserve_schema.tensors.dtypes import Array, ceil_div

_BITS = 22  # of a weight's fraction
_STRIP = 16  # pixels of four bytes, which are summed together
_Table = Annotated[Any, ArrayOf(np.int32)]
"""A row for each output: its first input, their number, and their weights."""
_Pixels = Annotated[Any, ArrayOf(np.uint32)]
_PixelsOut = Annotated[Any, ArrayOf(np.uint32, writable=True)]


@functools.lru_cache(1024)
def _table(old: int, new: int) -> Array:
    scale = old / new
    reach, centres = max(scale, 1), (np.arange(new) + 0.5) * scale
    firsts = (centres - reach + 0.5).astype(int).clip(0)
    counts = (centres + reach + 0.5).astype(int).clip(max=old) - firsts
    taps = np.arange(2 * math.ceil(reach) + 1)
    distances = (taps + firsts[:, None] - centres[:, None] + 0.5) * (1 / reach)
    weights = (1 - abs(distances)).clip(0) * (taps < counts[:, None])
    weights /= weights.cumsum(axis=1)[:, -1:]
    return np.column_stack([firsts, counts, weights * 2**_BITS + 0.5]).astype(np.int32).ravel()


def stretched(rgbx: Array, height: int, width: int) -> Array:
    """From `[rows, columns, 4]` bytes to `[height, width, 3]`."""
    rows, columns, _ = rgbx.shape
    padded = ceil_div(width, _STRIP) * _STRIP
    middle, strip = np.zeros(rows * padded, np.uint32), np.zeros((columns + 1) * _STRIP, np.uint32)
    _across(rgbx.view(np.uint32).ravel(), columns, _table(columns, width), width, strip, middle)
    result = np.empty((height, width, 3), np.uint8)
    _down(middle, padded, _table(rows, height), width, strip, result.ravel())
    return result


@emitted
def _blend(v: Emitter, source: Value, step: Value, row: Value, count: Value, target: Value) -> None:
    """Sums `count` runs of a strip's pixels, `step` pixels apart, by the weights at `row`."""
    n = Integers(v)
    places = range(0, _STRIP, n.lanes // 4)
    sums = [Variable(n.constant(1 << _BITS - 1)) for _ in places]
    with v.loop(count) as tap:
        weight = n.splat(row + tap)
        for at, total in zip(places, sums, strict=True):
            total.value += n.load_bytes(source + (tap * step + at)) * weight
    for at, total in zip(places, sums, strict=True):
        value = total.value >> _BITS
        n.store(target + at, n.low_bytes((value > 255).choose(255, value)))


@helper
def _entry(table: Array, outputs: int, index: int) -> tuple[int, int, int]:
    at = len(table) // outputs * index
    return np.int64(table[at]), np.int64(table[at + 1]), at + 2  # type: ignore[return-value]


@kernel()
def _across(
    pixels: _Pixels, columns: int, table: _Table, width: int, strip: _PixelsOut, middle: _PixelsOut
) -> None:
    rows, result = len(pixels) // columns, strip[columns * _STRIP :]
    padded = len(middle) // rows
    for top in range(0, rows, _STRIP):
        height = min(_STRIP, rows - top)
        for row in range(height):
            for column in range(columns):
                value = pixels[np.uint64((top + row) * columns + column)]
                strip[np.uint64(column * _STRIP + row)] = value
        for column in range(width):
            first, count, weights = _entry(table, width, column)
            _blend(strip[first * _STRIP :], _STRIP, table[weights:], count, result)
            for row in range(height):
                middle[np.uint64((top + row) * padded + column)] = result[np.uint64(row)]


@kernel()
def _down(
    middle: _Pixels, padded: int, table: _Table, width: int, run: _PixelsOut, result: BytesOut
) -> None:
    height = len(result) // (3 * width)
    for row in range(height):
        first, count, weights = _entry(table, height, row)
        for left in range(0, width, _STRIP):
            _blend(middle[first * padded + left :], padded, table[weights:], count, run)
            for at in range(min(_STRIP, width - left)):
                place, pixel = 3 * (row * width + left + at), run[np.uint64(at)]
                for channel in range(3):
                    result[np.uint64(place + channel)] = pixel >> 8 * channel
