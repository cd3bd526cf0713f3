"""Runs a model on a table's columns, as Ray, pandas and Arrow hand them over."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from opserve_schema.errors import InvalidArgument, brief, did_you_mean, within
from opserve_schema.saved import TensorType
from opserve_schema.tensors.dtypes import BYTES, Array


def fixed_rows(types: Iterable[TensorType]) -> int | None:
    """The batch size that a model was exported with, if that is not free."""
    return next((kind.shape[0] for kind in types if kind.shape and kind.shape[0]), None)


def filled_batch(inputs: Mapping[str, Array], size: int, first: int = 0) -> dict[str, Array]:
    """`size` rows from `first` on. The last row stands again in each empty place."""
    places = np.arange(first, first + size)
    return {name: array.take(places, 0, mode="clip") for name, array in inputs.items()}


def run_on_columns(
    run: Callable[[dict[str, Array]], dict[str, Array]],
    types: Mapping[str, TensorType],
    batch: Any,
) -> Any:
    inputs, names = {}, list(getattr(batch, "column_names", batch))
    for name, kind in types.items():
        if name not in names:
            hint = did_you_mean(name, names) or f"; the columns are {brief(names)}"
            raise InvalidArgument(f"has no column for the input {brief(name)}{hint}", "batch")
        with within("batch", name):
            inputs[name] = _stacked(np.asarray(batch[name]), kind)
    rows = len(next(iter(inputs.values()), ()))
    if (size := fixed_rows(types.values())) in (None, rows):
        outputs = run(inputs)
    else:
        runs = [run(filled_batch(inputs, size, first)) for first in range(0, rows, size)]
        outputs = {name: np.concatenate([each[name] for each in runs])[:rows] for name in runs[0]}
    kept = {name: batch[name] for name in names if name not in types}
    if not hasattr(batch, "column_names"):
        return kept | outputs
    from opserve_kernels.records.tables.to_arrow import tensor_column  # pyarrow is loaded by now

    return batch.from_pydict(kept | {name: tensor_column(each) for name, each in outputs.items()})


def _stacked(column: Array, kind: TensorType) -> Array:
    """A row's values are one flat list in a table, so they get the input's shape."""
    if column.dtype == BYTES and len(column) and not isinstance(column[0], bytes | str):
        if (
            len(shapes := {None if row is None else np.shape(row) for row in column}) > 1
            or None in shapes
        ):
            raise InvalidArgument(f"must have rows of one shape, got {brief(list(shapes))}")
        column = np.stack(list(column))
    row = [size or -1 for size in (kind.shape or ())[1:]]
    if kind.shape and column.ndim <= 2 and row.count(-1) < 2 and len(column):
        values, fixed = column[0:1].size, abs(math.prod(row))
        if values == fixed or (-1 in row and values % fixed == 0):
            return column.reshape(len(column), *row)
    return column
