"""A convolution that owns its weights and its plans."""

from typing import Any

import numpy as np

from opserve_kernels.calls import Call, contiguous
from opserve_kernels.codegen.threads import at_most
from opserve_kernels.planner.cache import Cache
from opserve_kernels.planner.passes import keep
from opserve_schema.errors import InvalidArgument, within
from opserve_schema.ops.conv import Conv, PrepareConv
from opserve_schema.ops.op import roles_of
from opserve_schema.ops.operands import map_tensors
from opserve_schema.tensors.dtypes import NAMES, Array
from opserve_schema.tensors.tensor import Cached, Operand, Sources, TensorLike, read_tensor
from opserve_schema.tensors.values import Values

MOST_PLANS = 64
"""Of a layer or a model. They share their packed weights."""


class PreparedConv:
    """A convolution with its own copy of the weights, packed at the first call."""

    def __init__(self, op: PrepareConv) -> None:
        self._fields = map_tensors(roles_of(PrepareConv), op.fields(), lambda t, *_: Cached(t))
        self._weights = contiguous(t for t in self._fields.values() if isinstance(t, Cached))
        self._dtype = op.filter.dtype
        self._plans = Cache(most_entries=MOST_PLANS)

    def __reduce__(self) -> tuple[Any, ...]:
        return PreparedConv, (PrepareConv(**self._fields),)

    def __repr__(self) -> str:
        return f"<PreparedConv with a filter of {Operand.of(self._fields['filter'])}>"

    def __call__(
        self, input: TensorLike, residual: TensorLike | None = None, *, threads: int | None = None
    ) -> Array:
        """Convolves `input` on at most `threads` threads, by default all of the pool's."""
        tensors = {"input": (x := self._read(input, "input"))}
        added = None
        if residual is not None:
            tensors["residual"] = self._read(residual, "residual")
            added = tensors["residual"].shape
        key = x.dtype, x.shape, added, (most_threads := at_most(threads))
        if not (plan := self._plans.get(key)):
            call = Call(Conv, tensors | self._fields, Sources(), self._plans, most_threads)
            keep(self._plans, key, plan := call.plan())
        result: Array = plan.run([*map(np.ascontiguousarray, tensors.values()), *self._weights])[0]
        return result

    def _read(self, given: TensorLike, name: str) -> Array:
        dtype = self._dtype
        if type(given) is np.ndarray and given.dtype == dtype:
            return given
        with within(name):
            tensor = read_tensor(given, Sources())
            array = tensor.to_array(dtype) if isinstance(tensor, Values) else np.asarray(tensor)
            if array.dtype != dtype and dtype.kind == "f":
                raise InvalidArgument(
                    f"is {NAMES[array.dtype]}, but filter is {NAMES[dtype]}; cast one of them"
                )
        return array
