"""The service against a raw socket, Triton and MLServer: python -m benchmarks.wire --help."""

import argparse
import contextlib
import functools
import json
import multiprocessing
import os
import re
import socket
import subprocess
import tempfile
from pathlib import Path

import httpx
import numpy as np

import opserve
from benchmarks.timing import print_table, race
from tests.servers import Server, answers, free_port, wait_until

PEERS = Path(__file__).with_name("peers")
TENSOR = np.random.default_rng(0).standard_normal(4 << 20, np.float32) * 100


def fill(connection, buffer):
    view = memoryview(buffer).cast("B")
    while view:
        if not (count := connection.recv_into(view)):
            raise EOFError
        view = view[count:]


def echo(listener):
    connection, buffer = listener.accept()[0], np.empty_like(TENSOR)
    with contextlib.suppress(EOFError):
        while True:
            fill(connection, buffer)
            connection.sendall(buffer)


def large_tensors(server, triton_environment):
    listener = socket.create_server(("127.0.0.1", 0))
    multiprocessing.Process(target=echo, args=[listener], daemon=True).start()
    raw = socket.create_connection(listener.getsockname())
    client = opserve.Client(server.url)
    np.testing.assert_array_equal(client.round(TENSOR), np.rint(TENSOR))
    calls = {
        "raw socket echo": lambda: (raw.sendall(TENSOR), fill(raw, np.empty_like(TENSOR))),
        "opserve": lambda: client.round(TENSOR),
    }
    times = race(calls, seconds=0.3)

    triton = [triton_environment / "bin/python", PEERS / "triton_round.py", str(free_port())]
    times["Triton"] = float(subprocess.check_output(triton, cwd=PEERS.parent.parent).split()[-1])
    rows = ((name, 1000 * time, time / times["opserve"]) for name, time in times.items())
    print_table(["16 MiB there and back", "ms", "over opserve's"], rows)


def infer_body(values):
    tensor = {"name": "input", "datatype": "FP32", "shape": [len(values)], "data": values.tolist()}
    return json.dumps({"inputs": [tensor]})


def requests_per_second(url):
    with tempfile.NamedTemporaryFile("w", suffix=".lua") as script:
        script.write(f"wrk.method = 'POST'\nwrk.body = '{infer_body(TENSOR[:4])}'\n")
        script.write("wrk.headers['Content-Type'] = 'application/json'\n")
        script.flush()
        report = subprocess.check_output(
            ["wrk", "-t1", "-c16", "-d5s", "-s", script.name, url], text=True
        )
    assert "Non-2xx" not in report, report
    return round(float(re.search(r"Requests/sec:\s*([\d.]+)", report)[1]))


@contextlib.contextmanager
def mlserver(environment, **settings):
    settings |= {f"{name}_PORT": free_port() for name in ("HTTP", "GRPC", "METRICS")}
    settings |= {"HOST": "127.0.0.1", "MODEL_NAME": "round"}
    settings |= {"MODEL_IMPLEMENTATION": "mlserver_round.Round"}
    env = os.environ | {f"MLSERVER_{name}": str(value) for name, value in settings.items()}
    with tempfile.TemporaryDirectory() as folder:
        peer = subprocess.Popen(
            [environment / "bin/mlserver", "start", folder],
            env=env | {"PYTHONPATH": str(PEERS)},
            cwd=folder,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        try:
            base = f"http://127.0.0.1:{settings['HTTP_PORT']}"
            wait_until(lambda: answers(f"{base}/v2/models/round/ready"), 60)
            yield base
        finally:
            peer.terminate()
            peer.wait(30)


def json_caller(url, accepts_gzip):
    """Sends a 1 MiB tensor, after checking the reply once."""
    values = TENSOR[: 1 << 18]
    http = httpx.Client(headers={"Content-Type": "application/json"}, timeout=60)
    if not accepts_gzip:
        http.headers["Accept-Encoding"] = ""
    call = functools.partial(http.post, url, content=infer_body(values).encode())
    assert call().json()["outputs"][0]["data"] == np.rint(values).tolist()
    return call


def json_requests(server, environment):
    """All get the same /v2 request. Tuned, MLServer has no worker process, log or gzip."""
    with (
        mlserver(environment) as installed,
        mlserver(environment, PARALLEL_WORKERS=0, DEBUG="false") as tuned,
    ):
        bases = {"opserve": server.url, "MLServer as installed": installed, "MLServer tuned": tuned}
        urls = {name: f"{base}/v2/models/round/infer" for name, base in bases.items()}
        calls = {name: json_caller(url, name != "MLServer tuned") for name, url in urls.items()}
        times = race(calls, rounds=5)
        rates = [{name: requests_per_second(url) for name, url in urls.items()} for _ in range(3)]
    rows = ((name, max(each[name] for each in rates), 1000 * times[name]) for name in urls)
    print_table(["JSON", "small requests a second", "1 MiB tensor, ms"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("triton", type=Path, help="a virtual environment with nvidia-pytriton")
    parser.add_argument("mlserver", type=Path, help="a virtual environment with mlserver")
    options = parser.parse_args()
    with Server() as running:
        large_tensors(running, options.triton.absolute())
        json_requests(running, options.mlserver.absolute())
