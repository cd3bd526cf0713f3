"""Copies between a whole and its parts, each of which holds some columns of every row."""

from collections.abc import Sequence
from functools import lru_cache, partial

import numpy as np

from opserve_kernels.codegen import threads
from opserve_kernels.codegen.jit import VECTORS, Floats, Ints, IntsOut, helper, kernel
from opserve_kernels.codegen.threads import claim
from opserve_kernels.codegen.vector import Emitter, Value, emitted
from opserve_kernels.records.spans import copy_bytes
from opserve_schema.tensors.dtypes import Array

_MOVE_BYTES = (1, 2, 4, 8, 16, 32, 64)
_LONG_BYTES = 4096  # from here on, the C library's copy is as fast as ours
_BLOCK_BYTES = 1 << 14  # of the whole, which stays in the L1 cache while the parts take turns
_TASK_BYTES = 1 << 17
_VECTOR_BYTES = VECTORS.bytes
_LANE = np.dtype(np.float32)


def copy_rows(
    whole: Array, parts: Sequence[Array | None], widths: tuple[int, ...], joins: bool
) -> None:
    """Takes contiguous arrays, and each part's bytes in a row. A part that is None is skipped."""
    total = sum(widths)
    rows, pieces = whole.nbytes // total, -(-total // _TASK_BYTES)
    per_task = max(_TASK_BYTES // total, 1)
    addresses = np.array([0 if part is None else part.ctypes.data for part in parts])
    order = _lane_order(widths, joins) if _can_shuffle(widths) else np.empty(0, _LANE)
    layout = np.array(widths), rows, per_task, pieces
    run = partial(_copy, order, whole.ctypes.data, addresses, *layout, joins)
    threads.share(run, -(-rows // per_task) * pieces, threads.BYTE_WORK * whole.nbytes, None)


def _can_shuffle(widths: tuple[int, ...]) -> bool:
    """Whether a vector holds two or more rows, each of several parts made of whole lanes."""
    return (
        len(widths) > 1
        and sum(widths) <= _VECTOR_BYTES // 2
        and all(width > 0 and width % _LANE.itemsize == 0 for width in widths)
    )


@lru_cache(maxsize=64)
def _lane_order(widths: tuple[int, ...], joins: bool) -> Array:
    """For each part, the permutation between its lanes and those of a few whole rows."""
    lanes, sizes = VECTORS.lanes(_LANE), [width // _LANE.itemsize for width in widths]
    owners = np.tile(np.repeat(range(len(sizes)), sizes), lanes // sum(sizes))
    order = np.full((len(sizes), lanes), lanes - 1, np.int32)  # a lane that no part fills
    for index, part in enumerate(order):
        places = np.flatnonzero(owners == index)
        own = np.arange(len(places))
        part[places if joins else own] = own if joins else places
    return order.view(_LANE).reshape(-1)


@emitted
def _shuffle_rows(
    v: Emitter,
    order: Value,
    whole: list[Value],
    parts: list[Value],
    rows: list[Value],
    joins: Value,
) -> None:
    """Copies rows so short that a vector holds several. Counts are in lanes."""
    (address, total), (addresses, widths, count), (first, stop, step) = whole, parts, rows
    for known_count in v.cases(count, range(2, v.lanes // 2 + 1)):
        starts = [(addresses + index).read() for index in range(known_count)]
        sizes = [(widths + index).read() >> 2 for index in range(known_count)]
        mask, masks = v.first(step * total), [v.first(step * size) for size in sizes]
        for joining in v.cases(joins, [0, 1]):
            with v.loop(stop - first, step) as offset:
                place = v.pointer(address) + (first + offset) * total
                vector = v.constant(0) if joining else v.load(place, mask)
                for index, (start, size, own) in enumerate(zip(starts, sizes, masks, strict=True)):
                    part = v.pointer(start) + (first + offset) * size
                    lanes = order + index * v.lanes
                    if joining:
                        vector = v.overlay(vector, v.permute(v.load(part, own), lanes))
                    else:
                        with v.when(start > 0):
                            v.store(part, v.permute(vector, lanes), own)
                if joining:
                    v.store(place, vector, mask)


@emitted
def _move_rows(v: Emitter, to: list[Value], origin: list[Value], rows: Value, width: Value) -> None:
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
                    leading = width - size if size == _MOVE_BYTES[-1] else v.integer(1)
                    with v.loop(leading, size) as at:
                        v.move(target + at, source + at, size)
                v.move(target + width - size, source + width - size, size)


@helper
def _copy_block(to: tuple[int, int], origin: tuple[int, int], rows: int, width: int) -> None:
    if width < _LONG_BYTES:
        _move_rows(to, origin, rows, width)
    else:
        for row in range(rows):
            copy_bytes(to[0] + row * to[1], origin[0] + row * origin[1], width)


@kernel((_LANE,))
def _copy(
    order: Floats,
    whole: int,
    parts: Ints,
    widths: Ints,
    rows: int,
    per_task: int,
    pieces: int,
    joins: bool,
    ranges: IntsOut,
    own: int,
) -> None:
    """A task is `per_task` rows, or one piece of a longer row."""
    total = widths.sum()
    block = max(_BLOCK_BYTES // total, 16)
    task = claim(ranges, own)
    while task >= 0:
        start, left = task // pieces * per_task, task % pieces * _TASK_BYTES
        stop = min(start + per_task, rows)
        if order.size:
            step = _VECTOR_BYTES // total
            span = (start, stop - (stop - start) % step, step)
            _shuffle_rows(order, (whole, total // 4), (parts, widths, len(parts)), span, joins)
            start = span[1]
        for first in range(start, stop, block):
            column = 0
            for index in range(len(parts)):
                width = widths[index]
                low, high = max(left - column, 0), min(left + _TASK_BYTES - column, width)
                if parts[index] and low < high:
                    inside = (whole + first * total + column + low, total)
                    apart = (parts[index] + first * width + low, width)
                    to, origin = (inside, apart) if joins else (apart, inside)
                    _copy_block(to, origin, min(block, stop - first), high - low)
                column += width
        task = claim(ranges, own)
