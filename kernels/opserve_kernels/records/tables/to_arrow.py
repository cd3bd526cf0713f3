"""Scanned columns as Arrow record batches, built from their buffers."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from opserve_kernels.records.examples.cells import BYTES_LIST, NO_KIND
from opserve_kernels.records.examples.keys import Key
from opserve_kernels.records.examples.scan import KIND_NAMES, Cells, Column, Columns, row_splits
from opserve_kernels.records.spans import Spans
from opserve_kernels.records.tables.fitting import Misfit, fitted, placing, record_of
from opserve_kernels.records.tables.types import ColumnType, Types
from opserve_schema import budget
from opserve_schema.errors import InvalidArgument
from opserve_schema.tensors.dtypes import BYTES, Array

LISTS_COLUMN = "feature_lists"
_ALIASES = {None: "null", "bytes": "binary"}


class Layout:
    """A column for each key, and feature lists in one struct column.

    Each cell is a list. With `flatten`, scalars and strings are used where the types allow.
    """

    def __init__(self, types: Types, flatten: bool) -> None:
        self._types, self._flatten = types, flatten
        fields: tuple[list[Any], ...] = ([], [])
        for key, stored in types.items():
            cell = self._value_type(stored)
            cell = cell if self._is_scalar(stored) else pa.list_(cell)
            fields[key.in_list].append((key.name, pa.list_(cell) if key.in_list else cell))
        if fields[True] and Key(LISTS_COLUMN) in types:
            raise InvalidArgument(
                f"the feature {LISTS_COLUMN!r} has the name of the feature lists' column; "
                "leave one out",
                "features",
            )
        if fields[True]:
            fields[False].append((LISTS_COLUMN, pa.struct(fields[True])))
        self.schema = pa.schema(fields[False])

    def _is_scalar(self, stored: ColumnType) -> bool:
        return self._flatten and stored.length == 1

    def _value_type(self, stored: ColumnType) -> Any:
        dtype = "bytes" if stored.dtype == "string" and not self._flatten else stored.dtype
        return pa.type_for_alias(_ALIASES.get(dtype, dtype))

    def batch(self, columns: Columns) -> Any:
        arrays: tuple[list[Any], ...] = ([], [])
        for key, stored in self._types.items():
            with placing(columns.records.name, key):
                arrays[key.in_list].append(
                    self._array(columns, fitted(columns[key], stored), stored)
                )
        if arrays[True]:
            lists = pa.StructArray.from_arrays(arrays[True], type=self.schema[-1].type)
            arrays[False].append(lists)
        return pa.RecordBatch.from_arrays(arrays[False], schema=self.schema)

    def _array(self, columns: Columns, column: Column, stored: ColumnType) -> Any:
        cells, values = column.cells, _values(column, self._value_type(stored))
        grouped = _scalars if self._is_scalar(stored) else _lists
        valid = cells.kinds != NO_KIND
        if column.lists is None:
            return grouped(*_per_record(columns, cells, valid), values)
        steps, present = (
            grouped(cells.counts, valid, values),
            np.ones(len(column.lists.counts), bool),
        )
        return _lists(*_per_record(columns, column.lists, present), steps)


def flat_type(column: Column, kind: int, known: ColumnType | None) -> ColumnType:
    """The narrowest type for its values, and for those that are `known`."""
    found = ColumnType(KIND_NAMES.get(kind), 1 if column.cells.counts.max(initial=0) < 2 else None)
    may_be_text = kind == BYTES_LIST and (known is None or known.dtype != "bytes")
    if may_be_text and _can_cast(_binary(column.by_kind[kind]), lambda part: part.cast("string")):
        return replace(found, dtype="string")
    return found


def _can_cast(array: Any, cast: Callable[[Any], Any]) -> bool:
    try:
        cast(array)
    except pa.ArrowInvalid:
        return False
    return True


def cast_or_blame(array: Any, cast: Callable[[Any], Any], reason: Callable[[Any], str]) -> Any:
    """Arrow does not say which value failed, so halving finds the first. `reason` is given it."""
    try:
        return cast(array)
    except pa.ArrowInvalid:
        start, stop = 0, len(array)
    while stop - start > 1:
        middle = (start + stop) // 2
        start, stop = (middle, stop) if _can_cast(array[start:middle], cast) else (start, middle)
    raise Misfit(start, reason(array[start]))


def _per_record(columns: Columns, cells: Cells, valid: Array) -> tuple[Array, Array]:
    if len(valid) == columns.size:
        return cells.counts, valid
    spread = np.zeros(columns.size, bool)
    spread[cells.records] = valid
    return columns.per_record(cells), spread


def _scalars(counts: Array, valid: Array, items: Any) -> Any:
    if len(items) == len(counts):
        return items
    budget.spend(memory=items.nbytes + 24 * len(counts))
    return items.take(pa.array(counts.cumsum() - 1, mask=counts == 0))


def _lists(counts: Array, valid: Array, items: Any) -> Any:
    bitmap = None if valid.all() else pa.py_buffer(np.packbits(valid, bitorder="little"))
    buffers = [bitmap, _offsets(counts)]
    return pa.Array.from_buffers(pa.list_(items.type), len(counts), buffers, children=[items])


def tensor_column(tensor: Array) -> Any:
    """A list for each axis after the first. Their lengths may change from batch to batch."""
    array = pa.array(tensor.reshape(-1), pa.binary() if tensor.dtype == BYTES else None)
    for axis in reversed(range(1, tensor.ndim)):
        array = lists_of(np.full(math.prod(tensor.shape[:axis]), tensor.shape[axis]), array)
    return array


def lists_of(counts: Array, items: Any) -> Any:
    return _lists(counts, np.ones(len(counts), bool), items)


def _values(column: Column, wanted: Any) -> Any:
    if not column.by_kind:
        return pa.nulls(0, wanted)
    ((kind, values),) = column.by_kind.items()
    if kind != BYTES_LIST:
        return pa.Array.from_buffers(wanted, len(values), [None, pa.py_buffer(values)])
    try:
        return cast_or_blame(_binary(values), lambda part: part.cast(wanted), lambda value: "")
    except Misfit as misfit:
        reason = "is not UTF-8; in the schema, say bytes in place of string"
        raise Misfit(record_of(column, kind, misfit.row), reason) from None


def _binary(values: Spans) -> Any:
    buffers = [None, _offsets(values.sizes), pa.py_buffer(values.packed())]
    return pa.Array.from_buffers(pa.binary(), len(values), buffers)


def _offsets(counts: Array) -> Any:
    budget.spend(memory=4 * len(counts))
    return pa.py_buffer(row_splits(counts).astype(np.int32))
