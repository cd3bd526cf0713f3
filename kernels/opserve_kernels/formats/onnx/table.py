"""The table of ONNX ops. A translation's signature says which inputs and attributes it supports.

Inputs are positional. An attribute is a keyword, whose annotation lists the values that will do.
One that later became an input keeps its name, so both spellings reach the same parameter.
"""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Any, NamedTuple, TypeVar

from pydantic import TypeAdapter, ValidationError

from opserve_schema.errors import brief
from opserve_schema.tensors.tensor import Operand

Function = TypeVar("Function", bound=Callable[..., Any])
Given = Any
"""An attribute, a tensor or None, according to the opset."""
Fixed = Annotated[Operand | None, "must be a constant"]


class Translation(NamedTuple):
    function: Callable[..., Any]
    outputs: float
    """The most that it gives."""
    since: int
    """The oldest opset in which the op meant the same."""


TRANSLATIONS: dict[str, Translation] = {}


def translates(*names: str, outputs: float = 1, since: int = 7) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        TRANSLATIONS.update(dict.fromkeys(names, Translation(function, outputs, since)))
        return function

    return register


_adapter = functools.cache(TypeAdapter)
_signature = functools.cache(inspect.signature)


def missing_support(
    function: Callable[..., Any], are_constant: list[bool], attributes: Mapping[str, Any]
) -> Iterator[str]:
    """What a translation lacks for a node. `are_constant` has an entry for each input."""
    signature = _signature(function)
    parameters, known = signature.parameters, {}
    for name, value in attributes.items():
        if name not in parameters:
            yield f"attribute {brief(name)}"
            continue
        known[name] = value
        if parameters[name].kind is inspect.Parameter.KEYWORD_ONLY:
            try:
                _adapter(parameters[name].annotation).validate_python(value, strict=True)
            except ValidationError:
                yield f"{name}={brief(value)}"
    try:
        bound = signature.bind(None, *are_constant, **known)
    except TypeError as error:
        yield f"these inputs and attributes ({error})"
        return
    for name, is_constant in bound.arguments.items():
        if parameters[name].annotation is Fixed and not is_constant:
            yield f"{name} that is not a constant"
