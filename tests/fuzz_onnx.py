"""Damages ONNX models, and loads and runs them with every tensor against a guard page.

python -m tests.fuzz_onnx [ROUNDS [FIRST_SEED]]. Only opserve's own errors may come out.
"""

import copy
import functools
import sys
import tempfile
from pathlib import Path

import numpy as np
from onnx import helper, numpy_helper

import opserve_kernels as kernels
from opserve_kernels.formats.onnx.table import TRANSLATIONS
from opserve_kernels.planner import arena, plan
from opserve_schema.budget import Budget, Limits
from tests.guards import guarded, guarded_empty
from tests.onnx_graphs import CLASSIFIER, SEGMENTER

NUMBERS = [-(2**63), -(2**31), -3, -1, 0, 0, 1, 1, 2, 2, 3, 4, 7, 40, 2**31, 2**40, 2**63 - 1]
ATTRIBUTES = ["axis", "axes", "group", "strides", "pads", "dilations", "kernel_shape", "perm"]
LIMITS = Limits(max_request_bytes=50_000_000, max_work=10**9)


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


def main(rounds=300, first_seed=0):
    arena.fits, ran = lambda operand: False, 0
    with tempfile.TemporaryDirectory() as folder:
        for seed in range(first_seed, first_seed + rounds):
            rng, side = np.random.default_rng(seed), ["start", "end"][seed % 2]
            plan.aligned_empty = functools.partial(guarded_empty, side=side)
            (path := Path(folder, "m.onnx")).write_bytes(damaged(rng))
            try:
                model, inputs = kernels.load_model(path), {}
                for name, kind in model.inputs.items():
                    shape = [size or rng.integers(1, 12) for size in kind.shape]
                    inputs[name] = guarded(
                        rng.normal(size=np.minimum(shape, 99)).astype(kind.dtype), side
                    )
                with Budget(LIMITS).active():
                    model.run(inputs)
                ran += 1
            except kernels.OpserveError:
                pass
            except BaseException as error:
                error.add_note(f"with seed {seed}")
                raise
    print(f"{ran} of {rounds} ran, and the rest were refused")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
