"""A record's frame: its uint64 length, that length's CRC, the payload, and the payload's CRC.

The CRC is compiled here because a call into a package for each record would cost as much as
parsing it.
"""

import struct
from typing import Any

import numpy as np

from opserve_kernels.codegen.jit import Bytes, IntsOut, kernel, outlined, wide
from opserve_kernels.records.spans import byte, uint32, word
from opserve_schema.tensors.dtypes import Array

HEADER_BYTES, FRAME_BYTES = 12, 16
NEEDS_MORE, BAD_LENGTH, BAD_PAYLOAD = range(3)


def _slicing_tables() -> Array:
    """For each of 8 positions, what a byte there adds to a CRC-32C."""
    tables, crc = [], np.arange(256)
    for _ in range(8):
        for _ in range(8):
            crc = crc >> 1 ^ (crc & 1) * 0x82F63B78
        tables.append(crc)
    return np.concatenate(tables).astype(np.uint32)


_TABLES = _slicing_tables()


@outlined
def _masked_crc(data: Any, at: int, end: int) -> int:
    crc = 0xFFFFFFFF
    while at + 8 <= end:
        bits, crc = word(data, at) ^ crc, 0
        for index in range(8):
            crc ^= byte(_TABLES, (7 - index) * 256 + (bits >> 8 * index & 0xFF))
        at += 8
    for index in range(at, end):
        crc = crc >> 8 ^ byte(_TABLES, (crc ^ byte(data, index)) & 0xFF)
    crc ^= 0xFFFFFFFF
    return (crc >> 15 | crc << 17) + 0xA282EAD8 & 0xFFFFFFFF


@kernel()
def _checksum(data: Bytes) -> int:
    return _masked_crc(data, wide(0), len(data))


def checksum(data: bytes) -> bytes:
    return struct.pack("<I", _checksum(np.frombuffer(data, np.uint8)))


def starts_with_header(data: bytes) -> bool:
    return checksum(data[:8]) == data[8:HEADER_BYTES]


def frame(record: bytes) -> bytes:
    length = struct.pack("<Q", len(record))
    return b"".join([length, checksum(length), record, checksum(record)])


@kernel()
def find_frames(data: Bytes, starts: IntsOut, sizes: IntsOut) -> tuple[int, int, int]:
    """Lists the whole, sound records. Gives their count, where they end, and what stopped them."""
    at = count = 0
    while at + HEADER_BYTES <= len(data):
        size, start = word(data, at), at + HEADER_BYTES
        if _masked_crc(data, at, at + 8) != uint32(data, at + 8):
            return count, at, BAD_LENGTH
        if not 0 <= size <= len(data) - at - FRAME_BYTES:
            break
        if _masked_crc(data, start, start + size) != uint32(data, start + size):
            return count, at, BAD_PAYLOAD
        starts[count], sizes[count] = start, size
        at, count = at + size + FRAME_BYTES, count + 1
    return count, at, NEEDS_MORE
