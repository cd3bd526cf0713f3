"""Merges a step into the only step that reads its output, so that the output is never stored.

Each rule takes a producer, its consumer and the input that joins them. It gives the action and the
inputs that replace both, or None. Only scale and shift round differently, and not under `direct`.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from opserve_kernels.ops.chain import Chain
from opserve_kernels.ops.convolution.layer import Convolution
from opserve_kernels.ops.convolution.tile import CLAMPS
from opserve_kernels.ops.elementwise import mapped
from opserve_kernels.ops.links import SO_FAR, Arguments, Link, shortened
from opserve_kernels.ops.moving import Padding, reshaped
from opserve_kernels.planner.draft import Action, Draft, Operands, Step
from opserve_kernels.planner.fold import drop_unused, value_of
from opserve_schema.tensors.tensor import Operand

Merged = tuple[Action, Operands] | None
Rule = Callable[[Draft, Step, Step, int], Merged]


def padding_into_conv(draft: Draft, pad: Step, conv: Step, index: int) -> Merged:
    if not (isinstance(pad.action, Padding) and isinstance(conv.action, Convolution)):
        return None
    (x, value), geometry, pads = pad.inputs, conv.action.geometry, pad.action.pads
    if index or pad.action.mode != "constant" or not conv.action.pads_with_zeros:
        return None
    if not pads[0] == pads[geometry.layout.channel_axis] == (0, 0):
        return None
    if value not in draft.keys or value_of(draft, value).any():
        return None
    axes = tuple(
        axis._replace(
            size=axis.size - before - after, before=axis.before + before, after=axis.after + after
        )
        for axis, (before, after) in zip(geometry.axes, pads[geometry.layout.spatial], strict=True)
    )
    return replace(conv.action, geometry=geometry._replace(axes=axes)), [x, *conv.inputs[1:]]


def _after_conv(conv: Step, chain: Step, index: int) -> tuple[str, Operand] | None:
    """The function that follows a convolution without an activation, and its other argument."""
    if not (isinstance(conv.action, Convolution) and isinstance(chain.action, Chain)):
        return None
    if (
        conv.action.activation
        or conv.outputs[0].shape != chain.outputs[0].shape
        or not chain.outputs[0].ndim
    ):
        return None
    return chain.action.links[0].function, chain.inputs[index - 1]


def activation_into_conv(draft: Draft, conv: Step, chain: Step, index: int) -> Merged:
    match _after_conv(conv, chain, index), conv.action:
        case (function, _), Convolution() as layer if function in CLAMPS:
            return replace(layer, activation=function), conv.inputs
    return None


def residual_into_conv(draft: Draft, conv: Step, chain: Step, index: int) -> Merged:
    match _after_conv(conv, chain, index), conv.inputs:
        case ("add", other), [x, filter, bias, None] if other.shape == conv.outputs[0].shape:
            return conv.action, [x, filter, bias, other]
    return None


def scale_and_shift_into_weights(draft: Draft, conv: Step, chain: Step, index: int) -> Merged:
    """As for a BatchNorm. The steps that it adds on the filter and bias are folded later."""
    match _after_conv(conv, chain, index), conv.action, conv.inputs:
        case ("mul" | "add" as function, other), Convolution() as layer, [x, w, b, None] if (
            layer.algorithm != "direct"
        ):
            channels = layer.geometry.out_channels
        case _:
            return None
    along_channels = other.shape[1 if layer.geometry.layout.channels_first else -1]
    is_per_channel = other.size == along_channels and other.size in (1, channels)
    if not (is_per_channel and other in draft.keys and np.isfinite(value_of(draft, other)).all()):
        return None
    b = b or draft.constant(np.zeros(channels, x.dtype))
    if function == "mul":
        shape = tuple(other.size if axis == "O" else 1 for axis in layer.filter_format)
        w = mapped(draft, function, w, reshaped(draft, other, shape))
    return layer, [x, w, mapped(draft, function, b, reshaped(draft, other, (other.size,))), None]


def chain_into_chain(draft: Draft, first: Step, second: Step, index: int) -> Merged:
    if not (isinstance(first.action, Chain) and isinstance(second.action, Chain)):
        return None
    (between,), (output,), (link, *more) = first.outputs, second.outputs, second.action.links
    if more or between.dtype.kind != "f" or between.shape != output.shape:
        return None
    others = [operand for operand in second.inputs if operand is not between]
    arguments = tuple(SO_FAR if at == index else len(first.inputs) for at in link.arguments)
    return Chain((*first.action.links, Link(link.function, arguments))), [*first.inputs, *others]


def _with_fewer_links(draft: Draft, step: Step) -> Step:
    def is_number(at: int, number: float) -> bool:
        x = step.inputs[at]
        return (
            x.size == 1
            and x in draft.keys
            and value_of(draft, x).item() == x.dtype.type(number).item()
        )

    if not isinstance(step.action, Chain) or len(step.action.links) < 2:
        return step
    known = Arguments(lambda a, b: step.inputs[a] is step.inputs[b], is_number)
    return step._replace(action=Chain(shortened(step.action.links, known)))


# Convolutions take what they can first, while each chain still has one link.
ROUNDS: list[list[Rule]] = [
    [padding_into_conv, scale_and_shift_into_weights, residual_into_conv, activation_into_conv],
    [chain_into_chain],
]


def fuse(draft: Draft) -> None:
    for rules in ROUNDS:
        drop_unused(draft)
        readers = Counter([*draft.results, *(o for step in draft.steps for o in step.inputs)])
        producers: dict[Operand, Step] = {}
        for step in draft.rewrite():
            draft.steps.append(merged := _merged(draft, step, producers, rules))
            producers |= {o: merged for o in merged.outputs if readers[o] == 1}
    drop_unused(draft)
    draft.steps = [_with_fewer_links(draft, step) for step in draft.steps]


def _merged(draft: Draft, step: Step, producers: dict[Operand, Step], rules: list[Rule]) -> Step:
    """The merged step stands where the consumer stood. The producer is left unused."""
    for index, operand in enumerate(step.inputs):
        for rule in rules if operand and operand in producers else ():
            if merged := rule(draft, producer := producers[operand], step, index):
                origins = tuple(dict.fromkeys(producer.origins + step.origins))
                return Step(*merged, step.outputs, origins)
    return step
