"""The partitions of a ragged feature, checked row by row, which TensorFlow does only on request."""

from collections.abc import Sequence

import numpy as np

from opserve_kernels.records.examples.scan import row_splits
from opserve_kernels.records.examples.source import Source
from opserve_schema import budget
from opserve_schema.errors import InvalidArgument, brief
from opserve_schema.records.features import Partition, int64
from opserve_schema.tensors.dtypes import Array

_RULES = {
    "row_lengths": "be nonnegative and add up to",
    "row_splits": "rise from 0 to",
    "row_starts": "rise from 0 and not pass",
    "row_limits": "rise to",
    "value_rowids": "be nonnegative, never fall, and number",
}


def partition(source: Source, partitions: Sequence[Partition]) -> tuple[Array, list[Array]]:
    """The values and the row splits, outermost first. Inner uniform levels become axes."""
    values, counts = source.values(), source.counts.astype(np.int64)
    inner: list[Array] = []
    for kind, origin in reversed(partitions):
        if isinstance(origin, str):
            described = Source(source.columns, source.key._replace(name=origin), int64)
            lengths, counts = _row_lengths(kind, described, source, counts)
            inner.insert(0, row_splits(lengths))
            continue
        if (spare := counts % origin).any():
            row = int(spare.nonzero()[0][0])
            raise source.fault(row, f"{counts[row]} items do not fill rows of length {origin}")
        counts = counts // origin
        if inner:
            inner.insert(0, np.arange(counts.sum() + 1) * origin)
        else:
            budget.spend_on((len(values) // origin, origin, *values.shape[1:]), 0)
            values = values.reshape(len(values) // origin, origin, *values.shape[1:])
    return values, [row_splits(counts), *inner]


def _row_lengths(kind: str, described: Source, source: Source, items: Array) -> tuple[Array, Array]:
    """The lengths of the new rows, and how many of them each of the source's rows has."""
    if source.steps is not None and (differs := source.steps != np.asarray(described.steps)).any():
        raise InvalidArgument(
            f"{source.columns.records.name(int(differs.argmax()))}: {brief(described.key.name)} "
            f"and {brief(source.key.name)} must have the same number of steps"
        )
    numbers, counts = described.values(), described.counts.astype(np.int64)
    budget.spend_on(numbers.shape, 64)
    splits = row_splits(counts)
    owner = np.repeat(np.arange(len(counts)), counts)
    first, last = splits[:-1][counts > 0], splits[1:][counts > 0] - 1

    def require(each_number: Array, each_row: Array) -> None:
        if wrong := [*owner[~each_number][:1], *np.flatnonzero(~each_row)[:1]]:
            row = int(min(wrong))
            given = brief(numbers[splits[row] : splits[row + 1]][:11].tolist())
            raise described.fault(row, f"{kind} must {_RULES[kind]} {items[row]}, got {given}")

    rises = np.diff(numbers, prepend=0)
    rises[first] = numbers[first]
    if kind == "value_rowids":
        require((numbers >= 0) & (rises >= 0), counts == items)
        budget.spend_on([sum(numbers[last].tolist()) + len(last)], 16)
        rows = np.zeros_like(counts)
        rows[counts > 0] = numbers[last] + 1
        starts = row_splits(rows)
        return np.bincount(starts[owner] + numbers, minlength=starts[-1]), rows
    lengths = numbers if kind == "row_lengths" else rises
    if kind == "row_starts":
        lengths = np.roll(rises, -1)
        lengths[last] = items[counts > 0] - numbers[last]
    valid = (lengths >= 0) & (numbers >= 0) & (numbers <= items[owner])
    if kind == "row_splits":
        valid[first] &= numbers[first] == 0
    require(valid, np.diff(row_splits(lengths)[splits]) == items)
    if kind == "row_splits":
        return np.delete(lengths, first), np.maximum(counts - 1, 0)
    return lengths, counts
