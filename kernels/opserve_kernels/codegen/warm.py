"""Makes every kernel ready, so that no request has to compile one."""

import atexit
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np

from opserve_kernels.codegen import jit, threads
from opserve_schema.tensors.dtypes import DType
from opserve_schema.tensors.json_writer import print_array

_MOST_COMPILERS = 4
_exiting = threading.Event()
_COMMON, _RARE = "common", "rare"
_RARE_FOLDERS = (
    "opserve_kernels.ops.integer",
    "opserve_kernels.ops.convolution.paired",
    "opserve_kernels.ops.convolution.patches",
    "opserve_kernels.formats",
    "opserve_kernels.records.tables",
)


def _tier(kernel: jit.Compilable, dtype: DType | None) -> str:
    """Only planning needs a rare kernel, and that never happens on the event loop."""
    is_rare = dtype is jit.FLOAT64 or kernel.function.__module__.startswith(_RARE_FOLDERS)
    return _RARE if is_rare else _COMMON


def _kernels(tier: str) -> list[tuple[jit.Compilable, DType | None]]:
    every = [(kernel, dtype) for kernel in jit.COMPILABLES for dtype in kernel.dtypes]
    return [(kernel, dtype) for kernel, dtype in every if _tier(kernel, dtype) == tier]


def pending() -> int:
    """How many kernels are not loaded yet."""
    return sum(len(kernel.dtypes) - len(kernel.compiled) for kernel in jit.COMPILABLES)


def warm_up(on_ready: Callable[[], None] = lambda: None) -> None:
    """Loads every kernel. If the rare ones have to be compiled, that happens after `on_ready`."""
    if not (folder := jit.cache_folder()):  # a read-only file system still has a temporary folder
        temporary = tempfile.TemporaryDirectory(prefix="opserve-jit-")
        atexit.register(temporary.cleanup)
        os.environ["NUMBA_CACHE_DIR"] = temporary.name
        folder = jit.cache_folder() or Path(temporary.name)
    next(print_array(np.zeros(1, np.float16)))  # builds its table of digits
    _load(_COMMON, folder, compilers=threads.size())
    if (folder / _RARE).exists():
        _load(_RARE, folder, compilers=0)
    on_ready()
    _load(_RARE, folder, compilers=threads.size() // 2 or 1)


def _load(tier: str, folder: Path, compilers: int) -> None:
    """A cold cache is first filled by child processes.

    They share the work among CPUs, and take the compiler's memory with them when they end.
    """
    if not (marker := folder / tier).exists():
        with tempfile.TemporaryDirectory() as claims:
            command = [sys.executable, "-m", __name__, tier, claims]
            children = [subprocess.Popen(command) for _ in range(min(compilers, _MOST_COMPILERS))]
            for child in children:
                atexit.register(_stop, child)
            if not any([child.wait() for child in children]):  # noqa: C419
                marker.touch()
    for kernel, dtype in _kernels(tier):
        if not _exiting.is_set():  # or it would fill a temporary cache that was just removed
            kernel.compile(dtype)


def _stop(child: subprocess.Popen[bytes]) -> None:
    _exiting.set()
    child.kill()
    child.wait()


def _compile_unclaimed(tier: str, claims: str) -> None:
    for kernel, dtype in _kernels(tier):
        with suppress(FileExistsError):
            Path(claims, kernel.name(dtype)).touch(exist_ok=False)
            kernel.compile(dtype)


if __name__ == "__main__":
    with suppress(KeyboardInterrupt):
        _compile_unclaimed(*sys.argv[1:])
