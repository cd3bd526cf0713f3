"""An op is one model. Its constructor is the signature of every entry point."""

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Any, ClassVar, Generic, TypeVar, cast, get_args, get_origin

from pydantic import TypeAdapter

from opserve_schema.errors import InvalidArgument, brief, join_path, within
from opserve_schema.model import Converted, field_names, source_reader
from opserve_schema.tensors import forms
from opserve_schema.tensors.dtypes import NAMES, Array, DType
from opserve_schema.tensors.tensor import Cached, Sources, TensorLike, read_tensor
from opserve_schema.tensors.values import Values, natural_dtype
from opserve_schema.tensors.wire import Style

Result = TypeVar("Result")
Function = TypeVar("Function", bound=Callable[..., Any])

FLOATS, NUMBERS, EVERY_KIND = "f", "iuf", "biufO"
_KIND_NAMES = {FLOATS: "float16, float32 or float64", NUMBERS: "integers or floats"}


def _read_tensors(given: Any, sources: Sources) -> list[Any]:
    if not isinstance(given, list | tuple):
        raise InvalidArgument(f"must be a list of tensors, got {brief(given)}")
    tensors = []
    for index, entry in enumerate(given):
        with within(index):
            tensors.append(read_tensor(entry, sources))
    return tensors


Tensor = Annotated[Converted[TensorLike, Array], source_reader(read_tensor, forms.TensorForm)]
OptionalTensor = Annotated[
    Converted[TensorLike | None, Array | None],
    source_reader(read_tensor, forms.TensorForm, optional=True),
]
Tensors = Annotated[
    Converted[Sequence[TensorLike], list[Array]],
    source_reader(_read_tensors, list[forms.TensorForm]),
]


class Op(Generic[Result]):
    """A request that has passed every rule. Its tensors are arrays of one dtype."""

    name: ClassVar[str]
    path: ClassVar[str]
    example: ClassVar[dict[str, Any]]
    tensors: ClassVar[tuple[str, ...]] = ("input",)
    """The fields that share a dtype."""
    other_tensors: ClassVar[tuple[str, ...]] = ()
    kinds: ClassVar[str] = EVERY_KIND
    """The NumPy kinds which that dtype may have."""
    reply_key: ClassVar[str | None] = "output"
    """Where the result stands in the reply. None if it is the whole reply."""

    def __post_init__(self) -> None:
        self._cached: dict[int, Cached] = {}
        self._settle_dtype()
        self.check()

    def check(self) -> None:
        """Applies the rules that span fields."""

    def cached(self, array: Array) -> Cached | None:
        """The `Cached` that one of this op's arrays was given as."""
        return self._cached.get(id(array))

    def request(self) -> dict[str, Any]:
        """The fields to send."""

        def as_given(value: Any) -> Any:
            if isinstance(value, list):
                return [self.cached(entry) or entry for entry in value]
            return self.cached(value) or value

        fields = {name: getattr(self, name) for name in field_names(type(self))}
        return {name: as_given(value) for name, value in fields.items() if value is not None}

    def reply(self, result: Result, style: Style) -> Any:
        return {self.reply_key: result} if self.reply_key else result

    def read_reply(self, reply: Any, sources: Sources) -> Result:
        found = reply[self.reply_key] if self.reply_key else reply
        result: Result = _result_adapter(cast(Any, type(self))).validate_python(
            found, context=sources
        )
        return result

    def _given_tensors(self) -> Iterator[tuple[str, int | None, Any]]:
        for name in self.tensors:
            value = getattr(self, name)
            if isinstance(value, list):
                yield from ((name, index, entry) for index, entry in enumerate(value))
            elif value is not None:
                yield name, None, value

    def _settle_dtype(self) -> None:
        given = list(self._given_tensors())
        if not given:
            return
        dtype = self._shared_dtype(given)
        for name, index, tensor in given:
            if isinstance(tensor, Values):
                with within(join_path(name, index)):
                    array = tensor.to_array(dtype)
            elif isinstance(tensor, Cached):
                array = tensor.array
                self._cached[id(array)] = tensor
            else:
                continue
            if index is None:
                setattr(self, name, array)
            else:
                getattr(self, name)[index] = array

    def _shared_dtype(self, given: list[tuple[str, int | None, Any]]) -> DType:
        first_with: dict[DType, tuple[str, int | None]] = {}
        for name, index, tensor in given:
            if not isinstance(tensor, Values):
                array = tensor.array if isinstance(tensor, Cached) else tensor
                first_with.setdefault(array.dtype, (name, index))
        if not first_with:
            first_with[natural_dtype([tensor for *_, tensor in given], self.kinds)] = given[0][:2]
        (dtype, first), *others = first_with.items()
        for other, place in others:
            raise InvalidArgument(
                f"is {NAMES[other]}, but {join_path(*first)} is {NAMES[dtype]}; cast one of them",
                join_path(*place),
            )
        if dtype.kind not in self.kinds:
            raise InvalidArgument(
                f"is {NAMES[dtype]}, but {self.name} takes {_KIND_NAMES[self.kinds]}",
                join_path(*first),
            )
        return dtype


def result_type(op: type[Op[Any]]) -> Any:
    """The `Result` that the op's class was declared with."""
    bases = (base for cls in op.__mro__ for base in vars(cls).get("__orig_bases__", ()))
    return next(get_args(base)[0] for base in bases if get_origin(base) is Op)


_result_adapter = functools.cache(lambda op: TypeAdapter(result_type(op)))


def documented_as(op: Any, function: Function, method: bool = False) -> Function:
    """Gives an entry point its op's name, docstring and signature, for `help` and editors."""
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(op).parameters.values()
    ]
    if method:
        parameters.insert(0, inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY))
    function.__name__ = function.__qualname__ = op.name
    function.__doc__ = op.__doc__
    vars(function)["__signature__"] = inspect.Signature(parameters)
    return function
