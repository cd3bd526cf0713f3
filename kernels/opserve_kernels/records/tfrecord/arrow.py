"""Scanned columns as Arrow record batches, built from their buffers."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from itertools import chain, islice
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from opserve_kernels.records.examples.cells import BYTES_LIST, FLOAT_LIST, INT64_LIST, NO_KIND
from opserve_kernels.records.examples.keys import Key
from opserve_kernels.records.examples.scan import Cells, Column, Columns, row_splits
from opserve_schema import budget
from opserve_schema.errors import InvalidArgument
from opserve_schema.tensors.dtypes import Array

_TYPES = {
    NO_KIND: pa.null(),
    BYTES_LIST: pa.binary(),
    FLOAT_LIST: pa.float32(),
    INT64_LIST: pa.int64(),
}
_STRUCT = "feature_lists"
_ROW_GROUP_BYTES = 1 << 25
_PARQUET_COPIES = 3  # measured: encoded, as a page, and compressed
# Parquet takes a row of a column whole, and gives up on a dictionary only between rows.
_ROW_BYTES_PER_VALUE = {False: 8, True: 160}  # measured: without a dictionary, and with one
_LONG_ROW = 1 << 18
_NUMBER_LISTS = (pa.list_(pa.float32()), pa.list_(pa.int64()))


def write_table(
    batches: Iterator[Columns], kinds: dict[Key, int], sink: IO[bytes], parquet: bool
) -> None:
    """Writes a column for each key of `kinds`, and feature lists in one struct column."""
    fields = [(key.name, pa.list_(_TYPES[kind])) for key, kind in kinds.items() if not key.in_list]
    lists = [(k.name, pa.list_(pa.list_(_TYPES[kind]))) for k, kind in kinds.items() if k.in_list]
    if lists and Key(_STRUCT) in kinds:
        raise InvalidArgument(
            f"the feature {_STRUCT!r} has the name of the feature lists' column; leave one out",
            "features",
        )
    schema = pa.schema(fields + ([(_STRUCT, pa.struct(lists))] if lists else []))
    first = list(islice(batches, 1))
    dictionary = all(_longest_row(columns) < _LONG_ROW for columns in first)
    batches = chain(iter(first), batches)
    del first  # so that it is freed in its turn
    with (
        _parquet_writer(sink, schema, dictionary) if parquet else pa.ipc.new_stream(sink, schema)
    ) as writer:
        held, held_bytes = [], 0
        for columns in batches:
            held.append(batch := _record_batch(columns, kinds, schema))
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
    numbers = [f"{field.name}.list.element" for field in schema if field.type in _NUMBER_LISTS]
    sink.flush()
    # A Python file would take a copy of each page, under the GIL.
    with (
        pa.OSFile(os.dup(sink.fileno()), "wb") if sink.seekable() else nullcontext(sink) as file,
        pq.ParquetWriter(
            file, schema, write_statistics=numbers, use_dictionary=dictionary
        ) as writer,
    ):
        yield writer


def _record_batch(columns: Columns, kinds: dict[Key, int], schema: Any) -> Any:
    arrays: tuple[list[Any], ...] = ([], [])
    for key, kind in kinds.items():
        arrays[key.in_list].append(_list_array(columns, columns[key], kind))
    if arrays[True]:
        arrays[False].append(pa.StructArray.from_arrays(arrays[True], type=schema[-1].type))
    return pa.RecordBatch.from_arrays(arrays[False], schema=schema)


def _list_array(columns: Columns, column: Column, kind: int) -> Any:
    cells, values = column.cells, _values(column, kind)
    if column.lists is None:
        return _per_record(columns, cells, cells.kinds != NO_KIND, values)
    steps = _lists(cells.counts, cells.kinds != NO_KIND, values)
    return _per_record(columns, column.lists, np.ones(len(column.lists.counts), bool), steps)


def _per_record(columns: Columns, cells: Cells, valid: Array, items: Any) -> Any:
    if len(valid) == columns.size:
        return _lists(cells.counts, valid, items)
    spread = np.zeros(columns.size, bool)
    spread[cells.records] = valid
    return _lists(columns.per_record(cells), spread, items)


def _lists(counts: Array, valid: Array, items: Any) -> Any:
    bitmap = None if valid.all() else pa.py_buffer(np.packbits(valid, bitorder="little"))
    buffers = [bitmap, _offsets(counts)]
    return pa.Array.from_buffers(pa.list_(items.type), len(counts), buffers, children=[items])


def _values(column: Column, kind: int) -> Any:
    if kind == NO_KIND:
        return pa.nulls(0)
    values = column.by_kind[kind]
    parts = (
        [_offsets(values.sizes), pa.py_buffer(values.packed())]
        if kind == BYTES_LIST
        else [pa.py_buffer(values)]
    )
    return pa.Array.from_buffers(_TYPES[kind], len(values), [None, *parts])


def _offsets(counts: Array) -> Any:
    budget.spend(memory=4 * len(counts))
    return pa.py_buffer(row_splits(counts).astype(np.int32))
