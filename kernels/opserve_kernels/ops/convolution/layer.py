"""Chooses a kernel family, and brings a call's arrays into the form that it reads."""

import functools

import numpy as np

from opserve_kernels.codegen.jit import VECTORS
from opserve_kernels.ops import layout
from opserve_kernels.ops.convolution import winograd
from opserve_kernels.ops.convolution.direct import Direct
from opserve_kernels.ops.convolution.grouped import Grouped, groups_per_vector
from opserve_kernels.ops.convolution.thin import Thin, pixels_per_vector
from opserve_kernels.ops.convolution.tile import CLAMPS, Family, Operands, Packed
from opserve_schema import budget
from opserve_schema.errors import InvalidArgument, within
from opserve_schema.ops.conv import Conv, PrepareConv, check_residual, flops
from opserve_schema.ops.window import Geometry
from opserve_schema.tensors.dtypes import NAMES, Array, DType, Shape
from opserve_schema.tensors.tensor import Memo, Sources, TensorLike, read_integer, read_tensor
from opserve_schema.tensors.values import Values


@functools.lru_cache(maxsize=256)
def choose(geometry: Geometry, dtype: DType, fast: bool) -> Family:
    """The family that keeps the most lanes busy. The batch size has no say."""
    lanes = VECTORS.lanes(dtype)
    last = layout.as_channels_last(geometry)
    planes = geometry.layout.channels_first and geometry.in_channels == geometry.groups
    if fast and winograd.pays_off(geometry, dtype):
        return winograd.Winograd(last, dtype)
    if planes and geometry.out_channels <= lanes // 2 <= pixels_per_vector(geometry, lanes):
        return Thin(geometry, dtype)
    if pixels_per_vector(last, lanes) > 1:
        return Thin(last, dtype)
    if groups_per_vector(geometry, lanes) > 1:
        return Grouped(last, dtype)
    return Direct(last, dtype)


class Weights:
    """A filter and bias with the attributes of a call. `memo` keeps what is packed from them."""

    def __init__(self, op: Conv | PrepareConv, memo: Memo) -> None:
        self.op, self.memo = op, memo
        self.dtype = layout.working_dtype(op.filter.dtype)
        self.fast = op.algorithm == "fast" and op.filter.dtype == self.dtype
        self._biases = Memo()

    def convolve(
        self, geometry: Geometry, x: Array, residual: Array | None, threads: int | None
    ) -> Array:
        shape = geometry.output_shape
        budget.spend(work=flops(geometry) + budget.elements(shape))
        if 0 in shape:
            return layout.allocate(shape, x.dtype)
        with budget.scratch():
            y = layout.rounded(self._run(geometry, x, residual, threads, self.fast), x.dtype)
        budget.spend(memory=y.nbytes)
        return y

    def _run(
        self, geometry: Geometry, x: Array, residual: Array | None, threads: int | None, fast: bool
    ) -> Array:
        # Before planning, whose tables grow with the output.
        y = layout.allocate(geometry.output_shape, self.dtype)
        family = choose(geometry, self.dtype, fast)
        packed = self._packed(family)
        if not packed.finite and any(axis.before or axis.after for axis in geometry.axes):
            # Tiles skip padding, but zero times an infinite weight must give NaN.
            return self._run(*_with_real_padding(geometry, x), residual, threads, fast=False)
        transposes = family.geometry.layout != geometry.layout

        def flat(array: Array) -> Array:
            array = layout.contiguous(array, self.dtype)
            return (layout.to_channels_last(array) if transposes else array).reshape(-1)

        bias = self._biases.derived(family.packing, lambda: self._bias(family))
        added = bias[:0] if residual is None else flat(residual)
        low, high = CLAMPS[self.op.activation]
        operands = Operands(flat(x), packed.weights, bias, added, y.reshape(-1), low, high)
        failed = family.run(operands, threads)
        if transposes:
            y = layout.to_channels_first(y.reshape(family.geometry.output_shape))
        for sample in failed:
            one = slice(sample, sample + 1)
            with budget.scratch():
                part = None if residual is None else residual[one]
                y[one] = self._run(geometry._replace(batch=1), x[one], part, threads, fast=False)
        return y

    def _bias(self, family: Family) -> Array:
        bias = np.zeros(family.geometry.out_channels) if self.op.bias is None else self.op.bias
        return family.spread_bias(layout.contiguous(bias, self.dtype))

    def _packed(self, family: Family) -> Packed:
        op = self.op

        def pack() -> Packed:
            filter = layout.contiguous(op.filter, self.dtype)
            taps, inputs, outputs = family.taps, family.group_in, family.geometry.out_channels
            if (op.filter_format or "").startswith("OI"):
                filter = layout.swap_last_two(filter, outputs, inputs, taps)
            if (op.filter_format or "").startswith("O"):
                filter = layout.swap_last_two(filter, 1, outputs, taps * inputs)
            return family.pack(filter.reshape(taps, inputs, outputs))

        return self.memo.derived((family.packing, op.filter_format, op.groups), pack)


def _with_real_padding(geometry: Geometry, x: Array) -> tuple[Geometry, Array]:
    axes = tuple(
        axis._replace(size=axis.before + axis.size + axis.after, before=0, after=0)
        for axis in geometry.axes
    )
    padded = geometry._replace(axes=axes)
    budget.spend_on(padded.input_shape, x.itemsize)
    pads = [(0, 0)] * x.ndim
    pads[geometry.layout.spatial] = [(axis.before, axis.after) for axis in geometry.axes]
    return padded, np.pad(x, pads)


def conv(op: Conv) -> Array:
    weights = Weights(op, op.cached(op.filter) or Memo())
    return weights.convolve(op.geometry, op.input, op.residual, None)


class PreparedConv:
    """A convolution with its own copy of the weights, packed at the first call."""

    def __init__(self, op: PrepareConv) -> None:
        op.filter = op.filter.copy()
        op.bias = None if op.bias is None else op.bias.copy()
        self._op = op
        self._weights = Weights(op, Memo())
        self._geometry = functools.lru_cache(maxsize=64)(self._resolve)

    def __call__(
        self, input: TensorLike, residual: TensorLike | None = None, *, threads: int | None = None
    ) -> Array:
        """Convolves `input` on at most `threads` threads, by default all of the pool's."""
        x = self._read(input, "input")
        added = None if residual is None else self._read(residual, "residual")
        geometry = self._geometry(x.shape)
        check_residual(added, geometry)
        if threads is not None and (type(threads) is not int or threads < 1):
            with within("threads"):
                threads = read_integer(threads, minimum=1)
        return self._weights.convolve(geometry, x, added, threads)

    def _resolve(self, input_shape: Shape) -> Geometry:
        return self._op.resolve(input_shape, self._op.filter.shape, None)

    def _read(self, given: TensorLike, name: str) -> Array:
        dtype = self._op.filter.dtype
        if type(given) is np.ndarray and given.dtype == dtype:
            return given
        with within(name):
            tensor = read_tensor(given, Sources())
            array = tensor.to_array(dtype) if isinstance(tensor, Values) else np.asarray(tensor)
            if array.dtype != dtype:
                raise InvalidArgument(
                    f"is {NAMES[array.dtype]}, but filter is {NAMES[dtype]}; cast one of them"
                )
        return array
