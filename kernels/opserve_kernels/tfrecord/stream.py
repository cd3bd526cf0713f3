"""One file's bytes to blocks of checked records."""

import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain
from typing import IO

import numpy as np

from opserve_kernels.examples.scan import Records
from opserve_kernels.spans import Spans
from opserve_kernels.tfrecord import frames
from opserve_kernels.tfrecord.frames import FRAME_BYTES, HEADER_BYTES
from opserve_schema import budget
from opserve_schema.errors import DataLoss
from opserve_schema.tfrecord import Compression

_BLOCK_BYTES = 1 << 21
_COMPRESSED_BYTES = 1 << 14  # inflated at a time, to at most 17 MB
WINDOW_BITS = {"gzip": 16 + zlib.MAX_WBITS, "zlib": zlib.MAX_WBITS}


class _BrokenStream(Exception):
    pass


def compression_of(head: bytes) -> Compression:
    # A length may start with gzip's magic number, so a sound header comes first.
    if len(head) < 2 or frames.checksum(head[:8]) == head[8:HEADER_BYTES]:
        return "none"
    if head.startswith(b"\x1f\x8b"):
        return "gzip"
    is_zlib = head[0] & 0x8F == zlib.DEFLATED and int.from_bytes(head[:2]) % 31 == 0
    return "zlib" if is_zlib else "none"


class RecordStream:
    """Iterates over one file's records in blocks. With `salvage`, damage ends it quietly."""

    def __init__(
        self, file: IO[bytes], name: str, salvage: bool, on_read: Callable[[int], None]
    ) -> None:
        self._file, self._salvage, self._on_read = file, salvage, on_read
        self._prefix = f"{name}: " if name else ""
        self._head = self._read(HEADER_BYTES)
        self.compression = compression_of(self._head)
        self.damage: str | None = None
        self.dropped_bytes = 0
        """What was read past the last sound record, decompressed, plus the rest of the file."""
        self._records = self._offset = 0

    def __iter__(self) -> Iterator[Records]:
        pending, needed, problem = bytearray(), _BLOCK_BYTES, None
        pieces = self._pieces()
        ended = False
        while not ended and not problem:
            try:
                while len(pending) < needed:
                    budget.spend()
                    pending += next(pieces)
            except StopIteration:
                ended = True
            except _BrokenStream as broken:
                problem = f"the {self.compression} stream {broken}"
            budget.check("max_decompressed_bytes", self._offset + len(pending), "bytes of records")
            block, pending, status = self._split(pending)
            if len(block):
                yield block
            if status != frames.NEEDS_MORE:
                problem = self._checksum_problem(status)
            elif len(pending) >= HEADER_BYTES:
                size = int.from_bytes(pending[:8], "little")
                budget.check("max_record_bytes", size, f"bytes in record {self._records}")
                needed = max(size + FRAME_BYTES, _BLOCK_BYTES)
                if ended:
                    problem = f"the file ends {size + FRAME_BYTES - len(pending):,} bytes early"
            elif ended and pending:
                problem = "the file ends inside the record's header"
        if problem:
            self._give_up(problem, len(pending))

    def _split(self, buffer: bytearray) -> tuple[Records, bytearray, int]:
        data = np.frombuffer(buffer, np.uint8)
        starts, sizes = np.empty((2, len(data) // FRAME_BYTES), np.int64)
        count, end, status = frames.find_frames(data, starts, sizes)
        spans = Spans(starts[:count] + data.ctypes.data, sizes[:count].copy(), data)
        first, prefix = self._records, self._prefix
        self._records, self._offset = first + count, self._offset + end
        budget.check("max_records", self._records, "records")
        budget.check("max_record_bytes", int(spans.sizes.max(initial=0)), "bytes in a record")
        return Records(spans, lambda index: f"{prefix}record {first + index}"), buffer[end:], status

    def _checksum_problem(self, status: int) -> str:
        if status == frames.BAD_PAYLOAD:
            return "its payload fails the CRC check"
        doubt = "" if self._records else ", so this is probably not a TFRecord file"
        return f"its length fails the CRC check{doubt}"

    def _give_up(self, problem: str, unused: int) -> None:
        inflated = "" if self.compression == "none" else " of the decompressed data"
        self.damage = (
            f"{self._prefix}record {self._records}, at byte {self._offset}{inflated}: {problem}"
        )
        if not self._salvage:
            remedy = (
                f"; salvage would keep the {self._records:,} before it" if self._records else ""
            )
            raise DataLoss(self.damage + remedy)
        self.dropped_bytes = unused + sum(map(len, self._rest(_BLOCK_BYTES)))

    def _read(self, size: int) -> bytes:
        data = self._file.read(size)
        self._on_read(len(data))
        return data

    def _rest(self, size: int) -> Iterator[bytes]:
        return iter(lambda: self._read(size), b"")

    def _pieces(self) -> Iterator[bytes]:
        if self.compression == "none":
            yield from chain([self._head], self._rest(_BLOCK_BYTES))
            return
        inflater = zlib.decompressobj(WINDOW_BITS[self.compression])
        for piece in chain([self._head], self._rest(_COMPRESSED_BYTES)):
            # Files that were joined have several members, and tapes pad them with zeros.
            while piece := piece.lstrip(b"\0") if inflater.eof else piece:
                if inflater.eof:
                    inflater = zlib.decompressobj(WINDOW_BITS[self.compression])
                before = inflater.copy()
                try:
                    yield inflater.decompress(piece)
                except zlib.error as error:
                    # zlib drops the output of a call that fails, so go up to the damage again.
                    with suppress(zlib.error):
                        for at in range(len(piece)):
                            yield before.decompress(piece[at : at + 1])
                    raise _BrokenStream(f"is damaged ({error})") from None
                piece = inflater.unused_data
        if not inflater.eof:
            raise _BrokenStream("is cut short")
