"""The ops that take about as long as a copy."""

from functools import partial

import numpy as np

from opserve_host.memory import aligned_empty
from opserve_kernels.codegen import threads
from opserve_kernels.codegen.jit import FLOAT_DTYPES, Floats, FloatsOut, IntsOut, kernel
from opserve_kernels.codegen.threads import claim
from opserve_schema import budget
from opserve_schema.errors import InvalidArgument
from opserve_schema.ops.arrays import Affine, Cast, Reshape, Round, Transpose
from opserve_schema.tensors.dtypes import NAMES, Array, DType, Shape

_TASK = 1 << 15  # elements


def _empty(shape: Shape, dtype: DType) -> Array:
    budget.spend_on(shape, dtype.itemsize)
    return aligned_empty(shape, dtype)


def _copy(array: Array, dtype: DType) -> Array:
    copy = _empty(array.shape, dtype)
    with np.errstate(over="ignore", invalid="ignore"):
        np.copyto(copy, array, casting="unsafe")
    return copy


def round(op: Round) -> Array:
    x = op.input
    if x.dtype.kind != "f":
        return _copy(x, x.dtype)
    y, work = _empty(x.shape, x.dtype), threads.BYTE_WORK * x.nbytes
    if (
        threads.is_shared(work)
        and x.dtype in FLOAT_DTYPES
        and x.flags.c_contiguous
        and x.flags.aligned
    ):
        threads.share(partial(_round, x.ravel(), y.ravel()), -(-x.size // _TASK), work, None)
    else:
        with np.errstate(invalid="ignore"):  # signalling NaNs
            np.rint(x, out=y)
    return y


@kernel(FLOAT_DTYPES)
def _round(x: Floats, y: FloatsOut, ranges: IntsOut, own: int) -> None:
    task = claim(ranges, own)
    while task >= 0:
        for index in range(task * _TASK, min((task + 1) * _TASK, len(x))):
            y[np.uint64(index)] = np.rint(x[np.uint64(index)])
        task = claim(ranges, own)


def cast(op: Cast) -> Array:
    x, dtype = op.input, op.dtype
    y = _copy(x, dtype)
    if dtype.kind not in "iu" or np.can_cast(x.dtype, dtype):
        return y
    budget.spend_on(x.shape, 1)
    if x.dtype.kind == "f" and (nans := np.isnan(x)).any():
        index = [int(at) for at in np.unravel_index(nans.argmax(), x.shape)]
        raise InvalidArgument(f"holds NaN at {index}, which has no {NAMES[dtype]} value", "input")
    # Saturated after the cast: a float may round the largest integer up, so clipping would wrap.
    bounds = np.iinfo(dtype)
    exactly = np.float64 if x.dtype.kind == "f" else int
    np.copyto(y, dtype.type(bounds.min), where=x <= exactly(bounds.min))
    np.copyto(y, dtype.type(bounds.max), where=x >= exactly(bounds.max))
    return y


def affine(op: Affine) -> Array:
    x = op.input
    trailing = (1,) * (x.ndim - 1 - op.axis)
    scale, shift = (v.reshape(-1, *trailing) if v.ndim else v for v in (op.scale, op.shift))
    y = _empty(x.shape, x.dtype)
    with np.errstate(over="ignore", invalid="ignore"):
        np.add(np.multiply(x, scale, out=y), shift, out=y)
    return y


def reshape(op: Reshape) -> Array:
    budget.spend_on(op.output_shape, 0)
    return _copy(op.input, op.input.dtype).reshape(op.output_shape)


def transpose(op: Transpose) -> Array:
    return _copy(op.input.transpose(op.order), op.input.dtype)
