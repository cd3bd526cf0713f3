"""Tables as records. Each column gets one type for all the files, before any row is encoded."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from opserve_kernels.records.examples.cells import FLOAT_LIST, INT64_LIST, NO_KIND
from opserve_kernels.records.examples.keys import Key
from opserve_kernels.records.examples.scan import Column, Records
from opserve_kernels.records.files.file import File
from opserve_kernels.records.tables.encoder import encode_columns
from opserve_kernels.records.tables.fitting import Misfit, fitted, placing, record_of
from opserve_kernels.records.tables.types import ColumnType, Types, as_stored
from opserve_kernels.records.tfrecord.compression import (
    BrokenStream,
    inflated,
)
from opserve_kernels.records.tfrecord.read import Progress, RecordFiles
from opserve_schema.errors import DataLoss, InvalidArgument, brief, did_you_mean, not_one_of
from opserve_schema.records.tfrecord import COMPRESSION_BY_SUFFIX

CHUNK_BYTES = 1 << 21
ENCODINGS = "name its encoding, as in --encoding cp1252 or --encoding utf-16"


@dataclass(frozen=True)
class Reading:
    """What the caller said of the tables."""

    schema: Types | None = None
    features: Sequence[str] | None = None
    delimiter: str | None = None
    decimal_point: str | None = None
    encoding: str | None = None
    progress: Progress = lambda size: None

    def __post_init__(self) -> None:
        if self.delimiter is not None and not (
            len(self.delimiter) == 1 and self.delimiter.isascii()
        ):
            raise InvalidArgument(
                f"must be one character, got {brief(self.delimiter)}", "delimiter"
            )
        if self.decimal_point not in (None, ".", ","):
            raise not_one_of(self.decimal_point, ".,", "decimal_point")
        try:
            "".encode(self.encoding or "utf-8")
        except LookupError:
            raise InvalidArgument(f"{brief(self.encoding)} is not known", "encoding") from None


class Chunk(NamedTuple):
    size: int
    columns: list[Column]
    name: Callable[[int], str]
    """How a message calls the row at an index."""


class Table:
    """One file. There is a subclass for each format."""

    rows: int | None = None
    """Known once `types` has run."""

    def __init__(self, file: File, reading: Reading) -> None:
        self.file, self.reading = file, reading
        self.prefix = f"{file}: " if file.name else ""
        self.skipped_keys: set[str] = set()

    def wants(self, name: str) -> bool:
        schema, features = self.reading.schema, self.reading.features
        is_wanted = features is None or name in features
        if schema:
            is_wanted = Key(name) in schema or Key(name, True) in schema
        if not is_wanted:
            self.skipped_keys.add(name)
        return is_wanted

    def plain_file(self) -> File:
        """The file, or a temporary copy of what it inflates to."""
        with self.file.open() as file:
            # Parquet compresses inside the file, whatever its name.
            start, named = file.read(2), COMPRESSION_BY_SUFFIX.get(self.file.suffix)
            compression = "gzip" if start == b"\x1f\x8b" else named if named == "zlib" else None
            if not compression or start == b"PA":
                return self.file
            file.seek(0)
            try:
                return self.file.holding(inflated(file.read, compression))
            except BrokenStream as error:
                raise DataLoss(f"{self.prefix}{error}") from None

    def wrong_encoding(self) -> InvalidArgument:
        return InvalidArgument(
            f"{self.prefix}is not {self.reading.encoding or 'UTF-8'}; {ENCODINGS}"
        )

    def advance(self, done: int, total: int | None) -> None:
        """Reports progress, in whatever unit the two share."""
        self.reading.progress((self.file.size or 0) * done // (total or 1))

    def types(self) -> Types:
        """Of the columns that are wanted, by this file's values alone."""
        raise NotImplementedError

    def chunks(self, types: Types) -> Iterator[Chunk | Records]:
        raise NotImplementedError

    def settled(self, mine: ColumnType, others: ColumnType) -> ColumnType | None:
        """A column's type for all files, if there is one."""
        return mine.joined(others)


class TableFiles(RecordFiles):
    def __init__(self, tables: Sequence[Table], reading: Reading) -> None:
        super().__init__((table.file for table in tables), progress=reading.progress)
        self._tables, self._reading = tables, reading
        self._types: Types | None = None
        self._absent = set(reading.schema or ())

    def make_rereadable(self) -> None:
        """They are so already."""

    def types(self) -> Types:
        if self._types is None:
            self._types = as_stored(self._reading.schema or self._survey())
        return self._types

    def _survey(self) -> Types:
        types: Types = {}
        for table in self._tables:
            for key, found in table.types().items():
                known = types.get(key, found)
                if not (settled := table.settled(found, known)):
                    raise InvalidArgument(
                        f"{table.prefix}column {brief(key.name)} is {found.dtype}, but "
                        f"{known.dtype} in an earlier file; leave it out with features"
                    )
                types[key] = settled
        return types

    def count(self) -> int:
        self.types()
        return sum(
            sum(map(len, self._blocks(table, {}))) if table.rows is None else table.rows
            for table in self._tables
        )

    def __iter__(self) -> Iterator[Records]:
        blanks: dict[Key, _Blanks] = {}
        for table in self._tables:
            yield from self._blocks(table, blanks)
            self.skipped_keys |= table.skipped_keys
        for key in sorted(self._absent):
            hint = did_you_mean(key.name, sorted(self.skipped_keys))
            warnings.warn(f"no table has the schema's column {brief(key.name)}{hint}", stacklevel=2)
        self._absent.clear()
        for key, found in blanks.items():
            found.check(key)

    def _blocks(self, table: Table, blanks: dict[Key, "_Blanks"]) -> Iterator[Records]:
        for chunk in table.chunks(types := self.types()):
            if isinstance(chunk, Records):
                self._absent.clear()
                yield chunk
                continue
            columns = []
            for column in chunk.columns:
                self._absent.discard(column.key)
                if (wanted := types[column.key]).kind == NO_KIND and not column.key.in_list:
                    continue
                if wanted.kind == FLOAT_LIST and not self._reading.schema:
                    blanks.setdefault(column.key, _Blanks()).add(column, chunk)
                with placing(chunk.name, column.key, "column"):
                    columns.append(fitted(_without_nans(column, wanted), wanted))
            yield Records(encode_columns(chunk.size, columns), chunk.name)


def _without_nans(column: Column, wanted: ColumnType) -> Column:
    """Among integers, a lone NaN is how pandas writes a blank."""
    cells = column.cells
    if wanted.kind != INT64_LIST or column.lists or FLOAT_LIST not in column.by_kind:
        return column
    floats, are_floats = column.by_kind[FLOAT_LIST], cells.kinds == FLOAT_LIST
    if (cells.counts[are_floats] != 1).any():
        return column
    kept = np.ones(len(are_floats), bool)
    kept[are_floats] = numbers = ~np.isnan(floats)
    by_kind = column.by_kind | {FLOAT_LIST: floats[numbers]}
    return Column(column.key, cells.where(kept), None, by_kind)


class _Blanks:
    """Notices integers that pandas made floats of, to have blanks. float32 may change them."""

    def __init__(self) -> None:
        self._are_whole, self._has_blank, self._changed = True, False, ("", 0.0)

    def add(self, column: Column, chunk: Chunk) -> None:
        self._has_blank |= len((column.lists or column.cells).records) < chunk.size
        if not self._are_whole or (values := column.by_kind.get(FLOAT_LIST)) is None:
            return
        blank = np.isnan(values)
        self._has_blank |= bool(blank.any())
        self._are_whole = bool((blank | (values == np.rint(values)) & (abs(values) <= 2**63)).all())
        if self._are_whole and not self._changed[0]:
            for at in np.flatnonzero(~blank & (values.astype(np.float32) != values))[:1]:
                self._changed = chunk.name(record_of(column, FLOAT_LIST, at)), values[at]

    def check(self, key: Key) -> None:
        place, value = self._changed
        if self._are_whole and self._has_blank and place:
            with placing(lambda row: place, key, "column"):
                raise Misfit(
                    0,
                    f"{value:.0f} would become {np.float32(value):.0f} in float32; in a schema, "
                    "say int64 to keep these whole numbers, or float32 to round them",
                )
