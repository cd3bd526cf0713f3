"""Convolution in which each lane reads its own input, for layers too narrow to broadcast.

A vector holds a few *units* side by side: groups in `grouped.py`, pixels in `thin.py`. Each tap
loads the inputs of those units at once. Unless every lane already lies over the input that it
needs, as in a depthwise layer, a permutation moves it there, once for each input channel.
Weights are packed as [plane][vector][tap][input channel][lane].
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Annotated, NamedTuple

import numpy as np

from opserve_kernels.codegen import threads as pool
from opserve_kernels.codegen.jit import (
    FLOAT_DTYPES,
    ArrayOf,
    Floats,
    FloatsOut,
    Ints,
    IntsOut,
    kernel,
)
from opserve_kernels.codegen.threads import claim
from opserve_kernels.codegen.vector import Emitter, Fields, Mask, Value, Variable, emitted
from opserve_kernels.ops.convolution.tile import Ending, Family, Operands, Packed
from opserve_kernels.ops.convolution.walk import (
    ROWS,
    Grid,
    Segments,
    Tiles,
    Walk,
    int_record,
    list_tiles,
    make_record,
)
from opserve_kernels.ops.layout import allocate
from opserve_schema.tensors.dtypes import Array

_LAYER = int_record(
    "units per_vector unit_step unit_in unit_out run permutes slides_down w_vector bias_vector "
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
        run = self.walk.over(_convolve, *operands, self.order, self.layer)
        # Memory, not arithmetic, sets the pace here.
        pool.share(run, self.tasks, 4 * self.flops, threads)
        return ()


class _Line(NamedTuple):
    """The innermost taps of a tile. Both ways of adding them give the same bits."""

    inputs: list[Value]
    weights: Value
    taps: Value
    x_step: Value
    w_step: Value
    reads: Mask
    order: Value | None

    def add_by_loading(self, v: Emitter, sums: list[Variable], run: Value) -> None:
        with v.loop(self.taps) as tap:
            loaded = [v.load(row + tap * self.x_step, self.reads) for row in self.inputs]
            with v.loop(run * v.lanes if self.order else v.integer(1), v.lanes) as k:
                weight = v.load(self.weights + tap * self.w_step + k)
                for value, total in zip(loaded, sums, strict=True):
                    placed = v.permute(value, self.order + k) if self.order else value
                    total.value = v.fma(placed, weight, total.value)

    def add_by_sliding(self, v: Emitter, sums: list[Variable]) -> None:
        """For rows that lie one tap apart: each takes over the next one's input."""

        def load(pointer: Value) -> Value:
            value = v.load(pointer, self.reads)
            return v.permute(value, self.order) if self.order else value

        held = [Variable(load(row)) for row in self.inputs[:-1]]
        with v.loop(self.taps) as tap:
            values = [*(each.value for each in held), load(self.inputs[-1] + tap * self.x_step)]
            weight = v.load(self.weights + tap * self.w_step)
            for value, total in zip(values, sums, strict=True):
                total.value = v.fma(value, weight, total.value)
            for each, value in zip(held, values[1:], strict=True):
                each.value = value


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
    w_vector, bias_vector, end = layer.w_vector, layer.bias_vector, Ending(*ending)
    # The innermost taps go the way that the rows of a tile do.
    taps, x_taps, w_taps = (
        [d, (layer.slides_down > 0).choose(w, h), (layer.slides_down > 0).choose(h, w)]
        for d, h, w in (tile.taps, grid.x_tap, grid.w_tap)
    )
    for rows in v.cases(tile.rows, range(1, ROWS + 1)):
        offsets = tile.x[:rows]
        outputs = [plane * layer.y_plane + row for row in tile.y[:rows]]
        slides = run < 2
        for first, second in pairwise(offsets):
            slides &= (second - first).equals(x_taps[2])
        method = slides.choose(layer.permutes + 2, layer.permutes) if rows > 2 else layer.permutes
        for case in v.cases(method, range(4 if rows > 2 else 2)):
            panel = Variable(weights + plane * layer.w_plane + tile.w)
            start = Variable(bias + plane * layer.bias_plane)
            with v.loop(units, per_vector) as unit:
                here = (units - unit < per_vector).choose(units - unit, per_vector)
                reads, writes = v.first((here - 1) * unit_step + unit_in), v.first(here * unit_out)
                sums = [Variable(v.load(start.value)) for _ in offsets]
                places = [output + unit * unit_out for output in outputs]
                source = x + input_plane * layer.x_plane + unit * unit_step
                for place in places:
                    v.prefetch(end.y + place)
                with v.loop(taps[0]) as i, v.loop(taps[1]) as j:
                    line = _Line(
                        [source + (i * x_taps[0] + j * x_taps[1]) + row for row in offsets],
                        panel.value + i * w_taps[0] + j * w_taps[1],
                        taps[2], x_taps[2], w_taps[2], reads, order if case % 2 else None,
                    )  # fmt: skip
                    if case < 2:
                        line.add_by_loading(v, sums, run)
                    else:
                        line.add_by_sliding(v, sums)
                end.write(v, [(*pair, writes) for pair in zip(sums, places, strict=True)])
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
    tiles: Tiles,
    ranges: IntsOut,
    own: int,
) -> None:
    layer, grid = layers[0], grids[0]
    ending = (y, residual, residual.size > 0, low, high)
    task = claim(ranges, own)
    while task >= 0:
        box, plane = divmod(task, layer.planes)
        planes = (plane, plane // layer.planes_per_input)
        for index in range(list_tiles(grid, band_starts, segments, box, tiles)):
            _lanewise_tile(x, weights, bias, order, ending, layer, grid, tiles[index], planes)
        task = claim(ranges, own)
