"""The server's memory during and after a burst of mixed load: python -m benchmarks.memory."""

import contextlib
import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import psutil

import opserve
import opserve_kernels as kernels
from benchmarks.timing import print_table
from opserve_kernels.records.tfrecord.frames import frame
from tests.servers import Server

CLIENTS = 16


def workload(server):
    """Bodies of 8 MB as bytes and as JSON, uploads, refusals, and callers who hang up."""
    rng, client = np.random.default_rng(0), opserve.Client(server.url, retries=0)
    x, text = rng.random(1 << 20), json.dumps({"input": rng.random(400_000).tolist()})
    rows = [{"features": {"n": n, "s": rng.bytes(400)}} for n in range(20_000)]
    file = b"".join(map(frame, kernels.encode_examples(rows)))

    def hang_up(sent):
        with server.connect() as connection:
            head = f"POST /v1/round HTTP/1.1\r\nContent-Length: {len(text)}\r\n\r\n"
            connection.sendall((head + text[:sent]).encode())
            time.sleep(0.05)

    return [
        lambda: client.round(x),
        lambda: client.reshape(x[: rng.integers(1 << 19, 1 << 20)], [-1]),
        lambda: server.http.post("/v1/round", content=text),
        lambda: server.http.post("/v1/split", content=text),
        lambda: server.http.post("/v1/tfrecord/inspect", content=file),
        lambda: server.http.post("/v1/tfrecord/convert?format=parquet", content=file),
        lambda: server.http.post("/v1/tfrecord/convert", content=file),
        lambda: hang_up(len(text) // 2),
        lambda: hang_up(len(text)),
    ]


def burst(server, seconds):
    """Resident and reserved bytes, sampled while the load lasts."""
    calls, process = workload(server), psutil.Process(server.process.pid)
    deadline, samples = time.monotonic() + seconds, []

    def caller(seed):
        rng = np.random.default_rng(seed)
        while time.monotonic() < deadline:
            with contextlib.suppress(opserve.Unavailable, httpx.TransportError, OSError):
                rng.choice(calls)()

    with ThreadPoolExecutor(CLIENTS) as pool:
        callers = [pool.submit(caller, seed) for seed in range(CLIENTS)]
        while not all(each.done() for each in callers):
            samples.append((process.memory_info().rss, server.metric("opserve_reserved_bytes")))
            time.sleep(0.1)
    for each in callers:
        each.result()
    return np.array(samples)


def main(seconds=7):
    with Server() as server:
        process = psutil.Process(server.process.pid)
        rows = [("idle", process.memory_info().rss)]
        resident, reserved = burst(server, seconds).max(axis=0)
        time.sleep(3)
        rows += [("at the peak", resident), ("reserved at the peak", reserved)]
        rows += [("3 s later", process.memory_info().rss)]
    print_table(["memory", "MB"], ((name, round(size / 1e6)) for name, size in rows))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
