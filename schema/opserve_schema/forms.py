"""The JSON forms of tensors and errors, as OpenAPI shows them. `tensor.py` does the reading."""

from typing import Annotated, Any, Literal, NotRequired

from pydantic import ConfigDict, Field, NonNegativeInt, WithJsonSchema, with_config
from typing_extensions import TypeAliasType, TypedDict

from opserve_schema import dtypes, errors

_CLOSED = ConfigDict(extra="forbid")

DTypeName = TypeAliasType(
    "DTypeName", Annotated[str, WithJsonSchema({"type": "string", "enum": list(dtypes.BY_NAME)})]
)


@with_config(_CLOSED)
class Base64(TypedDict):
    """Bytes that are not valid UTF-8."""

    b64: str


Data = TypeAliasType("Data", float | bool | str | Base64 | list[Any])


@with_config(_CLOSED)
class TensorObject(TypedDict):
    """Values come as `data`, as `b64`, as `offset` and `size` in a binary body, or by `sha256`."""

    dtype: DTypeName
    shape: NotRequired[list[NonNegativeInt]]
    data: NotRequired[Data]
    b64: NotRequired[str]
    offset: NotRequired[NonNegativeInt]
    size: NotRequired[NonNegativeInt]
    sha256: NotRequired[Annotated[str, Field(pattern="^[0-9a-f]{64}$")]]


Reference = TypedDict("Reference", {"from": str})
TensorForm = TypeAliasType("TensorForm", TensorObject | Data | Reference)
PaddingName = Literal["SAME", "VALID", "EXPLICIT"]


class Error(TypedDict):
    """Every failure. `missing` lists the digests behind a `not_cached`."""

    error: str
    code: Annotated[str, WithJsonSchema({"type": "string", "enum": list(errors.BY_CODE)})]
    field: NotRequired[str]
    missing: NotRequired[list[str]]
