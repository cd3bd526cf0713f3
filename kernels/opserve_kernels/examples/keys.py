"""The hash table from a key's bytes to its column. Key order changes from record to record."""

from collections.abc import Iterable
from typing import Annotated, Any, NamedTuple

import numpy as np

from opserve_kernels.jit import ArrayOf, Bytes, Ints, helper, kernel
from opserve_kernels.spans import byte, word
from opserve_schema.dtypes import Array

# `name` is twice the size, plus one for a feature list. `head` holds the first eight bytes.
SLOT = np.dtype([("name", np.int64), ("head", np.int64), ("start", np.int64), ("column", np.int64)])
Slots = Annotated[Array, ArrayOf(SLOT, writable=True)]
_MULTIPLIER = 0x2545F4914F6CDD1D
_HIGH_BITS = ~0x7F7F7F7F7F7F7F7F


class Key(NamedTuple):
    name: str
    in_list: bool = False


class KeyTable:
    """Gives each key a column. An open table also takes in the keys that a scan meets."""

    def __init__(self, keys: Iterable[Key] = (), is_open: bool = False) -> None:
        self.is_open = is_open
        self.keys: list[Key] = []
        self.columns: dict[Key, int] = {}
        self.slots = np.zeros(0, SLOT)
        self._text = bytearray()
        self._entries: list[tuple[int, int, int]] = []
        self.add(keys)
        self.reads_lists = is_open or any(key.in_list for key in self.keys)

    @property
    def text(self) -> Array:
        return np.frombuffer(self._text, np.uint8)

    def add(self, keys: Iterable[Key]) -> None:
        first = len(self.keys)
        for key in keys:
            if key not in self.columns:
                name = key.name.encode()
                column = self.columns[key] = len(self.keys)
                self._entries.append((len(self._text), 2 * len(name) + key.in_list, column))
                self._text += name + bytes(8)  # so that whole words can be read
                self.keys.append(key)
        if 4 * len(self._entries) >= len(self.slots):
            self.slots = np.full(8 << len(self._entries).bit_length(), -1, SLOT)
            first = 0
        _insert(self.slots, self.text, np.array(self._entries[first:], np.int64).reshape(-1))


@helper
def _part(data: Any, at: int, stop: int) -> int:
    """Up to eight bytes of a key, as one integer."""
    if at + 8 <= len(data):
        return word(data, at) & (-1 if stop - at >= 8 else (1 << 8 * (stop - at)) - 1)
    part = 0
    for index in range(stop - at):
        part |= byte(data, at + index) << 8 * index
    return part


@helper
def find_slot(
    slots: Array, text: Array, data: Any, start: int, stop: int, in_list: int
) -> tuple[int, bool]:
    """The index of the slot that holds the key or would, and whether the key is plain ASCII."""
    name, head = 2 * (stop - start) + in_list, _part(data, start, stop)
    mixed, bits = (head ^ name) * _MULTIPLIER, head
    for at in range(start + 8, stop, 8):
        part = _part(data, at, stop)
        mixed, bits = (mixed ^ mixed >> 29 ^ part) * _MULTIPLIER, bits | part
    index = (mixed ^ mixed >> 32) * _MULTIPLIER >> 36
    while True:
        index &= len(slots) - 1
        slot = slots[np.uint64(index)]
        differs = (slot.name ^ name) | (slot.head ^ head)
        if not differs:
            for at in range(start + 8, stop, 8):
                differs |= _part(data, at, stop) ^ word(text, slot.start + at - start)
        if not differs or slot.name < 0:
            return index, not bits & _HIGH_BITS
        index += 1


@kernel()
def _insert(slots: Slots, text: Bytes, entries: Ints) -> None:
    for at in range(0, len(entries), 3):
        start, name = entries[at], entries[at + 1]
        slot = slots[find_slot(slots, text, text, start, start + name // 2, name & 1)[0]]
        slot.name, slot.head = name, _part(text, start, start + name // 2)
        slot.start, slot.column = start, entries[at + 2]
