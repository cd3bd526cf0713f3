"""Small pairs of graphs. The second tier has real exports, with many more mistakes."""

import json
import subprocess

import numpy as np
import onnx
import pytest

import opserve_kernels as kernels
from tests.onnx_graphs import model_of, noise
from tests.servers import OPSERVE

SIGNATURE = "(float[N,3,H,W] x) => (float[N,4,P,Q] y)"
BODY = """
    c = Conv<pads = [0, 0, 1, 1], strides = [2, 2]>(x, w)
    r = Relu(c)
    y = AveragePool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(r)
"""


@pytest.fixture
def save(tmp_path):
    def write(name, body=BODY, signature=SIGNATURE, **weights):
        onnx.save(model_of(signature, body, **{"w": noise(4, 3, 3, 3)} | weights), tmp_path / name)
        return tmp_path / name

    return write


@pytest.mark.parametrize(
    ("old", "new", "cause", "tensor"),
    [
        ("[0, 0, 1, 1]", "[1, 1, 1, 1]", "padding", "c"),
        ("strides = [2, 2]", "strides = [1, 1]", "structure", "c"),
        ("Relu(c)", "LeakyRelu<alpha = 0.1>(c)", "activation", "r"),
        ("kernel_shape", "count_include_pad = 1, kernel_shape", "pooling", "y"),
        ("AveragePool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>", "Softmax", "unknown", "y"),
    ],
)
def test_a_change_is_found_at_its_tensor(save, old, new, cause, tensor):
    found = kernels.diff_models(save("a.onnx"), save("b.onnx", BODY.replace(old, new)))
    assert (found.same, found.first.cause, found.first.a, found.first.b) == (
        False,
        cause,
        tensor,
        tensor,
    )
    assert [layer.same for layer in found.layers].count(False) == 1


def test_another_layout_and_other_names_are_the_same(save):
    body = "t = Transpose<perm = [0, 3, 1, 2]>(image)" + BODY.replace("(x,", "(t,")
    other = save("b.onnx", body, SIGNATURE.replace("[N,3,H,W] x", "[1,20,24,3] image"))
    assert kernels.diff_models(save("a.onnx"), other).same
    with pytest.raises(kernels.InvalidArgument, match="no change of layout"):
        kernels.diff_models(other, save("c.onnx", signature=SIGNATURE.replace("H,W", "9,9")))


def test_a_range_that_clips_a_real_input_is_a_fault(save):
    body = BODY.replace(
        "r = Relu(c)", "p = Relu(c)\n q = QuantizeLinear(p, s, z)\n r = DequantizeLinear(q, s, z)"
    )
    x, a = noise(1, 3, 16, 16), save("a.onnx")
    sound = kernels.diff_models(a, save("b.onnx", body, s=np.float32(0.1), z=np.uint8(0)), x)
    assert sound.same and sound.worst.b == "r" and 0.1 < sound.worst.steps < 0.3
    narrow = save("b.onnx", body, s=np.float32(0.001), z=np.uint8(0))
    assert kernels.diff_models(a, narrow, x).first.cause == "quantization"


def test_the_commands(save, tmp_path):
    def run(*arguments):
        return subprocess.run([OPSERVE, *arguments], cwd=tmp_path, capture_output=True, text=True)

    x, w = noise(1, 3, 8, 8), noise(4, 3, 3, 3)
    y = kernels.conv(x, w[..., ::-1, ::-1], paddings=1, data_format="NCHW", filter_format="OIHW")
    for name, array in {"x": x, "w": w, "y": y}.items():
        np.save(tmp_path / name, array)
    assert "with the filter flipped" in run("diagnose", "x.npy", "w.npy", "y.npy").stdout
    a, b = save("a.onnx"), save("b.onnx", w=w[:, ::-1])
    assert run("diff", a, a, "--input", "x.npy").stdout.endswith("The models are the same.\n")
    differs = run("diff", a, b, "--json")
    assert differs.returncode == 1 and json.loads(differs.stdout)["first"]["cause"] == "input"


def test_a_later_layer_that_cannot_tell_hides_nothing(save):
    """The mean of a normalized channel is the same for every input."""
    body = (
        BODY.replace("y =", "p =") + "n = InstanceNormalization(p, g, g)\n y = GlobalAveragePool(n)"
    )
    a, g = save("a.onnx", body, g=noise(4)), noise(4)
    found = kernels.diff_models(a, save("b.onnx", body.replace("Relu", "Tanh"), g=g))
    assert (found.first.cause, found.first.a) == ("activation", "r")
    body = BODY.replace("y =", "p =") + "y = InstanceNormalization<epsilon = 0.001>(p, g, g)"
    a, b = save("a.onnx", body, g=g), save("b.onnx", body.replace("0.001", "0.1"), g=g)
    assert kernels.diff_models(a, b).first.a == "y"
