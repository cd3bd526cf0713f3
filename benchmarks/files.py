"""File to Arrow against tfx-bsl, and memory on a large file: python -m benchmarks.files --help."""

import argparse
import contextlib
import os
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

import opserve
import opserve_kernels as kernels
from benchmarks.timing import print_row, print_table, race
from tests.servers import OPSERVE, Server


def tabular_records():
    """Like a table of taxi trips: 18 columns of three kinds, with some cells empty."""
    rng = np.random.default_rng(0)
    makers = [lambda: int(rng.integers(5000)), rng.random, lambda: f"company {rng.integers(60)}"]

    def row():
        return {
            f"trip_column_{n}": {} if rng.random() < 0.05 else makers[n % 3]() for n in range(18)
        }

    return kernels.encode_examples([{"features": row()} for _ in range(5000)])


def repeated(sample, size, path):
    data = sample.read_bytes()
    with path.open("wb") as file:
        file.writelines([data] * -(-size // len(data)))
    return path


def against_tfx(path, python):
    cpus = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(cpus)])
    records = kernels.inspect_tfrecord(path).records
    ours = race({0: lambda: kernels.convert_tfrecord(path, path.with_suffix(".arrow"))}, rounds=2)[
        0
    ]
    theirs = float(
        subprocess.check_output([python, Path(__file__).parent / "peers/tfx_decode.py", path])
    )
    os.sched_setaffinity(0, cpus)
    print_table(
        ["tfx-bsl, records/s", "opserve, records/s", "speed-up"],
        [(round(records / theirs), round(records / ours), theirs / ours)],
    )


def peak_mb(pid):
    return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) // 1000


def memory(path):
    output, size = path.with_suffix(".parquet"), f"{path.stat().st_size / 1e9:.1f} GB"
    for arguments in (["inspect", path], ["convert", path, "-o", output]):
        start, peak = time.perf_counter(), 0
        process = psutil.Popen(
            [OPSERVE, *arguments], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        while process.status() != psutil.STATUS_ZOMBIE:
            with contextlib.suppress(IndexError):  # it has just ended
                peak = peak_mb(process.pid)
            time.sleep(0.05)
        assert process.wait() == 0
        print_row(f"opserve {arguments[0]}", size, time.perf_counter() - start, peak)
    with Server() as server, opserve.Client(server.url) as client:
        for name, call in {
            "inspect": lambda: client.inspect_tfrecord(path),
            "convert": lambda: client.convert_tfrecord(path, output),
        }.items():
            start = time.perf_counter()
            call()
            print_row(
                f"{name} over HTTP", size, time.perf_counter() - start, peak_mb(server.process.pid)
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tfx", type=Path, help="a Python that can import tfx_bsl")
    parser.add_argument("--sample", help="a TFRecord file to repeat, in place of generated records")
    parser.add_argument("--gigabytes", type=float, nargs="*", default=[0.2, 2])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        records = kernels.read_tfrecord(options.sample) if options.sample else tabular_records()
        kernels.write_tfrecord(sample := Path(folder, "sample"), records)
        if options.tfx:
            against_tfx(repeated(sample, 10**8, Path(folder, "data")), options.tfx)
        print_table(["work", "file", "seconds", "peak MB"])
        for gigabytes in options.gigabytes:
            memory(repeated(sample, int(gigabytes * 1e9), Path(folder, "data")))
