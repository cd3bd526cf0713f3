"""Real pairs of exports: each planted mistake is found, and each right port is the same."""

import itertools
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import opserve_kernels as kernels
from benchmarks import keras_zoo
from tests.integration import ports
from tests.servers import OPSERVE, ROOT

# The cause, a part of the tensor's name in the port, and a part of the advice.
MISTAKES = {
    "conv pads": ("padding", "stem", "A pads (0, 1) and B pads (1, 1)"),
    "reflects": ("padding", "stem", "in reflect mode"),
    "pool pads": ("padding", "MaxPool", "B pads (1, 1)"),
    "counts padding": ("pooling", "AveragePool", "B counts the padding"),
    "ceil_mode": ("pooling", "AveragePool_1", "ceil_mode"),
    "max for mean": ("pooling", "MaxPool_1", "A has mode avg and B has max"),
    "corners": ("resize", "Resize", "align_corners=False"),
    "epsilon": ("normalization", "", "epsilon"),
    "no norm": ("normalization", "stem", "missing"),
    "flipped": ("weights", "second", "w.flip([2, 3])"),
    "sides swapped": ("weights", "second", "w.transpose(2, 3)"),
    "channels swapped": ("weights", "second", "w.transpose(0, 1)"),
    "reshaped": ("weights", "second", "reshaped"),
    "other weights": ("weights", "second", "other weights"),
    "no bias": ("weights", "second", "B has no bias"),
    "bgr weights": ("input", "stem", "BGR"),
    "bgr": ("input", "Gather", "changes the input"),
    "scaled input": ("input", "Div", "changes the input"),
    "flatten": ("weights", "dense", "flatten"),
    "relu for relu6": ("activation", "Relu_1", "A has relu6 and B has relu"),
    "gelu for silu": ("activation", "Gelu", "torch.nn.SiLU()"),
    "no relu": ("activation", "Add", "A has relu and B has no activation"),
    "missing layer": ("structure", "third", "Only A has this conv"),
    "extra layer": ("structure", "first_1", "Only B has this conv"),
    "no residual": ("structure", "third", "residual"),
    "no softmax": ("structure", "", "Only A has this softmax"),
    "shifted crop": ("padding", "", "cuts"),
}
TOO_FINE_FOR_INT8 = {"epsilon", "relu for relu6"}


@pytest.fixture(scope="module")
def network():
    return ports.original()


@pytest.fixture(scope="module")
def files(network, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    made = {
        form: ports.to_tflite(network, folder / f"{form}.tflite", form)
        for form in ("float32", "float16", "int8")
    }
    network.export(made.setdefault("tf2onnx", folder / "keras.onnx"), format="onnx", verbose=False)
    right, other = ports.Port(network), ports.Port(network, "right, by other means")
    return made | {
        "folded": ports.to_onnx(right, folder / "folded.onnx"),
        "unfolded": ports.to_onnx(
            right, folder / "unfolded.onnx", do_constant_folding=False, opset_version=11
        ),
        "dynamo": ports.to_onnx(right, folder / "dynamo.onnx", dynamo=True),
        "other means": ports.to_onnx(other, folder / "other.onnx"),
    }


def test_right_ports_are_the_same_however_they_are_exported(files):
    for a, b in itertools.product(files, repeat=2):
        found = kernels.diff_models(files[a], files[b])
        assert found.same, (a, b, found.first)
        assert sum(bool(layer.a and layer.b) for layer in found.layers) >= 12, (a, b)


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_is_found_at_its_layer(network, files, tmp_path, mistake):
    cause, name, advice = MISTAKES[mistake]
    port = ports.to_onnx(ports.Port(network, mistake), tmp_path / "port.onnx")
    for form in ["float32", "tf2onnx", "unfolded", *["int8"] * (mistake not in TOO_FINE_FOR_INT8)]:
        first = kernels.diff_models(files[form], port, framework="pytorch").first
        assert first and first.cause == cause and name in first.b and advice in first.advice, form
        assert kernels.diff_models(port, files[form]).first.cause == cause, form


def test_only_the_faulty_layer_is_blamed_and_its_code_mends_it(network, files, tmp_path):
    port = ports.Port(network, "conv pads")
    found = kernels.diff_models(files["float32"], ports.to_onnx(port, tmp_path / "port.onnx"))
    assert [layer.same for layer in found.layers] == [False] + [True] * (len(found.layers) - 1)
    exec(found.first.advice.split("\n\n", 1)[1], pasted := {})
    pasted["layer"][1].load_state_dict(port.stem.state_dict())
    port.stem = pasted["layer"]
    assert kernels.diff_models(files["float32"], ports.to_onnx(port, tmp_path / "port.onnx")).same


def test_an_unfolded_batch_norm_tells_both_epsilons(network, files, tmp_path):
    port = ports.to_onnx(
        ports.Port(network, "epsilon"), tmp_path / "port.onnx", do_constant_folding=False
    )
    first = kernels.diff_models(files["float32"], port).first
    assert "norm" in first.b and "epsilon 0.001 and B's has 1e-05" in first.advice


@pytest.mark.parametrize("name", keras_zoo.NETWORKS)
def test_each_quantized_layer_has_its_error_in_steps(name):
    paths = [keras_zoo.model_path(name, form) for form in ("float32", "int8")]
    found = json.loads(
        subprocess.run([OPSERVE, "diff", *paths, "--json"], capture_output=True).stdout
    )
    steps = [layer["steps"] for layer in found["layers"] if layer["steps"] is not None]
    assert found["same"], found["first"]
    assert len(steps) > 0.8 * len(found["layers"]) and found["worst"]["steps"] == max(steps) > 0.25


def test_the_case_in_the_manual(tmp_path):
    page = (ROOT / "docs/porting.md").read_text()
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    env, printed = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}, ""
    for line in "".join(re.findall(r"```console\n(.*?)```", page, re.S)).splitlines():
        if line.startswith("$ "):
            printed = subprocess.run(
                line[2:], shell=True, cwd=tmp_path, env=env, capture_output=True, text=True
            ).stdout
        else:  # but for the errors, whose digits vary with the CPU
            assert " ".join(re.sub(r"\d\.\de-\d\d.*", "", line).split()) in " ".join(
                printed.split()
            )
    assert printed.endswith("The models are the same.\n")
