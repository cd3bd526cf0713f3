"""Prints arrays as strict JSON that reads back to the same bits."""

import functools
import math
from itertools import accumulate, chain
from operator import mul
from typing import Any

import numpy as np
import orjson

from opserve_schema import budget
from opserve_schema.dtypes import Array, Shape, to_base64

_SLICE = 1 << 16  # values printed without letting go of the GIL
# The one float32 whose shortest digits round to its neighbour when read through float64.
_DOUBLY_ROUNDED = (b"7.038531e-26", b"7.0385307e-26")


def count_lists(shape: Shape) -> int:
    """The lists in a tensor of this shape, written nested."""
    return sum(accumulate(shape[:-1], mul, initial=1)) if shape else 0


def print_array(array: Array, int64_as_string: bool = False) -> bytes:
    if array.ndim == 0:
        return print_array(array.reshape(1), int64_as_string)[1:-1]
    if array.size <= _SLICE:
        return _print_slice(array, int64_as_string)
    budget.spend()
    if rows := _SLICE // array[:1].size:
        starts = range(0, len(array), rows)
        parts = [_print_slice(array[at : at + rows], int64_as_string)[1:-1] for at in starts]
    else:
        parts = [print_array(row, int64_as_string) for row in array]
    return b"[" + b",".join(parts) + b"]"


def bytes_form(value: bytes) -> str | dict[str, str]:
    try:
        return value.decode()
    except UnicodeDecodeError:
        return {"b64": to_base64(value)}


def float_form(value: float) -> float | str:
    if math.isfinite(value):
        return value
    return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"


def _print_slice(array: Array, int64_as_string: bool) -> bytes:
    dtype = array.dtype
    if dtype.kind == "O" or not array.size:
        return orjson.dumps(array.tolist(), default=bytes_form)
    if int64_as_string and dtype.kind in "iu" and dtype.itemsize == 8:
        return orjson.dumps(array.astype(str).tolist())
    shown = _shortest_float16()[array.view(np.uint16)] if dtype == np.float16 else array
    text = orjson.dumps(np.ascontiguousarray(shown), option=orjson.OPT_SERIALIZE_NUMPY)
    if dtype == np.float32:
        text = text.replace(*_DOUBLY_ROUNDED)
    if (finite := np.isfinite(array)).all():
        return text
    names = [orjson.dumps(float_form(value)) for value in array[~finite].tolist()]
    return b"".join(chain.from_iterable(zip(text.split(b"null"), [*names, b""], strict=True)))


@functools.cache
def _shortest_float16() -> Any:
    """For each float16, the float64 that prints as its shortest digits."""
    every = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    return np.array([float(str(value)) for value in every])
