"""Mixed load at twice what the server admits: python -m benchmarks.soak [SECONDS]."""

import json
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil

import opserve
import opserve_kernels as kernels
from benchmarks.timing import print_row, print_table
from opserve_schema.errors import Busy
from tests.servers import Server

THREADS, QUEUE = 2, 4


def workload(server, folder):
    """Calls that each tell whether their reply was right."""
    rng, client = np.random.default_rng(0), opserve.Client(server.url, retries=0)
    x, large = rng.standard_normal((8, 56, 56, 64), np.float32), rng.random(1 << 20) * 99
    filters = [opserve.Cached(rng.standard_normal((3, 3, 64, 128), np.float32)) for _ in range(8)]
    convolved = [kernels.conv(x, w) for w in filters]
    records = kernels.encode_examples([{"features": {"n": n, "s": str(n)}} for n in range(20_000)])
    kernels.write_tfrecord(path := Path(folder, "data.gz"), records)
    steps = [{"name": "a", "op": "conv", "input": x, "filter": filters[0]}]
    steps += [{"name": "b", "op": "pool", "input": {"from": "a"}, "mode": "max"}]
    pooled, spec = convolved[0].max((1, 2), keepdims=True), {"n": {"dtype": "int64"}}
    text = json.dumps({"input": large[:50_000].tolist()})

    def as_json(_):
        reply = server.http.post("/v1/round", content=text)
        if reply.status_code == 429:
            raise Busy("")
        return reply.json()["output"]["data"] == np.rint(large[:50_000]).tolist()

    return [
        lambda n: np.array_equal(client.conv(x, filters[n % 8]), convolved[n % 8]),
        lambda _: np.array_equal(client.pipeline(steps, ["b"])["b"], pooled),
        lambda _: np.array_equal(client.round(large), np.rint(large)),
        lambda n: client.round(n + 0.25) == n,
        lambda _: (
            client.parse_examples(records, spec).features["n"].tolist() == list(range(20_000))
        ),
        lambda _: client.inspect_tfrecord(path).features["n"].max == 19_999,
        as_json,
    ]


def caller(calls, seed, deadline):
    rng, outcomes = np.random.default_rng(seed), Counter()
    while time.monotonic() < deadline:
        try:
            outcomes["right" if rng.choice(calls)(int(rng.integers(999))) else "wrong"] += 1
        except opserve.OpserveError as error:
            outcomes[error.status] += 1
    return outcomes


def main(seconds=600):
    # The cache holds only some of the filters, so it evicts throughout.
    server = Server(threads=THREADS, max_queue=QUEUE, cache_bytes=3_000_000)
    with server, tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(64) as pool:
        calls, start = workload(server, folder), time.monotonic()
        callers = [
            pool.submit(caller, calls, n, start + seconds) for n in range(2 * (THREADS + QUEUE))
        ]
        print_table(["second", "mean MB", "slowest health check, ms"])
        for part in range(1, 11):
            sizes, waits = [], []
            while time.monotonic() < start + part * seconds / 10:
                sizes.append(psutil.Process(server.process.pid).memory_info().rss)
                waits.append(server.http.get("/healthz").raise_for_status().elapsed.total_seconds())
                time.sleep(0.2)
            print_row(part * seconds // 10, round(np.mean(sizes) / 1e6), round(1000 * max(waits)))
        outcomes = sum((each.result() for each in callers), Counter())
    print(dict(outcomes))
    assert outcomes.keys() <= {"right", 429}


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
