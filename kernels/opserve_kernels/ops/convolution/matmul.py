"""The matrix product is a convolution with one tap. A batch of products has a group for each."""

import math

import numpy as np

from opserve_kernels.ops.casting import converted, widened
from opserve_kernels.ops.convolution.layer import Convolution
from opserve_kernels.ops.elementwise import mapped, with_rank
from opserve_kernels.ops.moving import broadcast_to, inverse, reshaped, transposed
from opserve_kernels.planner.draft import Draft, lowers
from opserve_schema.ops.conv import Algorithm
from opserve_schema.ops.elementwise import broadcast
from opserve_schema.ops.linear import Matmul
from opserve_schema.ops.window import Axis, Geometry, Layout
from opserve_schema.tensors.tensor import Operand


@lowers(Matmul)
def _matmul(draft: Draft, op: Matmul) -> Operand:
    shape, (left, right) = op.description.result.shape, op.matrices
    x, other = (
        reshaped(draft, widened(draft, t), s) for t, s in [(op.input, left), (op.other, right)]
    )
    bias = op.bias and widened(draft, op.bias)
    algorithm = op.algorithm if op.input.dtype != np.float16 else "direct"
    batch, (rows, depth), columns = broadcast(left[:-2], right[:-2]), left[-2:], right[-1]
    if not depth:
        zeros = draft.constant(np.zeros((1,) * len(shape), x.dtype))
        y = broadcast_to(draft, zeros, shape)
    elif math.prod(right[:-2]) == 1:
        filter = reshaped(draft, other, (1, depth, columns))
        action = _one_tap(x.size // depth, depth, columns, 1, algorithm)
        y, bias = draft.apply(action, [x, filter, bias, None], (*batch, rows, columns)), None
    else:
        # Both sides get their rows first, so that the batch lies along the channels.
        rank, groups = len(batch) + 2, math.prod(batch)
        order = (rank - 2, *range(rank - 2), rank - 1)
        x, other = (
            transposed(
                draft, broadcast_to(draft, with_rank(draft, t, rank), batch + t.shape[-2:]), order
            )
            for t in (x, other)
        )
        inputs = [x, reshaped(draft, other, (1, depth, groups * columns)), None, None]
        y = draft.apply(
            _one_tap(rows, depth, columns, groups, algorithm), inputs, (rows, *batch, columns)
        )
        y = transposed(draft, y, inverse(order))
    if bias:
        y = mapped(draft, "add", y, bias)
    return converted(draft, reshaped(draft, y, shape), op.input.dtype)


def _one_tap(rows: int, depth: int, columns: int, groups: int, algorithm: Algorithm) -> Convolution:
    axis = Axis.pointwise(rows)
    geometry = Geometry(Layout(1, False), 1, groups * depth, groups * columns, groups, (axis,))
    return Convolution(geometry, "WIO", None, algorithm, pads_with_zeros=False)
