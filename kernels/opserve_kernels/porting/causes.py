"""Proves why two layers differ: B takes as few of A's fields as will give A's sums."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import combinations, product
from typing import Any

import numpy as np

from opserve_kernels.porting.advice import Finding, describe
from opserve_kernels.porting.cores import Fields
from opserve_kernels.porting.forms import Form
from opserve_kernels.porting.matching import agree, laid_out, within_range
from opserve_kernels.porting.weights import rounding
from opserve_schema.errors import InvalidArgument
from opserve_schema.tensors.dtypes import Array

# The fields that change together. Of several that are needed, the first names the cause.
_ASPECTS = {
    "window": ("window",),
    "strides": ("strides",),
    "dilations": ("dilations",),
    "paddings": ("paddings", "border", "output_padding"),
    "mode": ("mode",),
    "function": ("function",),
    "count_padding": ("count_padding",),
    "ceil_mode": ("ceil_mode",),
    "size": ("size", "scales"),
    "method": ("method",),
    "coordinates": ("coordinates",),
    "rounding": ("rounding",),
    "filtering": ("antialias", "exclude_outside", "cubic_coefficient"),
    "filter": ("filter", "groups"),
    "bias": ("bias",),
    "scale": ("scale", "shift", "scaled"),
}
_MOST_AT_ONCE = 3
ROUNDING = Finding("quantization", "the weights are the same, but for their rounding")


def cause_of(a: Form, b: Form, framework: str) -> Finding | None:
    """None if they differ by no more than float arithmetic explains."""
    unknown = Finding("unknown", "no trial explains the difference")
    if a.layer.kind != b.layer.kind:
        return Finding("unknown", f"A has a {a.layer.kind} layer where B has a {b.layer.kind} one")
    if a.op != b.op:
        return unknown
    wanted, own = a.sums(a.fields), b.sums(b.fields)
    names = a.activations(wanted), b.activations(own)
    is_rounded = _align(a, b, wanted)
    for aspects in _choices(a.fields, b.fields):
        taken = {name: a.fields.get(name) for aspect in aspects for name in _ASPECTS[aspect]}
        trial = {name: value for name, value in (b.fields | taken).items() if value is not None}
        with suppress(InvalidArgument, ValueError):  # those fields do not go together
            if _mends(b.sums(trial), wanted, a, b):
                break
    else:
        return unknown
    if all(names) and set(names[0]).isdisjoint(names[1]):
        aspects += ("activation",)
    elif not all(names):
        if not (aspects or is_rounded):
            return describe(("activation",), a, b, names, framework) if any(names) else unknown
        if not _have_one_tail(a, b, a.clipped(wanted), b.clipped(own)):
            return unknown
    if aspects:
        return describe(aspects, a, b, names, framework)
    return ROUNDING if is_rounded or a.grid or b.grid else None


def _mends(found: Array, wanted: Array, a: Form, b: Form) -> bool:
    """Without an op, the sums are tensors of the files, and as coarse as those."""
    return agree(found, wanted, None if a.op else a.grid or b.grid)


def _have_one_tail(a: Form, b: Form, a_sums: Array, b_sums: Array) -> bool:
    """For an activation without a name, such as PReLU: B's points must lie on A's curves."""
    if not a.op or a_sums.shape[-1] != b_sums.shape[-1]:
        return False
    grid, channels = a.grid or b.grid, a_sums.shape[-1]
    allowed = 0.02 * np.abs(a.output).max() + 3 * (grid.step if grid else 0)
    for a_ends, b_ends in product(
        laid_out(a.output, a_sums.shape), laid_out(b.output, b_sums.shape)
    ):
        columns = (
            each.reshape(-1, channels).T
            for each in (a_sums, within_range(a_ends, grid), b_sums, within_range(b_ends, grid))
        )
        if all(_off_the_curve(*each) <= allowed for each in zip(*columns, strict=True)):
            return True
    return False


def _off_the_curve(x: Array, y: Array, other_x: Array, other_y: Array) -> float:
    order, inside = np.argsort(x), (other_x >= x.min()) & (other_x <= x.max())
    return float(np.abs(np.interp(other_x, x[order], y[order]) - other_y)[inside].max(initial=0))


def _align(a: Form, b: Form, a_sums: Array) -> bool:
    """Gives B the input order of A, and A's weights if its own are only rounded otherwise."""
    if "filter" not in a.fields:
        return False
    x, other = a.fields["input"], b.fields["input"]
    if x.ndim == 2 and x.shape == other.shape and not agree(other, x, a.grid or b.grid):
        b.take_order_of(x)
    if (a.grid or b.grid) and x.shape == other.shape and _is_clipped(x, b.fields["input"]):
        b.fields["input"] = x
    share, (filter, other) = rounding(a, b), (each.fields["filter"] for each in (a, b))
    if not share or filter.shape != other.shape:
        return False
    if np.abs(filter - other).max() > share * np.abs(filter).max():
        return False
    # Converters shift a bias, to make up for the rounded weights.
    allowed = share * np.abs(a_sums).max()
    b.fields["filter"] = filter
    if np.abs(a.fields["bias"] - b.fields["bias"]).max() <= allowed:
        b.fields["bias"] = a.fields["bias"]
    return True


def _is_clipped(x: Array, other: Array) -> bool:
    """Whether they are one tensor, which a side has quantized on its way into the layer."""
    low, high = max(x.min(), other.min()), min(x.max(), other.max())
    return bool(np.abs(x.clip(low, high) - other.clip(low, high)).max() <= (high - low) / 100)


def _choices(a: Fields, b: Fields) -> Iterator[tuple[str, ...]]:
    differing = [
        aspect
        for aspect, names in _ASPECTS.items()
        if not all(_equal(a.get(name), b.get(name)) for name in names)
    ]
    for count in sorted({*range(_MOST_AT_ONCE + 1), len(differing)}):
        yield from combinations(differing, count)


def _equal(a: Any, b: Any) -> bool:
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        return a.shape == b.shape and bool(np.abs(a - b).max() <= 1e-6 * np.abs(a).max())
    return not isinstance(a, np.ndarray) and not isinstance(b, np.ndarray) and bool(a == b)
