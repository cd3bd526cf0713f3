"""Models as TensorFlow's converter and ONNX Runtime's quantizer write them."""

import numpy as np
import onnx
import pytest

import opserve_kernels as kernels
from benchmarks import keras_zoo, zoo
from benchmarks.peers.runtimes import onnx_runtime
from tests.tflite_graphs import assert_as_litert, random_inputs


@pytest.mark.parametrize(
    ("name", "form"),
    [
        *((name, form) for name in keras_zoo.NETWORKS for form in ("float32", "int8")),
        ("segmenter", "float16"),
        ("segmenter", "uint8"),
    ],
)
def test_every_tensor_is_literts(rng, name, form):
    model = kernels.load_model(path := keras_zoo.model_path(name, form))
    assert_as_litert(model, path, inputs := random_inputs(rng, model))
    late = model.run(inputs, model.tensors[-12:]).values()  # some are only shapes
    assert max(len(np.unique(each)) for each in late) > 20, "any output would pass"


def quantized(source, target, x, **options):
    from onnxruntime import quantization

    class Samples(quantization.CalibrationDataReader):
        rest = iter([{"image": x}])

        def get_next(self):
            return next(self.rest, None)

    options["quant_format"] = quantization.QuantFormat[options["quant_format"]]
    options["activation_type"] = quantization.QuantType[options["activation_type"]]
    quantization.quantize_static(source, target, Samples(), **options)
    return target


@pytest.mark.parametrize(
    "options",
    [
        {"quant_format": "QDQ", "activation_type": "QInt8", "per_channel": True},
        {"quant_format": "QDQ", "activation_type": "QUInt8"},
        {
            "quant_format": "QOperator",
            "activation_type": "QUInt8",
            "op_types_to_quantize": ["Conv"],
        },
    ],
)
@pytest.mark.parametrize("name", ["resnet18", "mobilenet_v2"])
def test_quantized_onnx_runs_on_integers(tmp_path, name, options):
    """Weights have 7 bits, since ONNX Runtime's own sums saturate on CPUs without VNNI."""
    x = zoo.sample(name, (2, 3, 64, 64))
    path = quantized(zoo.model_path(name), tmp_path / "m.onnx", x, reduce_range=True, **options)
    model, (expected,) = kernels.load_model(path), onnx_runtime(path)(x)
    convs = sum(node.op_type.endswith("Conv") for node in onnx.load(path).graph.node)
    assert sum(step.kernel.startswith("conv int") for step in model.profile(x).steps) == convs
    # One step's difference in an early float op spreads, and there is no exact reference.
    assert np.abs(model.run(x)["out"] - expected).mean() < 0.05 * np.abs(expected).mean()
