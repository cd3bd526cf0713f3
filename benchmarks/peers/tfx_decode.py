"""Prints the seconds that tfx-bsl takes to decode a file's records, for benchmarks/files.py.

The records are in memory before the clock starts, and nothing is written, which favours it.
"""

import struct
import sys
import time
from pathlib import Path

from tfx_bsl.cc.tfx_bsl_extension.coders import ExamplesToRecordBatchDecoder

data, at, records = Path(sys.argv[1]).read_bytes(), 0, []
while at < len(data):
    (size,) = struct.unpack_from("<Q", data, at)
    records.append(data[at + 12 : at + 12 + size])
    at += size + 16

times = []
for _ in range(3):
    decoder, start = ExamplesToRecordBatchDecoder(), time.perf_counter()
    rows = sum(
        decoder.DecodeBatch(records[n : n + 4096]).num_rows for n in range(0, len(records), 4096)
    )
    times.append(time.perf_counter() - start)
    assert rows == len(records)
print(min(times))
