"""Mixes the records of several files in bounded memory."""

from collections.abc import Iterable, Iterator
from itertools import islice

import numpy as np

from opserve_kernels.records.examples.scan import Records
from opserve_kernels.records.spans import Spans
from opserve_schema.tensors.dtypes import Array

_OPEN_FILES = 4  # shards are often sorted by class, and may each be larger than the buffer
_RECORD_BYTES = 96  # what a waiting record takes beside its content
_WAITING = np.dtype([("record", object), ("file", np.int32), ("index", np.int64)])

Numbered = tuple[Records, int, range]
"""A block, the number of its file, and its records' indices there."""


def _in_turns(files: Iterator[Iterator[Numbered]]) -> Iterator[Numbered]:
    active = list(islice(files, _OPEN_FILES))
    while active:
        if (block := next(file := active.pop(0), None)) is None:
            active += islice(files, 1)
        else:
            active.append(file)
            yield block


def shuffled(
    files: Iterable[Iterator[Numbered]], names: list[str], rng: np.random.Generator, most_bytes: int
) -> Iterator[Records]:
    """Whenever the buffer is full, a random quarter of it leaves.

    Records are copied out of their blocks, which one that waits long would else keep in memory.
    """

    def leaving(rows: Array) -> Records:
        def name(at: int) -> str:
            return f"{names[rows['file'][at]]}: record {rows['index'][at]}".removeprefix(": ")

        return Records(Spans.of(rows["record"]), name)

    parts, size = [np.empty(0, _WAITING)], 0
    for block, file, indices in _in_turns(iter(files)):
        parts.append(rows := np.empty(len(block), _WAITING))
        rows["record"], rows["file"] = block.spans.objects(), file
        rows["index"] = np.arange(indices.start, indices.stop, indices.step)
        size += _bytes_of(block)
        while size > most_bytes:
            waiting = np.concatenate(parts)
            order, count = rng.permutation(len(waiting)), len(waiting) // 4 + 1
            parts = [waiting[np.sort(order[count:])]]
            size -= _bytes_of(records := leaving(waiting[order[:count]]))
            del waiting
            yield records
    waiting = np.concatenate(parts)
    yield leaving(waiting[rng.permutation(len(waiting))])


def _bytes_of(records: Records) -> int:
    return int(records.spans.sizes.sum()) + _RECORD_BYTES * len(records)
