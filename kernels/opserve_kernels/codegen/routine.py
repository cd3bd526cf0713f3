"""Routines: the kernels that a plan calls by address, without Python.

A routine is `function(job, worker)`. Its job is a NamedTuple, which arrives as 64-bit words, in
the order of its fields: one for a number, and the address and the size for an array. It may raise
`Trouble`, and its step is then mended in Python.
"""

import functools
import inspect
import struct
from collections.abc import Callable, Iterator
from typing import Annotated, Any, NamedTuple, get_args, get_origin, get_type_hints

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import models, register_model
from numba.np.numpy_support import as_dtype

from opserve_kernels.codegen.jit import NATIVE_ONLY, ArrayOf, Compilable, numba_type, primitive
from opserve_schema.tensors.dtypes import DType

# A job's fields. They are `Any`, since each is seen three ways: by the planner, which may give a
# tensor for an address and a tensor, table, list or None for an array; by Numba; and as a `Value`.
Int = Annotated[Any, int]
Float = Annotated[Any, float]
Flag = Annotated[Any, bool]
Floats = Annotated[Any, ArrayOf()]
FloatsOut = Annotated[Any, ArrayOf(writable=True)]
Words = Annotated[Any, ArrayOf(np.int64)]

WORD = 8
_I64 = ir.IntType(64)


class Trouble(Exception):
    """A routine met values for which its method is wrong."""


class Worker(NamedTuple):
    """Thread number `own` of the `team` on a job. It `claim`s its tasks from `ranges`."""

    ranges: int
    team: int
    own: int


class Routine(Compilable):
    def __init__(self, function: Callable[..., None], dtypes: tuple[DType, ...]) -> None:
        super().__init__(function, dtypes)
        self._addresses: dict[DType | None, int] = {}

    def signature(self, dtype: DType | None) -> tuple[Any, dict[str, Any]]:
        job = inspect.signature(self.function).parameters["job"].annotation
        fields = [_field_type(kind, dtype) for kind in _kinds(job)]
        worker = types.NamedUniTuple(types.int64, len(Worker._fields), Worker)
        return types.void(_JobType(fields, job), worker), NATIVE_ONLY

    def address(self, dtype: DType | None) -> int:
        if dtype not in self._addresses:
            (compiled,) = self.compile(dtype).overloads.values()
            symbol = compiled.fndesc.llvm_func_name
            self._addresses[dtype] = compiled.library.get_pointer_to_function(symbol)
        return self._addresses[dtype]


def routine(*dtypes: DType, runs_here: bool = True) -> Callable[[Callable[..., None]], Routine]:
    """One that needs instructions which this CPU lacks is never compiled."""

    def declare(function: Callable[..., None]) -> Routine:
        made = Routine(function, dtypes)
        made.dtypes *= runs_here
        return made

    return declare


@primitive(types.boolean(*[types.int64] * 5))
def raises(context: Any, builder: Any, address: Any, job: Any, *worker: Any) -> Any:
    """Calls the routine at `address` with the job at `job`, and tells whether it raised."""
    kinds = [types.int64] * (1 + len(worker))
    kind = context.call_conv.get_function_type(types.void, kinds)
    function = builder.inttoptr(address, kind.as_pointer())
    result, error = (cgutils.alloca_once(builder, each.pointee) for each in kind.args[:2])
    status = builder.call(function, [result, error, job, *worker])
    return builder.icmp_signed(">", status, status.type(0))


def flattened(job: Any) -> Iterator[tuple[Any, bool]]:
    """Each number and array of a job in order, and whether it is an array."""
    for value, kind in zip(job, _kinds(job.__class__), strict=True):
        if kind is float:
            yield struct.unpack("q", struct.pack("d", value))[0], False
        elif kind is int or kind is bool or type(kind) is ArrayOf:
            yield value, type(kind) is ArrayOf
        elif hasattr(kind, "_fields"):
            yield from flattened(value)
        else:
            yield from ((number, False) for number in value)


@functools.cache
def _kinds(job: Any) -> list[Any]:
    """For each field: a type of number, an `ArrayOf`, a NamedTuple or a tuple of integers."""
    hints = get_type_hints(job, include_extras=True).values()
    return [get_args(hint)[1] if get_origin(hint) is Annotated else hint for hint in hints]


def _field_type(kind: Any, dtype: DType | None) -> Any:
    if get_origin(kind) is tuple:
        return types.UniTuple(types.int64, len(get_args(kind)))
    if isinstance(kind, type) and issubclass(kind, tuple):
        return types.BaseTuple.from_types([_field_type(k, dtype) for k in _kinds(kind)], kind)
    return numba_type(Annotated[Any, kind] if type(kind) is ArrayOf else kind, dtype)


class _JobType(types.NamedTuple):  # type: ignore[misc]
    """A NamedTuple that is passed as the address of its words, so helpers cannot take it whole."""


@register_model(_JobType)
class _JobModel(models.TupleModel):  # type: ignore[misc]
    def get_argument_type(self) -> Any:
        return _I64

    def from_argument(self, builder: Any, address: Any) -> Any:
        start = builder.inttoptr(address, _I64.as_pointer())
        words = (builder.load(builder.gep(start, [_I64(index)])) for index in range(1 << 10))
        return self._load(builder, self.fe_type, words)

    def _load(self, builder: Any, kind: Any, words: Iterator[Any]) -> Any:
        model = self._dmm.lookup(kind)
        value = ir.Constant(model.get_value_type(), None)
        if isinstance(kind, types.BaseTuple):
            for index, part in enumerate(kind):
                value = builder.insert_value(value, self._load(builder, part, words), index)
            return value
        if not isinstance(kind, types.Array):
            return (builder.trunc if kind == types.boolean else builder.bitcast)(
                next(words), value.type
            )
        data = builder.inttoptr(next(words), value.type.elements[model.get_field_position("data")])
        size = next(words)
        step = _I64(as_dtype(kind.dtype).itemsize)
        shape, strides = (cgutils.pack_array(builder, [each]) for each in (size, step))
        parts = {"data": data, "nitems": size, "itemsize": step, "shape": shape, "strides": strides}
        for name, part in parts.items():
            value = model.set(builder, value, part, name)
        return value
