"""Convolution: its fields and its shape rule."""

import math
from dataclasses import KW_ONLY
from typing import Any, ClassVar, Literal, NamedTuple

from opserve_schema import budget
from opserve_schema.errors import InvalidArgument
from opserve_schema.model import Count, Output, field, frozen_model, lazy
from opserve_schema.ops.op import Description, Op
from opserve_schema.ops.operands import FLOATS, OptionalTensor, Tensor
from opserve_schema.ops.window import (
    Geometry,
    Layout,
    PerAxisField,
    WindowAttributes,
    per_spatial_axis,
    place_windows,
)
from opserve_schema.tensors.dtypes import Shape
from opserve_schema.tensors.tensor import Operand

FilterFormat = Literal["WIO", "OIW", "OWI", "HWIO", "OIHW", "OHWI", "DHWIO", "OIDHW", "ODHWI"]
Activation = Literal["relu", "relu6"]
Algorithm = Literal["direct", "fast"]
ALGORITHM = "`fast` may trade the last digits for speed."
BIAS = "One value per output channel."


class FilterShape(NamedTuple):
    """A filter's shape, read in one format."""

    format: str
    windows: Shape
    in_channels: int
    out_channels: int

    @classmethod
    def read(cls, shape: Shape, format: str) -> "FilterShape":
        sizes = dict(zip(format, shape, strict=True))
        windows = tuple(size for letter, size in sizes.items() if letter not in "IO")
        return cls(format, windows, sizes["I"], sizes["O"])

    def fits(self, channels: int, groups: int) -> bool:
        return self.in_channels * groups == channels and self.out_channels % groups == 0


def filter_formats(layout: Layout) -> tuple[str, str, str]:
    """TensorFlow's order, PyTorch's and Paddle's, and TFLite's."""
    return f"{layout.letters}IO", f"OI{layout.letters}", f"O{layout.letters}I"


def other_formats_that_fit(
    shape: Shape, tried: str, layout: Layout, channels: int, groups: int
) -> list[str]:
    others = (name for name in filter_formats(layout) if name != tried)
    return [name for name in others if FilterShape.read(shape, name).fits(channels, groups)]


def flops(geometry: Geometry) -> int:
    """Two for each multiply-add, padding included."""
    taps = math.prod(axis.window for axis in geometry.axes)
    return 2 * math.prod(geometry.output_shape) * taps * geometry.in_channels // geometry.groups


@frozen_model
class ConvAttributes(WindowAttributes):
    """The fields of a convolution that are not tensors."""

    _: KW_ONLY
    strides: PerAxisField = field("One, one per spatial axis, or a full-rank list.", default=1)
    dilations: PerAxisField = field("Spelt like strides.", default=1)
    groups: Count = field("Channel groups. Never inferred.", default=1)
    filter_format: FilterFormat | None = field(
        "HWIO by default, but required with channels first.", default=None
    )
    activation: Activation | None = field("Applied last. NaN stays NaN.", default=None)
    algorithm: Algorithm = field(ALGORITHM, default="direct")

    def read_filter(self, shape: Shape, layout: Layout) -> FilterShape:
        formats = filter_formats(layout)
        if len(shape) != layout.spatial_rank + 2:
            raise InvalidArgument(
                f"has shape {list(shape)}, but needs {layout.spatial_rank + 2} axes, as input has",
                "filter",
            )
        if 0 in shape:
            raise InvalidArgument(f"has shape {list(shape)}, but no axis may be empty", "filter")
        if self.filter_format is None and layout.channels_first:
            raise InvalidArgument(
                f"is required with data_format {layout.name}: {formats[1]} for weights from "
                f"PyTorch, Paddle or ONNX, {formats[0]} for TensorFlow's",
                "filter_format",
            )
        if self.filter_format not in (None, *formats):
            raise InvalidArgument(
                f"{self.filter_format} does not fit a filter with {len(shape)} axes; "
                f"use one of {', '.join(formats)}",
                "filter_format",
            )
        return FilterShape.read(shape, self.filter_format or formats[0])

    def check_outputs(self, filter: FilterShape, bias_shape: Shape | None) -> None:
        if filter.out_channels % self.groups:
            raise InvalidArgument(
                f"{self.groups} does not divide the filter's {filter.out_channels} output channels",
                "groups",
            )
        if bias_shape not in (None, (filter.out_channels,)):
            raise InvalidArgument(
                f"has shape {list(bias_shape or ())}, but needs one value per output channel: "
                f"[{filter.out_channels}]",
                "bias",
            )

    def check_weights(self, filter_shape: Shape, bias_shape: Shape | None) -> None:
        """The rules that need no input."""
        layout = self.layout_of(filter_shape, "filter")
        self.stated_pads(layout)
        per_spatial_axis(self.strides, layout, "strides")
        per_spatial_axis(self.dilations, layout, "dilations")
        self.check_outputs(self.read_filter(filter_shape, layout), bias_shape)

    def resolve(
        self, input_shape: Shape, filter_shape: Shape, bias_shape: Shape | None
    ) -> Geometry:
        """Checks the attributes against the shapes, and resolves every spelling."""
        layout = self.layout_of(input_shape, "input")
        pads = self.stated_pads(layout)
        strides = per_spatial_axis(self.strides, layout, "strides")
        dilations = per_spatial_axis(self.dilations, layout, "dilations")
        channels = input_shape[layout.channel_axis]
        if not channels:
            raise InvalidArgument(f"has no channels in shape {list(input_shape)}", "input")
        filter = self.read_filter(filter_shape, layout)
        if filter.in_channels * self.groups != channels:
            raise self._channel_mismatch(input_shape, filter_shape, filter, layout)
        try:
            self.check_outputs(filter, bias_shape)
            sizes = input_shape[layout.spatial]
            axes = place_windows(sizes, filter.windows, strides, dilations, pads, "filter")
        except InvalidArgument as error:
            error.reason += self._format_hint(filter_shape, filter, layout, channels)
            raise
        return Geometry(layout, input_shape[0], channels, filter.out_channels, self.groups, axes)

    def _format_hint(self, shape: Shape, filter: FilterShape, layout: Layout, channels: int) -> str:
        fitting = other_formats_that_fit(shape, filter.format, layout, channels, self.groups)
        return f"; the channels would fit filter_format {' or '.join(fitting)}" if fitting else ""

    def _channel_mismatch(
        self, input_shape: Shape, shape: Shape, filter: FilterShape, layout: Layout
    ) -> InvalidArgument:
        channels = input_shape[layout.channel_axis]
        reason = (
            f"shape {list(shape)} as {filter.format} reads {filter.in_channels} input channels "
            f"per group and groups is {self.groups}, but the {layout.name} input has {channels}"
        )
        groups = channels // filter.in_channels
        if groups and filter.fits(channels, groups):
            reason += f"; groups={groups} would fit"
        if self.groups == filter.in_channels == channels and filter.format.endswith("IO"):
            depthwise = [*filter.windows, 1, channels * filter.out_channels]
            reason += f"; reshape a TensorFlow depthwise filter to {depthwise}"
        reason += self._format_hint(shape, filter, layout, channels)
        if filter.fits(input_shape[layout.other.channel_axis], self.groups):
            reason += f"; the input would fit data_format {layout.other.name}"
        return InvalidArgument(reason, "filter")


@frozen_model
class Conv(ConvAttributes, Op[Output]):
    """Cross-correlation in 1, 2 or 3 dimensions, then bias, residual and activation."""

    name = "conv"
    path = "/v1/conv"
    kinds = FLOATS
    example: ClassVar[dict[str, Any]] = {
        "input": [[[1], [2], [3], [4]]],
        "filter": [[[1]], [[10]], [[100]]],
        "padding": "SAME",
        "strides": 2,
    }

    input: Tensor = field("A batch, in data_format.")
    filter: Tensor = field("The weights, in filter_format.")
    _: KW_ONLY
    bias: OptionalTensor = field(BIAS, default=None)
    residual: OptionalTensor = field("Of the output's shape; added after the bias.", default=None)

    @lazy
    def geometry(self) -> Geometry:
        bias_shape = self.bias.shape if self.bias else None
        return self.resolve(self.input.shape, self.filter.shape, bias_shape)

    def describe(self) -> Description:
        shape = self.geometry.output_shape
        if self.residual and self.residual.shape != shape:
            raise InvalidArgument(
                f"has shape {list(self.residual.shape)}, but the output has {list(shape)}",
                "residual",
            )
        work = flops(self.geometry) + budget.elements(shape)
        return Description(Operand(self.input.dtype, shape), work)


@frozen_model
class PrepareConv(ConvAttributes, Op[Any]):
    """Packs a filter once, and returns a layer to call on inputs of any size."""

    name = "prepare_conv"
    kinds = FLOATS

    filter: Tensor = field("The weights, in filter_format.")
    _: KW_ONLY
    bias: OptionalTensor = field(BIAS, default=None)

    def describe(self) -> Description:
        self.check_weights(self.filter.shape, self.bias.shape if self.bias else None)
        return Description(None, 0)
