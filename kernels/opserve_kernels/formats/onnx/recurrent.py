"""LSTM and GRU, with which OCR and audio networks end. A plan has steps for each point in time."""

import functools
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from opserve_kernels.formats.onnx.node import Scope
from opserve_kernels.formats.onnx.table import translates
from opserve_kernels.formats.signatures import Fixed
from opserve_schema.errors import InvalidArgument
from opserve_schema.ops.arrays import Concat, Split
from opserve_schema.ops.indexing import Expand, Gather
from opserve_schema.ops.linear import Matmul
from opserve_schema.tensors.tensor import Operand

Direction = Literal["forward", "reverse", "bidirectional"]
Activations = list[Literal["Sigmoid", "Tanh", "Relu", "sigmoid", "tanh", "relu"]] | None
Optional = Operand | None
_PLANNING_BYTES = 1 << 16  # of Python's objects, for each point in time


def _parts(g: Scope, x: Operand, count: int, axis: int = -1) -> Any:
    return g(Split, x, axis=axis, sizes=[x.shape[axis] // count] * count)


def _lstm_cell(g: Scope, functions: list[str], given: Any, recur: Any, h: Any, c: Any) -> Any:
    gate, squash, last = functions
    *gates, candidate = _parts(g, g.map("add", recur(h), given), 4)
    admit, show, keep = (g.map(gate, each) for each in gates)
    c = g.map("add", g.map("mul", keep, c), g.map("mul", admit, g.map(squash, candidate)))
    return g.map("mul", show, g.map(last, c)), c


def _gru_cell(
    resets_last: int, g: Scope, functions: list[str], given: Any, recur: Any, h: Any
) -> Any:
    gate, squash = functions
    (*gates, candidate), (*echoes, echo) = _parts(g, given, 3), _parts(g, recur(h), 3)
    keep, reset = (g.map(gate, g.map("add", *pair)) for pair in zip(gates, echoes, strict=True))
    if resets_last:
        echo = g.map("mul", reset, echo)
    else:
        echo = _parts(g, recur(g.map("mul", reset, h)), 3)[2]
    candidate = g.map(squash, g.map("add", candidate, echo))
    return (g.map("add", g.map("mul", keep, g.map("sub", h, candidate)), candidate),)


def _unrolled(
    g: Scope, cell: Callable[..., Any], functions: list[str], x: Operand, w: Operand, r: Operand,
    bias: Optional, lengths: Optional, initial: list[Optional], direction: str,
) -> list[Operand]:  # fmt: skip
    """Every hidden state, and then the last of each kind of state."""
    (length, batch, _), (_, gates, width) = x.shape, r.shape
    ways = {"forward": [1], "reverse": [-1], "bidirectional": [1, -1]}[direction]
    if any(each != length for each in g.numbers(lengths) or ()):
        raise InvalidArgument("must all be the whole length", "sequence_lens")
    zero, shape = np.zeros((), x.dtype), (len(ways), batch, width)
    if not g.draft.is_real:  # a trial needs only the shapes, and its length is vast
        shapes = [(length, *shape), *[shape] * len(initial)]
        return [g.draft.input(Operand(x.dtype, each)) for each in shapes]
    g.draft.before_making(len(ways) * length * _PLANNING_BYTES)
    bias = bias or g(Expand, zero, (len(ways), 2 * gates))
    tensors = [w, r, bias, *(state or g(Expand, zero, shape) for state in initial)]
    results = []
    for at, way in enumerate(ways):
        w, r, bias, *states = (g(Gather, tensor, np.array(at)) for tensor in tensors)
        project, recur = (
            functools.partial(_dense, g, g.transpose(matrix, 1, 0), shift)
            for matrix, shift in zip((w, r), _parts(g, bias, 2), strict=True)
        )
        own = [name.lower() for name in np.array_split(functions, len(ways))[at]]
        hidden = []
        for given in _parts(g, g.reshape(project(x), length * batch, gates), length, 0)[::way]:
            states = cell(g, own, given, recur, *states)
            hidden.append(states[0])
        sequence = g.reshape(g(Concat, hidden[::way]), length, 1, batch, width)
        results.append([sequence, *(g.reshape(state, 1, batch, width) for state in states)])
    return [g(Concat, list(each), -3) for each in zip(*results, strict=True)]


def _dense(g: Scope, matrix: Operand, bias: Operand, x: Operand) -> Any:
    return g(Matmul, x, matrix, bias=bias, algorithm=g.algorithm)


@translates("LSTM", outputs=3)
def _lstm(
    g: Scope, x: Operand, w: Operand, r: Operand, bias: Optional = None,
    sequence_lens: Fixed = None, h: Optional = None, c: Optional = None, /, *,
    activations: Activations = None, direction: Direction = "forward", hidden_size: int = 0,
    input_forget: Literal[0] = 0, layout: Literal[0] = 0,
) -> list[Operand]:  # fmt: skip
    functions: Any = activations or ["sigmoid", "tanh", "tanh"] * w.shape[0]
    return _unrolled(g, _lstm_cell, functions, x, w, r, bias, sequence_lens, [h, c], direction)


@translates("GRU", outputs=2)
def _gru(
    g: Scope, x: Operand, w: Operand, r: Operand, bias: Optional = None,
    sequence_lens: Fixed = None, h: Optional = None, /, *,
    activations: Activations = None, direction: Direction = "forward", hidden_size: int = 0,
    layout: Literal[0] = 0, linear_before_reset: int = 0,
) -> list[Operand]:  # fmt: skip
    functions: Any = activations or ["sigmoid", "tanh"] * w.shape[0]
    cell = functools.partial(_gru_cell, linear_before_reset)
    return _unrolled(g, cell, functions, x, w, r, bias, sequence_lens, [h], direction)
