"""Winograd's F(4×4, 3×3): 36 multiplications for 16 outputs, in place of 144.

A block of 6×6 input patches is transformed, each of the 36 positions is multiplied by its own
weights on the direct tile, and the products are transformed back into 4×4 outputs.
"""

from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np

from opserve_host.memory import aligned_empty
from opserve_kernels.codegen import threads as pool
from opserve_kernels.codegen.jit import VECTORS, ArrayOf, Floats, FloatsOut, IntsOut, helper, kernel
from opserve_kernels.codegen.threads import claim
from opserve_kernels.codegen.vector import Emitter, Fields, Value, Variable, emitted
from opserve_kernels.ops.convolution.direct import multiply_tile, pack_panels, plan_panels
from opserve_kernels.ops.convolution.tile import (
    CACHE_BYTES,
    Ending,
    Family,
    Operands,
    Packed,
    clamp,
)
from opserve_kernels.ops.convolution.walk import (
    GRID,
    ROWS,
    TILE,
    Grid,
    Tiles,
    int_record,
    make_record,
)
from opserve_kernels.ops.layout import allocate
from opserve_schema import budget
from opserve_schema.ops.window import Geometry
from opserve_schema.tensors.dtypes import Array, DType

_FLOAT32 = np.dtype(np.float32)
_LANES = VECTORS.lanes(_FLOAT32)
_ONE_TAP = make_record(GRID)
_OUT, _PATCH, _POSITIONS = 4, 6, 36
# Toom-Cook at 0, ±1, ±2 and infinity.
_INPUT = [
    [4, 0, -5, 0, 1, 0],
    [0, -4, -4, 1, 1, 0],
    [0, 4, -4, -1, 1, 0],
    [0, -2, -1, 2, 1, 0],
    [0, 2, -1, -2, 1, 0],
    [0, 4, 0, -5, 0, 1],
]
_FILTER: list[list[float]] = [
    [1 / 4, 0, 0],
    [-1 / 6, -1 / 6, -1 / 6],
    [-1 / 6, 1 / 6, -1 / 6],
    [1 / 24, 1 / 12, 1 / 6],
    [1 / 24, -1 / 12, 1 / 6],
    [0, 0, 1],
]
_OUTPUT = [[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]]

_LAYER = int_record(
    "height width out_height out_width top left in_channels out_channels down across patches "
    "block panels panel_width in_row in_plane out_plane"
)
_Layer = Annotated[Array, ArrayOf(_LAYER)]


def pays_off(geometry: Geometry, dtype: DType) -> bool:
    """Whether this is a layer that Winograd can do, and does faster."""
    shapes = [(axis.window, axis.stride, axis.dilation) for axis in geometry.axes]
    if dtype != _FLOAT32 or geometry.groups > 1 or shapes != [(3, 1, 1)] * 2:
        return False
    height, width = (axis.out for axis in geometry.axes)
    patches = -(-height // _OUT) * -(-width // _OUT)
    # Below these, the transforms or the four times larger weights cost more than is saved.
    enough = patches >= 9 and min(geometry.in_channels, geometry.out_channels) >= 16
    return enough and 2 * patches * _POSITIONS <= 9 * height * width


class Winograd(Family):
    def __init__(self, geometry: Geometry, dtype: DType) -> None:
        super().__init__(geometry, dtype)
        rows, columns = geometry.axes
        down, across = -(-rows.out // _OUT), -(-columns.out // _OUT)
        patches = geometry.batch * down * across
        panels, width = plan_panels(geometry.out_channels, self.lanes)
        in_row = geometry.in_channels + -geometry.in_channels % self.lanes
        # Small weights stay in the cache beside a small block. Large ones are read once a block.
        weight_bytes = _POSITIONS * in_row * panels * width * dtype.itemsize
        largest = 2 * ROWS if weight_bytes < 0.75 * CACHE_BYTES else 5 * ROWS
        blocks = -(-patches // largest)
        block = -(-patches // blocks)
        # A lone block is shared among threads by panel, at the price of transforming it twice.
        self.blocks, self.panels = blocks, panels
        # One more vector keeps the planes off powers of two, where they would share cache sets.
        in_plane, out_plane = (block * in_row | self.lanes), (block * width | self.lanes)
        self.scratch = _POSITIONS * (in_plane + out_plane) + in_row + 2 * width
        self.layer = make_record(
            _LAYER, height=rows.size, width=columns.size, out_height=rows.out,
            out_width=columns.out, top=rows.before, left=columns.before,
            in_channels=geometry.in_channels, out_channels=geometry.out_channels, down=down,
            across=across, patches=patches, block=block, panels=panels, panel_width=width,
            in_row=in_row, in_plane=in_plane, out_plane=out_plane,
        )  # fmt: skip

    def pack(self, filter: Array) -> Packed:
        _, inputs, outputs = filter.shape
        with budget.scratch():
            transformed = allocate((inputs, _POSITIONS * outputs), self.dtype)
        _transform_filter(filter.reshape(-1), transformed.reshape(-1), inputs, outputs)
        return pack_panels(transformed, _POSITIONS)

    def run(self, operands: Operands, threads: int | None) -> Sequence[int]:
        workers = min(threads or pool.size(), pool.size())
        splits = min(-(-workers // self.blocks), self.panels)
        failed = np.zeros(self.geometry.batch, np.int64)
        budget.spend(memory=workers * self.scratch * self.dtype.itemsize)

        def run(ranges: Array, own: int) -> None:
            scratch = aligned_empty((self.scratch,), self.dtype)
            tile = np.zeros(1, TILE)
            _convolve(*operands, self.layer, _ONE_TAP, tile, splits, scratch, failed, ranges, own)

        pool.share(run, self.blocks * splits, self.flops // 3, threads)
        return list(failed.nonzero()[0])


def _combine(v: Emitter, factors: Sequence[float], values: Sequence[Value]) -> Value:
    """Σ factor × value. Starting from a factor of 1 saves a multiplication."""
    terms = sorted(
        (term for term in zip(factors, values, strict=True) if term[0]),
        key=lambda term: term[0] != 1,
    )
    factor, total = terms[0]
    total = total if factor == 1 else total * factor
    for factor, value in terms[1:]:
        if abs(factor) == 1:
            total = total + value if factor > 0 else total - value
        else:
            total = v.fma(v.constant(factor), value, total)
    return total


def _transform(v: Emitter, matrix: Sequence[Sequence[float]], load: Any) -> Any:
    """Yields (row, column, value) of matrix · square · matrixᵀ, for `load(row, column)`."""
    sides = range(len(matrix[0]))
    halves = []
    for row in sides:
        values = [load(row, column) for column in sides]
        halves.append([_combine(v, factors, values) for factors in matrix])
    for column in range(len(matrix)):
        for row, factors in enumerate(matrix):
            yield row, column, _combine(v, factors, [half[column] for half in halves])


@emitted
def _filter_vector(
    v: Emitter, filter: Value, out: Value, at: list[Value], steps: list[Value], left: Value
) -> None:
    mask = v.first(left)

    def load(row: int, column: int) -> Value:
        return v.load(filter + at[0] + steps[0] * (3 * row + column), mask)

    for row, column, value in _transform(v, _FILTER, load):
        v.store(out + at[1] + steps[1] * (_PATCH * row + column), value, mask)


@kernel((_FLOAT32,))
def _transform_filter(filter: Floats, out: FloatsOut, inputs: int, outputs: int) -> None:
    for i in range(inputs):
        for o in range(0, outputs, _LANES):
            at = (i * outputs + o, i * _POSITIONS * outputs + o)
            _filter_vector(filter, out, at, (inputs * outputs, outputs), outputs - o)


@emitted
def _input_patch(
    v: Emitter, x: Value, zeros: Value, out: Value, layer: Fields, place: list[Value], slot: Value
) -> None:
    """Transforms the patch under the outputs at `place`. Padding reads from `zeros`."""
    sample, top, left = place[0], place[1] - layer.top, place[2] - layer.left
    channels, plane = layer.in_channels, layer.in_plane

    def pixel(row: Value, column: Value) -> Value:
        inside: Value = (row > -1) & (row < layer.height) & (column > -1) & (column < layer.width)
        return inside.choose(
            x + ((sample * layer.height + row) * layer.width + column) * channels, zeros
        )

    pixels = [
        [pixel(top + row, left + column) for column in range(_PATCH)] for row in range(_PATCH)
    ]
    out += slot * layer.in_row
    with v.loop(channels, v.lanes) as lane:
        mask = v.first(channels - lane)
        for row, column, value in _transform(
            v, _INPUT, lambda r, c: v.load(pixels[r][c] + lane, mask)
        ):
            v.store(out + lane + plane * (_PATCH * row + column), value)


@emitted
def _output_patch(
    v: Emitter,
    products: Value,
    bias: Value,
    ending: list[Value],
    probe: Value,
    layer: Fields,
    place: list[Value],
    slot: Value,
    columns: list[Value],
) -> None:
    """Finishes 4×4 outputs. `probe` turns to NaN if any of them is not finite."""
    sample, top, left = place
    first, channels = columns
    end, plane = Ending(*ending), layer.out_plane
    low, high = v.splat(end.low), v.splat(end.high)
    rows, across, step = layer.out_height - top, layer.out_width - left, layer.out_channels
    row_step = layer.out_width * step
    corner = (sample * layer.out_height + top) * row_step + left * step + first
    products += slot * layer.panel_width
    with v.loop(channels, v.lanes) as lane:
        mask = v.first(channels - lane)
        offset, check = v.load(bias + first + lane, mask), v.load(probe)

        def load(row: int, column: int) -> Value:
            return v.load(products + lane + plane * (_PATCH * row + column), mask)

        for row, column, value in _transform(v, _OUTPUT, load):
            total = Variable(value + offset)
            check = v.fma(total.value, v.constant(0), check)
            at = corner + lane + row_step * row + step * column
            with v.when((rows > row) & (across > column)):
                with v.when(end.has_residual):
                    total.value += v.load(end.residual + at, mask)
                v.store(end.y + at, clamp(total.value, low, high), mask)
        v.store(probe, check)


@helper
def _place(layer: Any, patch: int) -> tuple[int, int, int]:
    """A patch's sample, and the row and column of its first output."""
    rest, column = divmod(patch, layer.across)
    sample, row = divmod(rest, layer.down)
    return sample, row * _OUT, column * _OUT


@kernel((_FLOAT32,))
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
    tiles: Tiles,
    splits: int,
    scratch: FloatsOut,
    failed: IntsOut,
    ranges: IntsOut,
    own: int,
) -> None:
    layer = layers[0]
    width, depth = layer.panel_width, layer.in_channels
    inputs, products = scratch, scratch[_POSITIONS * layer.in_plane :]
    probe = products[_POSITIONS * layer.out_plane :]
    zeros = probe[width:]
    probe[:] = 0
    grid, tile = grids[0], tiles[0]
    for row in range(ROWS):
        tile.x[row], tile.y[row] = row * layer.in_row, row * width
    ending = (y, residual, residual.size > 0, low, high)
    plain = (products, residual, False, -np.inf, np.inf)
    task = claim(ranges, own)
    while task >= 0:
        first = task // splits * layer.block
        count = min(layer.block, layer.patches - first)
        for slot in range(count):
            _input_patch(x, zeros, inputs, layer, _place(layer, first + slot), slot)
        for panel in range(task % splits, layer.panels, splits):
            channels = min(width, layer.out_channels - panel * width)
            run, used = (1, 1, 1, depth), (channels, width)
            for position in range(_POSITIONS):
                w_at = (position * layer.panels + panel) * depth * width
                slot, left = 0, (count + ROWS - 1) // ROWS
                while left:
                    tile.rows = (count - slot) // left
                    x_at = position * layer.in_plane + slot * layer.in_row
                    at = (x_at, w_at, position * layer.out_plane + slot * width, 0)
                    multiply_tile(inputs, weights, zeros, plain, grid, tile, at, run, used, False)
                    slot, left = slot + tile.rows, left - 1
            for slot in range(count):
                place = _place(layer, first + slot)
                _output_patch(
                    products, bias, ending, probe, layer, place, slot, (panel * width, channels)
                )
                for lane in range(_LANES):
                    if probe[lane] != 0:
                        failed[place[0]], probe[lane] = 1, 0
        task = claim(ranges, own)
