"""Output files on a disk or in a bucket. None appears unless all of a set are whole."""

import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from opserve_host.outputs import finished_file, refuse_inputs
from opserve_kernels.records.files.file import File
from opserve_kernels.records.files.remote import RemoteFile, StorageOptions, place_of
from opserve_schema.errors import InvalidArgument
from opserve_schema.records.tfrecord import PathLike


def _local(inputs: Iterable[File]) -> list[str]:
    return [file.path for file in inputs if type(file) is File]


@contextmanager
def staged(
    names: Sequence[str], inputs: Sequence[File] = (), options: StorageOptions = None
) -> Iterator[list[Path]]:
    """Where to write the files, which have one folder. On success they get their names."""
    places = [place_of(name, options) for name in names]
    is_remote = isinstance(places[0], RemoteFile)
    for name in set(names) & {file.path for file in inputs}:
        raise InvalidArgument(f"{name!r} is also an input", "output")
    refuse_inputs(names, _local(inputs))
    beside = None if is_remote else Path(names[0]).parent
    if beside:
        beside.stat()  # so that an error names the folder, and not our temporary one
    with tempfile.TemporaryDirectory(".partial", ".", beside) as folder:
        yield (drafts := [Path(folder, str(index)) for index in range(len(names))])
        for draft, name, place in zip(drafts, names, places, strict=True):
            if isinstance(place, RemoteFile):
                place.upload(draft)
            else:
                draft.replace(name)


@contextmanager
def output_file(
    path: PathLike,
    compression: str = "none",
    inputs: Sequence[File] = (),
    options: StorageOptions = None,
) -> Iterator[IO[bytes]]:
    """`finished_file`, for a URL too."""
    if isinstance(place_of(name := os.fspath(path), options), RemoteFile):
        with staged([name], inputs, options) as (draft,), finished_file(draft, compression) as file:
            yield file
    else:
        with finished_file(path, compression, _local(inputs)) as file:
            yield file
