"""Writes TFRecord files that TensorFlow reads."""

import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import get_args

from opserve_kernels.tfrecord.frames import frame
from opserve_kernels.tfrecord.stream import WINDOW_BITS
from opserve_schema.errors import InvalidArgument, not_one_of
from opserve_schema.tfrecord import Compression, PathLike, finished_file

_BY_SUFFIX: dict[str, Compression] = {
    ".gz": "gzip",
    ".gzip": "gzip",
    ".zz": "zlib",
    ".zlib": "zlib",
}


def write_tfrecord(
    path: PathLike, records: Iterable[bytes], *, compression: Compression | None = None
) -> int:
    """Writes `records` and returns their count. By default, .gz and .zlib names are compressed."""
    chosen = (compression or _BY_SUFFIX.get(Path(path).suffix.lower(), "none")).lower()
    if chosen not in get_args(Compression):
        raise not_one_of(compression, get_args(Compression), "compression")
    deflater = zlib.compressobj(wbits=WINDOW_BITS[chosen]) if chosen in WINDOW_BITS else None
    count = 0
    with finished_file(path) as file:
        for record in records:
            if not isinstance(record, bytes | bytearray | memoryview):
                raise InvalidArgument(
                    f"must be bytes, got {type(record).__name__}; encode_examples makes records",
                    f"records[{count}]",
                )
            framed = frame(bytes(record))
            file.write(deflater.compress(framed) if deflater else framed)
            count += 1
        if deflater:
            file.write(deflater.flush())
    return count
