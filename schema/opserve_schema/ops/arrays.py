"""The ops that move or map elements: concat, split, round, cast, affine, reshape, transpose."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import Annotated, Any, ClassVar

from pydantic import Field, PositiveInt

from opserve_schema import budget
from opserve_schema.errors import InvalidArgument, brief, within
from opserve_schema.model import (
    Converted,
    DTypeField,
    Flag,
    Integer,
    Ints,
    Output,
    Size,
    field,
    model,
    reader,
)
from opserve_schema.ops.op import FLOATS, NUMBERS, Op, Tensor, Tensors
from opserve_schema.tensors.dtypes import BYTES, NAMES, Shape
from opserve_schema.tensors.tensor import read_integer, read_integers, read_shape, with_dtype

_AXIS = "Negative axes count from the end."


def resolve_axis(axis: int, shape: Shape, name: str) -> int:
    if not shape:
        raise InvalidArgument("is a scalar, which has no axis; give it shape [1]", name)
    if not -len(shape) <= axis < len(shape):
        raise InvalidArgument(
            f"{axis} is outside {-len(shape)} to {len(shape) - 1}, for shape {list(shape)}", "axis"
        )
    return axis % len(shape)


def concat_shape(shapes: Sequence[Shape], axis: int, name: str) -> tuple[Shape, int]:
    """The shape that `shapes` join to, and the axis counted from the front."""
    if not shapes:
        raise InvalidArgument("needs at least one entry", name)
    first = shapes[0]
    axis = resolve_axis(axis, first, f"{name}[0]")
    outer, inner = first[:axis], first[axis + 1 :]
    for index, shape in enumerate(shapes):
        if len(shape) != len(first) or shape[:axis] != outer or shape[axis + 1 :] != inner:
            raise InvalidArgument(
                f"has shape {list(shape)}, but {name}[0] has {list(first)}; "
                f"they may differ only along axis {axis}",
                f"{name}[{index}]",
            )
    return (*outer, sum(shape[axis] for shape in shapes), *inner), axis


def fill_unknown(shape: Shape, count: int) -> Shape | None:
    """`shape`, with any -1 chosen so that it holds `count` elements. None if it cannot."""
    known = math.prod(size for size in shape if size != -1)
    if -1 not in shape:
        return shape if known == count else None
    if not known or count % known:
        return None
    return tuple(count // known if size == -1 else size for size in shape)


def _at_most_one_unknown(sizes: Shape) -> Shape:
    if sizes.count(-1) > 1:
        raise InvalidArgument(f"may hold one -1, got {sizes.count(-1)}")
    return sizes


def read_open_shape(given: Any) -> Shape:
    return _at_most_one_unknown(read_shape(given, minimum=-1))


def _read_shapes(given: Any) -> tuple[Shape, ...]:
    if not isinstance(given, list | tuple):
        raise InvalidArgument(f"must be a list of shapes, got {brief(given)}")
    budget.check("max_tensors", len(given), "shapes")
    shapes = []
    for index, entry in enumerate(given):
        with within(index):
            shapes.append(read_shape(entry))
    return tuple(shapes)


OpenShape = Annotated[Converted[Ints, Shape], reader(read_open_shape, list[int])]


@model
class Concat(Op[Output]):
    """Joins tensors of one dtype along an axis."""

    name = "concat"
    path = "/v1/concat"
    tensors = ("inputs",)
    example: ClassVar[dict[str, Any]] = {"inputs": [[[1, 2], [3, 4]], [[5], [6]]], "axis": 1}

    inputs: Tensors = field("Their shapes may differ only along the axis.")
    axis: Integer = field(_AXIS, default=0)

    def check(self) -> None:
        shapes = [part.shape for part in self.inputs]
        self.output_shape, self.axis = concat_shape(shapes, self.axis, "inputs")


@model
class Split(Op[list[Output]]):
    """Cuts a tensor along an axis, into `num` equal parts or into parts of the given `sizes`."""

    name = "split"
    path = "/v1/split"
    reply_key = "outputs"
    example: ClassVar[dict[str, Any]] = {"input": [1, 2, 3, 4, 5], "sizes": [2, -1]}

    input: Tensor = field("Any dtype.")
    _: KW_ONLY
    axis: Integer = field(_AXIS, default=0)
    num: Annotated[
        int | None, reader(lambda given: read_integer(given, 1), PositiveInt, optional=True)
    ] = field("The number of equal parts.", default=None)
    sizes: Annotated[
        Converted[Ints | None, Shape | None],
        reader(lambda given: _at_most_one_unknown(read_integers(given, -1)), list[int], True),
    ] = field("The size of each part. One may be -1, for the rest.", default=None)

    def check(self) -> None:
        self.axis = resolve_axis(self.axis, self.input.shape, "input")
        total = self.input.shape[self.axis]
        if self.num and self.sizes is None:
            if total % self.num:
                raise InvalidArgument(
                    f"{self.num} does not divide the {total} entries of axis {self.axis}; "
                    "use sizes for unequal parts",
                    "num",
                )
            budget.check("max_tensors", self.num, "parts")
            self.parts = (total // self.num,) * self.num
        elif self.sizes and self.num is None:
            rest = total - sum(size for size in self.sizes if size != -1)
            if rest < 0 or (rest and -1 not in self.sizes):
                raise InvalidArgument(
                    f"add up to {total - rest}, but axis {self.axis} has {total} entries", "sizes"
                )
            self.parts = tuple(rest if size == -1 else size for size in self.sizes)
        else:
            raise InvalidArgument("give either num, or sizes with at least one entry")


@model
class ConcatGrad(Op[list[Output | None]]):
    """The gradient of concat: cuts `grad` back into the shapes of the inputs."""

    name = "concat_grad"
    path = "/v1/concat/grad"
    tensors = ("grad",)
    reply_key = "outputs"
    example: ClassVar[dict[str, Any]] = {
        "grad": [[1, 2], [3, 4], [5, 6]],
        "input_shapes": [[2, 2], [1, 2]],
        "needed": [False, True],
    }

    grad: Tensor = field("Of the shape that concat gave.")
    input_shapes: Annotated[
        Converted[Sequence[Ints], tuple[Shape, ...]], reader(_read_shapes, list[list[Size]])
    ] = field("The shapes of concat's inputs.")
    axis: Integer = field(_AXIS, default=0)
    needed: Annotated[list[Flag], Field(fail_fast=True)] | None = field(
        "One per input. The output is null where this is false.", default=None
    )

    def check(self) -> None:
        shape, self.axis = concat_shape(self.input_shapes, self.axis, "input_shapes")
        if shape != self.grad.shape:
            raise InvalidArgument(
                f"has shape {list(self.grad.shape)}, but input_shapes join to {list(shape)}", "grad"
            )
        if self.needed is not None and len(self.needed) != len(self.input_shapes):
            raise InvalidArgument(
                f"has {len(self.needed)} entries for {len(self.input_shapes)} inputs", "needed"
            )


@model
class Round(Op[Output]):
    """Rounds to the nearest integer, and ties to the even one. Integers come back unchanged."""

    name = "round"
    path = "/v1/round"
    kinds = NUMBERS
    example: ClassVar[dict[str, Any]] = {"input": {"dtype": "float32", "data": [0.5, 1.5, -0.3]}}

    input: Tensor = field("Integers or floats.")


@model
class Cast(Op[Output]):
    """Changes the dtype. To integers it truncates and saturates; to bool it means nonzero."""

    name = "cast"
    path = "/v1/cast"
    example: ClassVar[dict[str, Any]] = {"input": [-1.5, 2.9, 300], "dtype": "uint8"}

    input: Tensor = field("Numbers or bools. NaN cannot become an integer.")
    dtype: DTypeField = field("The dtype of the output.")

    def check(self) -> None:
        if (self.input.dtype == BYTES) != (self.dtype == BYTES):
            raise InvalidArgument(
                f"cannot cast {NAMES[self.input.dtype]} to {NAMES[self.dtype]}; "
                "parse_examples can decode bytes as numbers",
                "dtype",
            )


@model
class Affine(Op[Output]):
    """`input * scale + shift`, each one number or one for each entry of `axis`."""

    name = "affine"
    path = "/v1/affine"
    other_tensors = ("scale", "shift")
    kinds = FLOATS
    example: ClassVar[dict[str, Any]] = {"input": [[0, 255]], "scale": 0.5, "shift": [1, -1]}

    input: Tensor = field("Floats.")
    scale: Tensor = field("Rounded to the input's dtype.", default=1)
    shift: Tensor = field("Rounded to the input's dtype.", default=0)
    axis: Integer = field(_AXIS, default=-1)

    def check(self) -> None:
        for name in ("scale", "shift"):
            with within(name):
                values = with_dtype(getattr(self, name), self.input.dtype)
            setattr(self, name, values)
            if values.ndim or self.input.ndim:
                self.axis = resolve_axis(self.axis, self.input.shape, "input")
                entries = self.input.shape[self.axis]
                if values.shape not in ((), (1,), (entries,)):
                    raise InvalidArgument(
                        f"has shape {list(values.shape)}, but must be one number, or {entries} "
                        f"for axis {self.axis}",
                        name,
                    )


@model
class Reshape(Op[Output]):
    """The same elements in another shape."""

    name = "reshape"
    path = "/v1/reshape"
    example: ClassVar[dict[str, Any]] = {"input": [1, 2, 3, 4, 5, 6], "shape": [2, -1]}

    input: Tensor = field("Any dtype.")
    shape: OpenShape = field("One size may be -1, for the rest.")

    def check(self) -> None:
        shape = fill_unknown(self.shape, self.input.size)
        if shape is None:
            raise InvalidArgument(
                f"{list(self.shape)} does not fit the {self.input.size} elements of "
                f"{list(self.input.shape)}",
                "shape",
            )
        self.output_shape = shape


@model
class Transpose(Op[Output]):
    """Reorders the axes."""

    name = "transpose"
    path = "/v1/transpose"
    example: ClassVar[dict[str, Any]] = {"input": [[1, 2, 3], [4, 5, 6]], "perm": [1, 0]}

    input: Tensor = field("Any dtype.")
    perm: Annotated[
        Converted[Ints | None, Shape | None], reader(read_integers, list[int], optional=True)
    ] = field("For each output axis, the input axis. Reversed by default.", default=None)

    def check(self) -> None:
        rank = self.input.ndim
        perm = tuple(reversed(range(rank))) if self.perm is None else self.perm
        self.order = tuple(axis + rank if axis < 0 else axis for axis in perm)
        if sorted(self.order) != list(range(rank)):
            raise InvalidArgument(
                f"must name each of the {rank} axes once, got {brief(perm)}", "perm"
            )
