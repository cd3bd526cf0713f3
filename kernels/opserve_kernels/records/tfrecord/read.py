"""Data sets: paths, globs and open files, read as records or as parsed batches."""

import errno
import glob
import gzip
import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, TypeAlias, cast

from opserve_kernels.records.examples.parse import Parser
from opserve_kernels.records.examples.scan import Records
from opserve_kernels.records.tfrecord.stream import RecordStream
from opserve_schema.errors import InvalidArgument, brief, within
from opserve_schema.ops.examples import Batch, ParseExamples
from opserve_schema.records.tfrecord import FoundCompression, PathLike, warn_of_salvage
from opserve_schema.tensors.tensor import read_integer, read_integers

Files: TypeAlias = PathLike | Iterable[PathLike] | IO[bytes]
Progress: TypeAlias = Callable[[int], None]


_SPENT: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # by id


class _Cursor:
    """Keeps its own place in a file that other readers may move."""

    def __init__(self, file: IO[bytes], position: int) -> None:
        self._file, self._position = file, position

    def read(self, size: int) -> bytes:
        self._file.seek(self._position)
        data = self._file.read(size)
        self._position += len(data)
        return data


def _position(file: Any) -> int | None:
    """Where an open file stands, if it can come back there."""
    beneath: Any = file.fileobj if isinstance(file, gzip.GzipFile) else file  # it always says yes
    with suppress(AttributeError):
        if beneath.seekable():
            return int(file.tell())
    return None


def find_files(patterns: PathLike | Iterable[PathLike]) -> list[Path]:
    """Paths as they are, and the matches of globs in sorted order."""
    paths: list[Path] = []
    is_one = isinstance(patterns, str | bytes) or not isinstance(patterns, Iterable)
    for pattern in [patterns] if is_one else cast(Iterable[object], patterns):
        if not isinstance(pattern, str | os.PathLike):
            found = type(pattern).__name__
            raise InvalidArgument(f"must be paths, or one open file, got {found}", "files")
        path = Path(pattern).expanduser()
        names = [path] if path.exists() else sorted(glob.glob(str(path), recursive=True))  # noqa: PTH207
        if not names:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), os.fspath(pattern))
        paths += map(Path, names)
    if folder := next((path for path in paths if path.is_dir()), None):
        advice = f"Is a folder; name its files, as in {folder / '*'}"
        raise IsADirectoryError(errno.EISDIR, advice, os.fspath(folder))
    if not paths:
        raise InvalidArgument("names no file", "files")
    return paths


class DataSet:
    """Iterates over the records of some files in blocks, and notes what it met on the way."""

    def __init__(self, files: Files, salvage: bool, progress: Progress | None = None) -> None:
        given: Any = files
        self.files: list[Any] = [given] if hasattr(given, "read") else list(find_files(given))
        self._salvage, self.progress = salvage, progress or (lambda size: None)
        self._start = _position(given)
        self.compressions: set[FoundCompression] = set()
        self.damage: list[str] = []
        self.dropped_bytes = 0

    def __iter__(self) -> Iterator[Records]:
        self.damage, self.dropped_bytes = [], 0
        for source in self.files:
            is_path = isinstance(source, Path)
            with source.open("rb") if is_path else self._borrowed(source) as file:
                name = str(source) if is_path else ""
                stream = RecordStream(file, name, self._salvage, self.progress)
                self.compressions.add(stream.compression)
                yield from stream
            self.damage += [stream.damage] if stream.damage else []
            self.dropped_bytes += stream.dropped_bytes

    @contextmanager
    def _borrowed(self, file: Any) -> Iterator[Any]:
        """Leaves the caller's file where it stood, so that it can be read again."""
        if self._start is None:
            if id(file) in _SPENT:
                raise InvalidArgument("was read before, and cannot go back to its start", "files")
            with suppress(TypeError):  # it cannot be referred to weakly
                _SPENT[id(file)] = file
            yield file
            return
        try:
            yield _Cursor(file, self._start)
        finally:
            if not getattr(file, "closed", False):
                file.seek(self._start)

    @property
    def rereadable(self) -> bool:
        """False for a pipe."""
        regular = all(isinstance(source, Path) and source.is_file() for source in self.files)
        return regular or self._start is not None


def read_tfrecord(files: Files, *, salvage: bool = False) -> Iterator[bytes]:
    """Yields each record's bytes. With `salvage`, damage ends a file with a warning."""
    data_set = DataSet(files, salvage)

    def each_record() -> Iterator[bytes]:
        for block in data_set:
            yield from block.spans.objects()
        warn_of_salvage(data_set.damage)

    return each_record()


def read_batches(
    files: Files,
    features: Mapping[str, Any] | None = None,
    feature_lists: Mapping[str, Any] | None = None,
    *,
    batch_size: int = 256,
    shard: tuple[int, int] = (0, 1),
    drop_remainder: bool = False,
    salvage: bool = False,
) -> Iterator[Batch]:
    """Yields parsed batches, in file order. Only the last may be short.

    `shard=(index, count)` reads one of `count` disjoint parts: every count-th file if the files
    divide evenly, else every count-th record.
    """
    parser = Parser(ParseExamples([], features, feature_lists))
    with within("batch_size"):
        size = read_integer(batch_size, minimum=1)
    with within("shard"):
        if len(read_integers(shard, minimum=0)) != 2 or shard[0] >= shard[1]:
            raise InvalidArgument(f"must be (index, count) with index < count, got {brief(shard)}")
    data_set = DataSet(files, salvage)
    if len(data_set.files) % shard[1] == 0:
        data_set.files, shard = data_set.files[shard[0] :: shard[1]], (0, 1)

    def each_batch() -> Iterator[Batch]:
        for records in _regroup(_every_nth(data_set, *shard), size):
            if len(records) == size or not drop_remainder:
                yield parser.parse(records)
        warn_of_salvage(data_set.damage)

    return each_batch()


def _every_nth(blocks: Iterable[Records], first: int, step: int) -> Iterator[Records]:
    for block in blocks:
        yield block[first::step]
        first = (first - len(block)) % step


def _regroup(blocks: Iterable[Records], size: int) -> Iterator[Records]:
    parts: list[Records] = []
    room = size
    for block in blocks:
        at = 0
        while at < len(block):
            parts.append(part := block[at : at + room])
            at, room = at + len(part), room - len(part)
            if not room:
                yield Records.join(parts)
                parts, room = [], size
    if parts:
        yield Records.join(parts)
