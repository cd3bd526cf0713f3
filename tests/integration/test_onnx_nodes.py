"""ONNX's own node tests: we may refuse one, but never get it wrong."""

import functools
import json

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import opserve_kernels as kernels
from benchmarks import zoo
from opserve import InvalidArgument

PROMISED = """
    Conv ConvTranspose Gemm MatMul MaxPool AveragePool GlobalMaxPool GlobalAveragePool
    BatchNormalization InstanceNormalization LayerNormalization Softmax Resize Pad
    Relu LeakyRelu PRelu Clip Sigmoid HardSigmoid HardSwish Gelu Erf Tanh Round
    Add Sub Mul Div Pow Neg Abs Sqrt Exp Log Reciprocal Floor Ceil Min Max Sum Mean
    Equal Less LessOrEqual Greater GreaterOrEqual Where
    ReduceSum ReduceMean ReduceMax ReduceMin ReduceProd ArgMax ArgMin TopK
    Concat Split Slice Gather Reshape Flatten Squeeze Unsqueeze Transpose Expand Tile
    DepthToSpace Cast Identity Dropout Shape Range Constant ConstantOfShape
"""
CASES = {folder.name: folder for folder in sorted(zoo.node_tests().iterdir())}


@functools.cache
def loads(case):
    try:
        kernels.load_model(CASES[case] / "model.onnx")
    except InvalidArgument:
        return False
    return True


def tensors(folder, kind, declared):
    paths = (folder / f"{kind}_{index}.pb" for index in range(len(declared)))
    arrays = (numpy_helper.to_array(onnx.load_tensor(path)) for path in paths)
    return {value.name: array for value, array in zip(declared, arrays, strict=True)}


def tolerance(folder):
    own = folder / "data.json"
    stated = json.loads(own.read_text()) if own.exists() else {}
    return {"rtol": stated.get("rtol", 1e-3), "atol": stated.get("atol", 1e-7)}


def check(folder):
    model = kernels.load_model(folder / "model.onnx")
    graph = onnx.load(folder / "model.onnx").graph
    for data in folder.glob("test_data_set_*"):
        results = model.run(tensors(data, "input", graph.input), threads=1)
        for name, expected in tensors(data, "output", graph.output).items():
            if expected.dtype.kind == "f":
                assert (results[name].dtype, results[name].shape) == (
                    expected.dtype,
                    expected.shape,
                )
                np.testing.assert_allclose(results[name], expected, **tolerance(folder))
            else:
                if expected.dtype == object:  # our strings are bytes
                    expected = np.vectorize(str.encode, [object])(expected)
                np.testing.assert_array_equal(results[name], expected, strict=True)


@pytest.mark.parametrize("case", CASES)
def test_what_loads_is_right(case):
    if not loads(case):
        pytest.skip("refused at load")
    check(CASES[case])


def test_nine_in_ten_on_the_promised_ops_load():
    def ops(case):
        return {node.op_type for node in onnx.load(CASES[case] / "model.onnx").graph.node}

    promised = [case for case in CASES if ops(case) <= set(PROMISED.split())]
    refused = [case for case in promised if not loads(case)]
    assert len(promised) > 500
    assert len(refused) <= len(promised) / 10, f"of {len(promised)}: {' '.join(refused)}"
