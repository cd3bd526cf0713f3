"""The ops that move or pick elements. All but concatenation keep their input's scale."""

from functools import partial
from typing import Any, Literal

import numpy as np

from opserve_kernels.formats.tflite.arithmetic import round_away
from opserve_kernels.formats.tflite.node import Activation, Meaning, Scope, translates
from opserve_kernels.ops.indexing import sliced
from opserve_kernels.ops.integer.lookup import looked_up
from opserve_schema.ops.arrays import Concat, Pad, Split, Transpose
from opserve_schema.ops.indexing import Gather
from opserve_schema.tensors.dtypes import Array
from opserve_schema.tensors.tensor import Operand


@translates("SHAPE")
def _shape(g: Scope, x: Operand, /) -> Operand:
    return g.constant(x.shape, g.gives.dtype)


@translates("RESHAPE", "Reshape")
def _reshape(
    g: Scope, x: Operand, shape: Operand | None = None, /, *, new_shape: list[int] | None = None
) -> Operand:
    """Old files give the shape as an option, and write a scalar's as [0]."""
    if shape and shape.ndim == 1:
        return g.reshape(x, *g.numbers(shape))
    return g.reshape(x, *([] if new_shape == [0] else new_shape or []))


@translates("SQUEEZE", "Squeeze")
def _squeeze(g: Scope, x: Operand, /, *, squeeze_dims: list[int] | None = None) -> Operand:
    return g.squeeze(x, squeeze_dims)


@translates("EXPAND_DIMS")
def _expand_dims(g: Scope, x: Operand, axis: Operand, /) -> Operand:
    return g.unsqueeze(x, g.numbers(axis))


@translates("TRANSPOSE")
def _transpose(g: Scope, x: Operand, order: Operand, /) -> Any:
    return g(Transpose, x, g.numbers(order))


@translates("TILE")
def _tile(g: Scope, x: Operand, repeats: Operand, /) -> Operand:
    return g.tile(x, g.numbers(repeats))


@translates("GATHER", "Gather")
def _gather(
    g: Scope, x: Operand, indices: Operand, /, *, axis: int = 0, batch_dims: Literal[0] = 0
) -> Any:
    return g(Gather, x, indices, axis)


@translates("DEPTH_TO_SPACE", "DepthToSpace")
def _depth_to_space(g: Scope, x: Operand, /, *, block_size: int) -> Operand:
    (batch, height, width, channels), side = x.shape, block_size
    blocks = g.reshape(x, batch, height, width, side, side, depth := channels // side**2)
    return g.reshape(
        g.transpose(blocks, 0, 1, 3, 2, 4, 5), batch, height * side, width * side, depth
    )


@translates("PACK", "Pack")
def _pack(g: Scope, /, *inputs: Operand, axis: int = 0) -> Any:
    return g(Concat, [g.unsqueeze(x, [axis]) for x in inputs], axis)


@translates("UNPACK", "Unpack")
def _unpack(g: Scope, x: Operand, /, *, axis: int = 0) -> Any:
    return [g.squeeze(part, [axis]) for part in g(Split, x, axis=axis, num=g.outputs)]


def _requantized(source: Meaning, target: Meaning, values: Array) -> Array:
    factor = source.scale * (1 / target.scale)
    return round_away(values.astype(np.float32) * factor + -source.zero * factor) + target.zero


@translates("CONCATENATION", "Concatenation")
def _concatenation(
    g: Scope, /, *inputs: Operand, axis: int = 0, fused_activation_function: Activation = "NONE"
) -> Operand:
    parts = [
        looked_up(g.draft, partial(_requantized, meaning, g.gives), x.dtype, x)
        if meaning.scaling and meaning.scaling != g.gives.scaling
        else x
        for x, meaning in zip(inputs, g.takes, strict=True)
    ]
    return g.activated(g(Concat, parts, axis), fused_activation_function)


@translates("SPLIT")
def _split(g: Scope, axis: Operand, x: Operand, /) -> Any:
    return g(Split, x, axis=g.numbers(axis)[0], num=g.outputs)


@translates("SPLIT_V")
def _split_by_sizes(g: Scope, x: Operand, sizes: Operand, axis: Operand, /) -> Any:
    return g(Split, x, axis=g.numbers(axis)[0], sizes=g.numbers(sizes))


def _pairs(g: Scope, pads: Operand) -> Any:
    return np.reshape(g.numbers(pads), (-1, 2)).tolist()


@translates("PAD")
@translates("PADV2")
def _pad(g: Scope, x: Operand, pads: Operand, value: Operand | None = None, /) -> Any:
    zero = g.gives.zero if g.gives.scaling else 0
    return g(Pad, x, _pairs(g, pads), value=g.reshape(value) if value else zero)


@translates("MIRROR_PAD", "MirrorPad")
def _mirror_pad(
    g: Scope, x: Operand, pads: Operand, /, *, mode: Literal["REFLECT", "SYMMETRIC"] = "REFLECT"
) -> Any:
    return g(Pad, x, _pairs(g, pads), mode.lower())


def _indexed(g: Scope, x: Operand, index: list[Any]) -> Operand:
    """`x[index]`, as in NumPy."""
    shape = np.broadcast_to(0, x.shape)[tuple(index)].shape
    picks = [each for each in index if each is not None]
    at = picks.index(...) if ... in picks else len(picks)
    picks[at : at + 1] = [slice(None)] * (x.ndim - len(picks) + picks.count(...))
    taken = (range(size)[pick] for size, pick in zip(x.shape, picks, strict=True))
    ranges = tuple(range(each, each + 1) if isinstance(each, int) else each for each in taken)
    return g.reshape(sliced(g.draft, x, ranges), *shape)


@translates("SLICE")
def _slice(g: Scope, x: Operand, begin: Operand, size: Operand, /) -> Operand:
    pairs = zip(g.numbers(begin), g.numbers(size), strict=True)
    return _indexed(g, x, [slice(at, None if count < 0 else at + count) for at, count in pairs])


@translates("STRIDED_SLICE", "StridedSlice")
def _strided_slice(
    g: Scope, x: Operand, begin: Operand, end: Operand, strides: Operand, /, *,
    begin_mask: int = 0, end_mask: int = 0, ellipsis_mask: int = 0, new_axis_mask: int = 0,
    shrink_axis_mask: int = 0, offset: bool = False,
) -> Operand:  # fmt: skip
    def entry(bit: int, first: int, last: int, step: int) -> Any:
        first, last = first * (not begin_mask & bit), last + first * offset
        for mask, meaning in [
            (ellipsis_mask, ...),
            (new_axis_mask, None),
            (shrink_axis_mask, first),
        ]:
            if mask & bit:
                return meaning
        return slice(None if begin_mask & bit else first, None if end_mask & bit else last, step)

    triples = zip(*map(g.numbers, (begin, end, strides)), strict=True)
    return _indexed(g, x, [entry(1 << at, *triple) for at, triple in enumerate(triples)])


@translates("ARG_MAX")
def _arg_max(g: Scope, x: Operand, axis: Operand, /) -> Operand:
    return g.cast(g.reduce("argmax", x, g.numbers(axis), keep_dims=False), g.gives.dtype)
