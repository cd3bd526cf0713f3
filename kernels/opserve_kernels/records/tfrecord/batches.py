"""Streams of records and of parsed batches, for training: in shards, shuffled and resumable."""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from opserve_kernels.codegen.threads import at_most
from opserve_kernels.records.examples.parse import Parser
from opserve_kernels.records.examples.scan import Records
from opserve_kernels.records.files.file import File
from opserve_kernels.records.files.remote import StorageOptions
from opserve_kernels.records.files.sources import Files, Found, find_files
from opserve_kernels.records.tfrecord.read import RecordFiles, groups_by_block
from opserve_kernels.records.tfrecord.shuffle import Numbered, shuffled
from opserve_schema.errors import InvalidArgument, brief, within
from opserve_schema.ops.examples import Batch, ParseExamples
from opserve_schema.records.arguments import lists_arguments
from opserve_schema.records.tfrecord import warn_of_salvage
from opserve_schema.tensors.tensor import read_integer, read_integers

_BUFFER_BYTES = 1 << 26


def _count(name: str, given: Any, minimum: int = 0) -> int:
    with within(name):
        return read_integer(given, minimum)


class _Share:
    """One reader's part of some files. It does not depend on the seed, which ranks may vary."""

    def __init__(
        self, found: Found, shard: Any, shuffle: Any, buffer_bytes: int, salvage: bool
    ) -> None:
        with within("shard"):
            if len(pair := read_integers(shard, minimum=0)) != 2 or pair[0] >= pair[1]:
                wanted = "(index, count) with index < count"
                raise InvalidArgument(f"must be {wanted}, got {brief(shard)}")
        if shuffle is True:
            raise InvalidArgument("is a seed, such as the epoch's number, and not True", "shuffle")
        self._seed = None if shuffle is None or shuffle is False else _count("shuffle", shuffle)
        self._buffer_bytes = _count("buffer_bytes", buffer_bytes, 1)
        (index, count), self._rank = pair, pair[0]
        by_file = len(found) % count == 0
        self._reader = RecordFiles(found[index::count] if by_file else found, salvage)
        self._first, self._step = (0, 1) if by_file else pair

    def epoch(self, number: int = 0) -> Iterator[Records]:
        files, self._reader.damage = self._reader.files, []
        if self._seed is None:
            first = self._first
            for block in self._reader:
                yield block[first :: self._step]
                first = (first - len(block)) % self._step
        else:
            rng = np.random.default_rng([self._seed, number, self._rank])
            streams = (self._numbered(files[at], at) for at in rng.permutation(len(files)).tolist())
            yield from shuffled(streams, [file.name for file in files], rng, self._buffer_bytes)
        warn_of_salvage(self._reader.damage)

    def _numbered(self, file: File, number: int) -> Iterator[Numbered]:
        done = 0
        for block in self._reader.blocks_of(file):
            mine = slice((self._first + number - done) % self._step, None, self._step)
            yield block[mine], number, range(done, done := done + len(block))[mine]

    def for_ever(self) -> Iterator[Records]:
        for number in itertools.count():
            total = 0
            for block in self.epoch(number):
                total += len(block)
                yield block
            if not total:
                raise InvalidArgument("cannot be met, since this shard has no records", "steps")


@lists_arguments()
def read_tfrecord(
    files: Files,
    *,
    salvage: bool = False,
    shard: tuple[int, int] = (0, 1),
    shuffle: int | None = None,
    buffer_bytes: int = _BUFFER_BYTES,
    split: str | None = None,
    storage_options: StorageOptions = None,
) -> Iterator[bytes]:
    """Yields each record's bytes."""
    share = _Share(find_files(files, split, storage_options), shard, shuffle, buffer_bytes, salvage)
    return (record for block in share.epoch() for record in block.spans.objects())


@lists_arguments(features="A spec for each key. A TFDS folder has its own.")
def read_batches(
    files: Files,
    features: Mapping[str, Any] | None = None,
    feature_lists: Mapping[str, Any] | None = None,
    *,
    batch_size: int = 256,
    shard: tuple[int, int] = (0, 1),
    drop_remainder: bool = False,
    salvage: bool = False,
    shuffle: int | None = None,
    buffer_bytes: int = _BUFFER_BYTES,
    steps: int | None = None,
    skip: int = 0,
    threads: int | None = None,
    split: str | None = None,
    storage_options: StorageOptions = None,
) -> Iterator[Batch]:
    """Yields parsed batches, in bounded memory. Only the last may be short."""
    found = find_files(files, split, storage_options)
    if features is None and feature_lists is None:
        features = found.spec
    parser = Parser(ParseExamples([], features, feature_lists), at_most(threads))
    size, start = _count("batch_size", batch_size, 1), _count("skip", skip)
    stop = None if steps is None else _count("steps", steps)
    share = _Share(found, shard, shuffle, buffer_bytes, salvage)
    blocks = share.epoch() if steps is None else share.for_ever()

    def batches() -> Iterator[Batch]:
        done = 0
        for groups in groups_by_block(blocks, size) if stop != 0 else ():
            wanted = [group for group in groups if len(group) == size or not drop_remainder]
            yield from parser.parse_each(wanted[max(start - done, 0) : stop and stop - done])
            if (done := done + len(wanted)) >= (stop or math.inf):
                return

    return batches()
