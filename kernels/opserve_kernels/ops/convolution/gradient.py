"""A convolution's gradients, which are convolutions too.

The input's is the transposed one. The filter's sums, over samples and output pixels, an input times
a gradient. That is the convolution in which samples and channels trade places, and so do stride and
dilation, and whose filter is the gradient.
"""

import numpy as np

from opserve_kernels.ops.casting import converted
from opserve_kernels.ops.channels import KernelForm
from opserve_kernels.ops.convolution.layer import Convolution
from opserve_kernels.ops.convolution.transposed import transposed_convolution
from opserve_kernels.ops.moving import broadcast_to, reshaped, transposed
from opserve_kernels.planner.draft import Draft, lowers
from opserve_schema.model import field_names
from opserve_schema.ops.conv import ConvAttributes, filter_formats
from opserve_schema.ops.gradient import ConvGrad, Gradients
from opserve_schema.ops.linear import ConvTranspose
from opserve_schema.ops.reducing import Reduce
from opserve_schema.ops.window import Axis, Geometry
from opserve_schema.tensors.tensor import Operand


def _by_input(draft: Draft, op: ConvGrad) -> Operand:
    attributes = {name: getattr(op, name) for name in field_names(ConvAttributes)}
    sizes = [axis.size for axis in op.geometry.axes]
    return transposed_convolution(
        draft, ConvTranspose(op.grad, op.filter, output_size=sizes, **attributes)
    )


def _by_filter(draft: Draft, op: ConvGrad) -> Operand:
    form = KernelForm(draft, op.geometry)
    layout, batch, inputs, outputs, groups, axes = form.geometry
    x, grad, spatial = form.of(op.input), form.of(op.grad), range(1, len(axes) + 1)
    traded = Geometry(
        layout, inputs // groups, groups * batch, outputs, groups, tuple(map(_traded, axes))
    )
    by_group = reshaped(draft, x, (batch, x.size // batch // inputs, groups, inputs // groups))
    x = reshaped(draft, transposed(draft, by_group, (3, 1, 2, 0)), traded.input_shape)
    filter = transposed(draft, grad, (*spatial, 0, len(axes) + 1))
    action = Convolution(traded, filter_formats(layout)[0], None, "direct", pads_with_zeros=False)
    result = draft.apply(action, [x, filter, None, None], traded.output_shape)
    found, wanted = f"I{layout.letters}O", op.filter_format or filter_formats(layout)[0]
    return converted(
        draft, transposed(draft, result, list(map(found.index, wanted))), op.input.dtype
    )


def _traded(axis: Axis) -> Axis:
    size, window, stride, dilation, before, _, out = axis
    return Axis(size, out, dilation, stride, before, axis.reach - size, window)


def _by_bias(draft: Draft, op: ConvGrad) -> Operand:
    others = [axis for axis in range(op.grad.ndim) if axis != op.geometry.layout.channel_axis]
    total: Operand = draft.lower(Reduce(op.grad, "sum", others))
    return total


@lowers(ConvGrad)
def _conv_grad(draft: Draft, op: ConvGrad) -> Gradients:
    results = vars(op.description.result).copy()
    for name in op.needed:
        if op.input.size or name == "bias":
            results[name] = _GRADIENTS[name](draft, op)
        else:
            zero = draft.constant(np.zeros((1,) * results[name].ndim, op.input.dtype))
            results[name] = broadcast_to(draft, zero, results[name].shape)
    return Gradients(**results)


_GRADIENTS = {"input": _by_input, "filter": _by_filter, "bias": _by_bias}
