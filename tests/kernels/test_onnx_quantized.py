"""ONNX's quantized ops against its reference evaluator, and when they reach the integer tile."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

from tests.onnx_graphs import load, model_of
from tests.references import assert_same

LAYERS = """
    q = QuantizeLinear(x, sx, zx)
    real = DequantizeLinear(q, sx, zx)
    filter = DequantizeLinear <axis = 0> (w, sw, zw)
    bias = DequantizeLinear <axis = 0> (b, sb)
    sums = Conv <pads = [1, 0, 1, 2], group = 2> (real, filter, bias)
    active = Relu(sums)
    y = QuantizeLinear(active, sy, zy)
"""


def weights(rng, input, filter, output):
    """Scales are powers of two, so that floats are exact too, and ties are common."""
    sw = np.float32(2) ** rng.integers(-9, -6, 6, "i1")
    return {
        "sx": np.float32(2**-5),
        "zx": np.array(40, input),
        "w": rng.integers(0, 256, (6, 2, 3, 3)).astype(filter),
        "sw": sw,
        "zw": np.full(6, 0 if filter == "int8" else 120, filter),
        "b": rng.integers(-999, 999, 6, "i4"),
        "sb": sw * np.float32(2**-5),
        "sy": np.float32(2**-5),
        "zy": np.array(10, output),  # even, since the evaluator adds it before it rounds
    }


def kernels_of(model, x):
    return [step.kernel for step in model.profile(x).steps]


@pytest.mark.parametrize("input", ["int8", "uint8"])
@pytest.mark.parametrize("filter", ["int8", "uint8"])
@pytest.mark.parametrize("output", ["int8", "uint8"])
def test_a_convolution_between_quantizers_runs_on_integers(rng, tmp_path, input, filter, output):
    signature = f"(float[N, 4, H, W] x) => ({output}[N, 6, H, W] y)"
    graph = model_of(signature, LAYERS, 21, **weights(rng, input, filter, output))
    model, x = load(graph, tmp_path), rng.standard_normal((2, 4, 9, 8), "f4")
    expected = ReferenceEvaluator(graph).run(["y", "sums"], {"x": x})
    assert_same(model.run(x)["y"], expected[0])
    assert [each[:8] for each in kernels_of(model, x) if "conv" in each] == ["conv int"]
    assert_same(model.run(x, ["y", "sums"])["sums"], expected[1])


def test_scales_along_the_filters_inputs_keep_the_layer_in_floats(rng, tmp_path):
    given = weights(rng, "int8", "int8", "int8") | {
        "sw": np.float32([2**-8, 2**-7]),
        "zw": np.int8([0, 3]),
    }
    body = LAYERS.replace("<axis = 0> (w", "<axis = 1> (w")
    graph = model_of("(float[1, 4, 5, 5] x) => (int8[1, 6, 5, 5] y)", body, 21, **given)
    model, x = load(graph, tmp_path), rng.standard_normal((1, 4, 5, 5), "f4")
    assert_same(model.run(x)["y"], *ReferenceEvaluator(graph).run(None, {"x": x}))
    assert not any("int" in each or each == "pack" for each in kernels_of(model, x))


@pytest.mark.parametrize(
    ("result", "node"),
    [
        ("uint8", "QLinearConv <strides = [2, 1], group = 2> (x, sx, zx, w, sw, zw, sy, zy, b)"),
        ("int32", "ConvInteger <pads = [1, 1, 1, 1], group = 2> (x, w, zx, zw)"),
        ("int32", "ConvInteger <group = 2> (x, w)"),
    ],
)
def test_the_integer_convolutions(rng, tmp_path, result, node):
    signature = f"(uint8[N, 4, H, W] x) => ({result}[N, 6, A, B] y)"
    graph = model_of(signature, f"y = {node}", **weights(rng, "uint8", "uint8", "uint8"))
    x = rng.integers(0, 90, (2, 4, 7, 6), "u1")
    assert_same(load(graph, tmp_path).run(x)["y"], *ReferenceEvaluator(graph).run(None, {"x": x}))
