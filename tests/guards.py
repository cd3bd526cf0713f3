"""Arrays that touch an unreadable page, so that a stray access crashes the test at once."""

import ctypes
import math
import mmap

import numpy as np

_protect = ctypes.CDLL(None).mprotect
_protect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def guarded_empty(shape, dtype, side):
    """Flush against the guard on its `side`, "start" or "end". Unwritten floats read as NaN."""
    if np.dtype(dtype).hasobject:
        return np.empty(shape, dtype)
    size = math.prod(shape) * np.dtype(dtype).itemsize
    usable = size + -size % mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, usable + 2 * mmap.PAGESIZE), np.uint8)
    memory[:] = 0xFF
    for guard in (0, mmap.PAGESIZE + usable):
        assert _protect(memory.ctypes.data + guard, mmap.PAGESIZE, 0) == 0
    start = mmap.PAGESIZE + (usable - size if side == "end" else 0)
    return memory[start : start + size].view(dtype).reshape(shape)


def guarded(array, side):
    copy = guarded_empty(array.shape, array.dtype, side)
    copy[...] = array
    return copy
