"""Dense convolution: vectors run along output channels, and inputs are broadcast.

A tile keeps up to ROWS pixels × PANEL_VECTORS vectors in registers over its whole reduction.
Weights are packed in panels one tile wide: [group][panel][tap][input channel][panel width].
"""

from collections.abc import Sequence
from itertools import product
from typing import Annotated

import numpy as np

from opserve_kernels.codegen import threads as pool
from opserve_kernels.codegen.jit import (
    FLOAT_DTYPES,
    VECTORS,
    ArrayOf,
    Floats,
    FloatsOut,
    Ints,
    IntsOut,
    kernel,
)
from opserve_kernels.codegen.threads import claim
from opserve_kernels.codegen.vector import Emitter, Fields, Value, Variable, emitted
from opserve_kernels.ops.convolution.tile import (
    CACHE_BYTES,
    Ending,
    Family,
    Operands,
    Packed,
    each_tap,
)
from opserve_kernels.ops.convolution.walk import (
    ROWS,
    Grid,
    Segments,
    Tiles,
    int_record,
    list_tiles,
    make_record,
    plan_walk,
)
from opserve_kernels.ops.layout import allocate
from opserve_schema.ops.window import Geometry
from opserve_schema.tensors.dtypes import Array, DType

PANEL_VECTORS = VECTORS.registers // 8
_LAYER = int_record("groups panels width group_in group_out taps block rows_are_runs")
_Layer = Annotated[Array, ArrayOf(_LAYER)]


def plan_panels(channels: int, lanes: int) -> tuple[int, int]:
    """How many panels hold `channels`, and their width."""
    vectors = -(-channels // lanes)
    panels = -(-vectors // PANEL_VECTORS)
    return panels, -(-vectors // panels) * lanes


def pack_panels(filter: Array, groups: int) -> Packed:
    """Packs `[reduction, output channels]`, whose columns fall into `groups` equal parts."""
    depth, channels = filter.shape
    panels, width = plan_panels(channels // groups, VECTORS.lanes(filter.dtype))
    packed = allocate((groups * panels * depth * width,), filter.dtype)
    probe = np.zeros(width, filter.dtype)
    _pack(filter.reshape(-1), packed, probe, depth, groups, panels)
    return Packed(packed, finite=not probe.any())


class Direct(Family):
    def __init__(self, geometry: Geometry, dtype: DType) -> None:
        super().__init__(geometry, dtype)
        panels, width = plan_panels(self.group_out, self.lanes)
        # A block of weights stays in the cache while a box of pixels passes by it.
        blocks = -(-self.taps * self.group_in * width * dtype.itemsize // (CACHE_BYTES // 4))
        block = -(-self.group_in // blocks)
        block += -block % self.lanes
        pixel_bytes = (geometry.in_channels + width) * dtype.itemsize
        box_pixels = min(max(CACHE_BYTES // 2 // pixel_bytes, 200), 300)
        self.walk = plan_walk(geometry, self.group_in * width, box_pixels)
        self.tasks = self.walk.boxes * geometry.groups * panels
        # Then a filter row is one run of memory, which makes a 3-channel first layer fast.
        rows_are_runs = (
            geometry.groups == geometry.axes[-1].dilation == 1 and block >= self.group_in
        )
        self.layer = make_record(
            _LAYER, groups=geometry.groups, panels=panels, width=width, group_in=self.group_in,
            group_out=self.group_out, taps=self.taps, block=block, rows_are_runs=rows_are_runs,
        )  # fmt: skip

    def pack(self, filter: Array) -> Packed:
        return pack_panels(filter.reshape(-1, filter.shape[-1]), self.geometry.groups)

    def run(self, operands: Operands, threads: int | None) -> Sequence[int]:
        run = self.walk.over(_convolve, *operands, self.layer)
        pool.share(run, self.tasks, self.flops, threads)
        return ()


@emitted
def multiply_tile(
    v: Emitter,
    x: Value,
    weights: Value,
    bias: Value,
    ending: list[Value],
    grid: Fields,
    tile: Fields,
    at: list[Value],
    reduction: list[Value],
    columns: list[Value],
    resumes: Value,
) -> None:
    """Computes `tile.rows` pixels × `channels`, from the bias or, if it `resumes`, from `y`.

    `at` holds this panel's offsets in x, the weights, y and the bias. `reduction` holds the taps
    along each axis and the length of the run under each.
    """
    x_at, w_at, y_at, bias_at = at
    *taps, run = reduction
    channels, width = columns
    end = Ending(*ending)
    vectors_used = v.integer(1)
    for count in range(1, PANEL_VECTORS):
        vectors_used = (channels > count * v.lanes).choose(v.integer(count + 1), vectors_used)
    for vectors in v.cases(vectors_used, range(1, PANEL_VECTORS + 1)):
        masks = [*[None] * (vectors - 1), v.first(channels - (vectors - 1) * v.lanes)]
        for rows in v.cases(tile.rows, range(1, ROWS + 1)):
            inputs = [x + x_at + row for row in tile.x[:rows]]
            starts = [resumes.choose(end.y + y_at + row, bias + bias_at) for row in tile.y[:rows]]
            sums = [
                [Variable(v.load(start + n * v.lanes, masks[n])) for n in range(vectors)]
                for start in starts
            ]
            for row, n in product(tile.y[:rows], range(vectors)):
                v.prefetch(end.y + y_at + row + n * v.lanes)
            with each_tap(v, grid, taps) as (x_tap, w_tap), v.loop(run) as k:
                panel = weights + w_at + w_tap + k * width
                loaded = [v.load(panel + n * v.lanes) for n in range(vectors)]
                for source, row_sums in zip(inputs, sums, strict=True):
                    value = v.splat(source + x_tap + k)
                    for weight, total in zip(loaded, row_sums, strict=True):
                        total.value = v.fma(value, weight, total.value)
            places = [y_at + row for row in tile.y]
            end.write(v, [
                (sums[row][n], places[row] + n * v.lanes, masks[n])
                for row in range(rows) for n in range(vectors)
            ])  # fmt: skip


@kernel(FLOAT_DTYPES)
def _convolve(
    x: Floats,
    weights: Floats,
    bias: Floats,
    residual: Floats,
    y: FloatsOut,
    low: float,
    high: float,
    layers: _Layer,
    grids: Grid,
    band_starts: Ints,
    segments: Segments,
    tiles: Tiles,
    ranges: IntsOut,
    own: int,
) -> None:
    """A task is one panel over one box. No sum is split, so threads cannot change a bit."""
    layer, grid = layers[0], grids[0]
    listed, count = -1, 0
    task = claim(ranges, own)
    while task >= 0:
        box, chunk = divmod(task, layer.groups * layer.panels)
        if box != listed:
            listed, count = box, list_tiles(grid, band_starts, segments, box, tiles)
        group, panel = divmod(chunk, layer.panels)
        y_at = group * layer.group_out + panel * layer.width
        columns = (min(layer.width, layer.group_out - panel * layer.width), layer.width)
        for start in range(0, layer.group_in, layer.block):
            run = min(layer.block, layer.group_in - start)
            last = start + run == layer.group_in
            floor, ceiling = (low, high) if last else (-np.inf, np.inf)
            ending = (y, residual, last and residual.size > 0, floor, ceiling)
            x_at = group * layer.group_in + start
            w_at = (chunk * layer.taps * layer.group_in + start) * layer.width
            for index in range(count):
                tile = tiles[index]
                across, along = (1, tile.taps[2]) if layer.rows_are_runs else (tile.taps[2], 1)
                reduction = (tile.taps[0], tile.taps[1], across, along * run)
                at = (x_at, w_at + tile.w, y_at, y_at)
                multiply_tile(
                    x, weights, bias, ending, grid, tile, at, reduction, columns, start > 0
                )
        task = claim(ranges, own)


@emitted
def _pack_row(
    v: Emitter, filter: Value, packed: Value, probe: Value, at: list[Value], columns: list[Value]
) -> None:
    """Copies one row of a panel. `probe` stays zero for as long as every weight is finite."""
    channels, width = columns
    with v.loop(width, v.lanes) as lane:
        weight = v.load(filter + at[0] + lane, v.first(channels - lane))
        v.store(packed + at[1] + lane, weight)
        v.store(probe + lane, v.fma(weight, v.constant(0), v.load(probe + lane)))


@kernel(FLOAT_DTYPES)
def _pack(
    filter: Floats, packed: FloatsOut, probe: FloatsOut, depth: int, groups: int, panels: int
) -> None:
    channels, width = filter.size // depth, len(probe)
    group_out = channels // groups
    for first in range(0, depth, 16):  # a few rows at a time keep reads and writes in runs
        for chunk in range(groups * panels):
            group, panel = divmod(chunk, panels)
            columns = (group_out - panel * width, width)
            for k in range(first, min(first + 16, depth)):
                at = (k * channels + group * group_out + panel * width, (chunk * depth + k) * width)
                _pack_row(filter, packed, probe, at, columns)
