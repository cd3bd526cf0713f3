"""Depthwise and narrow grouped convolution: a vector holds several groups."""

import numpy as np

from opserve_kernels.ops.convolution.lanewise import Lanewise
from opserve_kernels.ops.convolution.tile import CACHE_BYTES
from opserve_kernels.ops.convolution.walk import plan_walk
from opserve_schema.ops.window import Geometry
from opserve_schema.tensors.dtypes import DType


def groups_per_vector(geometry: Geometry, lanes: int) -> int:
    widest = max(geometry.in_channels, geometry.out_channels) // geometry.groups
    return min(lanes // widest, geometry.groups)


class Grouped(Lanewise):
    def __init__(self, geometry: Geometry, dtype: DType) -> None:
        super().__init__(geometry, dtype)
        per_vector = groups_per_vector(geometry, self.lanes)
        lane = np.arange(per_vector * self.group_out)
        channels = np.arange(0, geometry.out_channels, len(lane))[:, None] + lane
        w_tap = self.group_in * self.lanes
        box_pixels = min(max(CACHE_BYTES // 4 // (geometry.in_channels * dtype.itemsize), 48), 1024)
        self.lay_out(
            plan_walk(geometry, w_tap, box_pixels, keeps_rows=True),
            channels.clip(max=geometry.out_channels - 1),
            lane // self.group_out * self.group_in,
            units=geometry.groups,
            per_vector=per_vector,
            unit_step=self.group_in,
            unit_in=self.group_in,
            unit_out=self.group_out,
            w_vector=self.taps * w_tap,
            bias_vector=self.lanes,
        )
