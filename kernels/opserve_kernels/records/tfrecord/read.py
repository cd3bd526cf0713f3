"""The records of some files, in blocks and in file order."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import TypeAlias

from opserve_kernels.records.examples.scan import Records
from opserve_kernels.records.files.file import File
from opserve_kernels.records.tfrecord.stream import RecordStream
from opserve_schema.records.tfrecord import FoundCompression

Progress: TypeAlias = Callable[[int], None]


class RecordFiles:
    """Iterates over blocks of records, and notes what it met on the way."""

    def __init__(
        self, files: Iterable[File], salvage: bool = False, progress: Progress | None = None
    ) -> None:
        self.files = list(files)
        self._salvage, self.progress = salvage, progress or (lambda size: None)
        self.compressions: set[FoundCompression] = set()
        self.damage: list[str] = []
        self.dropped_bytes = 0
        self.skipped_keys: set[str] = set()
        """Those that the files have, and the records were made without."""

    def __iter__(self) -> Iterator[Records]:
        self.damage, self.dropped_bytes = [], 0
        for file in self.files:
            yield from self.blocks_of(file)

    def blocks_of(self, file: File) -> Iterator[Records]:
        with file.open() as opened:
            stream = RecordStream(opened, file.name, self._salvage, self.progress)
            self.compressions.add(stream.compression)
            yield from stream
        self.damage += [stream.damage] if stream.damage else []
        self.dropped_bytes += stream.dropped_bytes

    def count(self) -> int:
        self.make_rereadable()
        return sum(map(len, self))

    def make_rereadable(self) -> None:
        """Copies any pipe to a temporary file."""
        self.files = [file.rereadable() for file in self.files]


def regroup(blocks: Iterable[Records], size: int) -> Iterator[Records]:
    """Only the last group may be short."""
    return chain.from_iterable(groups_by_block(blocks, size))


def groups_by_block(blocks: Iterable[Records], size: int) -> Iterator[list[Records]]:
    """The groups that each block completes."""
    parts: list[Records] = []
    room = size
    for block in blocks:
        at, groups = 0, []
        while at < len(block):
            parts.append(part := block[at : at + room])
            at, room = at + len(part), room - len(part)
            if not room:
                groups.append(Records.join(parts))
                parts, room = [], size
        yield groups
    if parts:
        yield [Records.join(parts)]
