"""ONNX models with a thing or two wrong, for fuzz_models.py."""

import copy

import numpy as np
from onnx import helper, numpy_helper

from opserve_kernels.formats.onnx.table import TRANSLATIONS
from tests.onnx_graphs import CLASSIFIER, SEGMENTER

NUMBERS = [-(2**63), -(2**31), -3, -1, 0, 0, 1, 1, 2, 2, 3, 4, 7, 40, 2**31, 2**40, 2**63 - 1]
ATTRIBUTES = ["axis", "axes", "group", "strides", "pads", "dilations", "kernel_shape", "perm"]


def damaged(rng):
    def pick(options):
        return options[rng.integers(len(options))]

    model = copy.deepcopy(pick([CLASSIFIER, SEGMENTER]))
    graph = model.graph
    for _ in range(rng.integers(1, 3)):
        node, weight = pick(graph.node), pick(graph.initializer)
        array = numpy_helper.to_array(weight).copy()
        match rng.integers(8):
            case 0:
                node.op_type = pick(list(TRANSLATIONS))
                del node.attribute[: rng.integers(3)]
            case 1 if node.input:
                node.input[rng.integers(len(node.input))] = pick(
                    [pick(graph.node).output[0], weight.name, "x", ""]
                )
            case 2 | 3 if node.attribute and (attribute := pick(node.attribute)).ints:
                attribute.ints[rng.integers(len(attribute.ints))] = pick(NUMBERS)
            case 2 | 3 if node.attribute:
                attribute.i = pick(NUMBERS)
            case 4:
                values = [pick(NUMBERS) for _ in range(pick([1, 2, 2, 4]))]
                node.attribute.append(
                    helper.make_attribute(pick(ATTRIBUTES), pick([values, values[0]]))
                )
            case 5 if array.size:
                array.flat[rng.integers(array.size)] = pick(
                    NUMBERS + [np.nan, np.inf, 0.3] * (array.dtype.kind == "f")
                )
            case 6:
                array = np.resize(array, [pick([size, size, 0, 1, 5]) for size in array.shape])
            case _:
                model.opset_import[0].version = rng.integers(9, 23)
        weight.CopyFrom(numpy_helper.from_array(array, weight.name))
    data = bytearray(model.SerializeToString())
    if rng.random() < 0.25:
        data[rng.integers(min(len(data), 1200)) * pick([1, 1, -1])] = rng.integers(256)
    return data
