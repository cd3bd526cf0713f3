"""Runs the tile tests as CPUs with narrower vectors would, and the fuzzer with bounds checks."""

import pytest

from opserve_kernels.codegen.jit import VECTORS
from tests.servers import python

SSE = "+sse2,+sse3,+ssse3,+sse4.1,+sse4.2"
NARROWER = {
    "avx2": {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": f"{SSE},+avx,+avx2,+fma"},
    "128-bit": {"NUMBA_CPU_NAME": "nehalem", "NUMBA_CPU_FEATURES": SSE},
}
CAN_RUN = {"avx512": ["avx2", "128-bit"], "avx2": ["128-bit"]}


@pytest.mark.parametrize("name", CAN_RUN.get(VECTORS.name, []))
def test_tiles_with_narrower_vectors(name):
    chosen = python(
        NARROWER[name], "-c", "from opserve_kernels.codegen.jit import *; print(VECTORS.name)"
    )
    assert chosen.strip() == name
    python(
        NARROWER[name],
        "-m",
        "pytest",
        "-qx",
        *(f"tests/kernels/test_{n}.py" for n in ("tiles", "functions", "layers", "integer_conv")),
    )


def test_the_scanner_and_reader_survive_fuzzing():
    assert "agree" in python({"NUMBA_BOUNDSCHECK": "1"}, "-m", "tests.fuzz", "150")
