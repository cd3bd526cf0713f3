"""A shortcut for tensors written as long lists of numbers: no Python object for each value.

Whatever simdjson does not read cleanly goes the ordinary way, so all rules and errors stay there.
"""

import math
import re
import secrets
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from opserve_schema import budget
from opserve_schema.errors import Malformed, TooLarge
from opserve_schema.tensors.dtypes import Array, DType, Shape
from opserve_schema.tensors.json_reader import count_brackets, parse_json
from opserve_schema.tensors.json_writer import count_lists
from opserve_schema.tensors.values import Values, check_rank

try:
    import simdjson
except ImportError:  # it has no wheels for Python 3.14
    simdjson = None

_LONG = 2048  # bytes, below which the shortcut saves nothing
_COMMA = re.compile(b",")
_SLICE = 1 << 17
_NOT_STRUCTURE = bytes(set(range(256)) - set(b"[],"))
_MOST_OTHER_BYTES = 1 << 19  # of the rest of a body, which is searched for the lists' places


@dataclass(frozen=True, repr=False, eq=False)
class Numbers(Values):
    """`flat` is an int64 or float64 array, read from `text`."""

    text: bytes | memoryview = b""

    def __repr__(self) -> str:
        return f"numbers of shape {list(self.shape)}"

    def to_array(self, dtype: DType) -> Array:
        flat = np.asarray(self.flat)
        if dtype.kind == "f" or (dtype.kind in "iu" and self.types == {int}):
            budget.spend_on(flat.shape, dtype.itemsize)
            with np.errstate(over="ignore"):
                array = (np.asarray(flat, np.float64) if dtype.kind == "f" else flat).astype(dtype)
            if (np.isfinite(array) if dtype.kind == "f" else array == flat).all():
                return array.reshape(self.shape)
        return Values.of(parse_json(bytes(self.text))).to_array(dtype)


def parse_with_tensors(text: bytes, tensor_keys: Collection[str]) -> Any:
    """`parse_json`, but with `Numbers` for long lists under any of `tensor_keys`."""
    found: dict[str, Numbers] = {}
    rest, done = [], 0
    for start, stop in _long_lists(text, tensor_keys):
        with suppress(ValueError, TypeError, AttributeError, RuntimeError, TooLarge):
            found[token := secrets.token_hex()] = _read(memoryview(text)[start:stop])
            rest += [text[done:start], f'"{token}"'.encode()]
            done = stop
    if found and len(other := b"".join([*rest, text[done:]])) <= _MOST_OTHER_BYTES:
        lists = sum(count_lists(numbers.shape) for numbers in found.values())
        if budget.allows("max_json_containers", lists + count_brackets(other)):
            with suppress(Malformed):  # its position would be wrong
                return _put_back(parse_json(other), found)
    found.clear()
    return parse_json(text)


def _long_lists(text: bytes, keys: Collection[str]) -> Iterator[tuple[int, int]]:
    """A list of numbers ends before the next key or the end of its object."""
    if not (simdjson and keys and len(text) > _LONG):
        return
    any_key = "|".join(map(re.escape, keys)).encode()
    opening = re.compile(rb'"(?:%b)"\s*:\s*(?=\[[^"}]{%d})' % (any_key, _LONG))
    match = opening.search(text)
    while match:
        budget.spend()
        start = match.end()
        quote = text.find(b'"', start) % (len(text) + 1)
        end = min(quote, text.find(b"}", start, quote) % (len(text) + 1))
        yield start, text.rfind(b"]", start, end) + 1
        match = opening.search(text, end)


def _read(text: memoryview) -> Numbers:
    """Reads slices that end at commas. Those fit the cache, and do not hold the GIL for long."""
    parser, parts, marks = simdjson.Parser(), [], []
    start = depth = 0
    while start <= len(text):
        budget.spend()
        comma = _COMMA.search(text, start + _SLICE)
        stop = comma.start() if comma else len(text)
        piece, start = b"[" * depth + text[start:stop], stop + 1
        marks.append(piece.translate(None, _NOT_STRUCTURE)[depth:])
        depth += marks[-1].count(b"[") - marks[-1].count(b"]")
        parts.append(_numbers(parser.parse(piece + b"]" * depth)))
    flat: Any = np.concatenate(parts)
    if len(flat) != math.prod(shape := _shape(b",".join(marks))):
        raise ValueError("a value is missing")
    return Numbers(shape, flat, {int if flat.dtype == np.int64 else float}, text=text)


def _numbers(parsed: Any) -> Array:
    try:
        return np.frombuffer(parsed.as_buffer(of_type="i"), np.int64)
    except TypeError:
        return np.frombuffer(parsed.as_buffer(of_type="d"), np.float64)


def _shape(marks: bytes) -> Shape:
    """The shape whose brackets and commas these are."""
    check_rank(rank := len(marks) - len(marks.lstrip(b"[")))
    shape: Shape = ()
    inner = b""
    for axes in range(1, rank + 1):
        length = marks.index(b"]" * axes) + axes - (rank - axes)  # of the first such list
        shape = ((length - 1) // (len(inner) + 1), *shape)
        inner = b"[%b%b]" % ((inner + b",") * (shape[0] - 1), inner)
    if inner != marks:
        raise ValueError("the list is ragged")
    return shape


def _put_back(value: Any, found: dict[str, Numbers]) -> Any:
    if isinstance(value, dict):
        return {key: _put_back(entry, found) for key, entry in value.items()}
    if isinstance(value, list):
        return [_put_back(entry, found) for entry in value]
    return found.get(value, value)
