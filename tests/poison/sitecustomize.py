"""Fills every uninitialised array with ones: NaN, -1 or 255. An unwritten byte then fails a test.

conftest.py puts this folder on PYTHONPATH, so that servers and commands are poisoned too.
"""

import functools

import numpy as np

_empty = np.empty


@functools.wraps(_empty)
def poisoned_empty(*arguments, **options):
    array = _empty(*arguments, **options)
    if not array.dtype.hasobject:
        array.reshape(-1, order="A").view(np.uint8).fill(0xFF)
    return array


np.empty = poisoned_empty
