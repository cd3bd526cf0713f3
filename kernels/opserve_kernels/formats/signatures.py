"""A translation's signature says which inputs and attributes it supports.

Inputs are positional. An attribute is a keyword, whose annotation lists the values that will do.
One that later became an input keeps its name, so both spellings reach the same parameter.
"""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Any

from pydantic import TypeAdapter, ValidationError

from opserve_schema.errors import brief
from opserve_schema.tensors.tensor import Operand

Given = Any
"""An attribute, a tensor or None, according to the opset."""
Fixed = Annotated[Operand | None, "must be a constant"]
_adapter = functools.cache(TypeAdapter)
signature_of = functools.cache(inspect.signature)


def missing_support(
    function: Callable[..., Any], are_constant: list[bool], attributes: Mapping[str, Any]
) -> Iterator[str]:
    """What a translation lacks for a node. `are_constant` has an entry for each input."""
    signature = signature_of(function)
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
