"""Hands a kernel to another thread of the pool, and waits for it, without going to sleep.

Waking a thread takes about 100 µs, as long as a small layer. So a helper spins for a moment after
its job, in case another follows, and so does a caller whose helper is about to finish.
"""

import platform
import threading
import time
from collections.abc import Callable
from concurrent.futures import Executor
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from opserve_host.memory import address_of
from opserve_kernels.codegen.jit import Ints, IntsOut, kernel, primitive
from opserve_schema.tensors.dtypes import Array

_SPINS = 10_000  # about 0.2 ms on x86
_STAY_SECONDS = 0.01  # then a helper goes back to the pool, where requests may be waiting


class Offer:
    """A call of `run(ranges, own)`, which is made only if a helper is free in time."""

    def __init__(self, pool: Executor, run: Callable[..., None], ranges: Array, own: int) -> None:
        self._run, self._arguments = run, (ranges, own)
        self._taken = threading.Lock()
        self._error: Exception | None = None
        self.finished = np.zeros(1, np.int64)
        try:
            seat = lingering.pop()
        except KeyError:
            pool.submit(_help, [self])
        else:
            seat.offers.append(self)
            seat.bell[0] = address_of(ranges)

    def accept(self) -> bool:
        """Makes the call, unless the offer is closed."""
        if accepted := self._taken.acquire(blocking=False):
            try:
                self._run(*self._arguments)
            except Exception as error:
                self._error = error
            self._taken.release()
        return accepted

    def close(self) -> None:
        """Waits for the call, if it was started."""
        if not self._taken.acquire(blocking=False):
            _wait_for(self.finished)
            self._taken.acquire()
        del self._run  # or the pool's queue would keep the tensors alive
        if self._error:
            raise self._error


class _Seat:
    """Where a spinning helper can be reached."""

    def __init__(self) -> None:
        self.offers: list[Offer] = []
        self.bell = np.zeros(1, np.int64)


lingering: set[_Seat] = set()


def _help(offers: list[Offer]) -> None:
    leaves = time.monotonic() + _STAY_SECONDS
    while offers and (offer := offers.pop()).accept():
        if time.monotonic() > leaves:
            offer.finished[0] = 1
            return
        lingering.add(seat := _Seat())
        _linger(offer.finished, seat.bell)
        lingering.discard(seat)
        offers = seat.offers


@primitive(types.int64(types.int64))
def _peek(context: Any, builder: Any, address: Any) -> Any:
    """Reads a word that another thread writes, after leaving the core to its sibling thread."""
    if platform.machine() in ("x86_64", "AMD64"):
        kind = ir.FunctionType(ir.VoidType(), [])
        builder.call(
            cgutils.get_or_insert_function(builder.module, kind, "llvm.x86.sse2.pause"), []
        )
    return builder.load_atomic(builder.inttoptr(address, address.type.as_pointer()), "acquire", 8)


@kernel()
def _wait_for(flag: Ints) -> None:
    for _ in range(_SPINS):
        if _peek(flag.ctypes.data):
            return


@kernel()
def _linger(finished: IntsOut, bell: Ints) -> None:
    """Each side is released when the other has let go of the GIL, so neither sleeps on it.

    The bell is the address of the next caller's range, which moves once it is in the kernel.
    """
    finished[0] = 1
    for _ in range(_SPINS):
        next_task = _peek(bell.ctypes.data)
        if next_task and _peek(next_task):
            return
