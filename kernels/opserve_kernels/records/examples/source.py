"""One key of a batch as a spec sees it: values of one kind, and errors that name a record."""

import numpy as np

from opserve_kernels.records.examples.cells import NO_KIND
from opserve_kernels.records.examples.keys import Key, KeyTable
from opserve_kernels.records.examples.scan import KIND_CODES, KIND_NAMES, Columns
from opserve_schema.errors import DataLoss, InvalidArgument, brief, did_you_mean
from opserve_schema.tensors.dtypes import NAMES, Array, DType


class Source:
    """A *row* is a record, or in a feature list a step. `counts` has each row's values."""

    def __init__(self, columns: Columns, key: Key, dtype: DType) -> None:
        self.columns, self.key = columns, key
        self._column = column = columns[key]
        self._kind = KIND_CODES[NAMES[dtype]]
        cells = column.cells
        matches = cells.kinds == self._kind
        uniform = bool(matches.all())
        if not uniform and (wrong := ~matches & (cells.kinds != NO_KIND)).any():
            at = int(wrong.argmax())
            found = f"{cells.counts[at]} of {KIND_NAMES[cells.kinds[at]]}"
            raise self.fault(self._row_of(at), f"expected {NAMES[dtype]} values, found {found}")
        self.steps = None if column.lists is None else columns.per_record(column.lists)
        self.present = (column.lists or (cells if uniform else cells.where(matches))).records
        """The records that have the list, or the feature with a kind."""
        dense = key.in_list or len(cells.counts) == columns.size
        self.counts = cells.counts if dense else columns.per_record(cells)

    def values(self) -> Array:
        return self._column.values(self._kind)

    def require_everywhere(self, remedy: str) -> None:
        if len(self.present) == self.columns.size:
            return
        gaps = np.append(self.present != np.arange(len(self.present)), True)
        record = int(gaps.argmax())
        raise InvalidArgument(
            f"{self.columns.records.name(record)} {self._why_missing(record)} ({remedy})"
        )

    def require(self, holds: Array, rule: str, rows: Array | None = None) -> None:
        """Fails at the first of `rows`, by default all, where `holds` is false."""
        if not holds.all():
            row = int(holds.argmin() if rows is None else rows[holds.argmin()])
            raise self.fault(row, f"{rule}, found {self.counts[row]}")

    def fault(self, row: int, problem: str) -> InvalidArgument:
        return InvalidArgument(f"{self.place(row)}: {problem}")

    def place(self, row: int) -> str:
        record, step = row, ""
        if self.key.in_list:
            records = self._column.cells.records
            record = int(records[row])
            step = f", step {row - np.searchsorted(records, record)}"
        return f"{self.columns.records.name(record)}, key {brief(self.key.name)}{step}"

    def _row_of(self, cell: int) -> int:
        return cell if self.key.in_list else int(self._column.cells.records[cell])

    def _why_missing(self, record: int) -> str:
        name = brief(self.key.name)
        table = KeyTable(is_open=True)
        try:
            Columns(self.columns.records[record : record + 1], table)
        except DataLoss:
            return f"has no key {name}"
        if self.key in table.columns:
            return f"has the key {name}, but with no kind"
        if Key(self.key.name, not self.key.in_list) in table.columns:
            there, here = "feature_lists", "features"
            there, here = (here, there) if self.key.in_list else (there, here)
            return f"has {name} under {there}, not under {here}"
        others = [] if len(self.present) else [key.name for key in table.keys]
        return f"has no key {name}{did_you_mean(self.key.name, others)}"
