"""The same convolution as Python for each framework. Only checked integers reach the code."""

from collections.abc import Iterable

from opserve_schema.ops.conv import filter_formats
from opserve_schema.ops.window import Geometry, Layout
from opserve_schema.porting.layers import Layer


class Port:
    """Writes `conv(x, w, b=None)`, on NumPy arrays in the request's layouts."""

    def __init__(
        self, geometry: Geometry, filter_format: str, activation: str | None, same: bool
    ) -> None:
        self.layout, self.groups = geometry.layout, geometry.groups
        self.filter_format, self.activation, self.same = filter_format, activation, same
        self.rank = self.layout.spatial_rank
        self.strides = [axis.stride for axis in geometry.axes]
        self.dilations = [axis.dilation for axis in geometry.axes]
        self.extents = [axis.extent for axis in geometry.axes]
        self.pads_vary = Layer(geometry, same).pads_vary
        self.pads = [[axis.before, axis.after] for axis in geometry.axes]

    def code(self) -> dict[str, str]:
        return {
            "tensorflow": self._tensorflow(),
            "pytorch": self._pytorch(),
            "paddle": self._paddle(),
            "onnx": self._onnx(),
        }

    def _function(self, imports: str, channels_first: bool, body: Iterable[str], y: str) -> str:
        """Wraps `body` in the transposes between the request's layouts and the framework's."""
        ours, theirs = self.layout.name, Layout(self.rank, channels_first).name
        their_filter = filter_formats(self.layout)[1 if channels_first else 0]
        lines = [
            f"{name} = {name}{_transpose(source, target)}  # {source} to {target}"
            for name, source, target in [
                ("x", ours, theirs),
                ("w", self.filter_format, their_filter),
            ]
            if source != target
        ]
        lines += [*body, f"return {y}{_transpose(theirs, ours)}"]
        return f"{imports}\n\n\ndef conv(x, w, b=None):\n" + "".join(f"    {s}\n" for s in lines)

    def _size_check(self, channels_first: bool) -> list[str]:
        """The pads are written out, and SAME's depend on the size."""
        if not self.pads_vary:
            return []
        sizes = "x.shape[2:]" if channels_first else "x.shape[1:-1]"
        totals = [sum(pair) for pair in self.pads]
        return [
            f"axes = zip({sizes}, {self.extents}, {self.strides})",
            "totals = [max(extent - 1 - (size - 1) % stride, 0) for size, extent, stride in axes]",
            f"if totals != {totals}:",
            '    raise ValueError("SAME has other pads at this size; `layers` suit any size")',
        ]

    def _activated(self, module: str) -> list[str]:
        return [f"y = {module}.{self.activation}(y)"] if self.activation else []

    def _tensorflow(self) -> str:
        # TensorFlow takes a stride or a dilation, not both.
        subsample = max(self.strides) > 1 and max(self.dilations) > 1
        padding = "SAME" if self.same and not subsample else "VALID"
        body = self._size_check(False) if subsample else []
        if padding == "VALID" and any(map(any, self.pads)):
            body.append(f"x = tf.pad(x, {[[0, 0], *self.pads, [0, 0]]})")
        call = (
            f"tf.nn.convolution(x, w, strides={1 if subsample else self.strides}, "
            f'padding="{padding}", dilations={self.dilations})'
        )
        if self.groups == 1:
            body.append(f"y = {call}")
        else:
            body += [
                f"groups = zip(tf.split(x, {self.groups}, -1), tf.split(w, {self.groups}, -1))",
                f"y = tf.concat([{call} for x, w in groups], -1)",
            ]
        if subsample:
            steps = ", ".join(f"::{stride}" for stride in self.strides)
            body.append(f"y = y[:, {steps}]  # a stride cannot go with a dilation")
        body += ["if b is not None:", "    y = tf.nn.bias_add(y, b)", *self._activated("tf.nn")]
        return self._function("import tensorflow as tf", False, body, "y.numpy()")

    def _functional_call(self, padding: list[int]) -> list[str]:
        return [
            f"y = F.conv{self.rank}d(x, w, b, stride={self.strides}, padding={padding}, "
            f"dilation={self.dilations}, groups={self.groups})",
            *self._activated("F"),
        ]

    def _pytorch(self) -> str:
        body = self._size_check(True)
        body.append("x, w, b = (a if a is None else torch.tensor(a) for a in (x, w, b))")
        padding = [before for before, _ in self.pads]
        if any(before != after for before, after in self.pads):
            last_axis_first = [pad for pair in reversed(self.pads) for pad in pair]
            body.append(f"x = F.pad(x, {last_axis_first})  # uneven; the last axis comes first")
            padding = [0] * self.rank
        body += self._functional_call(padding)
        imports = "import torch\nimport torch.nn.functional as F"
        return self._function(imports, True, body, "y.numpy()")

    def _paddle(self) -> str:
        body = self._size_check(True)
        body.append("x, w, b = (a if a is None else paddle.to_tensor(a) for a in (x, w, b))")
        padding = [before for before, _ in self.pads]
        if any(before != after for before, after in self.pads):
            padding = [pad for pair in self.pads for pad in pair]
            body.append("# padding: before and after, axis by axis")
        body += self._functional_call(padding)
        imports = "import paddle\nimport paddle.nn.functional as F"
        return self._function(imports, True, body, "y.numpy()")

    def _onnx(self) -> str:
        pads = [before for before, _ in self.pads] + [after for _, after in self.pads]
        body = [
            *self._size_check(True),
            'feeds = {"x": x, "w": w} if b is None else {"x": x, "w": w, "b": b}',
            "kind = helper.np_dtype_to_tensor_dtype(x.dtype)",
            "node = helper.make_node(  # pads: all befores, then all afters",
            f'    "Conv", list(feeds), ["y"], strides={self.strides}, pads={pads}, '
            f"dilations={self.dilations}, group={self.groups}",
            ")",
            'tensors = [helper.make_tensor_value_info(n, kind, None) for n in [*feeds, "y"]]',
            'graph = helper.make_graph([node], "conv", tensors[:-1], tensors[-1:])',
            'opsets = [helper.make_opsetid("", 17)]',
            "model = helper.make_model_gen_version(graph, opset_imports=opsets)",
            'if x.dtype == "float64":  # for which ONNX Runtime has no Conv',
            "    (y,) = reference.ReferenceEvaluator(model).run(None, feeds)",
            "else:",
            "    (y,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)",
        ]
        if self.activation:
            body.append(f"y = y.clip(0, {6 if self.activation == 'relu6' else None})")
        return self._function(
            "import onnxruntime\nfrom onnx import helper, reference", True, body, "y"
        )


def _transpose(source: str, target: str) -> str:
    order = ", ".join(str(source.index(letter)) for letter in target)
    return "" if source == target else f".transpose({order})"
