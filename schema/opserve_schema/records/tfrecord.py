"""The options and reports of the operations on TFRecord files."""

import os
import warnings
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import BeforeValidator, Field, PlainValidator

from opserve_schema.errors import InvalidArgument
from opserve_schema.model import Flag, field, model, reader
from opserve_schema.ops.examples import Spec
from opserve_schema.tensors import forms
from opserve_schema.tensors.tensor import as_whole
from opserve_schema.tensors.values import read_bytes

PathLike: TypeAlias = str | os.PathLike[str]
Format: TypeAlias = Literal["jsonl", "arrow", "parquet", "records"]
Compression: TypeAlias = Literal["none", "gzip", "zlib"]
FoundCompression: TypeAlias = Literal[Compression, "deflate", "snappy"]
RECORDS_HEADER = "Opserve-Records"
DAMAGE_HEADER = "Opserve-Damage"
DROPPED_HEADER = "Opserve-Dropped-Bytes"

_FORMATS: dict[str, Format] = {
    ".jsonl": "jsonl", ".ndjson": "jsonl", ".arrow": "arrow", ".arrows": "arrow",
    ".parquet": "parquet", ".records": "records",
}  # fmt: skip
COMPRESSION_BY_SUFFIX: dict[str, Compression] = {
    ".gz": "gzip", ".gzip": "gzip", ".zz": "zlib", ".zlib": "zlib",
}  # fmt: skip
WINDOW_BITS = {"gzip": 16 + zlib.MAX_WBITS, "zlib": zlib.MAX_WBITS, "deflate": -zlib.MAX_WBITS}
_Count = Annotated[int, Field(strict=True, ge=0), BeforeValidator(as_whole)]
# `?int64=string` turns integers that JavaScript would round into strings.
_Number = Annotated[int | float, reader(lambda number: number, float | str)]


@model
class ConvertOptions:
    format: Format = field("`records` is a line of base64 for each record.", default="jsonl")
    features: Sequence[str] | None = field("The keys to keep; all by default.", default=None)
    offset: _Count = field("Records to skip.", default=0)
    limit: _Count | None = field("The most records to write.", default=None)
    salvage: Flag = field("Keep the records before any damage.", default=False)

    def __post_init__(self) -> None:
        if self.format == "records" and self.features is not None:
            raise InvalidArgument(
                "cannot go with format records, which copies them whole", "features"
            )


@dataclass(frozen=True)
class Conversion:
    """The records that were written, the bytes that salvage left out, and where and why it did."""

    records: int
    dropped_bytes: int
    damage: list[str]


@dataclass(frozen=True)
class Histogram:
    """`counts[i]` values lie from `edges[i]` up to, but not including, `edges[i + 1]`."""

    edges: list[_Number]
    counts: list[int]


@dataclass(frozen=True)
class TopValue:
    value: Annotated[bytes, reader(read_bytes, str | forms.Base64)]
    count: int


@dataclass(frozen=True)
class FeatureStats:
    """Lengths count values: per record, or per step of a feature list.

    `min`, `max`, `mean` and the histogram cover finite values. Counts in `top` are lower bounds.
    """

    dtype: forms.KindName | None
    present: int
    min_length: int
    max_length: int
    min_steps: int | None = None
    max_steps: int | None = None
    min: _Number | None = None
    max: _Number | None = None
    mean: float | None = None
    non_finite: int | None = None
    histogram: Histogram | None = None
    min_bytes: int | None = None
    max_bytes: int | None = None
    top: list[TopValue] | None = None


_SPEC_FORM: Any = dict[str, dict[str, forms.FeatureSpec]]


@dataclass(frozen=True)
class Report:
    """What is in a data set. `spec` parses every record, and `skipped` names the keys it lacks."""

    records: int
    compression: Literal[FoundCompression, "mixed"]
    kind: Literal["example", "sequence_example", "other"]
    features: dict[str, FeatureStats]
    feature_lists: dict[str, FeatureStats]
    spec: Annotated[Spec, PlainValidator(Spec, json_schema_input_type=_SPEC_FORM)]
    skipped: list[str]
    dropped_bytes: int
    notes: list[str]


def format_for(output: PathLike, format: Format | None) -> Format:
    """The format that was asked for, or else the one that the output's suffix names."""
    name = Path(os.fspath(output).lower())
    chosen = format or _FORMATS.get(name.suffix)
    if name.suffix in COMPRESSION_BY_SUFFIX:
        chosen = chosen or _FORMATS.get(Path(name.stem).suffix)
    if chosen is None:
        raise InvalidArgument(
            f"is required, as {os.fspath(output)!r} ends in none of {', '.join(_FORMATS)}", "format"
        )
    return chosen


def warn_of_salvage(damage: Sequence[str]) -> None:
    for place in damage:
        warnings.warn(f"salvage stopped at {place}", stacklevel=3)
