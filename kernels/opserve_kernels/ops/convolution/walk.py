"""Cuts an output into tiles, so that padding, stride, dilation and rank vanish from kernels.

Along each axis, a *segment* is a run of outputs whose windows have the same taps inside the
input, and a *band* is a few segments. A band of every axis makes a *box*, which fits the cache.
A segment of every axis makes a region, whose pixels are dealt into *tiles* of up to `ROWS`.
A tile lists only the taps inside the input, so padding is neither stored nor multiplied.
"""

import math
from typing import Annotated, Any, NamedTuple

import numpy as np

from opserve_kernels.codegen.jit import ArrayOf, helper, row_type
from opserve_kernels.codegen.routine import Int, Words
from opserve_kernels.planner.program import PerWorker
from opserve_schema import budget
from opserve_schema.ops.window import UNIT_AXIS, Axis, Geometry, Layout
from opserve_schema.tensors.dtypes import Array, ceil_div

ROWS = 6  # with 4 vectors each, 24 of 32 registers; with 2 each, 12 of 16
AXES = 4  # batch, depth, height and width; fewer spatial axes leave some at size 1
_READS_PER_BOX = 1 << 24  # a request can be stopped only between boxes
SMALLEST_BOX = 8 * ROWS  # in pixels; a smaller one would not repay listing its tiles
_LONG_BAND = 4 * ROWS  # rounding a shorter one up to whole tiles would leave the bands uneven
_PLANNING_BYTES = 64  # of NumPy's temporaries, for each tap and band of an axis


# Offsets and steps count elements of the input (x), the output (y) and the packed weights (w).
class _Segment:
    count: int  # runs of `pixels` outputs
    pixels: int
    taps: int
    x: int  # where the first run starts
    y: int
    w: int
    x_step: int  # from one run to the next
    y_step: int


class _Tile:
    rows: int
    pixels: int  # in each row
    w: int  # the first tap that lies inside the input
    taps: Annotated[Any, int, AXES - 1]  # how many do, along depth, height and width
    x: Annotated[Any, int, ROWS]  # each row's input under that tap
    y: Annotated[Any, int, ROWS]


SEGMENT, TILE = row_type(_Segment), row_type(_Tile)
Tiles = Annotated[Any, ArrayOf(TILE, writable=True)]


class TapSteps(NamedTuple):
    """From one tap to the next, along depth, height and width."""

    x: tuple[Int, Int, Int]
    w: tuple[Int, Int, Int]


class Walk(NamedTuple):
    steps: TapSteps
    keeps_rows: bool
    boxes: int
    bands: tuple[int, int, int, int]
    first_band: tuple[int, int, int, int]  # of each axis, in `band_starts`
    band_starts: Words  # in `segments`
    segments: Annotated[Any, ArrayOf(SEGMENT)]
    tiles: Tiles  # scratch, for the tiles of one box for each worker


def plan_walk(
    geometry: Geometry,
    w_tap: int,
    box_pixels: int,
    side_by_side: bool = False,
    keeps_rows: bool = False,
) -> Walk:
    """Plans boxes of about `box_pixels`, for weights that lie `w_tap` apart from tap to tap.

    With `side_by_side`, a row of a tile is a run of pixels along the width, not a single one.
    With `keeps_rows`, a tile does not go on from one image row to the next.
    """
    unused = [UNIT_AXIS] * (AXES - 1 - len(geometry.axes))
    axes = [Axis.pointwise(geometry.batch), *unused, *geometry.axes]
    x_strides = _strides([axis.size for axis in axes], geometry.in_channels, geometry)
    y_strides = _strides([axis.out for axis in axes], geometry.out_channels, geometry)
    w_strides = [w_tap * math.prod(a.window for a in axes[i + 1 :]) for i in range(AXES)]
    reads = math.prod(axis.window for axis in axes) * geometry.in_channels // geometry.groups
    box_pixels = min(box_pixels, max(_READS_PER_BOX // reads, SMALLEST_BOX))
    box = _box_shape([axis.out for axis in axes], box_pixels)
    # A box with few image rows fills the rows of its tiles from along the width.
    run = ceil_div(box[-1], ROWS if math.prod(box[:-1]) < ROWS else 1) if side_by_side else 1
    tables: list[Array] = []
    band_starts: list[Array] = []
    first_band: Any = []
    most_tiles = 1
    for index, axis in enumerate(axes):
        strides = x_strides[index], y_strides[index], w_strides[index]
        table, starts = _segments(axis, box[index], run if index == AXES - 1 else 1, *strides)
        first_band.append(sum(map(len, band_starts)))
        band_starts.append(starts + sum(map(len, tables)))
        tables.append(table)
        most_tiles *= int(np.add.reduceat(table["count"], starts[:-1]).max())
    x_tap = [min(a.dilation, a.size) * stride for a, stride in zip(axes, x_strides, strict=True)]
    bands: Any = [len(starts) - 1 for starts in band_starts]
    steps: Any = x_tap[1:], w_strides[1:]
    return Walk(
        steps=TapSteps(*steps),
        keeps_rows=keeps_rows,
        boxes=math.prod(bands),
        bands=bands,
        first_band=first_band,
        band_starts=np.concatenate(band_starts),
        segments=np.concatenate(tables),
        tiles=PerWorker(TILE, most_tiles),
    )


def flattened(geometry: Geometry) -> Geometry:
    """A pointwise layer as one long row, which can be cut anywhere. Others stay as they are."""
    if any(axis != Axis.pointwise(axis.out) for axis in geometry.axes):
        return geometry
    pixels = geometry.batch * math.prod(axis.out for axis in geometry.axes)
    return geometry._replace(layout=Layout(1, False), batch=1, axes=(Axis.pointwise(pixels),))


def _strides(sizes: list[int], channels: int, geometry: Geometry) -> list[int]:
    pixel = 1 if geometry.layout.channels_first else channels
    spatial = [pixel * math.prod(sizes[index + 1 :]) for index in range(1, AXES)]
    return [channels * math.prod(sizes[1:]), *spatial]


def _box_shape(outs: list[int], pixels: int) -> list[int]:
    """Whole rows first, then whole planes, in bands of about equal size."""
    box: list[int] = []
    for out in reversed(outs):
        bands = ceil_div(out, max(pixels // math.prod(box), 1))
        size = ceil_div(out, bands)
        fills_tiles = size < out and (not box or size >= _LONG_BAND)
        box.insert(0, size + -size % ROWS if fills_tiles else size)
    return box


def _segments(
    axis: Axis, band: int, run: int, x_stride: int, y_stride: int, w_stride: int
) -> tuple[Array, Array]:
    """An axis's segments, and the index at which each band starts and the last one ends."""
    size, window, stride, dilation, before, _, out = axis
    budget.spend_on([window + out // band], _PLANNING_BYTES)
    reach = before - np.arange(window) * dilation
    enters, leaves = ceil_div(reach, stride), (reach + size - 1) // stride + 1
    band_edges = np.append(np.arange(0, out, band), out)
    edges = np.unique(np.concatenate([enters, leaves, band_edges]).clip(0, out))
    edges = np.union1d(edges, edges[1:] - np.diff(edges) % run)
    budget.spend_on(edges.shape, 3 * SEGMENT.itemsize)
    start, length = edges[:-1], np.diff(edges)
    origin = start * stride - before
    first_tap = np.maximum(-(origin // dilation), 0)
    taps = np.maximum(np.minimum((size - 1 - origin) // dilation + 1, window) - first_tap, 0)
    table = np.zeros(len(start), SEGMENT)
    table["pixels"] = pixels = np.minimum(length, run)
    table["count"], table["taps"] = length // pixels, taps
    table["x"] = np.where(taps, origin + first_tap * dilation, 0) * x_stride
    table["y"] = start * y_stride
    table["w"] = np.where(taps, first_tap, 0) * w_stride
    table["x_step"] = pixels * min(stride, size) * x_stride
    table["y_step"] = pixels * y_stride
    return table, np.searchsorted(edges, band_edges)


@helper
def list_tiles(walk: Walk, box: int, tiles: Array) -> int:
    """Fills `tiles` for one box, and returns how many there are."""
    box, w = divmod(box, walk.bands[3])
    box, h = divmod(box, walk.bands[2])
    n, d = divmod(box, walk.bands[1])
    first, band_starts, segments = walk.first_band, walk.band_starts, walk.segments
    n, d, h, w = n + first[0], d + first[1], h + first[2], w + first[3]
    batch = segments[band_starts[n]]
    count = 0
    for i in range(band_starts[d], band_starts[d + 1]):
        for j in range(band_starts[h], band_starts[h + 1]):
            for k in range(band_starts[w], band_starts[w + 1]):
                count = _deal_region(
                    walk.keeps_rows, batch, segments[i], segments[j], segments[k], tiles, count
                )
    return count


@helper
def _deal_region(keeps_rows: bool, n: Any, d: Any, h: Any, w: Any, tiles: Array, count: int) -> int:
    by_row = keeps_rows and w.count >= ROWS // 2
    pixels = w.count if by_row else n.count * d.count * h.count * w.count
    # Tiles of nearly equal size: 7 pixels go faster as 4 and 3 than as 6 and 1.
    fewer, spare = divmod(pixels, (pixels + ROWS - 1) // ROWS)
    row = dealt = 0
    for i in range(n.count):
        for j in range(d.count):
            for k in range(h.count):
                x = n.x + d.x + h.x + w.x + i * n.x_step + j * d.x_step + k * h.x_step
                y = n.y + d.y + h.y + w.y + i * n.y_step + j * d.y_step + k * h.y_step
                dealt = 0 if by_row else dealt
                for m in range(w.count):
                    tile = tiles[count]
                    tile.x[row], tile.y[row] = x + m * w.x_step, y + m * w.y_step
                    row += 1
                    if row == fewer + (dealt < spare):
                        tile.rows, tile.pixels, tile.w = row, w.pixels, d.w + h.w + w.w
                        tile.taps[0], tile.taps[1], tile.taps[2] = d.taps, h.taps, w.taps
                        count, row, dealt = count + 1, 0, dealt + 1
    return count
