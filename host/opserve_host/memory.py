"""Arrays that start on a cache line, and the most that may be asked for."""

import ctypes
import math
import mmap
import os

import numpy as np

from opserve_schema.errors import TooLarge
from opserve_schema.tensors.dtypes import ALIGNMENT, Array, DType, Shape

_MACHINE_BYTES = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE if hasattr(os, "sysconf") else math.inf


def aligned_empty(shape: Shape, dtype: DType) -> Array:
    """`np.empty` on a cache line, where vector loads and stores are fastest."""
    size = math.prod(shape) * dtype.itemsize
    if size < 4096 or dtype.hasobject:  # finding the address would cost more than it saves
        return np.empty(shape, dtype)
    memory = np.empty(size + ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, memory, -address_of(memory) % ALIGNMENT)


def address_of(writable: Array) -> int:
    """`ctypes.data`, in a quarter of the time."""
    return ctypes.addressof(ctypes.c_char.from_buffer(writable.data))


def check_fits(size: int) -> None:
    """Outside a server there are no limits, but a vast shape still deserves a clear error."""
    if size > _MACHINE_BYTES:
        raise TooLarge(f"would take {size // 10**9:,} GB of memory, which is more than there is")
