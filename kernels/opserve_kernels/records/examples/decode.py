"""Records to plain dicts and lists."""

from collections.abc import Iterator
from itertools import islice

from opserve_kernels.records.examples.keys import KeyTable
from opserve_kernels.records.examples.scan import KIND_NAMES, Column, Columns, Records
from opserve_kernels.records.spans import Spans
from opserve_schema import budget
from opserve_schema.ops.examples import DecodeExamples
from opserve_schema.records.rows import Row


def decode_examples(op: DecodeExamples) -> list[Row]:
    return to_rows(Columns(Records(Spans.of(op.records)), KeyTable(is_open=True)))


def to_rows(columns: Columns) -> list[Row]:
    """One row for each record, with its keys sorted."""
    budget.spend_on([columns.size], 6 * budget.OBJECT_BYTES)
    rows: list[Row] = [{"features": {}} for _ in range(columns.size)]
    for column in sorted(columns, key=lambda column: column.key):
        name, features = column.key.name, _features(column)
        if column.lists is None:
            for record, feature in zip(column.cells.records.tolist(), features, strict=True):
                rows[record]["features"][name] = feature
            continue
        budget.spend_on(column.lists.records.shape, 4 * budget.OBJECT_BYTES)
        lists = zip(column.lists.records.tolist(), column.lists.counts.tolist(), strict=True)
        for record, steps in lists:
            rows[record].setdefault("feature_lists", {})[name] = list(islice(features, steps))
    return rows


def _features(column: Column) -> Iterator[Row]:
    cells = column.cells
    budget.spend_on(cells.counts.shape, 5 * budget.OBJECT_BYTES)
    budget.spend_on([int(cells.counts.sum())], budget.OBJECT_BYTES)
    values = {kind: iter(column.values(kind).tolist()) for kind in column.kinds()}
    for kind, count in zip(cells.kinds.tolist(), cells.counts.tolist(), strict=True):
        yield {KIND_NAMES[kind]: list(islice(values[kind], count))} if kind else {}
