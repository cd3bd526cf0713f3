"""All that is kept between calls, in bounded memory: plans, their constants, cached tensors.

The least recently used entry goes first. A constant that several plans hold is counted once.
"""

import math
import threading
from collections import Counter, OrderedDict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

from opserve_kernels.codegen.jit import hold_at_fork
from opserve_schema.tensors.dtypes import Array

_OVERHEAD = 1024  # an entry's own objects, so that tiny ones cannot outgrow the limit


@dataclass(eq=False)
class _Entry:
    value: Any
    size: int
    constants: list[Array]
    pins: int = 0


class Cache:
    def __init__(self, capacity: float = math.inf, most_entries: float = math.inf) -> None:
        self.capacity, self._most_entries = capacity, most_entries
        self.size = self.plans_made = 0
        self.constants: WeakValueDictionary[bytes, Array] = WeakValueDictionary()
        """By their keys, for as long as any plan holds them."""
        self._entries: OrderedDict[Hashable, _Entry] = OrderedDict()
        self._holders: Counter[int] = Counter()
        self._pinned_size = 0

    def get(self, key: Hashable, pins: bool = False) -> Any:
        """The value, or None. One that is pinned stays until it is released."""
        with _lock:
            if not (entry := self._entries.get(key)):
                return None
            self._entries.move_to_end(key)
            if pins:
                self._pin(entry, 1)
            return entry.value

    def release(self, key: Hashable) -> None:
        with _lock:
            self._pin(self._entries[key], -1)

    def put(self, key: Hashable, value: Any, size: int, constants: Iterable[Array] = ()) -> None:
        """Keeps `value`, unless there is no room beside what is pinned."""
        entry = _Entry(value, size + _OVERHEAD, list(constants))
        needed = entry.size + sum(array.nbytes for array in entry.constants)
        with _lock:
            if key in self._entries or self._pinned_size + needed > self.capacity:
                return
            self._entries[key] = entry
            self._count(entry, 1)
            while self.size > self.capacity or len(self._entries) > self._most_entries:
                oldest = next(name for name, kept in self._entries.items() if not kept.pins)
                self._count(self._entries.pop(oldest), -1)

    def _pin(self, entry: _Entry, change: int) -> None:
        was_pinned = entry.pins > 0
        entry.pins += change
        self._pinned_size += entry.size * ((entry.pins > 0) - was_pinned)

    def _count(self, entry: _Entry, change: int) -> None:
        self.size += change * entry.size
        for array in entry.constants:
            before = self._holders.pop(id(array), 0)
            if before + change:
                self._holders[id(array)] = before + change
            if 0 in (before, before + change):
                self.size += change * array.nbytes


_lock = threading.RLock()
hold_at_fork(_lock)
