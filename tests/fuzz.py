"""Fuzzes the scanner and file reader: NUMBA_BOUNDSCHECK=1 python -m tests.fuzz ROUNDS [SEED]."""

import gzip
import io
import os
import subprocess
import sys
import zlib
from random import Random

os.environ["PROTOCOL_BUFFERS_PYTHON_IMPLEMENTATION"] = "python"

import numpy as np

import opserve_kernels as kernels
from opserve_kernels.records.examples.decode import to_rows
from opserve_kernels.records.examples.keys import KeyTable
from opserve_kernels.records.examples.scan import Columns, Records
from opserve_kernels.records.spans import Spans
from opserve_kernels.records.tfrecord.frames import frame
from tests import protos
from tests.guards import guarded_empty

PAGE = guarded_empty((1 << 20,), np.uint8, "end")
SPECS = [
    {"dtype": "int64", "default": 0},
    {"type": "var_len", "dtype": "bytes"},
    {"type": "ragged", "dtype": "float32", "partitions": [{"row_lengths": "b"}]},
    {"type": "ragged", "dtype": "int64", "partitions": [{"row_starts": "b"}, {"row_splits": ""}]},
    {"type": "sparse", "dtype": "int64", "index_key": "b", "value_key": "a", "size": 9},
    {"dtype": "int32", "decode": "tensor", "shape": [-1], "default": [0]},
]


def decode_at_a_guard_page(record):
    place = PAGE[len(PAGE) - len(record) :]
    place[:] = np.frombuffer(record, np.uint8)
    spans = Spans(np.array([place.ctypes.data]), np.array([len(record)]), PAGE)
    try:
        return to_rows(Columns(Records(spans), KeyTable(is_open=True)))[0]
    except kernels.DataLoss:
        return None


def upb_decode(record):
    """Pure-Python protobuf misreads padded tags, which its C implementation reads as we do."""
    code = f"from tests.protos import decode; print(repr(decode({record!r})))"
    env = os.environ | {"PROTOCOL_BUFFERS_PYTHON_IMPLEMENTATION": "upb", "PYTHONUTF8": "1"}
    return subprocess.check_output([sys.executable, "-c", code], env=env).decode().strip()


def parse(records, specs):
    try:
        return repr(kernels.parse_examples(records, specs).features["a"])
    except (kernels.InvalidArgument, kernels.DataLoss) as error:
        assert "record" in str(error)
        return str(error)


def check_records(random):
    odd = protos.OddRecords(random)
    records = [odd.record() if random.random() < 0.4 else odd.mutated() for _ in range(20)]
    integer = random.getrandbits(random.randint(1, 63))
    value = random.choice([integer, -integer, random.random(), "text"])
    records += kernels.encode_examples([{"features": {"a": value, "b": [1, 2]}}])
    records.append(odd.mutated(records[-1]))
    expected = list(map(decode_at_a_guard_page, records))
    for record, row in zip(records, expected, strict=True):
        assert repr(row) == repr(protos.decode(record)) or repr(row) == upb_decode(record), record
        parse([record], {"a": random.choice(SPECS)})
        # A second spec that is no scalar turns the tabular shortcut off.
        kind, default = random.choice([("int64", 7), ("float32", 7), ("bytes", "7")])
        spec = {"a": {"dtype": kind, "default": default}}
        batch = random.choice([[record], [records[-2], record, record]])  # it remembers entries
        assert parse(batch, spec) == parse(batch, spec | {"absent": SPECS[1]}), record
    sound = [record for record, row in zip(records, expected, strict=True) if row]
    assert repr(kernels.decode_examples(sound)) == repr(list(filter(None, expected)))
    return sound


def check_file(random, records):
    """Damage is refused, and whatever is read is a prefix of what was written."""
    compress = random.choice([bytes, bytes, gzip.compress, zlib.compress])
    data = bytearray(compress(b"".join(map(frame, records))))
    report = kernels.inspect_tfrecord(io.BytesIO(data))
    assert report.records == len(records)
    kernels.parse_examples(records, report.spec)
    at = random.randint(0, len(data))
    data[at : at + random.choice([0, 1, 4, 10**6])] = random.randbytes(random.choice([0, 1, 4]))
    kept = []
    try:
        for record in kernels.read_tfrecord(io.BytesIO(data)):
            kept.append(record)
    except kernels.DataLoss:
        assert kernels.inspect_tfrecord(io.BytesIO(data), salvage=True).records == len(kept)
    else:
        assert kept == records or len(data) <= at + 4, "only a cut between records can pass"
    assert kept == records[: len(kept)]


def main(rounds, seed=0):
    for number in range(rounds):
        random = Random(f"{seed}/{number}")
        check_file(random, check_records(random))
    print(f"{22 * rounds:,} records and {rounds:,} files agree")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
