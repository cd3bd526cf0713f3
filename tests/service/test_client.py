import asyncio
import inspect
import subprocess
import sys

import httpx
import numpy as np
import pytest

import opserve
import opserve_kernels
from opserve_schema.ops.table import OPS
from tests.servers import ROOT, free_port


def public(namespace):
    return {name for name in dir(namespace) if not name.startswith("_")}


def test_every_entry_point_has_every_op_with_its_signature():
    assert public(opserve.Client) ^ public(opserve.AsyncClient) == {"close", "aclose"}
    for model in OPS.values():
        for owner in (opserve.Client(), opserve.AsyncClient(), opserve_kernels):
            call = getattr(owner, model.name)
            assert call.__doc__.startswith(model.__doc__)
            assert all(f" {name}: " in call.__doc__ for name in inspect.signature(model).parameters)
            assert list(inspect.signature(call).parameters) == list(
                inspect.signature(model).parameters
            )


def test_the_client_imports_neither_numba_nor_fastapi():
    code = "import opserve, sys; print({'numba', 'fastapi', 'pyarrow'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code]).strip() == b"set()"


def test_mypy_sees_arguments_and_results(tmp_path):
    (tmp_path / "use.py").write_text(
        "import numpy as np, opserve\n"
        "client, x = opserve.Client(), np.ones((1, 1, 1))\n"
        "client.conv(x, opserve.Cached(x), strides=[1], padding='SAME').sum()\n"
        "client.parse_examples([b''], {'a': opserve.FixedLenFeature([], opserve.int64)}).features\n"
        "client.conv(x, x, stride=2)\n"
        "client.conv(x, x, padding='same')\n"
        "client.split(x, num=1).shape\n"
    )
    command = [sys.executable, "-m", "mypy", tmp_path / "use.py"]
    report = subprocess.run(command, capture_output=True, text=True, cwd=ROOT).stdout
    assert [line.split(":")[1] for line in report.splitlines() if ": error" in line] == [
        "5",
        "6",
        "7",
    ]


def test_the_async_client(server, tmp_path):
    opserve_kernels.write_tfrecord(path := tmp_path / "data", [b"one", b"two"])

    async def use():
        async with opserve.AsyncClient(server.url) as client:
            rounded = await asyncio.gather(
                *(client.round(np.full(10**5, n + 0.25)) for n in range(8))
            )
            assert [int(each.mean()) for each in rounded] == list(range(8))
            assert [record async for record in client.read_tfrecord(path)] == [b"one", b"two"]
            assert (await client.inspect_tfrecord(path)).records == 2
            assert (await client.convert_tfrecord(path, tmp_path / "o.records")).records == 2
            assert (await client.info())["version"] == opserve.__version__

    asyncio.run(use())


class Flaky(httpx.HTTPTransport):
    """Fails in the given ways, and then passes requests on to the real server."""

    def __init__(self, *failures):
        super().__init__()
        self.failures = list(failures)

    def handle_request(self, request):
        if not self.failures:
            return super().handle_request(request)
        if isinstance(failure := self.failures.pop(0), int):
            return httpx.Response(failure, html="<h1>from a proxy</h1>")
        raise failure("injected")


def test_failed_connections_and_overload_are_retried(server):
    flaky = Flaky(httpx.ConnectError, 429, 503, httpx.RemoteProtocolError)
    assert opserve.Client(server.url, transport=flaky).round(1.5) == 2


@pytest.mark.parametrize(
    ("failure", "error"),
    [
        (httpx.ReadTimeout, opserve.Timeout),
        (413, opserve.TooLarge),
        (500, opserve.OpserveError),
        (200, opserve.OpserveError),
    ],
)
def test_what_is_not_retried(server, failure, error):
    with pytest.raises(error):
        opserve.Client(server.url, transport=Flaky(failure)).round(1.5)


def test_no_server():
    with pytest.raises(opserve.Unavailable, match="no server answers"):
        opserve.Client(f"127.0.0.1:{free_port()}", retries=1).round(1.5)
