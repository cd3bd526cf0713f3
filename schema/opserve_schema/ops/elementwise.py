"""The ops that map each element by itself."""

from itertools import zip_longest
from typing import Annotated, Any, ClassVar

from opserve_schema.errors import InvalidArgument
from opserve_schema.model import DTypeField, Integer, Output, field, frozen_model, one_of
from opserve_schema.ops.arrays import AXIS, resolve_axis
from opserve_schema.ops.functions import BINARY, FUNCTIONS, UNARY
from opserve_schema.ops.op import Description, Op, roles_of
from opserve_schema.ops.operands import FLOATS, NUMBERS, ConvertedTensor, Tensor, settle
from opserve_schema.tensors.dtypes import BYTES, NAMES, Shape


def broadcast(first: Shape, second: Shape) -> Shape:
    """NumPy's rule, for sizes that need not fit an array."""
    sizes = []
    for one, other in zip_longest(reversed(first), reversed(second), fillvalue=1):
        if one != other and 1 not in (one, other):
            raise InvalidArgument(
                f"has shape {list(second)}, which does not broadcast with {list(first)}", "other"
            )
        sizes.append(other if one == 1 else one)
    return tuple(reversed(sizes))


@frozen_model
class Round(Op[Output]):
    """Rounds to the nearest integer, and ties to the even one. Integers come back unchanged."""

    name = "round"
    path = "/v1/round"
    kinds = NUMBERS
    example: ClassVar[dict[str, Any]] = {"input": {"dtype": "float32", "data": [0.5, 1.5, -0.3]}}

    input: Tensor = field("Integers or floats.")

    def describe(self) -> Description:
        return Description.of(self.input.dtype, self.input.shape)


@frozen_model
class Cast(Op[Output]):
    """Changes the dtype. To integers it truncates and saturates; to bool it means nonzero."""

    name = "cast"
    path = "/v1/cast"
    example: ClassVar[dict[str, Any]] = {"input": [-1.5, 2.9, 300], "dtype": "uint8"}

    input: Tensor = field("Numbers or bools. NaN cannot become an integer.")
    dtype: DTypeField = field("The dtype of the output.")

    def describe(self) -> Description:
        if (self.input.dtype == BYTES) != (self.dtype == BYTES):
            raise InvalidArgument(
                f"cannot cast {NAMES[self.input.dtype]} to {NAMES[self.dtype]}; "
                "parse_examples can decode bytes as numbers",
                "dtype",
            )
        return Description.of(self.dtype, self.input.shape)


@frozen_model
class Affine(Op[Output]):
    """`input * scale + shift`, each one number or one for each entry of `axis`."""

    name = "affine"
    path = "/v1/affine"
    kinds = FLOATS
    example: ClassVar[dict[str, Any]] = {"input": [[0, 255]], "scale": 0.5, "shift": [1, -1]}

    input: Tensor = field("Floats.")
    scale: ConvertedTensor = field("Rounded to the input's dtype.", default=1)
    shift: ConvertedTensor = field("Rounded to the input's dtype.", default=0)
    axis: Integer = field(AXIS, default=-1)

    def describe(self) -> Description:
        shape = self.input.shape
        for name, values in (("scale", self.scale), ("shift", self.shift)):
            if values.ndim or shape:
                axis = resolve_axis(self.axis, shape, "input")
                if values.shape not in ((), (1,), (shape[axis],)):
                    raise InvalidArgument(
                        f"has shape {list(values.shape)}, but must be one number, or "
                        f"{shape[axis]} for axis {axis}",
                        name,
                    )
        return Description.of(self.input.dtype, shape)


class _OfFunction(Op[Output]):
    @classmethod
    def settled(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """The function says which dtypes will do."""
        name = fields.get("function")
        if isinstance(name, str) and name in FUNCTIONS:
            return settle(roles_of(cls), fields, FUNCTIONS[name].kinds, name)
        return super().settled(fields)


@frozen_model
class Unary(_OfFunction):
    """A function of each element."""

    name = "unary"
    path = "/v1/unary"
    example: ClassVar[dict[str, Any]] = {"input": [-1.0, 0.5, 7.0], "function": "relu6"}

    input: Tensor = field("Floats. Integers too for relu, relu6, abs and neg.")
    function: Annotated[str, one_of(UNARY)] = field(f"One of {', '.join(UNARY)}.")

    def describe(self) -> Description:
        return Description.of(self.input.dtype, self.input.shape)


@frozen_model
class Binary(_OfFunction):
    """A function of each pair of elements, with NumPy's broadcasting and no promotion."""

    name = "binary"
    path = "/v1/binary"
    example: ClassVar[dict[str, Any]] = {"input": [[1], [2]], "other": [10, 20], "function": "add"}

    input: Tensor = field("Floats. Integers too, which wrap, but for div and pow.")
    other: Tensor = field("Of the same dtype.")
    function: Annotated[str, one_of(BINARY)] = field(f"One of {', '.join(BINARY)}.")

    def describe(self) -> Description:
        return Description.of(self.input.dtype, broadcast(self.input.shape, self.other.shape))
