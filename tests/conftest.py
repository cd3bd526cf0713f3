import os
import runpy
from pathlib import Path

import numpy as np
import pytest

# The reference for odd bytes. It must be chosen before protobuf is imported.
os.environ.setdefault("PROTOCOL_BUFFERS_PYTHON_IMPLEMENTATION", "python")

_POISON = Path(__file__).with_name("poison")
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(_POISON), os.getenv("PYTHONPATH")]))
runpy.run_path(str(_POISON / "sitecustomize.py"))


@pytest.fixture(scope="session")
def server():
    from tests.servers import Server

    with Server() as running:
        yield running
        assert "traceback" not in running.log.lower()


@pytest.fixture(scope="session")
def client(server):
    import opserve

    with opserve.Client(server.url) as connected:
        yield connected


@pytest.fixture(params=["in process", "over HTTP"])
def api(request):
    """Both have the same names, results and errors."""
    if request.param == "over HTTP":
        return request.getfixturevalue("client")
    import opserve_kernels

    return opserve_kernels


@pytest.fixture
def rng():
    return np.random.default_rng(20261225)
