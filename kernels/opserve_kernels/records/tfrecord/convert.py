"""Data sets to JSONL, Arrow, Parquet or lines of base64."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import IO

from opserve_host.outputs import compression_for, finished_file
from opserve_kernels.codegen.jit import no_fork
from opserve_kernels.records.examples.cells import NO_KIND
from opserve_kernels.records.examples.decode import to_rows
from opserve_kernels.records.examples.keys import Key, KeyTable
from opserve_kernels.records.examples.scan import KIND_NAMES, Columns, Records
from opserve_kernels.records.tfrecord.read import DataSet, Files, Progress
from opserve_schema import budget
from opserve_schema.errors import DataLoss, InvalidArgument, brief, did_you_mean
from opserve_schema.records.rows import print_rows
from opserve_schema.records.tfrecord import (
    Conversion,
    ConvertOptions,
    Format,
    PathLike,
    format_for,
)
from opserve_schema.tensors.dtypes import to_base64
from opserve_schema.tensors.json_writer import PIECE_BYTES

_HINT_RECORDS = 100
_MOST_CELLS = 1 << 22  # rows × columns of one Arrow batch, which stores nulls too


def convert_tfrecord(
    files: Files,
    output: PathLike,
    *,
    format: Format | None = None,
    features: Sequence[str] | None = None,
    offset: int = 0,
    limit: int | None = None,
    salvage: bool = False,
    progress: Progress | None = None,
) -> Conversion:
    """Writes `output`, in the format that its suffix names. It appears only on success."""
    options = ConvertOptions(format_for(output, format), features, offset, limit, salvage)
    converter = Converter(files, options, progress=progress)
    paths = [source for source in converter.data_set.files if isinstance(source, Path)]
    with finished_file(output, compression_for(output, options.format), paths) as sink:
        return converter.write(sink)


def _can_start_over(sink: IO[bytes]) -> bool:
    with suppress(OSError):  # it has no descriptor
        if os.fstat(sink.fileno()).st_size:  # as after a shell's >>
            return False
    return sink.seekable()


class _KindsChanged(Exception):
    """A later record has a column that the schema lacks."""


class Converter:
    """With `checks_all`, the records after `limit` are still read, to find any damage."""

    def __init__(
        self,
        files: Files,
        options: ConvertOptions,
        int64_as_string: bool = False,
        checks_all: bool = True,
        progress: Progress | None = None,
    ) -> None:
        self.data_set = DataSet(files, options.salvage, progress)
        self._options, self._int64_as_string, self._checks_all = (
            options,
            int64_as_string,
            checks_all,
        )
        names = options.features
        keys = [Key(name, in_list) for name in names or () for in_list in (False, True)]
        self._table = KeyTable(keys, is_open=names is None)
        self._kinds: dict[Key, int] = {}
        self._unseen = set(names or ())
        self._elsewhere = KeyTable(is_open=True)
        """Some of the keys that were not asked for, to suggest in place of a misspelt one."""
        self._first_kinds: dict[Key, int] = {}
        self._count = 0

    def write(self, sink: IO[bytes]) -> Conversion:
        if self._options.format in ("arrow", "parquet"):
            self._write_table(sink)
        else:
            for piece in self._lines():
                budget.spend()
                sink.write(piece)
                self.data_set.progress(0)  # one record can become gigabytes of text
        return Conversion(self._count, self.data_set.dropped_bytes, self.data_set.damage)

    def _blocks(self) -> Iterator[Records]:
        skip, limit, self._count = self._options.offset, self._options.limit, 0
        has_records = False
        for block in self.data_set:
            has_records = True
            if self._unseen:
                self._search(block)
            chosen = block[skip : None if limit is None else skip + limit - self._count]
            skip, self._count = max(skip - len(block), 0), self._count + len(chosen)
            rows = max(_MOST_CELLS // max(len(self._table.keys), 64), 1)
            for first in range(0, len(chosen), rows):
                with budget.scratch():
                    yield chosen[first : first + rows]
            if self._count == limit and not self._checks_all and not self._unseen:
                return
        if self._unseen and has_records:
            name = next(name for name in self._options.features or () if name in self._unseen)
            hint = did_you_mean(name, [key.name for key in self._elsewhere.keys])
            raise InvalidArgument(f"no record has the key {brief(name)}{hint}", "features")

    def _search(self, block: Records) -> None:
        """Looks for the names that were asked for. They may be outside the chosen records."""
        with budget.scratch(), suppress(DataLoss):  # what is converted is checked then
            for column in Columns(block, self._table):
                self._unseen.discard(column.key.name)
                self._first_kinds.setdefault(column.key, [*column.kinds(), NO_KIND][0])
            if self._unseen and not self._elsewhere.keys:
                Columns(block[:_HINT_RECORDS], self._elsewhere)

    def _columns(self, block: Records) -> Columns:
        columns = Columns(block, self._table)
        if self._table.is_open and columns.hold_only_unknown_fields():
            raise DataLoss(
                f"{block.name(0)} is another kind of protobuf, with no features; "
                "the format `records` copies it as it is"
            )
        return columns

    def _lines(self) -> Iterator[bytes]:
        for block in self._blocks():
            if self._options.format == "records":
                for record in block.spans.objects():
                    starts = range(0, len(record), PIECE_BYTES)
                    yield from (to_base64(record[at : at + PIECE_BYTES]).encode() for at in starts)
                    yield b"\n"
                continue
            rows, size = to_rows(self._columns(block)), int(block.spans.sizes.sum())
            yield from print_rows(rows, self._int64_as_string, size, b"\n")
            del rows  # before the next block is read
            yield b"\n"

    def _write_table(self, sink: IO[bytes]) -> None:
        """Takes the schema from the first block, and starts over if a later one adds to it."""
        with no_fork:  # pyarrow is slow to import, and a child would wait for it for ever
            from opserve_kernels.records.tfrecord.arrow import write_table

        parquet = self._options.format == "parquet"
        batches = map(self._columns, self._blocks())
        if _can_start_over(sink):
            first = list(islice(batches, 1))
            any(map(self._learn_kinds, first))
            schema = self._schema()
            with suppress(_KindsChanged):
                write_table(self._unchanged(first, batches), schema, sink, parquet)
                if schema == self._schema():
                    return self._check_columns()
            sink.seek(0)
            sink.truncate()
        if not self.data_set.rereadable:
            raise InvalidArgument("these records need two passes, so they cannot come from a pipe")
        for columns in batches:
            self._learn_kinds(columns)
        self._check_columns()
        return write_table(map(self._columns, self._blocks()), self._schema(), sink, parquet)

    def _unchanged(self, first: list[Columns], rest: Iterable[Columns]) -> Iterator[Columns]:
        while first:
            yield first.pop()
        for columns in rest:
            if self._learn_kinds(columns):
                raise _KindsChanged
            yield columns

    def _learn_kinds(self, columns: Columns) -> bool:
        """Notes each key's kind, and tells whether any was news."""
        news = False
        for column in columns:
            known = self._kinds.get(column.key)
            kinds = column.kinds()
            kind = self._kinds[column.key] = known or (kinds[0] if kinds else NO_KIND)
            if other := next((found for found in kinds if found != kind), None):
                record = int(column.cells.records[column.cells.kinds == other][0])
                raise InvalidArgument(
                    f"{columns.records.name(record)}, key {brief(column.key.name)}: found "
                    f"{KIND_NAMES[other]} beside {KIND_NAMES[kind]}, and a column has one type; "
                    "leave the key out with features, or convert to jsonl"
                )
            news |= kind != known
        return news

    def _schema(self) -> dict[Key, int]:
        """The keys in the order that was asked for, or else sorted."""
        kinds = self._first_kinds | {key: kind for key, kind in self._kinds.items() if kind}
        kinds = self._kinds | kinds
        order = sorted(kinds) if self._table.is_open else self._table.keys
        return {key: kinds[key] for key in order if key in kinds}

    def _check_columns(self) -> None:
        if self._count and not self._schema():
            raise InvalidArgument(
                f"the {self._count:,} records have no features, and a table without columns has "
                "no rows; convert to jsonl"
            )
