"""Byte strings as addresses and sizes, so that records and values are read where they lie."""

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils

from opserve_kernels.codegen.emit import emitted
from opserve_kernels.codegen.jit import (
    BytesOut,
    Ints,
    IntsOut,
    array_over,
    helper,
    kernel,
    primitive,
    wide,
)
from opserve_kernels.codegen.vector import Emitter, Value
from opserve_schema import budget
from opserve_schema.tensors.dtypes import BYTES, SLICE, Array

HIGH_BITS = ~0x7F7F7F7F7F7F7F7F  # of each byte in a word


@dataclass(frozen=True)
class Spans:
    addresses: Array
    sizes: Array
    owner: object
    """Keeps the memory alive."""

    @classmethod
    def of(cls, strings: Array) -> "Spans":
        """The contents of a 1-D array of `bytes` objects."""
        strings = strings.copy()  # which no other thread can change
        budget.spend_on(strings.shape, 24)
        addresses, sizes = np.empty((2, len(strings)), np.int64)
        _locate(strings.ctypes.data, addresses, sizes)
        return cls(addresses, sizes, strings)

    @classmethod
    def join(cls, parts: Sequence["Spans"]) -> "Spans":
        addresses = np.concatenate([part.addresses for part in parts])
        return cls(addresses, np.concatenate([part.sizes for part in parts]), parts)

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, selection: slice | Array) -> "Spans":
        addresses, sizes = (
            np.ascontiguousarray(a[selection]) for a in (self.addresses, self.sizes)
        )
        return Spans(addresses, sizes, self.owner)

    def objects(self) -> Array:
        """An array of `bytes` objects."""
        budget.spend_on([len(self)], budget.OBJECT_BYTES)
        budget.spend(memory=int(self.sizes.sum()))
        strings = np.empty(len(self), BYTES)
        for first in range(0, len(self), SLICE):
            part = slice(first, first + SLICE)
            if not _make_objects(strings[part].ctypes.data, self.addresses[part], self.sizes[part]):
                raise MemoryError
        return strings

    def packed(self) -> Array:
        """The bytes of all strings, end to end."""
        total = int(self.sizes.sum())
        if len(self) == 1:  # it may be hundreds of megabytes
            view = (ctypes.c_char * total).from_address(int(self.addresses[0]))
            vars(view)["owner"] = self.owner
            return np.frombuffer(memoryview(view), np.uint8)
        budget.spend(memory=total, work=total)
        data = np.empty(total, np.uint8)
        _pack(self.addresses, self.sizes, data)
        return data


@primitive(types.uint8[::1](types.int64, types.int64))
def bytes_at(context: Any, builder: Any, address: Any, size: Any) -> Any:
    """An array over raw memory, which NUMBA_BOUNDSCHECK guards like any other."""
    return array_over(
        context, builder, builder.inttoptr(address, cgutils.voidptr_t), size, types.uint8
    )


@primitive(types.void(types.int64, types.int64, types.int64))
def copy_bytes(context: Any, builder: Any, target: Any, source: Any, size: Any) -> None:
    pointers = (builder.inttoptr(address, cgutils.voidptr_t) for address in (target, source))
    cgutils.raw_memcpy(builder, *pointers, size, 1)


@primitive(types.int64(types.int64))
def count_ones(context: Any, builder: Any, bits: Any) -> Any:
    return builder.ctpop(bits)


@emitted
def prefetch(v: Emitter, address: Value) -> None:
    v.prefetch(address)


@primitive(types.UniTuple(types.int64, 2)(types.int64))
def _contents(context: Any, builder: Any, slot: Any) -> Any:
    """The address and size of the `bytes` whose pointer is stored at `slot`."""
    api = context.get_python_api(builder)
    string = builder.load(builder.inttoptr(slot, api.pyobj.as_pointer()))
    data, size = (cgutils.alloca_once(builder, kind) for kind in (api.cstring, api.py_ssize_t))
    api.bytes_as_string_and_size(string, data, size)
    return cgutils.pack_array(
        builder, [builder.ptrtoint(builder.load(data), slot.type), builder.load(size)]
    )


@primitive(types.boolean(types.int64, types.int64, types.int64))
def _store_bytes(context: Any, builder: Any, slot: Any, address: Any, size: Any) -> Any:
    """Replaces the object at `slot` with a new `bytes`. False if memory ran out."""
    api = context.get_python_api(builder)
    place = builder.inttoptr(slot, api.pyobj.as_pointer())
    string = api.bytes_from_string_and_size(builder.inttoptr(address, api.cstring), size)
    made = cgutils.is_not_null(builder, string)
    with builder.if_else(made, likely=True) as (then, otherwise):
        with then:
            api.decref(builder.load(place))
            builder.store(string, place)
        with otherwise:
            api.err_clear()
    return made


@helper
def byte(data: Array, at: int) -> int:
    # An unsigned index spares Numba's test for negative ones.
    return wide(data[np.uint64(at)])


@helper
def uint32(data: Array, at: int) -> int:
    """Little-endian. LLVM merges the four loads into one."""
    return (
        byte(data, at)
        | byte(data, at + 1) << 8
        | byte(data, at + 2) << 16
        | byte(data, at + 3) << 24
    )


@helper
def word(data: Array, at: int) -> int:
    return uint32(data, at) | uint32(data, at + 4) << 32


@kernel(nogil=False)
def _locate(objects: int, addresses: IntsOut, sizes: IntsOut) -> None:
    for index in range(len(sizes)):
        addresses[index], sizes[index] = _contents(objects + 8 * index)


@kernel(nogil=False)
def _make_objects(objects: int, addresses: Ints, sizes: Ints) -> bool:
    for index in range(len(sizes)):
        prefetch(addresses[min(index + 16, len(sizes) - 1)])  # a column's strings lie far apart
        if not _store_bytes(objects + 8 * index, addresses[index], sizes[index]):
            return False
    return True


@kernel()
def _pack(addresses: Ints, sizes: Ints, data: BytesOut) -> None:
    end = 0
    for index in range(len(sizes)):
        copy_bytes(data.ctypes.data + end, addresses[index], sizes[index])
        end += sizes[index]
