"""Tensors by the digest of their bytes, and what kernels pack from them. Least recently used."""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, cast

from opserve_schema import budget
from opserve_schema.errors import InvalidArgument, NotCached
from opserve_schema.tensors import dtypes
from opserve_schema.tensors.dtypes import Array, DType, Shape
from opserve_schema.tensors.tensor import Cached, Derived

_OVERHEAD = 1024  # an entry's own objects, so that tiny tensors cannot outgrow the limit


@dataclass(eq=False)
class _Entry:
    raw: bytes
    size: int
    pins: int = 0
    derived: dict[Hashable, Any] = field(default_factory=dict)


class Cache:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.size = self.hits = self.misses = 0
        self._pinned_size = 0
        self._entries: OrderedDict[str, _Entry] = OrderedDict()
        self._lock = threading.Lock()

    def pin(self, sha256: str, raw: memoryview | None = None) -> _Entry | None:
        """The entry, which stays until it is released. With `raw`, it is added if there is room."""
        copy = (
            None
            if raw is None or sha256 in self._entries or len(raw) > self.capacity
            else bytes(raw)
        )
        with self._lock:
            entry = self._entries.get(sha256)
            if raw is None:
                self.hits, self.misses = self.hits + bool(entry), self.misses + (not entry)
            if not entry and copy is not None and self._make_room(len(copy) + _OVERHEAD):
                entry = self._entries[sha256] = _Entry(copy, len(copy) + _OVERHEAD)
            if entry:
                self._entries.move_to_end(sha256)
                self._pinned_size += 0 if entry.pins else entry.size
                entry.pins += 1
            return entry

    def release(self, entries: list[_Entry]) -> None:
        with self._lock:
            for entry in entries:
                entry.pins -= 1
                self._pinned_size -= 0 if entry.pins else entry.size

    def attach(self, entry: _Entry, key: Hashable, value: Any) -> None:
        """Keeps `value` with a pinned entry, if there is room."""
        size = value.nbytes + _OVERHEAD
        with self._lock:
            if key not in entry.derived and self._make_room(size):
                entry.derived[key] = value
                entry.size += size
                self._pinned_size += size

    def _make_room(self, size: int) -> bool:
        if self._pinned_size + size > self.capacity:
            return False
        self.size += size
        while self.size > self.capacity:
            oldest = next(digest for digest, entry in self._entries.items() if not entry.pins)
            self.size -= self._entries.pop(oldest).size
        return True


class Lease:
    """One request's use of the cache. What it has touched stays pinned until `close`."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._pinned: list[_Entry] = []

    def remember(self, sha256: str, array: Array) -> Array | Cached:
        raw = dtypes.to_raw(array)
        budget.spend(work=10 * len(raw))
        if (actual := hashlib.sha256(raw).hexdigest()) != sha256:
            raise InvalidArgument(
                f"is not the digest of the raw bytes, which is {actual}", "sha256"
            )
        entry = self._pin(sha256, raw)
        return _Stored(self._cache, entry, array) if entry else array

    def recall(self, sha256: str, dtype: DType, shape: Shape) -> Cached:
        if not (entry := self._pin(sha256)):
            raise NotCached(
                "is not in this server's cache; send it with its data", missing=[sha256]
            )
        return _Stored(self._cache, entry, dtypes.from_raw(entry.raw, dtype, shape))

    def _pin(self, sha256: str, raw: memoryview | None = None) -> _Entry | None:
        if entry := self._cache.pin(sha256, raw):
            self._pinned.append(entry)
        return entry

    def close(self) -> None:
        if self._pinned:
            self._cache.release(self._pinned)


class _Stored(Cached):
    """A tensor whose packed forms live in the cache."""

    def __init__(self, cache: Cache, entry: _Entry, array: Array) -> None:
        self._cache, self._entry, self.array = cache, entry, array

    def derived(self, key: Hashable, build: Callable[[], Derived]) -> Derived:
        key = (key, self.array.dtype, self.array.shape)  # equal bytes may be another tensor
        value = self._entry.derived.get(key)
        if value is None:
            self._cache.attach(self._entry, key, value := build())
        return cast(Derived, value)
