"""The one bounded pool, which runs both requests and the helpers that they ask for.

Kernels are serial and release the GIL. Threads share a kernel's tasks through a counter, and
the caller works too, so a job finishes even when no helper is free: nothing can deadlock.
"""

import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from loky import cpu_count
from numba import types

from opserve_kernels.jit import helper, primitive
from opserve_schema import budget
from opserve_schema.dtypes import Array

_WORK_PER_HELPER = 4_000_000  # less work than this ends before a helper has woken
_WORK_PER_ROUND = 2_000_000_000  # tens of milliseconds, after which a request may be stopped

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


def share(run: Callable[[Array], None], tasks: int, work: int, threads: int | None) -> None:
    """Calls `run(counter)` on up to `threads` threads, which `claim` the tasks among them."""
    if work < 2 * _WORK_PER_HELPER:
        run(np.array([0, tasks]))
        return
    helpers = min(threads or size(), size(), tasks, work // _WORK_PER_HELPER) - 1
    per_round = max(helpers + 1, tasks * _WORK_PER_ROUND // work)
    for first in range(0, tasks, per_round):
        budget.spend()
        counter = np.array([first, min(first + per_round, tasks)])
        futures = [executor().submit(run, counter) for _ in range(helpers)]
        run(counter)
        for future in futures:
            if not future.cancel():
                future.result()


@primitive(types.int64(types.int64[::1]))
def _next_task(context: Any, builder: Any, counter: Any) -> Any:
    """Adds one to the counter's first entry, atomically, and gives its old value."""
    first = context.make_array(types.int64[::1])(context, builder, counter).data
    return builder.atomic_rmw("add", first, context.get_constant(types.int64, 1), "monotonic")


@helper
def claim(counter: Array) -> int:
    """The next task that no thread has taken, or -1."""
    task: int = _next_task(counter)
    return task if task < counter[1] else -1
