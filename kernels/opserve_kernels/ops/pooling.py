"""Max and average pooling, on convolution's walk, with vectors along the channels."""

import functools
import math

from opserve_kernels.codegen import threads
from opserve_kernels.codegen.jit import FLOAT_DTYPES, Floats, FloatsOut, Ints, IntsOut, kernel
from opserve_kernels.codegen.threads import claim
from opserve_kernels.codegen.vector import Emitter, Fields, Value, Variable, emitted
from opserve_kernels.ops import layout
from opserve_kernels.ops.convolution.tile import each_tap
from opserve_kernels.ops.convolution.walk import (
    ROWS,
    Grid,
    Segments,
    Tiles,
    Walk,
    list_tiles,
    plan_walk,
)
from opserve_schema import budget
from opserve_schema.ops.pool import Pool
from opserve_schema.ops.window import Geometry
from opserve_schema.tensors.dtypes import Array


def pool(op: Pool) -> Array:
    geometry, dtype = layout.as_channels_last(op.geometry), layout.working_dtype(op.input.dtype)
    taps = math.prod(min(axis.window, axis.size) for axis in geometry.axes)
    reads = budget.elements(geometry.output_shape) * taps
    budget.spend(work=reads * budget.ELEMENT_WORK)
    if not geometry.batch:
        return layout.allocate(op.geometry.output_shape, op.input.dtype)
    transposes = op.geometry.layout.channels_first
    y = layout.allocate(geometry.output_shape, dtype)
    x = layout.contiguous(op.input, dtype)
    x = layout.to_channels_last(x) if transposes else x
    walk = _plan(geometry)
    arguments = x.reshape(-1), y.reshape(-1), op.mode == "avg", geometry.in_channels
    threads.share(walk.over(_pool, *arguments), walk.boxes, 8 * reads, None)
    return layout.rounded(layout.to_channels_first(y) if transposes else y, op.input.dtype)


@functools.lru_cache(maxsize=64)
def _plan(geometry: Geometry) -> Walk:
    return plan_walk(geometry, w_tap=0, box_pixels=512)


@emitted
def _pool_tile(
    v: Emitter, x: Value, y: Value, averages: Value, channels: Value, grid: Fields, tile: Fields
) -> None:
    taps = tile.taps
    count = taps[0] * taps[1] * taps[2]
    for average in v.cases(averages, [0, 1]):
        for rows in v.cases(tile.rows, range(1, ROWS + 1)):
            inputs, outputs = [x + at for at in tile.x[:rows]], [y + at for at in tile.y[:rows]]
            with v.loop(channels, v.lanes) as lane:
                mask = v.first(channels - lane)
                # Means are summed in float64, since a global window may hold millions of values.
                start = v.widen(v.constant(0)) if average else v.constant(-math.inf)
                results = [Variable(start) for _ in inputs]
                with each_tap(v, grid, taps) as (x_tap, _):
                    for source, result in zip(inputs, results, strict=True):
                        value = v.load(source + (lane + x_tap), mask)
                        if average:
                            result.value += v.widen(value)
                        else:
                            wins = (value > result.value) | value.is_nan()
                            result.value = wins.choose(value, result.value)
                for output, result in zip(outputs, results, strict=True):
                    final = v.mean(result.value, count) if average else result.value
                    v.store(output + lane, final, mask)


@kernel(FLOAT_DTYPES)
def _pool(
    x: Floats,
    y: FloatsOut,
    averages: bool,
    channels: int,
    grids: Grid,
    band_starts: Ints,
    segments: Segments,
    tiles: Tiles,
    ranges: IntsOut,
    own: int,
) -> None:
    grid = grids[0]
    box = claim(ranges, own)
    while box >= 0:
        for index in range(list_tiles(grid, band_starts, segments, box, tiles)):
            _pool_tile(x, y, averages, channels, grid, tiles[index])
        box = claim(ranges, own)
