"""A layer in one form, whatever its file: channels last, floats, and BatchNorm folded in."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from opserve_kernels.calls import run_once
from opserve_kernels.porting.layers import WEIGHTED, Layer, kind_of
from opserve_kernels.porting.matching import TOLERANCE, laid_out, within_range
from opserve_kernels.porting.tracing import FUSED, Call, Run, Trace
from opserve_schema.ops.arrays import Pad, Reshape
from opserve_schema.ops.conv import Conv, filter_formats
from opserve_schema.ops.elementwise import Affine, Binary, Cast, Unary
from opserve_schema.ops.indexing import Slice
from opserve_schema.ops.linear import ConvTranspose, Matmul
from opserve_schema.ops.pool import Pool
from opserve_schema.ops.reducing import Reduce
from opserve_schema.ops.resize import Resize
from opserve_schema.ops.window import Layout
from opserve_schema.tensors.dtypes import Array

Fields = dict[str, Any]
_OPS: dict[str, Any] = {
    "conv": Conv,
    "conv_transpose": ConvTranspose,
    "dense": Matmul,
    "pool": Pool,
    "resize": Resize,
    "reduce": Reduce,
}
_POOL_FIELDS = ("mode", "ceil_mode", "count_padding")
_RESIZE_FIELDS = (
    "method",
    "coordinates",
    "rounding",
    "scales",
    "antialias",
    "exclude_outside",
    "cubic_coefficient",
)
_AFFINE: dict[tuple[str, str], Callable[[Array], tuple[Any, Any]]] = {
    ("add", "other"): lambda c: (1, c), ("add", "input"): lambda c: (1, c),
    ("sub", "other"): lambda c: (1, -c), ("sub", "input"): lambda c: (-1, c),
    ("mul", "other"): lambda c: (c, 0), ("mul", "input"): lambda c: (c, 0),
    ("div", "other"): lambda c: (1 / c, 0),
}  # fmt: skip


def _unary(function: str) -> Callable[[Array], Array]:
    return lambda x: np.asarray(run_once(Unary, input=x, function=function))


_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "no activation": lambda x: x,
    **{
        name: _unary(name)
        for name in ["relu", "relu6", "sigmoid", "tanh", "silu", "gelu", "gelu_tanh"]
    },
    **{name: _unary(name) for name in ("hard_sigmoid", "hard_swish", "softplus")},
    "hard_sigmoid with slope 0.2": lambda x: (0.2 * x + 0.5).clip(0, 1),
    "elu": lambda x: np.where(x < 0, np.expm1(x.clip(max=0)), x),
    "mish": lambda x: x * np.tanh(np.logaddexp(x, 0)),
}


class Form:
    """`sums(fields)` gives the layer up to its activation. Other fields give a trial."""

    def __init__(self, layer: Layer, run: Run) -> None:
        self.layer, self._run = layer, run
        self.output, self.grid = run.real(layer.output), run.network.grids.get(layer.output)
        self.has_integer_weights = bool(run.network.has_integer_weights or run.network.grids)
        inner = (run.network.grids.get(each.writes[0]) for each in layer.traces[:-1])
        self._inner_grid = next((grid for grid in inner if grid and grid != self.grid), None)
        self.source_shape = run.real(layer.sources[0]).shape
        self.is_first = layer.sources[0] in run.network.inputs
        self.stored_filter: Array | None = None
        self.own_order: Any = slice(None)
        """What brings a dense layer's rows back into the order of its file."""
        self.normalization = next(
            (t for t in layer.traces if t.op_type == "BatchNormalization"), None
        )
        self.fields: Fields = {"input": run.real(layer.core.reads[0]).astype(np.float64)}
        calls, result = layer.core.calls, self.fields["input"]
        if layer.kind not in (*WEIGHTED, "elementwise"):
            calls, result = run.network.bare(layer.core, run)
        elif layer.kind in WEIGHTED:
            result = run.real(layer.core.writes[0])
        call = next((each for each in calls if type(each.op) in _OPS.values()), None)
        self.op = (
            _OPS[layer.kind] if call and layer.kind in _OPS and self._read_core(call) else None
        )
        factors = list(self._affine_start(call))
        self.last_affine = factors[-1][0].writes[0] if factors else layer.core.writes[0]
        if self.op and self.op is not Reduce:
            self._fold([factor for _, factor in factors])
        elif not self.op:
            self.fields = {"input": result}
        if self.op in (None, Reduce) and factors:
            self.fields["scaled"] = run.real(self.last_affine)

    def _read_core(self, call: Call) -> bool:
        """False for one that has no such form, as when its weights are computed."""
        op, kind, x = call.op, self.layer.kind, self.fields["input"]
        if x.size != op.input.size or (kind in WEIGHTED and not self._read_weights(call)):
            return False
        if kind == "reduce":
            self.fields |= {name: getattr(op, name, None) for name in ("function", "axes")}
            return type(op) is Reduce
        if kind == "dense":
            self.fields["input"] = x.reshape(-1, len(self.fields["filter"]))
            return True
        if type(op) is not _OPS[kind]:
            return False
        layout = op.layout if kind == "resize" else op.geometry.layout
        self.fields["input"] = np.moveaxis(x.reshape(op.input.shape), layout.channel_axis, -1)
        if kind == "resize":
            self.fields |= {name: getattr(op, name) for name in _RESIZE_FIELDS} | {"size": op.sizes}
            return op.crop is None
        axes = op.geometry.axes
        self.fields |= {
            "strides": [a.stride for a in axes],
            "dilations": [a.dilation for a in axes],
        }
        self.fields |= {"paddings": [(a.before, a.after) for a in axes], "border": None}
        if kind == "conv_transpose":
            self.fields["paddings"] = [(a.before, max(a.reach - a.size, 0)) for a in axes]
            self.fields["output_padding"] = [max(a.size - a.reach, 0) for a in axes]
            self._read_crops(layout)
        elif kind == "pool":
            self.fields |= {name: getattr(op, name) for name in _POOL_FIELDS}
            self.fields["window"] = [axis.window for axis in axes]
        if self.layer.pad and kind != "conv_transpose":
            self._read_pad(self.layer.pad, op.input.shape, layout)
        return True

    def _read_crops(self, layout: Layout) -> None:
        for op in (call.op for trace in self.layer.traces for call in trace.calls):
            if type(op) is Slice:
                kept = zip(
                    op.ranges[layout.spatial],
                    op.input.shape[layout.spatial],
                    self.fields["paddings"],
                    strict=True,
                )
                self.fields["paddings"] = [
                    (before + part.start, after + size - part.stop)
                    for part, size, (before, after) in kept
                ]

    def _read_weights(self, call: Call) -> bool:
        """The filter gets its output channels last."""
        op, filter = call.op, call.constants.get("filter", call.constants.get("other"))
        if filter is None or (type(op) is Matmul and filter.ndim != 2):
            return False
        if type(op) is not Matmul:
            usual = filter_formats(op.geometry.layout)[0]
            filter = filter.transpose([(op.filter_format or usual).index(axis) for axis in usual])
            if type(op) is ConvTranspose and op.groups > 1:
                return False
            filter = filter.swapaxes(-1, -2) if type(op) is ConvTranspose else filter
            if self.layer.kind == "dense":
                filter = filter[0]
            else:
                self.fields["groups"] = op.groups
        filter, bias = (
            filter.astype(np.float64),
            call.constants.get("bias", np.zeros(filter.shape[-1])),
        )
        if quantization := getattr(op, "quantization", None):
            filter = (filter - quantization.filter.zero_point) * quantization.filter.scales
            bias = bias * np.multiply(quantization.filter.scales, quantization.input.scales)
        self.fields |= {"filter": filter, "bias": bias.astype(np.float64)}
        self.stored_filter = filter
        return True

    def _read_pad(self, pad: Trace, shape: tuple[int, ...], layout: Layout) -> None:
        """Takes a pad node off the input. Its zeros join the layer's own pads where they can."""
        op, x = next((c.op for c in pad.calls if type(c.op) is Pad), None), self.fields["input"]
        if not op or len(op.paddings) != x.ndim:
            return
        layout = layout if op.description.result.shape == shape else layout.other
        pairs = [tuple(pair) for pair in op.paddings[layout.spatial]]
        if not any(map(any, pairs)) or min(map(min, pairs)) < 0:
            return
        value = float(x.flat[0 if any(before for before, _ in pairs) else -1]) * (
            op.mode == "constant"
        )
        self.fields["input"] = x[:, *(slice(before, -after or None) for before, after in pairs)]
        own = self.fields["paddings"]
        is_mean = self.fields.get("mode") == "avg" and not (
            any(map(any, own)) or self.fields["ceil_mode"]
        )
        if op.mode != "constant" or value or not (is_mean or self.layer.kind == "conv"):
            self.fields["border"] = pairs, op.mode, value
            return
        self.fields["paddings"] = [
            (a + c, b + d) for (a, b), (c, d) in zip(pairs, own, strict=True)
        ]
        self.fields |= {"count_padding": True} if is_mean else {}

    def _affine_start(self, core: Call | None) -> Iterator[tuple[Trace, tuple[Any, Any]]]:
        """The scales and shifts that the tail starts with. A scalar may be the activation's."""
        steps: list[tuple[Trace, tuple[Any, Any] | None]] = []
        for trace in self.layer.traces:
            calls = trace.calls
            if trace is self.layer.core and self.layer.kind != "elementwise":
                fused = trace.node.fields["attributes"].get(FUSED, "NONE")
                steps += [(trace, None)] * (fused != "NONE")
                calls = (
                    calls[[each is core for each in calls].index(True) + 1 :]
                    if core and self.op is Matmul
                    else []
                )
            elif kind_of(trace) in ("move", "slice"):
                continue
            elif not calls:  # a table of quantized results
                steps.append((trace, None))
            steps += [
                (trace, _factors(each)) for each in calls if type(each.op) not in (Reshape, Cast)
            ]
        is_affine = all(factor for trace, factor in steps if kind_of(trace) != "convert")
        for trace, factor in steps:
            if not factor or not (
                is_affine or trace is self.normalization or max(map(np.size, factor)) > 1
            ):
                return
            yield trace, factor

    def _fold(self, factors: list[tuple[Any, Any]]) -> None:
        fields = self.fields
        channels = fields["filter" if "filter" in fields else "input"].shape[-1]
        scale, shift = np.ones(channels), fields.get("bias", np.zeros(channels))
        for times, plus in factors:
            if {np.size(times), np.size(plus)} <= {1, channels}:
                scale, shift = scale * np.ravel(times), shift * np.ravel(times) + np.ravel(plus)
        fields |= (
            {"filter": fields["filter"] * scale, "bias": shift}
            if "filter" in fields
            else {"scale": scale, "shift": shift}
        )

    def statistics(self) -> tuple[Array, float] | None:
        """The variances and the epsilon of a BatchNorm that the file has not folded."""
        if not self.normalization:
            return None
        fields = self.normalization.node.fields
        variances = fields["inputs"][4]
        variances = self._run.stored(variances) if isinstance(variances, str) else variances
        return np.asarray(variances, np.float64), fields["attributes"].get("epsilon", 1e-5)

    def take_order_of(self, x: Array) -> None:
        """For a dense layer whose input is `x`, flattened from another layout."""
        own, shape = self.fields["input"], self.source_shape
        if self.stored_filter is None or len(shape) < 3 or math.prod(shape[1:]) != own.shape[1]:
            return
        places = np.arange(own.shape[1])
        outers = {shape[1], shape[-1], len(places) // shape[1], len(places) // shape[-1]}
        orders = (places.reshape(outer, -1).T.ravel() for outer in outers)
        order = min(orders, key=lambda order: float(np.abs(own[:, order] - x).max()))
        self.own_order = np.argsort(order)
        self.fields |= {"input": own[:, order], "filter": self.fields["filter"][order]}

    def sums(self, fields: Fields) -> Array:
        fields = dict(fields)
        x, scale, shift = fields.pop("input"), fields.pop("scale", 1), fields.pop("shift", 0)
        if (scaled := fields.pop("scaled", None)) is not None or not self.op:
            return np.asarray(x if scaled is None else scaled)
        if border := fields.pop("border", None):
            pairs, mode, value = border
            options = {"constant_values": value} if mode == "constant" else {}
            x = np.pad(x, [(0, 0), *pairs, (0, 0)], mode, **options)
        if self.op is Matmul:
            fields["other"] = fields.pop("filter")
        if self.op is ConvTranspose:
            fields["filter"] = fields["filter"].swapaxes(-1, -2)
        return np.asarray(run_once(self.op, input=x, **fields) * scale + shift)

    def clipped(self, sums: Array) -> Array:
        """A quantized model may round the sums, before an activation of several nodes."""
        return sums.clip(*self._inner_grid.bounds) if self._inner_grid else sums

    def activations(self, sums: Array) -> list[str]:
        """The names of the functions that turn those into its output."""
        allowed = 10 * TOLERANCE * np.abs(self.output).max() + TOLERANCE * np.abs(sums).max()
        allowed += 3e-3 * np.abs(sums).max() * (self.output.dtype == np.float16)
        allowed += 2 * self.grid.step if self.grid else 0
        allowed += 2 * self._inner_grid.step if self._inner_grid else 0
        sums, names = np.ascontiguousarray(self.clipped(sums), np.float64), []
        for y in laid_out(self.output, sums.shape):
            for name, function in (_ACTIVATIONS | _sloped(sums, y)).items():
                if np.abs(within_range(function(sums), self.grid) - y).max() <= allowed:
                    names.append(name)
        return names


def _factors(call: Call) -> tuple[Any, Any] | None:
    constants = {name: each.astype(np.float64) for name, each in call.constants.items()}
    if type(call.op) is Affine and len(constants) == 2:
        return constants["scale"], constants["shift"]
    for side, constant in constants.items() if type(call.op) is Binary else ():
        if factors := _AFFINE.get((call.op.function, side)):
            return factors(constant)
    return None


def _sloped(x: Array, y: Array) -> dict[str, Callable[[Array], Array]]:
    below = x.clip(max=0)
    slope = round(float((below * y).sum() / ((below * below).sum() or 1)), 3)
    if not 0 < slope < 1:
        return {}
    return {f"leaky_relu with slope {slope}": lambda x: np.where(x < 0, slope * x, x)}
