"""CSV files. pyarrow splits them into text, and the text of a whole column decides its type."""

import csv
import re
import warnings
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from opserve_kernels.records.examples.keys import Key
from opserve_kernels.records.tables.csv_values import Tally, column_of, is_number, trimmed
from opserve_kernels.records.tables.fitting import placing
from opserve_kernels.records.tables.table import CHUNK_BYTES, ENCODINGS, Chunk, Table
from opserve_kernels.records.tables.to_arrow import cast_or_blame
from opserve_kernels.records.tables.types import ColumnType, Types
from opserve_schema.errors import DataLoss, InvalidArgument, brief

_DELIMITERS = ",;\t|"


class _Header(NamedTuple):
    names: list[str]
    delimiter: str
    lines_before: int
    is_padded: bool
    """Spaces around the names are layout, and so are those around the text below them."""


class _Rows(NamedTuple):
    size: int
    texts: dict[str, Any]
    name: Callable[[int], str]


class CsvTable(Table):
    def types(self) -> Types:
        tallies: dict[str, Tally] = {}
        self.rows = 0
        for rows in self._rows():
            self.rows += rows.size
            for name, texts in rows.texts.items():
                tally = tallies.setdefault(name, Tally(Key(name), self.reading.decimal_point))
                tally.add(texts, rows.name)
        for doubt in filter(None, (tally.doubt() for tally in tallies.values())):
            warnings.warn(doubt, stacklevel=2)
        return {tally.key: tally.type() for tally in tallies.values()}

    def settled(self, mine: ColumnType, others: ColumnType) -> ColumnType | None:
        return mine.joined(others) or ColumnType("string", 1)

    def chunks(self, types: Types) -> Iterator[Chunk]:
        for rows in self._rows():
            chunk = Chunk(rows.size, [], rows.name)
            for name, texts in rows.texts.items():
                if wanted := types.get(key := Key(name)):
                    with placing(rows.name, key, "column"):
                        chunk.columns.append(column_of(key, texts, wanted, self.reading))
            yield chunk

    def _rows(self) -> Iterator[_Rows]:
        """Without the header and blank rows. They are numbered as a spreadsheet shows them."""
        file = self.plain_file().on_disk()
        with self._decoding():
            header = self._header(Path(file.path))
            skipped: list[int] = []
            done = 0
            for batch in self._batches(file.path, header, skipped):
                places = np.arange(done, done + len(batch))
                yield self._filled_rows(batch, header, places, skipped)
                done += len(batch)
                self.advance(min(CHUNK_BYTES, file.size or 0), file.size)

    def _filled_rows(self, batch: Any, header: _Header, places: Any, skipped: list[int]) -> _Rows:
        def name(row: Any) -> str:
            place = int(places[row])
            return (
                f"{self.prefix}row {header.lines_before + place + bisect_right(skipped, place) + 1}"
            )

        columns, is_filled, is_header = [], np.zeros(len(batch), bool), np.ones(len(batch), bool)
        for title, values in zip(header.names, batch.columns, strict=True):
            with placing(name, Key(title), "column"):
                texts = cast_or_blame(
                    values,
                    lambda part: part.cast(pa.string()),
                    lambda value: f"is not UTF-8; {ENCODINGS}",
                )
            bare = trimmed(texts, header.is_padded)
            columns.append(bare if header.is_padded else texts)
            has_value = np.asarray(pc.not_equal(bare, "")) & (places > 0)
            if not title and has_value.any():
                raise InvalidArgument(
                    f"{name(has_value.argmax())} has a value in column {len(columns)}, which has "
                    "no name; the first row must name every column, so leave out any title or index"
                )
            is_filled |= has_value
            is_header &= np.asarray(pc.equal(pc.utf8_ltrim(bare, "\ufeff"), title))
        if len(columns) > 1 and (is_header := is_header & is_filled).any():
            raise InvalidArgument(
                f"{name(is_header.argmax())} repeats the header; give each file apart"
            )
        places = places[is_filled]
        named = zip(header.names, columns, strict=True)
        texts = {
            title: each.filter(is_filled) for title, each in named if title and self.wants(title)
        }
        return _Rows(len(places), texts, name)

    def _batches(self, path: str, header: _Header, skipped: list[int]) -> Iterator[Any]:
        """`skipped` gets, for each blank row that Arrow drops, the number of rows before it."""
        wrong: list[Any] = []

        def on_other_width(row: Any) -> str:
            if row.text.strip(f" \t\r\n{header.delimiter}"):
                wrong.append(row)
                return "error"
            skipped.append(row.number - 1 - header.lines_before - len(skipped))
            return "skip"

        names = list(map(str, range(len(header.names))))
        try:
            with pyarrow.csv.open_csv(
                pa.OSFile(path),
                pyarrow.csv.ReadOptions(
                    use_threads=False, block_size=CHUNK_BYTES, skip_rows=header.lines_before,
                    column_names=names, encoding=self.reading.encoding or "utf8",
                ),
                pyarrow.csv.ParseOptions(
                    delimiter=header.delimiter, newlines_in_values=True, ignore_empty_lines=False,
                    invalid_row_handler=on_other_width,
                ),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.binary())),
            ) as reader:  # fmt: skip
                batch = None
                for batch in reader:
                    yield batch
                self._check_last_quote(path, batch)
        except pa.ArrowInvalid as error:
            if wrong:
                raise InvalidArgument(
                    f"{self.prefix}row {wrong[0].number} has {wrong[0].actual_columns} values, and "
                    f"the header {brief(header.delimiter.join(header.names))} has {len(names)}; "
                    f"look for a title above it, or a quote missing in {brief(wrong[0].text)}"
                ) from None
            long = f"a quote is never closed, or a row passes {CHUNK_BYTES >> 20} MiB"
            raise DataLoss(f"{self.prefix}{long if 'straddl' in str(error) else error}") from None

    def _check_last_quote(self, path: str, batch: Any) -> None:
        """Arrow takes a quote that is never closed to hold the rest of the file."""
        last = batch.columns[-1][-1].as_py() if batch else b""
        if self.reading.encoding or not re.search(b"[\r\n]", last):
            return
        with Path(path).open("rb") as file:
            file.seek(-len(unclosed := b'"' + last.replace(b'"', b'""')), 2)
            if file.read() == unclosed:
                raise DataLoss(f"{self.prefix}the quote before {brief(last)} is never closed")

    @contextmanager
    def _decoding(self) -> Iterator[None]:
        try:
            yield
        except UnicodeError:
            raise self.wrong_encoding() from None
        except csv.Error as error:
            raise DataLoss(f"{self.prefix}the header is not CSV: {error}") from None

    def _header(self, path: Path) -> _Header:
        delimiter = self.reading.delimiter
        with path.open(encoding=self.reading.encoding or "utf-8", newline="") as lines:
            for before, line in enumerate(lines):
                line = line.removeprefix("\ufeff")
                if stated := re.fullmatch(r'"?sep=(.)"?\s*', line):  # Excel's way to say it
                    delimiter = delimiter or stated[1]
                elif line.strip(f" \r\n{_DELIMITERS}"):
                    delimiter = delimiter or self._delimiter_of(line)
                    given = next(csv.reader(chain([line], lines), delimiter=delimiter))
                    is_padded = any(name.strip() and name != name.strip() for name in given)
                    names = trimmed(pa.array(given), is_padded).to_pylist()
                    self._check_names(names)
                    return _Header(names, delimiter, before, is_padded)
        raise InvalidArgument(f"{self.prefix}is empty, and a CSV file needs a header")

    def _delimiter_of(self, header: str) -> str:
        unquoted = re.sub(r'"[^"]*"', "", header)
        (mark, most), (other, fewer) = Counter(
            {each: unquoted.count(each) for each in _DELIMITERS}
        ).most_common(2)
        if most == fewer > 0:
            raise InvalidArgument(
                f"{self.prefix}the header has {mark!r} and {other!r}; choose with --delimiter"
            )
        return mark

    def _check_names(self, names: list[str]) -> None:
        if "\0" in names[0]:
            raise UnicodeError
        for name, times in Counter(filter(None, names)).items():
            if times > 1:
                raise InvalidArgument(f"{self.prefix}two columns are named {brief(name)}")
        if any("." in name for name in names) and all(map(is_number, names)):
            raise InvalidArgument(
                f"{self.prefix}the first row is numbers, and must name the columns"
            )
