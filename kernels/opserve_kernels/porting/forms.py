"""A layer in one form, whatever its file: channels last, floats, and BatchNorm folded in."""

import math
from typing import Any

import numpy as np

from opserve_kernels.calls import run_once
from opserve_kernels.porting.cores import OPS, Fields, core_fields
from opserve_kernels.porting.layers import WEIGHTED, Layer
from opserve_kernels.porting.matching import TOLERANCE, laid_out, within_range
from opserve_kernels.porting.tails import Scaling, activations_of, affine_start
from opserve_kernels.porting.tracing import Run
from opserve_schema.ops.linear import ConvTranspose, Matmul
from opserve_schema.ops.reducing import Reduce
from opserve_schema.tensors.dtypes import Array


class Form:
    """`sums(fields)` gives the layer up to its activation. Other fields give a trial.

    A core that is none of our ops has no `op`, and its result stands in for its input.
    """

    def __init__(self, layer: Layer, run: Run) -> None:
        network, self.layer, self._run = run.network, layer, run
        self.output, self.grid = run.real(layer.output), network.grids.get(layer.output)
        inner = (network.grids.get(each.writes[0]) for each in layer.traces[:-1])
        self._inner_grid = next((grid for grid in inner if grid and grid != self.grid), None)
        self.has_integer_weights = bool(network.has_integer_weights or network.grids)
        self.source_shape = run.real(layer.sources[0]).shape
        self.is_first = layer.sources[0] in network.inputs
        norms = (each for each in layer.traces if each.op_type == "BatchNormalization")
        self.normalization = next(norms, None)
        self.op, self.fields = self._core()
        self.stored_filter: Array | None = self.fields.get("filter")
        self.own_order: Any = slice(None)
        """What brings a dense layer's rows back into the order of its file."""
        scalings = list(affine_start(layer))
        self.last_affine = (scalings[-1].trace if scalings else layer.core).writes[0]
        if self.op not in (None, Reduce):
            self._fold(scalings)
        elif scalings:
            self.fields["scaled"] = run.real(self.last_affine)

    def _core(self) -> tuple[Any, Fields]:
        layer, run = self.layer, self._run
        x = run.real(layer.core.reads[0]).astype(np.float64)
        if layer.kind == "elementwise":
            return None, {"input": x}
        if layer.kind in WEIGHTED:
            calls, result = layer.core.calls, run.real(layer.core.writes[0])
        else:
            calls, result = run.network.bare(layer.core, run)
        call = next((each for each in calls if type(each.op) in OPS.values()), None)
        if fields := call and core_fields(layer, call, x):
            return OPS[layer.kind], fields
        return None, {"input": result}

    def _fold(self, scalings: list[Scaling]) -> None:
        fields = self.fields
        channels = fields["filter" if "filter" in fields else "input"].shape[-1]
        scale, shift = np.ones(channels), fields.get("bias", np.zeros(channels))
        for _, times, plus in scalings:
            if {np.size(times), np.size(plus)} <= {1, channels}:
                scale, shift = scale * np.ravel(times), shift * np.ravel(times) + np.ravel(plus)
        if "filter" in fields:
            fields |= {"filter": fields["filter"] * scale, "bias": shift}
        else:
            fields |= {"scale": scale, "shift": shift}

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
            for name, values in activations_of(sums, y):
                if np.abs(within_range(values, self.grid) - y).max() <= allowed:
                    names.append(name)
        return names
