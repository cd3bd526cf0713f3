"""Words of memory that threads share, by their addresses."""

import os
import platform
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from opserve_kernels.codegen.jit import helper, primitive

_WORD = types.int64
_SPINS_PER_YIELD = 512


def _pointer(builder: Any, address: Any) -> Any:
    return builder.inttoptr(address, address.type.as_pointer())


@primitive(_WORD(_WORD))
def load(context: Any, builder: Any, address: Any) -> Any:
    """Also sees all that was written before this word was stored."""
    return builder.load_atomic(_pointer(builder, address), "acquire", 8)


@primitive(types.void(_WORD, _WORD))
def store(context: Any, builder: Any, address: Any, value: Any) -> None:
    builder.store_atomic(value, _pointer(builder, address), "release", 8)


@primitive(_WORD(_WORD, _WORD))
def add(context: Any, builder: Any, address: Any, amount: Any) -> Any:
    """Gives the old value."""
    return builder.atomic_rmw("add", _pointer(builder, address), amount, "monotonic")


@primitive(types.boolean(_WORD, _WORD, _WORD))
def swap(context: Any, builder: Any, address: Any, old: Any, new: Any) -> Any:
    """Stores `new` only if the word is still `old`, and tells whether it did."""
    outcome = builder.cmpxchg(_pointer(builder, address), old, new, "acq_rel", "acquire")
    return builder.extract_value(outcome, 1)


def _call_if(available: bool, name: str) -> Any:
    @primitive(types.void())
    def call(context: Any, builder: Any) -> None:
        if available:
            kind = ir.FunctionType(ir.VoidType(), [])
            builder.call(cgutils.get_or_insert_function(builder.module, kind, name), [])

    return call


_pause = _call_if(platform.machine() in ("x86_64", "AMD64"), "llvm.x86.sse2.pause")
_yield = _call_if(hasattr(os, "sched_yield"), "sched_yield")


@helper
def relax(spins: int) -> None:
    """One turn of a wait. It leaves the core to its sibling, and now and then to any thread."""
    _pause()
    if spins % _SPINS_PER_YIELD == _SPINS_PER_YIELD - 1:
        _yield()
