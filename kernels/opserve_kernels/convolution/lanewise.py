"""Convolution in which each lane reads its own input, for layers too narrow to broadcast.

A vector holds a few *units* side by side: groups in `grouped.py`, pixels in `thin.py`. Each tap
loads the inputs of those units at once. Unless every lane already lies over the input that it
needs, as in a depthwise layer, a permutation moves it there, once for each input channel.
Weights are packed as [plane][vector][tap][input channel][lane].
"""

import functools
from collections.abc import Sequence
from typing import Annotated

import numpy as np

from opserve_kernels import threads as pool
from opserve_kernels.convolution.tile import Ending, Family, Operands, Packed, each_tap
from opserve_kernels.convolution.walk import (
    ROWS,
    TILE,
    Grid,
    Segments,
    Walk,
    int_record,
    list_tiles,
    make_record,
)
from opserve_kernels.jit import FLOAT_DTYPES, ArrayOf, Floats, FloatsOut, Ints, IntsOut, kernel
from opserve_kernels.layout import allocate
from opserve_kernels.threads import claim
from opserve_kernels.vector import Emitter, Fields, Value, Variable, emitted
from opserve_schema.dtypes import Array

_LAYER = int_record(
    "units per_vector unit_step unit_in unit_out run permutes w_vector bias_vector "
    "planes planes_per_input x_plane y_plane w_plane bias_plane"
)
_Layer = Annotated[Array, ArrayOf(_LAYER)]


class Lanewise(Family):
    """Subclasses say which channel each lane computes, and where its first input lies."""

    def lay_out(self, walk: Walk, channels: Array, sources: Array, **layer: int) -> None:
        """`channels` is `[vectors, lanes in use]`; `sources` has an offset for each such lane."""
        self.walk = walk
        spare = self.lanes - len(sources)
        # Lanes that are never stored repeat a real channel.
        self.channels = np.pad(channels, [(0, 0), (0, spare)], "edge")
        self.packing = (type(self).__name__, channels.shape)
        order = np.pad(sources, (0, spare)) + np.arange(self.group_in)[:, None]
        self.order = order.astype(f"i{self.dtype.itemsize}").view(self.dtype).reshape(-1)
        permutes = self.group_in > 1 or bool((sources != np.arange(len(sources))).any())
        defaults = {"planes": 1, "planes_per_input": 1, "run": self.group_in, "permutes": permutes}
        self.layer = make_record(_LAYER, **(defaults | layer))
        self.tasks = walk.boxes * layer.get("planes", 1)

    def pack(self, filter: Array) -> Packed:
        packed = allocate((len(self.channels), *filter.shape[:2], self.lanes), filter.dtype)
        packed[...] = filter.take(self.channels, axis=2).transpose(2, 0, 1, 3)
        return Packed(packed.reshape(-1), bool(np.isfinite(filter).all()))

    def spread_bias(self, bias: Array) -> Array:
        return bias.take(self.channels).reshape(-1)

    def run(self, operands: Operands, threads: int | None) -> Sequence[int]:
        run = functools.partial(_convolve, *operands, self.order, self.layer, *self.walk[:3])
        # Memory, not arithmetic, sets the pace here.
        pool.share(run, self.tasks, 4 * self.flops, threads)
        return ()


@emitted
def _lanewise_tile(
    v: Emitter,
    x: Value,
    weights: Value,
    bias: Value,
    order: Value,
    ending: list[Value],
    layer: Fields,
    grid: Fields,
    tile: Fields,
    planes: list[Value],
) -> None:
    """Computes every unit of `tile.rows` rows, one vector after the other."""
    plane, input_plane = planes
    units, per_vector = layer.units * tile.pixels, layer.per_vector
    unit_step, unit_in, unit_out, run = layer.unit_step, layer.unit_in, layer.unit_out, layer.run
    w_vector, bias_vector, taps = layer.w_vector, layer.bias_vector, tile.taps
    for permutes in v.cases(layer.permutes, [0, 1]):
        for rows in v.cases(tile.rows, range(1, ROWS + 1)):
            inputs = [x + input_plane * layer.x_plane + row for row in tile.x[:rows]]
            outputs = [plane * layer.y_plane + row for row in tile.y[:rows]]
            panel = Variable(weights + plane * layer.w_plane + tile.w)
            start = Variable(bias + plane * layer.bias_plane)
            with v.loop(units, per_vector) as unit:
                here = (units - unit < per_vector).choose(units - unit, per_vector)
                reads, writes = v.first((here - 1) * unit_step + unit_in), v.first(here * unit_out)
                sums = [Variable(v.load(start.value)) for _ in inputs]
                with each_tap(v, grid, taps) as (x_tap, w_tap):
                    loaded = [v.load(row + (unit * unit_step + x_tap), reads) for row in inputs]
                    with v.loop(run * v.lanes if permutes else v.integer(1), v.lanes) as k:
                        weight = v.load(panel.value + w_tap + k)
                        for value, total in zip(loaded, sums, strict=True):
                            placed = v.permute(value, order + k) if permutes else value
                            total.value = v.fma(placed, weight, total.value)
                places = [output + unit * unit_out for output in outputs]
                Ending(*ending).write(
                    v, [(*pair, writes) for pair in zip(sums, places, strict=True)]
                )
                panel.value += w_vector
                start.value += bias_vector


@kernel(FLOAT_DTYPES)
def _convolve(
    x: Floats,
    weights: Floats,
    bias: Floats,
    residual: Floats,
    y: FloatsOut,
    low: float,
    high: float,
    order: Floats,
    layers: _Layer,
    grids: Grid,
    band_starts: Ints,
    segments: Segments,
    counter: IntsOut,
) -> None:
    layer, grid = layers[0], grids[0]
    tiles = np.empty(grid.most_tiles, TILE)
    ending = (y, residual, residual.size > 0, low, high)
    task = claim(counter)
    while task >= 0:
        box, plane = divmod(task, layer.planes)
        planes = (plane, plane // layer.planes_per_input)
        for index in range(list_tiles(grid, band_starts, segments, box, tiles)):
            _lanewise_tile(x, weights, bias, order, ending, layer, grid, tiles[index], planes)
        task = claim(counter)
