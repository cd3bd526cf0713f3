"""Transposed convolution, with no zeros stuffed between the inputs.

Outputs whose positions have the same remainder by the stride form a *phase*. Only some taps reach
a phase, and with those, reversed, it is an ordinary convolution at stride 1.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np

from opserve_kernels.ops.casting import widened
from opserve_kernels.ops.channels import KernelForm
from opserve_kernels.ops.convolution.layer import Convolution
from opserve_kernels.ops.elementwise import mapped, with_rank
from opserve_kernels.ops.indexing import sliced
from opserve_kernels.ops.moving import reshaped, transposed
from opserve_kernels.ops.strided import copy
from opserve_kernels.ops.sweep import View
from opserve_kernels.planner.draft import Action, Draft, Step, lowers
from opserve_kernels.planner.program import Program
from opserve_schema import budget
from opserve_schema.ops.conv import filter_formats
from opserve_schema.ops.linear import ConvTranspose
from opserve_schema.ops.window import Axis
from opserve_schema.tensors.tensor import Operand


class _Phase(NamedTuple):
    """Along one axis."""

    outputs: range
    taps: range
    axis: Axis


def _phases(forward: Axis) -> Iterator[_Phase]:
    """Tap `t` takes input `j` to output `j * stride + t * dilation - before`."""
    size, window, stride, dilation, before, _, inputs = forward
    common = math.gcd(stride, dilation)
    for first_tap in range(min(stride // common, window)):
        taps = range(first_tap, window, stride // common)[::-1]
        outputs = range((first_tap * dilation - before) % stride, size, stride)
        lead = (taps[0] * dilation - before - outputs.start) // stride  # negative, it crops
        spread = dilation // common
        after = len(outputs) + (len(taps) - 1) * spread - lead - inputs
        if outputs:
            yield _Phase(
                outputs, taps, Axis(inputs, len(taps), 1, spread, lead, after, len(outputs))
            )


@dataclass(frozen=True)
class _Weaving(Action):
    """Its inputs are the value of an output that no tap reaches, and then the phases."""

    name = "weave"
    places: tuple[tuple[range, ...], ...]

    def prepare(self, program: Program, step: Step) -> None:
        (untouched, *phases), (y,) = step.inputs, step.outputs
        if sum(phase.size for phase in phases) < y.size:
            copy(program, y.shape, View.of(y), View.of(untouched))
        for phase, ranges in zip(phases, self.places, strict=True):
            copy(program, phase.shape, View.of(y).taking(ranges), View.of(phase))


@lowers(ConvTranspose)
def _conv_transpose(draft: Draft, op: ConvTranspose) -> Operand:
    form = KernelForm(draft, op.geometry)
    layout, batch, outputs, inputs, _, axes = forward = form.geometry
    x, filter = form.of(op.input), _swapped_filter(draft, op)
    bias = widened(draft, op.bias) if op.bias else draft.constant(np.zeros(outputs, x.dtype))
    fast, format = op.algorithm == "fast" and x.dtype == op.input.dtype, filter_formats(layout)[0]
    results, places = [], []
    for phase in product(*map(_phases, axes)):
        budget.spend()
        positions, taps, phase_axes = zip(*phase, strict=True)
        geometry = forward._replace(in_channels=inputs, out_channels=outputs, axes=phase_axes)
        action = Convolution(geometry, format, op.activation, fast, pads_with_zeros=False)
        part = sliced(draft, filter, (*taps, *map(range, filter.shape[-2:])))
        results.append(draft.apply(action, [x, part, bias, None], geometry.output_shape))
        places.append((range(batch), *positions, range(outputs)))
    if len(results) == 1 and results[0].shape == forward.input_shape:
        return form.undone(results[0], op.input.dtype)
    untouched = with_rank(
        draft, mapped(draft, op.activation, bias) if op.activation else bias, x.ndim
    )
    y = draft.apply(_Weaving(tuple(places)), [untouched, *results], forward.input_shape)
    return form.undone(y, op.input.dtype)


def _swapped_filter(draft: Draft, op: ConvTranspose) -> Operand:
    """Taps first, with the roles of input and output channels swapped in each group."""
    standard, groups = filter_formats(op.geometry.layout)[0], op.geometry.groups
    order = [(op.filter_format or standard).index(axis) for axis in standard]
    filter = transposed(draft, widened(draft, op.filter), order)
    *taps, outputs, inputs = filter.shape
    by_group = reshaped(draft, filter, (math.prod(taps), outputs, groups, inputs // groups))
    swapped = transposed(draft, by_group, (0, 3, 2, 1))
    return reshaped(draft, swapped, (*taps, inputs // groups, groups * outputs))
