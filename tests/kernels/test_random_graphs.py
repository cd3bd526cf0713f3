"""Seeded graphs give the same values planned as step by step. Every arena starts as NaNs."""

import numpy as np
import pytest

import opserve_kernels as kernels
from opserve_schema.ops.functions import BINARY, UNARY
from tests.plans import planned, step, step_by_step


def of_floats(table):
    return [name for name, row in table.items() if "f" in row.kinds and not row.gives_bool]


class RandomGraph:
    """Tensors of four axes, which each step reads as either layout."""

    def __init__(self, seed):
        self.rng = rng = np.random.default_rng(seed)
        self.dtype, self.first = rng.choice(["f4", "f4", "f4", "f8", "f2"]), rng.random() < 0.6
        shape = (rng.integers(1, 3), *rng.choice([1, 3, 4, 6, 9, 17], 3))
        self.steps = [step("x", "reshape", self.values(shape).__array__(), shape=shape)]
        self.shapes = {"x": shape}
        makers = [self.conv] * 4 + [self.binary] * 3 + [self.unary] * 3
        makers += [self.affine, self.pool, self.pad, self.transpose, self.concat, self.split]
        makers += [self.reshape, self.cast, self.slice, self.gather, self.reduce, self.softmax]
        makers += [self.matmul, self.conv_transpose, self.resize, self.layer_norm]
        for number in range(rng.integers(3, 14)):
            source = self.pick(list(self.shapes)[-1:] * 9 + list(self.shapes))
            op, fields = self.pick(makers)(source, self.shapes[source])
            self.steps.append(step(f"s{number}", op, None if op == "concat" else source, **fields))
            if op == "cast":
                self.steps.append(
                    step(f"t{number}", "cast", f"s{number}", dtype=np.dtype(self.dtype))
                )
            last = self.steps[-1]["name"]
            names = [f"{last}/0", f"{last}/1"] if op == "split" else [last]
            made = step_by_step(self.steps, names)
            self.shapes |= {name: array.shape for name, array in made.items() if array.size}
        self.outputs = [list(self.shapes)[-1], *(n for n in self.shapes if rng.random() < 0.1)]

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def values(self, shape):
        array = (self.rng.integers(-4, 5, shape) / 4).astype(self.dtype)
        return kernels.Cached(array) if self.rng.random() < 0.7 else array

    def layout(self):
        return "NCHW" if self.first != (self.rng.random() < 0.1) else "NHWC"

    def same_shape(self, shape):
        return self.pick([name for name, other in self.shapes.items() if other == shape])

    def conv(self, source, shape):
        layout = self.layout()
        channels = shape[layout.index("C")]
        groups, outputs = self.pick([(1, channels), (1, 5), (1, 20), (channels, channels)])
        filter = self.values((outputs, channels // groups, *self.rng.integers(1, 4, 2)))
        return "conv", {
            "filter": filter,
            "bias": self.pick([None, self.values([outputs])]),
            "groups": groups,
            "strides": self.pick([1, 1, 1, 2]),
            "activation": self.pick([None, None, None, "relu"]),
            "padding": "SAME",
            "data_format": layout,
            "filter_format": "OIHW",
        }

    def pool(self, source, shape):
        mode = self.pick(["max", "avg"])
        return "pool", {"mode": mode, "window": 2, "padding": "SAME", "data_format": self.layout()}

    def unary(self, source, shape):
        return "unary", {"function": self.pick(["relu", "relu6", self.pick(of_floats(UNARY))])}

    def binary(self, source, shape):
        broadcast = np.where(self.rng.random(4) < 0.5, shape, 1)[self.rng.integers(5) :]
        other = self.pick([self.same_shape(shape), self.values(broadcast)])
        return "binary", {
            "other": other,
            "function": self.pick(["add", self.pick(of_floats(BINARY))]),
        }

    def affine(self, source, shape):
        axis = self.rng.integers(4)
        return "affine", {"scale": self.values([shape[axis]]), "shift": 0.5, "axis": axis}

    def pad(self, source, shape):
        pads = self.rng.integers(0, 2, (4, 2))
        pads[[0, self.layout().index("C")]] *= self.rng.random() < 0.2
        return "pad", {"paddings": pads, "mode": self.pick(["constant", "constant", "symmetric"])}

    def transpose(self, source, shape):
        return "transpose", {
            "perm": self.pick([(0, 2, 3, 1), (0, 3, 1, 2), self.rng.permutation(4)])
        }

    def concat(self, source, shape):
        return "concat", {"inputs": [source, self.same_shape(shape)], "axis": self.rng.integers(4)}

    def split(self, source, shape):
        axis = self.rng.integers(4)
        return "split", {"axis": axis, "sizes": [self.rng.integers(shape[axis] + 1), -1]}

    def slice(self, source, shape):
        axes = self.rng.permutation(4)[:2]
        return "slice", {"starts": [-3, -1], "ends": [9, -9], "axes": axes, "steps": [2, -1]}

    def gather(self, source, shape):
        axis = self.rng.integers(4)
        return "gather", {"indices": self.rng.integers(shape[axis], size=5), "axis": axis}

    def reduce(self, source, shape):
        axes = self.rng.permutation(4)[: self.rng.integers(3)]
        return "reduce", {"function": self.pick(["max", "min"]), "axes": axes, "keep_dims": True}

    def softmax(self, source, shape):
        return "softmax", {"axis": self.rng.integers(4)}

    def layer_norm(self, source, shape):
        return "layer_norm", {"scale": self.values(shape[-1:]), "axis": self.rng.integers(4)}

    def matmul(self, source, shape):
        return "matmul", {"other": self.values((*shape[self.rng.integers(3) : 2], shape[-1], 5))}

    def conv_transpose(self, source, shape):
        layout = self.layout()
        filter = self.values((*self.rng.integers(1, 4, 2), 3, shape[layout.index("C")]))
        options = {"strides": self.pick([1, 2]), "data_format": layout, "filter_format": "HWIO"}
        return "conv_transpose", {"filter": filter, **options}

    def resize(self, source, shape):
        options = {"method": self.pick(["nearest", "linear"]), "data_format": self.layout()}
        return "resize", {"size": self.rng.integers(1, 9, 2), **options}

    def reshape(self, source, shape):
        return "reshape", {"shape": self.rng.permutation(shape)}

    def cast(self, source, shape):
        return "cast", {"dtype": self.pick(["float16", "float64", "bool"])}


@pytest.mark.parametrize("first_seed", range(0, 400, 100))
def test_in_a_poisoned_arena(first_seed):
    for seed in range(first_seed, first_seed + 100):
        graph = RandomGraph(seed)
        planned(graph.steps, graph.outputs)


def test_against_guard_pages(guard):
    for seed in range(1000, 1060):
        graph = RandomGraph(seed)
        graph.steps[0]["input"] = guard(graph.steps[0]["input"])
        planned(graph.steps, graph.outputs)
