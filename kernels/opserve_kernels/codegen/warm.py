"""Makes every kernel ready, so that no request has to compile one."""

import atexit
import os
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np

from opserve_kernels.codegen import jit, threads
from opserve_schema.tensors.json_writer import print_array

_MOST_COMPILERS = 4


def warm_up() -> None:
    """Loads the kernels. A cold cache is first filled by child processes.

    They share the work among CPUs, and take the compiler's memory with them when they end.
    """
    if not jit.cache_folder():  # a read-only file system still has a temporary folder
        temporary = tempfile.TemporaryDirectory(prefix="opserve-jit-")
        atexit.register(temporary.cleanup)
        os.environ["NUMBA_CACHE_DIR"] = temporary.name
    folder = jit.cache_folder()
    if folder and not (marker := folder / "complete").exists():
        with tempfile.TemporaryDirectory() as claims:
            command = [sys.executable, "-m", __name__, claims]
            children = [
                subprocess.Popen(command) for _ in range(min(threads.size(), _MOST_COMPILERS))
            ]
            for child in children:
                atexit.register(child.kill)
            if not any([child.wait() for child in children]):  # noqa: C419
                marker.touch()
    for kernel in jit.KERNELS:
        for dtype in kernel.dtypes:
            kernel.compile(dtype)
    next(print_array(np.zeros(1, np.float16)))  # builds its table of digits


def _compile_unclaimed(claims: str) -> None:
    for index, kernel in enumerate(jit.KERNELS):
        for dtype in kernel.dtypes:
            with suppress(FileExistsError):
                Path(claims, f"{index}-{dtype}").touch(exist_ok=False)
                kernel.compile(dtype)


if __name__ == "__main__":
    with suppress(KeyboardInterrupt):
        _compile_unclaimed(sys.argv[1])
