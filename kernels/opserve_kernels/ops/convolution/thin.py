"""Image and audio filters, with a few channels in all: a vector holds several pixels."""

import math

import numpy as np

from opserve_kernels.ops.convolution.lanewise import Lanewise
from opserve_kernels.ops.convolution.walk import plan_walk
from opserve_schema.ops.window import Geometry
from opserve_schema.tensors.dtypes import DType

_BOX_PIXELS = 1 << 15


def pixels_per_vector(geometry: Geometry, lanes: int) -> int:
    """How many neighbours have their outputs in one vector, and their inputs too."""
    planar = geometry.layout.channels_first
    inputs, outputs = (1, 1) if planar else (geometry.in_channels, geometry.out_channels)
    width = geometry.axes[-1]
    return min(lanes // outputs, (lanes - inputs) // (width.stride * inputs) + 1, width.out)


class Thin(Lanewise):
    """With channels first, each output plane must read a single input plane."""

    def __init__(self, geometry: Geometry, dtype: DType) -> None:
        super().__init__(geometry, dtype)
        per_vector, stride = pixels_per_vector(geometry, self.lanes), geometry.axes[-1].stride
        w_tap = self.group_in * self.lanes
        walk = plan_walk(geometry, w_tap, _BOX_PIXELS, side_by_side=True)
        planes = geometry.out_channels if geometry.layout.channels_first else 1
        unit_in = 1 if geometry.layout.channels_first else geometry.in_channels
        unit_out = geometry.out_channels // planes
        pixel, channel = np.divmod(np.arange(per_vector * unit_out), unit_out)
        self.lay_out(
            walk,
            np.arange(planes)[:, None] + channel,
            pixel * stride * unit_in + channel // self.group_out * self.group_in,
            units=1,
            slides_down=geometry.axes[0].window > 1 and len(geometry.axes) > 1,
            per_vector=per_vector,
            unit_step=stride * unit_in,
            unit_in=unit_in,
            unit_out=unit_out,
            planes=planes,
            planes_per_input=self.group_out,
            x_plane=math.prod(axis.size for axis in geometry.axes),
            y_plane=math.prod(axis.out for axis in geometry.axes),
            w_plane=self.taps * w_tap,
            bias_plane=self.lanes,
        )
