"""Describes a convolution without computing it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

from opserve_schema.errors import InvalidArgument
from opserve_schema.model import (
    Converted,
    Ints,
    ShapeField,
    Size,
    field,
    frozen_model,
    lazy,
    reader,
)
from opserve_schema.ops.conv import ConvAttributes, flops, other_formats_that_fit
from opserve_schema.ops.op import ContentOp
from opserve_schema.ops.window import Axis, Geometry
from opserve_schema.porting.equivalents import Port
from opserve_schema.tensors.dtypes import Shape
from opserve_schema.tensors.tensor import read_shape


@dataclass(frozen=True)
class Explanation:
    """What a convolution does. Printing it gives `text` and the notes."""

    output_shape: list[int]
    pads: list[list[int]]
    strides: list[int]
    dilations: list[int]
    groups: int
    flops: int
    text: str
    equivalents: dict[str, str]
    notes: list[str]
    input_size: list[int]
    window: list[int]
    output_size: list[int]

    def __str__(self) -> str:
        return "\n".join([self.text, *(f"note: {note}" for note in self.notes)])


@frozen_model
class ExplainConv(ConvAttributes, ContentOp[Explanation]):
    """A convolution's shape, pads and cost, its porting traps, and the same in four frameworks."""

    name = "explain_conv"
    path = "/v1/conv/explain"
    is_step = False
    reply_key = None
    example: ClassVar[dict[str, Any]] = {
        "input_shape": [1, 224, 224, 3],
        "filter_shape": [7, 7, 3, 64],
        "strides": 2,
        "padding": "SAME",
    }

    input_shape: ShapeField = field("In data_format.")
    filter_shape: ShapeField = field("In filter_format.")
    bias_shape: Annotated[
        Converted[Ints | None, Shape | None], reader(read_shape, list[Size], optional=True)
    ] = field("The bias's shape, if there is one.", default=None)

    def most_work(self) -> int:
        return 0

    def __post_init__(self) -> None:
        self.geometry  # noqa: B018

    @lazy
    def geometry(self) -> Geometry:
        try:
            return self.resolve(self.input_shape, self.filter_shape, self.bias_shape)
        except InvalidArgument as error:
            if error.field in ("input", "filter", "bias"):
                error.field += "_shape"
            raise


def explain(op: ExplainConv) -> Explanation:
    geometry, axes = op.geometry, op.geometry.axes
    filter_format = op.read_filter(op.filter_shape, geometry.layout).format
    pads = [[axis.before, axis.after] for axis in axes]
    strides, dilations = [axis.stride for axis in axes], [axis.dilation for axis in axes]
    lines = {
        "stride": strides,
        "paddings": pads,
        "dilations": dilations,
        "groups": geometry.groups,
        "input dims": f"{list(op.input_shape)} {geometry.layout.name}",
        "filter dims": f"{list(op.filter_shape)} {filter_format}",
        "bias dims": list(op.bias_shape) if op.bias_shape else "none",
        "output dims": f"{list(geometry.output_shape)} {geometry.layout.name}",
    }
    heading = f"parameter of {'conv_add' if op.bias_shape else 'conv'}:"
    return Explanation(
        output_shape=list(geometry.output_shape),
        pads=pads,
        strides=strides,
        dilations=dilations,
        groups=geometry.groups,
        flops=flops(geometry),
        text="\n".join([heading, *(f"  {name}: {value}" for name, value in lines.items())]),
        equivalents=Port(geometry, filter_format, op.activation, op.padding == "SAME").code(),
        notes=list(_notes(op, filter_format)),
        input_size=[axis.size for axis in axes],
        window=[axis.window for axis in axes],
        output_size=[axis.out for axis in axes],
    )


def _notes(op: ExplainConv, filter_format: str) -> Iterator[str]:
    layout, _, channels, _, groups, axes = op.geometry
    # Square images would otherwise get each note twice.
    letters_by_note: dict[str, list[str]] = {}
    for letter, axis in zip(layout.letters, axes, strict=True):
        for note in _axis_notes(axis, op.padding == "SAME"):
            letters_by_note.setdefault(note, []).append(letter)
    for note, letters in letters_by_note.items():
        yield f"Along {' and '.join(letters)}, {note}"
    if op.padding == "SAME" and any(axis.stride > 1 for axis in axes):
        yield (
            "With a stride, SAME's pads depend on the input size, so fixed pads match it only "
            "for some sizes. PyTorch refuses padding='same' with a stride."
        )
    if op.padding == "SAME" and any(axis.dilation > 1 for axis in axes):
        yield "Paddle drops the dilation under SAME, and ONNX Runtime refuses it. State the pads."
    for other in other_formats_that_fit(op.filter_shape, filter_format, layout, channels, groups):
        yield (
            f"The filter's shape also fits {other}. Weights stored that way would be read as "
            f"{filter_format} without an error."
        )
    if 1 < groups == channels:
        yield (
            "This is a depthwise convolution. TensorFlow's depthwise filter [..., C, M] "
            "is [..., 1, C*M] here."
        )


def _axis_notes(axis: Axis, same: bool) -> Iterator[str]:
    if axis.before != axis.after:
        yield (
            f"the pads are uneven: {axis.before} before and {axis.after} after. PyTorch's "
            "padding argument pads both sides alike and would shift the windows, so pad first."
        )
    reach = (axis.out - 1) * axis.stride + axis.extent - axis.before
    if axis.out and reach < axis.size:
        yield f"the last {axis.size - max(reach, 0)} of {axis.size} inputs are never read."
        if same:
            yield "SAME's total pad is negative and counts as 0. ONNX Runtime does not clamp it."
    if axis.out > 1 and axis.stride > 1:
        # Taps reach every offset only if they cover all remainders of the stride.
        remainders = min(axis.window, axis.stride // math.gcd(axis.stride, axis.dilation))
        if remainders < axis.stride:
            yield f"stride {axis.stride} steps over inputs that are never read."
    if max(axis.before, axis.after) >= axis.extent:
        yield "the padding is as wide as the window, so an output may see nothing but zeros."
