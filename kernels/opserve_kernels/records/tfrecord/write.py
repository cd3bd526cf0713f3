"""Writes TFRecord files that TensorFlow reads."""

from collections.abc import Iterable
from typing import get_args

from opserve_host.outputs import compression_for
from opserve_kernels.records.files.outputs import output_file
from opserve_kernels.records.files.remote import StorageOptions
from opserve_kernels.records.tfrecord.frames import frame
from opserve_schema.errors import InvalidArgument, not_one_of
from opserve_schema.records.arguments import lists_arguments
from opserve_schema.records.tfrecord import Compression, PathLike
from opserve_schema.tensors.tensor import as_plain


@lists_arguments()
def write_tfrecord(
    path: PathLike,
    records: Iterable[bytes],
    *,
    compression: Compression | None = None,
    storage_options: StorageOptions = None,
) -> int:
    """Writes `records` and returns their count. The file appears only on success."""
    chosen = (compression or compression_for(path)).lower()
    if chosen not in get_args(Compression):
        raise not_one_of(compression, get_args(Compression), "compression")
    count = 0
    with output_file(path, chosen, options=storage_options) as file:
        for record in records:
            # tf.data yields scalar tensors.
            is_scalar = getattr(record, "shape", None) == () and not isinstance(record, bytes)
            payload = as_plain(record) if is_scalar else record
            if not isinstance(payload, bytes | bytearray | memoryview):
                raise InvalidArgument(
                    f"must be bytes, got {type(record).__name__}; encode_examples makes records",
                    f"records[{count}]",
                )
            file.write(frame(bytes(payload)))
            count += 1
    return count
