"""The one bounded pool, which runs both requests and the helpers that they ask for.

Kernels are serial and release the GIL. Each thread starts on its own range of a kernel's tasks,
which keeps its data in its own cache, and then takes from the others. The caller works too, so a
job finishes even when no helper is free: nothing can deadlock.
"""

import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from loky import cpu_count
from numba import types

from opserve_kernels.codegen.handoff import Offer, lingering
from opserve_kernels.codegen.jit import helper, primitive
from opserve_schema import budget
from opserve_schema.tensors.dtypes import Array

BYTE_WORK = 4  # copying a byte, in multiplies or adds
_WORK_PER_HELPER = 4_000_000  # less work than this ends before a helper has woken
_WORK_PER_ROUND = 2_000_000_000  # tens of milliseconds, after which a request may be stopped
_LINE = 8  # a range, which is its next task and its end, has a cache line to itself

_size: int | None = None


def set_size(threads: int) -> None:
    global _size
    _size = threads
    executor.cache_clear()


def size() -> int:
    """The CPUs that affinity and the container's quota allow, unless set."""
    global _size
    if _size is None:
        _size = int(cpu_count())
    return _size


@functools.cache
def executor() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(size(), thread_name_prefix="opserve")


if hasattr(os, "register_at_fork"):  # a forked child, such as a DataLoader worker, has no threads
    os.register_at_fork(after_in_child=executor.cache_clear)
    os.register_at_fork(after_in_child=lingering.clear)


def is_shared(work: int) -> bool:
    return work >= 2 * _WORK_PER_HELPER


def share(run: Callable[[Array, int], None], tasks: int, work: int, threads: int | None) -> None:
    """Calls `run(ranges, own)` on up to `threads` threads, which `claim` the tasks among them."""
    if not is_shared(work):
        run(np.array([0, tasks]), 0)
        return
    count = min(threads or size(), size(), tasks, work // _WORK_PER_HELPER)
    per_round = max(count, tasks * _WORK_PER_ROUND // work)
    for first in range(0, tasks, per_round):
        budget.spend()
        length, ranges = min(per_round, tasks - first), np.empty(count * _LINE, np.int64)
        for own in range(count):
            ranges[own * _LINE] = first + length * own // count
            ranges[own * _LINE + 1] = first + length * (own + 1) // count
        offers = [Offer(executor(), run, ranges, own) for own in range(1, count)]
        try:
            run(ranges, 0)
        finally:  # helpers may hold raw addresses, so they must end before the arrays do
            for offer in offers:
                offer.close()


@primitive(types.int64(types.int64[::1], types.int64))
def _increment(context: Any, builder: Any, array: Any, index: Any) -> Any:
    """Adds one to an entry, atomically, and gives its old value."""
    entry = builder.gep(context.make_array(types.int64[::1])(context, builder, array).data, [index])
    return builder.atomic_rmw("add", entry, context.get_constant(types.int64, 1), "monotonic")


@helper
def claim(ranges: Array, own: int) -> int:
    """The next task of the thread's own range, or when that is done of another's, or -1."""
    for step in range(0, len(ranges), _LINE):
        at = (own * _LINE + step) % len(ranges)
        task: int = _increment(ranges, at)
        if task < ranges[at + 1]:
            return task
    return -1
