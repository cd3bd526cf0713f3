"""Arrow arrays as the columns of Examples, which have no nesting and three kinds of values."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from opserve_kernels.records.examples.cells import (
    BYTES_LIST,
    FLOAT_LIST,
    INT64_LIST,
    NO_KIND,
    STEPS,
)
from opserve_kernels.records.examples.keys import Key
from opserve_kernels.records.examples.scan import Cells, Column, row_splits
from opserve_kernels.records.spans import Spans
from opserve_kernels.records.tables.fitting import Misfit, owner
from opserve_kernels.records.tables.to_arrow import LISTS_COLUMN, cast_or_blame
from opserve_kernels.records.tables.types import ColumnType
from opserve_schema.errors import InvalidArgument, brief
from opserve_schema.tensors.dtypes import Array

UNEVEN = "holds lists of different lengths; a schema can name it among the feature_lists"
NULL_INSIDE = "has a null inside a list, which an Example cannot hold"
_LISTS = (
    pa.ListType,
    pa.LargeListType,
    pa.FixedSizeListType,
    pa.ListViewType,
    pa.LargeListViewType,
)
# The first row that fits a type says how it is stored, and the casts that lead there.
_STORAGE: list[tuple[Any, str | None, Any]] = [
    (pa.types.is_null, None, lambda given: []),
    (pa.types.is_boolean, "int64", lambda given: []),
    (pa.types.is_integer, "int64", lambda given: []),
    (pa.types.is_floating, "float32", lambda given: []),
    (lambda given: pa.types.is_decimal(given) and given.scale <= 0, "int64", lambda given: []),
    (pa.types.is_decimal, "float32", lambda given: []),
    (pa.types.is_timestamp, "int64", lambda given: [pa.timestamp("us", given.tz)]),
    (pa.types.is_duration, "int64", lambda given: [pa.duration("us")]),
    (pa.types.is_time, "int64", lambda given: [pa.time64("us")]),
    (pa.types.is_date, "int64", lambda given: [pa.date32(), pa.int32()]),
    (lambda given: "string" in str(given)[:12], "string", lambda given: []),
    (lambda given: "binary" in str(given)[:17], "bytes", lambda given: []),
]


class _Level(NamedTuple):
    """One depth of lists: which are not null, and their lengths."""

    valid: Array
    counts: Array


class Leaf(NamedTuple):
    """The values at the bottom of a column, and the lists above them, outermost first."""

    key: Key
    levels: list[_Level]
    values: Any

    def _storage(self) -> tuple[str | None, list[Any]]:
        given = self.values.type
        for fits, dtype, casts in _STORAGE:
            if not pa.types.is_nested(given) and fits(given):
                return dtype, casts(given)
        raise InvalidArgument(
            f"column {brief(self.key.name)} is {given}, which an Example cannot hold; "
            "leave it out with features"
        )

    def type(self) -> ColumnType:
        return ColumnType(self._storage()[0], 1 if len(self.levels) == self.key.in_list else None)

    def column(self) -> Column:
        """A null is a missing key, or in a feature list a step with no kind."""
        levels, values, is_list = list(self.levels), self.values, self.key.in_list
        if len(levels) < is_list:
            raise InvalidArgument(
                f"column {brief(self.key.name)} needs lists, to be a feature list"
            )
        if len(levels) == is_list:
            levels.append(_Level(valid := _valid(values), valid.astype(np.int64)))
            values = values.drop_null()
        try:
            stored = self._stored(values)
        except Misfit as misfit:
            raise Misfit(_row_of(levels, misfit.row), misfit.reason) from None
        valid, counts = levels[is_list]
        for depth in range(is_list + 1, len(levels)):
            counts = _flattened(levels[:depth], counts, levels[depth])
        kind = self.type().kind or INT64_LIST  # empty lists of any kind suit every column
        kinds = np.where(valid, kind, NO_KIND).astype(np.uint8)
        rows = np.flatnonzero(levels[0].valid)
        if not is_list:
            return Column(self.key, Cells(rows, kinds[rows], counts[rows]), None, {kind: stored})
        lists = Cells(rows, np.full(len(rows), STEPS, np.uint8), levels[0].counts[rows])
        cells = Cells(np.repeat(rows, lists.counts), kinds, counts)
        return Column(self.key, cells, lists, {kind: stored})

    def _stored(self, values: Any) -> Any:
        if values.null_count:
            raise Misfit(_valid(values).argmin(), NULL_INSIDE)
        kind, (_, casts) = self.type().kind, self._storage()
        if kind == BYTES_LIST:
            return spans_of(values)
        if kind == FLOAT_LIST:  # float64 is rounded later, unless a schema asks for integers
            return (values if values.type == pa.float32() else values.cast(pa.float64())).to_numpy()
        for target in [*casts, pa.int64()]:
            values = cast_or_blame(
                values,
                lambda part, target=target: part.cast(target),  # type: ignore[misc]
                lambda value, target=target: f"{value.cast(pa.string())} does not fit in {target}",  # type: ignore[misc]
            )
        return values.to_numpy()


def leaves(batch: Any, schema: Mapping[Key, Any] | None) -> Iterator[Leaf]:
    for name, array in zip(batch.schema.names, batch.columns, strict=True):
        if name == LISTS_COLUMN and pa.types.is_struct(array.type):
            for field, child in zip(array.type, array.flatten(), strict=True):
                yield from _leaves(Key(field.name, True), [], child)
            continue
        for leaf in _leaves(Key(name), [], array):
            in_list = Key(leaf.key.name, True)
            is_moved = schema and in_list in schema and leaf.key not in schema
            yield leaf._replace(key=in_list) if is_moved else leaf


def _leaves(key: Key, levels: list[_Level], array: Any) -> Iterator[Leaf]:
    if isinstance(array.type, pa.BaseExtensionType):
        yield from _leaves(key, levels, array.storage)
    elif pa.types.is_dictionary(array.type):
        yield from _leaves(key, levels, array.dictionary_decode())
    elif pa.types.is_struct(array.type):
        for field, child in zip(array.type, array.flatten(), strict=True):
            yield from _leaves(key._replace(name=f"{key.name}/{field.name}"), levels, child)
    elif isinstance(array.type, _LISTS) and not pa.types.is_map(array.type):
        counts = pc.list_value_length(array).fill_null(0).to_numpy()
        yield from _leaves(key, [*levels, _Level(_valid(array), counts)], array.flatten())
    else:
        yield Leaf(key, levels, array)


def _valid(array: Any) -> Array:
    if not array.null_count:
        return np.ones(len(array), bool)
    return np.asarray(array.is_valid().to_numpy(zero_copy_only=False))


def _row_of(levels: list[_Level], item: int) -> int:
    for level in reversed(levels):
        item = owner(level.counts, item)
    return item


def _flattened(above: list[_Level], counts: Array, inner: _Level) -> Array:
    """How many items each cell has, one depth down. Its lists must be rows of one length."""
    splits = row_splits(counts)
    uneven = inner.counts != inner.counts[np.repeat(splits[:-1], counts)]
    for faults, reason in ((~inner.valid, NULL_INSIDE), (uneven, UNEVEN)):
        if faults.any():
            raise Misfit(_row_of(above, int(faults.argmax())), reason)
    return np.diff(row_splits(inner.counts)[splits])


def spans_of(values: Any) -> Spans:
    values = values.cast(pa.large_binary())
    _, offsets, data = values.buffers()
    splits = np.frombuffer(offsets, np.int64)[values.offset :][: len(values) + 1]
    return Spans(splits[:-1] + (data.address if data else 0), np.diff(splits), values)
