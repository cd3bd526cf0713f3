"""Image files inside records, as pixels."""

from collections.abc import Callable
from threading import Thread

from opserve_host.memory import aligned_empty, check_fits
from opserve_kernels.ops.images import decode_one
from opserve_kernels.records.examples.source import Source
from opserve_schema import budget
from opserve_schema.errors import InvalidArgument, OpserveError
from opserve_schema.ops.images import DecodeImage
from opserve_schema.records.features import FixedLenFeature
from opserve_schema.tensors.dtypes import Array


def decode_pictures(source: Source, spec: FixedLenFeature, threads: int) -> Array:
    """`[records that have the key, *shape]`. With a side of -1, nothing is resized."""
    files, rows = source.values(), source.present.tolist()
    *sides, channels = spec.shape
    op = DecodeImage([], channels=channels, size=None if -1 in sides else sides)

    def decoded(at: int) -> Array:
        try:
            return decode_one(files[at], op)
        except OpserveError as error:
            raise type(error)(f"{source.place(rows[at])} {error.reason}") from None

    if not rows and -1 in sides and source.columns.size:
        raise InvalidArgument("no record has the key, so nothing settles the -1 in shape")
    first = decoded(0) if rows and -1 in sides else None
    shape = [
        max(side, 0) if first is None or side > 0 else first.shape[at]
        for at, side in enumerate(spec.shape)
    ]
    budget.spend_on((len(rows), *shape), 1)
    check_fits(len(rows) * budget.elements(shape))
    batch = aligned_empty((len(rows), *shape), spec.dtype)

    def fill(at: int) -> None:
        pixels = decoded(at) if at or first is None else first
        if list(pixels.shape) != shape:
            found = f"is {list(pixels.shape)}, but the batch needs {shape}"
            raise source.fault(rows[at], f"{found}; a spec with a height and a width resizes")
        batch[at] = pixels

    _share_out(fill, len(rows), threads)
    return batch


def _share_out(work: Callable[[int], None], count: int, threads: int) -> None:
    """Raises the error of the first index that has one.

    A ThreadPoolExecutor would refuse to work in a thread that outlives the main one.
    """
    indices, errors = iter(range(count)), {}

    def take_turns() -> None:
        for index in indices:
            try:
                work(index)
            except BaseException as error:
                errors[index] = error
            if errors:
                return

    helpers = [Thread(target=take_turns) for _ in range(min(threads, count) - 1)]
    for helper in helpers:
        helper.start()
    take_turns()
    for helper in helpers:
        helper.join()
    if errors:
        raise errors[min(errors)]
