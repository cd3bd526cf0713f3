"""The two resizes. TFLite finds positions in float32, or for int8 with 10 bits after the point."""

from itertools import product
from typing import Any, NamedTuple

import numpy as np

from opserve_kernels.formats.tflite.arithmetic import round_away
from opserve_kernels.formats.tflite.node import Scope, is_quantized, translates
from opserve_kernels.ops.elementwise import mapped
from opserve_schema.ops.indexing import Gather
from opserve_schema.ops.resize import Resize
from opserve_schema.tensors.dtypes import BY_NAME, Array
from opserve_schema.tensors.tensor import Operand

_UNIT = 1 << 10


class _Axis(NamedTuple):
    old: int
    new: int
    align_corners: bool
    half_pixel: bool

    @property
    def ratio(self) -> tuple[int, int]:
        aligns = self.align_corners and self.new > 1
        return self.old - aligns, self.new - aligns

    def centres(self) -> Array:
        old, new = map(np.float32, self.ratio)
        return np.asarray(
            (np.arange(self.new, dtype=np.float32) + self.half_pixel / 2) * (old / new)
        )

    def nearest(self) -> Array:
        rounded = round_away if self.align_corners else np.floor
        return np.minimum(rounded(self.centres()), self.old - 1).astype(int)

    def neighbours(self, in_fixed_point: bool) -> list[tuple[Array, Array]]:
        """The indices and the weights of the sample before each position, and of the one after."""
        positions = self.centres() - self.half_pixel / 2
        if in_fixed_point:
            old, new = self.ratio
            step = (_UNIT * old + new // 2) // new
            positions = (np.arange(self.new) * step + self.half_pixel * (step - _UNIT) // 2) / _UNIT
        before, after = (each(positions).clip(0, self.old - 1) for each in (np.floor, np.ceil))
        part = positions - before
        return [(before.astype(int), 1 - part), (after.astype(int), part)]


def _axes(g: Scope, x: Operand, size: Operand, *rules: bool) -> list[_Axis]:
    shape = Resize(x, g.numbers(size), data_format="NHWC").description.result.shape
    g.draft.before_making(max(shape[1:3]) * 8 * np.float64().itemsize)
    return [_Axis(x.shape[axis], shape[axis], *rules) for axis in (1, 2)]


@translates("RESIZE_NEAREST_NEIGHBOR", "ResizeNearestNeighbor")
def _nearest(
    g: Scope, x: Operand, size: Operand, /, *,
    align_corners: bool = False, half_pixel_centers: bool = False,
) -> Any:  # fmt: skip
    height, width = _axes(g, x, size, align_corners, half_pixel_centers)
    return g(Gather, g(Gather, x, width.nearest(), 2), height.nearest(), 1)


@translates("RESIZE_BILINEAR", "ResizeBilinear")
def _bilinear(
    g: Scope, x: Operand, size: Operand, /, *,
    align_corners: bool = False, half_pixel_centers: bool = False,
) -> Any:  # fmt: skip
    if not is_quantized(x):
        usual = "half_pixel" if half_pixel_centers else "asymmetric"
        coordinates = "align_corners" if align_corners else usual
        return g(Resize, x, g.numbers(size), "linear", coordinates=coordinates)
    is_int8 = x.dtype == np.int8  # then float64 holds the sum's 28 bits
    values = g.cast(x, BY_NAME["float64" if is_int8 else "float32"])
    axes = _axes(g, x, size, align_corners, half_pixel_centers)
    height, width = (axis.neighbours(in_fixed_point=is_int8) for axis in axes)
    total = None
    for (columns, across), (rows, down) in product(width, height):
        corner = g(Gather, g(Gather, values, columns, 2), rows, 1)
        term = g.map("mul", g.map("mul", corner, down[:, None, None]), across[:, None])
        total = g.map("add", total, term) if total else term
    assert total
    if is_int8 and not g.rounds_once:
        return g.cast(mapped(g.draft, "round_away", total), x.dtype)
    return g.cast(g.map("floor", g.map("add", total, 0.5)), x.dtype)
