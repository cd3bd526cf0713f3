"""Parses JSON in slices, so that a large body never holds the GIL for long."""

import json
from typing import Any

import numpy as np
import pydantic_core

from opserve_schema import budget
from opserve_schema.errors import Malformed

_SLICE = 1 << 19
_WHOLE_SLICES = 12  # up to here, flat text parses whole in under 0.1 s
_MAX_DEPTH = 200  # as pydantic's parser, and it fits a byte


def parse_json(raw: bytes) -> Any:
    """Takes what `json.loads` takes: byte order marks, bare NaN and integers of any size."""
    try:
        encoding = json.detect_encoding(raw)
        text = raw if encoding == "utf-8" else raw.decode(encoding).encode()
        if len(text) <= _WHOLE_SLICES * _SLICE and _few_brackets(text):
            return pydantic_core.from_json(text)
        return _Outline(text).parse_members(0, len(text), b"[]", 0)[0]
    except ValueError as error:
        raise Malformed(f"the body is not valid JSON: {error}") from None


def count_brackets(text: bytes) -> int:
    """Counts those inside strings too, so only the outline may refuse a body."""
    return text.count(b"[") + text.count(b"{")


def _few_brackets(text: bytes) -> bool:
    count = count_brackets(text)
    return count <= _SLICE // 8 and budget.allows("max_json_containers", count)


class _Outline:
    """Where the brackets and commas outside strings are."""

    def __init__(self, text: bytes) -> None:
        self.text = text
        unescaped = np.frombuffer(text.replace(b"\\\\", b"__").replace(b'\\"', b"__"), np.uint8)
        outside = ~np.logical_xor.accumulate(unescaped == ord('"'))
        folded = unescaped | np.uint8(0x20)  # [ and ] differ from { and } in this bit alone
        opens, closes = (folded == ord("{")) & outside, (folded == ord("}")) & outside
        budget.check("max_json_containers", int(np.count_nonzero(opens)), "JSON lists and objects")
        depth = np.cumsum(opens.view(np.uint8) - closes.view(np.uint8), dtype=np.uint8)
        if depth.max(initial=0) > _MAX_DEPTH:
            raise ValueError(f"brackets are unbalanced or nested over {_MAX_DEPTH} deep")
        self.opens, self.closes = opens.tobytes(), closes.tobytes()
        self.comma_depths = (depth * ((unescaped == ord(",")) & outside)).tobytes()

    def parse_members(self, start: int, end: int, brackets: bytes, depth: int) -> Any:
        """The list or object whose members lie between `start` and `end`."""
        whole: Any = [] if brackets == b"[]" else {}
        add = whole.extend if brackets == b"[]" else whole.update
        while True:
            budget.spend()
            short = end - start <= _SLICE
            stop = (
                end if short or not depth else self.comma_depths.rfind(depth, start, start + _SLICE)
            )
            if stop < 0 or not depth:
                stop = self.comma_depths.find(depth, start, end) if depth else -1
                stop = end if stop < 0 else stop
                members = self._parse_long_member(start, stop, brackets, depth)
            else:
                members = self._parse(self.text[start:stop], brackets, start)
            if not members and (whole or stop < end or not depth):
                raise ValueError(f"expected a value near byte {start}")
            add(members)
            if stop == end:
                return whole
            start = stop + 1

    def _parse_long_member(self, start: int, stop: int, brackets: bytes, depth: int) -> Any:
        first, last = self.opens.find(1, start, stop), self.closes.rfind(1, start, stop)
        inner = self.text[first : first + 1] + self.text[last : last + 1]
        if first < 0:
            shell = self._parse(self.text[start:stop], brackets, start)
        elif first < last and inner in (b"[]", b"{}"):
            hollow = self.text[start:first] + inner + self.text[last + 1 : stop]
            shell = self._parse(hollow, brackets, start)
            key = next(iter(shell)) if isinstance(shell, dict) else 0
            shell[key] = self.parse_members(first + 1, last, inner, depth + 1)
        else:
            raise ValueError(f"the bracket at byte {first} is not closed")
        if len(shell) > 1:
            raise ValueError(f"more than one value after byte {start}")
        return shell

    @staticmethod
    def _parse(members: bytes, brackets: bytes, start: int) -> Any:
        try:
            return pydantic_core.from_json(brackets[:1] + members + brackets[1:])
        except ValueError as error:
            raise ValueError(f"{error}, counted from byte {start}") from None
