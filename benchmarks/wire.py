"""The service against a raw socket, Triton and MLServer: python -m benchmarks.wire --help."""

import argparse
import contextlib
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


def json_requests(server, mlserver_environment):
    """Both get the same /v2 request. MLServer runs without worker processes, its faster way."""
    settings = {"HOST": "127.0.0.1", "PARALLEL_WORKERS": 0, "DEBUG": "false"}
    settings |= {f"{name}_PORT": free_port() for name in ("HTTP", "GRPC", "METRICS")}
    env = os.environ | {f"MLSERVER_{name}": str(value) for name, value in settings.items()}
    env |= {"MLSERVER_MODEL_NAME": "round", "MLSERVER_MODEL_IMPLEMENTATION": "mlserver_round.Round"}
    with tempfile.TemporaryDirectory() as folder:
        command = [mlserver_environment / "bin/mlserver", "start", folder]
        peer = subprocess.Popen(
            command,
            env=env | {"PYTHONPATH": str(PEERS)},
            cwd=folder,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        try:
            bases = {"opserve": server.url, "MLServer": f"http://127.0.0.1:{settings['HTTP_PORT']}"}
            wait_until(lambda: answers(f"{bases['MLServer']}/v2/models/round/ready"), 60)
            http = httpx.Client(
                headers={"Content-Type": "application/json", "Accept-Encoding": "identity"},
                timeout=60,
            )
            body, rows = infer_body(TENSOR[: 1 << 18]), []
            for name, base in bases.items():
                url = f"{base}/v2/models/round/infer"
                assert (
                    http.post(url, content=body).json()["outputs"][0]["data"]
                    == np.rint(TENSOR[: 1 << 18]).tolist()
                )
                seconds = race({name: lambda url=url: http.post(url, content=body)}, rounds=2)[name]
                rows.append((name, requests_per_second(url), 1000 * seconds))
            print_table(["JSON", "small requests a second", "1 MiB tensor, ms"], rows)
        finally:
            peer.terminate()
            peer.wait(30)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("triton", type=Path, help="a virtual environment with nvidia-pytriton")
    parser.add_argument("mlserver", type=Path, help="a virtual environment with mlserver")
    options = parser.parse_args()
    with Server() as running:
        large_tensors(running, options.triton.absolute())
        json_requests(running, options.mlserver.absolute())
