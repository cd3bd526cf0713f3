"""Data sets to JSONL, Arrow, Parquet or lines of base64."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import IO

from opserve_kernels.examples.cells import NO_KIND
from opserve_kernels.examples.decode import to_rows
from opserve_kernels.examples.keys import Key, KeyTable
from opserve_kernels.examples.scan import KIND_NAMES, Columns, Records
from opserve_kernels.tfrecord.read import DataSet, Files, Progress
from opserve_schema import budget
from opserve_schema.dtypes import to_base64
from opserve_schema.errors import InvalidArgument, brief, did_you_mean
from opserve_schema.rows import print_rows
from opserve_schema.tfrecord import (
    Conversion,
    ConvertOptions,
    Format,
    PathLike,
    finished_file,
    format_for,
)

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
    with finished_file(output, inputs=paths) as sink:
        return converter.write(sink)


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
        self._count = 0

    def write(self, sink: IO[bytes]) -> Conversion:
        if self._options.format in ("arrow", "parquet"):
            self._write_table(sink)
        else:
            for lines in self._lines():
                sink.write(b"\n".join([*lines, b""]))
        return Conversion(self._count, self.data_set.dropped_bytes, self.data_set.damage)

    def _blocks(self) -> Iterator[Records]:
        skip, limit, self._count = self._options.offset, self._options.limit, 0
        for block in self.data_set:
            chosen = block[skip : None if limit is None else skip + limit - self._count]
            skip, self._count = max(skip - len(block), 0), self._count + len(chosen)
            rows = max(_MOST_CELLS // max(len(self._table.keys), 64), 1)
            for first in range(0, len(chosen), rows):
                with budget.scratch():
                    yield chosen[first : first + rows]
            if self._count == limit and not self._checks_all:
                return

    def _lines(self) -> Iterator[list[bytes]]:
        for block in self._blocks():
            if self._options.format == "records":
                yield [to_base64(record).encode() for record in block.spans.objects()]
                continue
            columns = Columns(block, self._table)
            self._kinds |= {column.key: NO_KIND for column in columns}
            yield print_rows(to_rows(columns), self._int64_as_string)
        self._check_names()

    def _write_table(self, sink: IO[bytes]) -> None:
        """Takes the schema from the first block, and starts over if a later one adds to it."""
        from opserve_kernels.tfrecord.arrow import write_table  # pyarrow is slow to import

        parquet = self._options.format == "parquet"
        batches = (Columns(block, self._table) for block in self._blocks())
        if sink.seekable():
            first = list(islice(batches, 1))
            for columns in first:
                self._learn_kinds(columns)
            with suppress(_KindsChanged):
                write_table(self._unchanged(chain(first, batches)), self._schema(), sink, parquet)
                return self._check_names()
            sink.seek(0)
            sink.truncate()
        if not self.data_set.rereadable:
            raise InvalidArgument("these records need two passes, so they cannot come from a pipe")
        for columns in batches:
            self._learn_kinds(columns)
        self._check_names()
        batches = (Columns(block, self._table) for block in self._blocks())
        return write_table(batches, self._schema(), sink, parquet)

    def _unchanged(self, batches: Iterable[Columns]) -> Iterator[Columns]:
        for columns in batches:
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
        order = sorted(self._kinds) if self._table.is_open else self._table.keys
        return {key: self._kinds[key] for key in order if key in self._kinds}

    def _check_names(self) -> None:
        """Refuses a name that no record has. In a part of a file, that may be chance."""
        options, seen = self._options, {key.name for key in self._kinds}
        missing = [name for name in options.features or () if name not in seen]
        if missing and self._count and not options.offset and self._count != options.limit:
            table = KeyTable(is_open=True)
            for block in islice(self.data_set, self.data_set.rereadable):
                Columns(block, table)
            hint = did_you_mean(missing[0], [key.name for key in table.keys])
            raise InvalidArgument(f"no record has the key {brief(missing[0])}{hint}", "features")
