"""Puts a proven cause into words, with the code that makes B do as A does.

Only numbers and our own words reach the code, and no name from a file.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Literal, NamedTuple

import numpy as np

from opserve_kernels.porting.forms import Form
from opserve_kernels.porting.weights import channel_factors, rounding, slip_between
from opserve_schema.errors import InvalidArgument
from opserve_schema.ops.window import same_pads
from opserve_schema.porting.explain import ExplainConv, ExplainConvTranspose, ExplainPool

Cause = Literal[
    "padding", "pooling", "resize", "activation", "normalization", "weights", "input",
    "quantization", "structure", "unknown",
]  # fmt: skip
_EXPLAINS: dict[str, Any] = {
    "conv": ExplainConv,
    "conv_transpose": ExplainConvTranspose,
    "pool": ExplainPool,
}
_GEOMETRY = (
    "strides",
    "dilations",
    "groups",
    "output_padding",
    "mode",
    "window",
    "ceil_mode",
    "count_padding",
)
_CAUSE_BY_KIND: dict[str, Cause] = {"pool": "pooling", "reduce": "pooling", "resize": "resize"}
_ACTIVATION_LAYERS = {  # in torch.nn, and by Keras's name
    "no activation": ("Identity()", "linear"), "relu": ("ReLU()", "relu"),
    "relu6": ("ReLU6()", "relu6"), "sigmoid": ("Sigmoid()", "sigmoid"), "tanh": ("Tanh()", "tanh"),
    "silu": ("SiLU()", "silu"), "gelu": ("GELU()", "gelu"), "gelu_tanh": ('GELU("tanh")', None),
    "hard_sigmoid": ("Hardsigmoid()", "hard_sigmoid"), "hard_swish": ("Hardswish()", "hard_silu"),
    "softplus": ("Softplus()", "softplus"), "elu": ("ELU()", "elu"), "mish": ("Mish()", "mish"),
}  # fmt: skip


class Finding(NamedTuple):
    cause: Cause
    words: str
    code: str = ""


def describe(aspects: Sequence[str], a: Form, b: Form, activations: Any, framework: str) -> Finding:
    findings = []
    for aspect in aspects:
        if aspect == "activation":
            findings.append(_activation(activations[0], activations[1], framework))
        elif aspect in ("filter", "bias"):
            findings += [_weights(a, b, framework)] * (
                aspect == "filter" or "filter" not in aspects
            )
        else:
            findings.append(_DESCRIBERS.get(aspect, _attribute)(aspect, a, b, framework))
    code = dict.fromkeys(each.code for each in findings if each.code)
    return Finding(findings[0].cause, "; ".join(each.words for each in findings), "\n".join(code))


def _shown(value: Any) -> str:
    """One number or pair, if every axis has the same."""
    is_uniform = isinstance(value, list | tuple) and len(set(value)) == 1
    return str(value[0] if is_uniform else value)


def _attribute(name: str, a: Form, b: Form, framework: str) -> Finding:
    first, second = (_shown(each.fields.get(name)) for each in (a, b))
    words = f"A has {name} {first} and B has {second}"
    if name == "count_padding":
        counts, omits = "AB" if a.fields[name] else "BA"
        words = f"{counts} counts the padding in its averages, and {omits} leaves it out"
    if name == "filtering":
        words = "they differ in antialiasing, or in the cubic filter"
    code = _resize_code(a, framework) if a.layer.kind == "resize" else _layer_code(a, framework)
    return Finding(_CAUSE_BY_KIND.get(a.layer.kind, "structure"), words, code)


def _padding(name: str, a: Form, b: Form, framework: str) -> Finding:
    def pads(form: Form) -> str:
        fields, verb = form.fields, "cuts" if form.layer.kind == "conv_transpose" else "pads"
        own = _shown(fields["paddings"])
        if any(fields.get("output_padding", ())):
            own += f" and adds {_shown(fields['output_padding'])}"
        if not fields["border"]:
            return f"{verb} {own}"
        pairs, mode, value = fields["border"]
        filling = f"with {value:g}" if mode == "constant" else f"in {mode} mode"
        return f"pads {_shown(pairs)} {filling}" + f", then {own}" * any(
            map(any, fields["paddings"])
        )

    return Finding("padding", f"A {pads(a)} and B {pads(b)}", _layer_code(a, framework))


def _layer_code(a: Form, framework: str) -> str:
    """Uneven pads that are SAME's at this size are taken to be SAME."""
    fields, kind = a.fields, a.layer.kind
    if kind not in _EXPLAINS:
        return ""
    shape, pads = list(fields["input"].shape), fields["paddings"]
    for axis, pair in enumerate(fields["border"][0] if fields["border"] else (), start=1):
        shape[axis] += sum(pair)
    given = {name: fields[name] for name in _GEOMETRY if name in fields} | {"input_shape": shape}
    if "filter" in fields:
        filter = fields["filter"].swapaxes(-1, -2) if kind == "conv_transpose" else fields["filter"]
        given |= {"filter_shape": filter.shape, "bias_shape": fields["bias"].shape}
    with suppress(InvalidArgument):
        op = _EXPLAINS[kind](**given, paddings=pads)
        same = [same_pads(axis.size, axis.extent, axis.stride) for axis in op.geometry.axes]
        if kind != "conv_transpose" and same == pads and any(len(set(pair)) > 1 for pair in pads):
            op = _EXPLAINS[kind](**given, padding="SAME")
        return _border_code(fields["border"], framework) + str(
            op.explain().layers.get(framework, "")
        )
    return ""


def _border_code(border: Any, framework: str) -> str:
    if not border:
        return ""
    pairs, mode, value = border
    if framework == "pytorch":
        flat, mode = (
            [pad for pair in reversed(pairs) for pad in pair],
            mode.replace("edge", "replicate"),
        )
        return f"# First: x = torch.nn.functional.pad(x, {flat}, {mode!r}, {value:g})\n"
    filling = f", constant_values={value:g}" * (mode == "constant")
    return f"# First: x = keras.ops.pad(x, {[(0, 0), *pairs, (0, 0)]}, {mode!r}{filling})\n"


def _resize_code(a: Form, framework: str) -> str:
    size, method, coordinates = (a.fields[name] for name in ("size", "method", "coordinates"))
    corners, centres = coordinates == "align_corners", "half_pixel" in coordinates
    if method == "cubic" or len(size) != 2:
        return ""
    if framework == "tensorflow":
        name = "bilinear" if method == "linear" else "nearest_neighbor"
        options = f"align_corners={corners}, half_pixel_centers={centres}"
        return f"y = tf.compat.v1.image.resize_{name}(x, {size}, {options})\n"
    if not (centres or corners == (method == "linear")):
        return ""  # PyTorch has no such coordinates
    nearest = '"nearest-exact"' if centres else '"nearest"'
    options = f'"bilinear", align_corners={corners}' if method == "linear" else nearest
    return f"y = torch.nn.functional.interpolate(x, {size}, mode={options})\n"


def _activation(a: list[str], b: list[str], framework: str) -> Finding:
    first, second = (next(iter(names), "another function") for names in (a, b))
    module, keras_name = _ACTIVATION_LAYERS.get(first, (None, None))
    keras_layer = keras_name and f"Activation({keras_name!r})"
    if first.startswith("leaky"):
        module = keras_layer = f"LeakyReLU({first.split()[-1]})"
    package, layer = (
        ("torch.nn", module) if framework == "pytorch" else ("keras.layers", keras_layer)
    )
    code = f"activation = {package}.{layer}\n" if layer else ""
    return Finding("activation", f"A has {first} and B has {second}", code)


def _weights(a: Form, b: Form, framework: str) -> Finding:
    factors = channel_factors(b.fields["filter"], a.fields["filter"], rounding(a, b))
    if factors is None or len(a.fields["filter"].reshape(-1, len(factors))) == 1:
        if slip := slip_between(a, b):
            return Finding(slip.cause, slip.words, f"w = {getattr(slip, framework)}\n")
        return Finding("weights", "B has other weights than A")
    if np.abs(factors - 1).max() > 1e-5:
        return _scaled(factors, a, b, framework)
    shift = np.abs(a.fields["bias"] - b.fields["bias"]).max()
    if a.normalization or b.normalization:
        return Finding(
            "normalization",
            f"the biases differ by up to {shift:.3g}, after BatchNorm's mean and shift",
        )
    lacking = [name for name, each in {"A": a, "B": b}.items() if not each.fields["bias"].any()]
    return Finding(
        "weights",
        f"{lacking[0]} has no bias" if lacking else f"the biases differ by up to {shift:.3g}",
    )


def _scaled(factors: Any, a: Form, b: Form, framework: str) -> Finding:
    low, high = factors.min(), factors.max()
    if a.is_first and high - low < 1e-4 * high and not 0.5 < high < 2:
        return Finding(
            "input", f"A scales its input by {high:.6g}, compared with B", f"x = x * {high:.6g}\n"
        )
    if epsilons := _epsilons(factors, a, b):
        return _epsilon(*epsilons, framework=framework)
    words = f"A's channels are {low:.6g} to {high:.6g} times B's"
    if (high < 1 or low > 1) and low > 0 and np.median(abs(factors - 1)) < 0.05:
        words += f", as from a {'larger' if high < 1 else 'smaller'} epsilon in a folded BatchNorm"
        return Finding(
            "normalization", f"{words}. Keras's is 0.001 by default, and PyTorch's 1e-05"
        )
    return Finding(
        "normalization", f"{words}, as from a BatchNorm that is missing or has other values"
    )


def _epsilon(*epsilons: float, framework: str) -> Finding:
    words = "A's BatchNorm has epsilon {:.3g} and B's has {:.3g}".format(*epsilons)
    name = "eps" if framework == "pytorch" else "epsilon"
    return Finding("normalization", words, f"batch_norm.{name} = {epsilons[0]:.3g}\n")


def _epsilons(factors: Any, a: Form, b: Form) -> tuple[float, float] | None:
    """One side's variances and the factors between the two tell the other side's."""
    for form, ratios in ((a, factors), (b, 1 / np.where(factors, factors, 1))):
        if statistics := form.statistics():
            variances, own = statistics
            others = (variances + own) * np.square(ratios) - variances
            other = float(np.median(others))
            if (
                other > 0
                and np.abs(others - other).max() < 0.02 * abs(other - own) + 1e-6 * variances.max()
            ):
                other = float(f"{other:.2g}")
                return (own, other) if form is a else (other, own)
    return None


def _scale(name: str, a: Form, b: Form, framework: str) -> Finding:
    if a.is_first and a.layer.kind == "elementwise":
        return Finding("input", "they scale or shift the input differently")
    epsilons = [statistics[1] for each in (a, b) if (statistics := each.statistics())]
    if len(set(epsilons)) == 2:
        return _epsilon(*epsilons, framework=framework)
    return Finding("normalization", "they scale or shift the channels differently")


_DESCRIBERS: dict[str, Callable[[str, Form, Form, str], Finding]] = {
    "paddings": _padding,
    "scale": _scale,
}
