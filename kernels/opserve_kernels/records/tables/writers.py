"""Writes scanned columns as Parquet, or in one of Arrow's two formats."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from itertools import chain, islice
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from opserve_kernels.records.examples.scan import Columns, row_splits
from opserve_kernels.records.tables.to_arrow import Layout
from opserve_schema import budget

_ROW_GROUP_BYTES = 1 << 25
_PARQUET_COPIES = 3  # measured: encoded, as a page, and compressed
# Parquet takes a row of a column whole, and gives up on a dictionary only between rows.
_ROW_BYTES_PER_VALUE = {False: 8, True: 160}  # measured: without a dictionary, and with one
_LONG_ROW = 1 << 18
_NUMBERS = (pa.float32(), pa.float64(), pa.int64())


def write_table(batches: Iterator[Columns], layout: Layout, sink: IO[bytes], format: str) -> None:
    parquet, first = format == "parquet", list(islice(batches, 1))
    dictionary = all(_longest_row(columns) < _LONG_ROW for columns in first)
    batches = chain(iter(first), batches)
    del first  # so that it is freed in its turn
    new_ipc = pa.ipc.new_file if format == "feather" else pa.ipc.new_stream
    with (
        _parquet_writer(sink, layout.schema, dictionary)
        if parquet
        else new_ipc(sink, layout.schema)
    ) as writer:
        held, held_bytes = [], 0
        for columns in batches:
            held.append(batch := layout.batch(columns))
            held_bytes += batch.get_total_buffer_size()
            del batch
            if parquet:
                budget.spend(memory=_ROW_BYTES_PER_VALUE[dictionary] * _longest_row(columns))
            if not parquet or held_bytes >= _ROW_GROUP_BYTES:
                budget.spend(memory=parquet * _PARQUET_COPIES * held_bytes)
                writer.write_table(pa.Table.from_batches(held))
                held, held_bytes = [], 0
        if held:
            writer.write_table(pa.Table.from_batches(held))


def _longest_row(columns: Columns) -> int:
    """The most values that one record has under one key."""
    longest = 0
    for column in columns:
        counts = column.cells.counts
        if column.lists is not None:
            counts = np.diff(row_splits(counts)[row_splits(column.lists.counts)])
        longest = max(longest, int(counts.max(initial=0)))
    return longest


@contextmanager
def _parquet_writer(sink: IO[bytes], schema: Any, dictionary: bool) -> Iterator[Any]:
    # The least and greatest bytes value would be copied three times more.
    numbers = [field.name for field in schema if field.type in _NUMBERS]
    lists = list(map(pa.list_, _NUMBERS))
    numbers += [f"{field.name}.list.element" for field in schema if field.type in lists]
    sink.flush()
    # A Python file would take a copy of each page, under the GIL.
    with (
        pa.OSFile(os.dup(sink.fileno()), "wb") if sink.seekable() else nullcontext(sink) as file,
        pq.ParquetWriter(
            file, schema, write_statistics=numbers, use_dictionary=dictionary
        ) as writer,
    ):
        yield writer
