"""Joins the two kinds of code: Numba's plain loops call vector code that Python writes."""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from opserve_kernels.codegen.vector import Emitter, Value


class Fields:
    """A record of int64s, read by name. An array field gives a list."""

    def __init__(self, builder: Any, address: Any, dtype: Any) -> None:
        self._builder, self._dtype = builder, dtype
        self._words = Value(builder, builder.bitcast(address, ir.IntType(64).as_pointer()))

    def __getattr__(self, name: str) -> Any:
        kind, offset = self._dtype.fields[name][:2]
        places = (self._words + (offset // 8 + index) for index in range(kind.itemsize // 8))
        words = [place.read() for place in places]
        return words if kind.shape else words[0]


def emitted(emit: Callable[..., None]) -> Callable[..., None]:
    """Makes `emit(v, *arguments)` callable from a kernel, without the `v`.

    It runs once, at compile time. A number arrives as a `Value`, an array as a pointer to its
    first element, a record as `Fields`, and a tuple as the same kind of tuple, of those. The first
    array of floats gives `v` its dtype.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        floats = []

        def wrap(kind: Any, raw: Any) -> Any:
            if isinstance(kind, types.BaseTuple):
                parts = list(map(wrap, kind, cgutils.unpack_tuple(builder, raw)))
                return kind.instance_class(*parts) if hasattr(kind, "fields") else parts
            if isinstance(kind, types.Array):
                if isinstance(kind.dtype, types.Float):
                    floats.append(kind.dtype)
                return Value(builder, context.make_array(kind)(context, builder, raw).data)
            if isinstance(kind, types.Record):
                return Fields(builder, raw, np.dtype(kind.dtype))
            return Value(builder, raw)

        wrapped = wrap(signature.args[0], arguments[0])
        emit(Emitter(builder, context.get_value_type([*floats, types.float32][0])), *wrapped)

    def declare(typing_context: Any, *kinds: Any) -> Any:
        return types.void(types.StarArgTuple.from_types(kinds)), generate

    declare.__name__ = emit.__name__
    call: Callable[..., None] = intrinsic(declare)
    return call
