"""Small TFRecord files, framed without our writer."""

import struct

import crc32c
import pyarrow as pa

import opserve_kernels as kernels

ROWS = [
    {
        "features": {"id": 0, "tags": ["a", "b"], "x": 0.1, "never": {}},
        "feature_lists": {"t": [[1], {}]},
    },
    {"features": {"id": 2**60, "tags": {"bytes": []}, "x": {}}},
    {
        "features": {"id": 2, "tags": ["a"], "x": float("nan"), "a,b/c": b"\xff\0"},
        "feature_lists": {"t": []},
    },
]


RECORDS = kernels.encode_examples(ROWS)


def framed(records):
    """The file format, by an independent CRC."""

    def checked(data):
        crc = crc32c.crc32c(data)
        return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)

    return b"".join(checked(struct.pack("<Q", len(record))) + checked(record) for record in records)


def snappy(data, block=40):
    parts = (
        pa.compress(data[at : at + block], "snappy", True) for at in range(0, len(data), block)
    )
    return b"".join(struct.pack(">I", len(part)) + part for part in parts)


PLAIN = framed(RECORDS)


def numbered(first, stop):
    return kernels.encode_examples([{"features": {"id": n}} for n in range(first, stop)])


def examples(*features):
    return kernels.encode_examples([{"features": each} for each in features])
