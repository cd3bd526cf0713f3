"""The functions of `unary` and `binary`. A new one is a row.

A formula is written once, against `m`: NumPy for integers and bools, and vector code for floats.
Each keeps NaN, which is why they compare and choose where others would take a maximum.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from opserve_schema.ops.operands import BOOLS, EVERY_KIND, FLOATS, INTEGERS, NUMBERS


class Function(NamedTuple):
    kinds: str
    formula: Callable[..., Any]
    gives_bool: bool = False


def clip(m: Any, x: Any, low: Any, high: Any) -> Any:
    raised = m.where(x < low, low, x)  # in this form, each line is one instruction
    return m.where(raised > high, high, raised)


def _gelu_tanh(m: Any, x: Any) -> Any:
    return 0.5 * x * (1 + m.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


UNARY = {
    "relu": Function(NUMBERS, lambda m, x: m.where(x < 0, 0, x)),
    "relu6": Function(NUMBERS, lambda m, x: clip(m, x, 0, 6)),
    "sigmoid": Function(FLOATS, lambda m, x: 1 / (1 + m.exp(-x))),
    "tanh": Function(FLOATS, lambda m, x: m.tanh(x)),
    "silu": Function(FLOATS, lambda m, x: x / (1 + m.exp(-x))),
    "gelu": Function(FLOATS, lambda m, x: 0.5 * x * (1 + m.erf(x * math.sqrt(0.5)))),
    "gelu_tanh": Function(FLOATS, _gelu_tanh),
    "hard_sigmoid": Function(FLOATS, lambda m, x: clip(m, x + 3, 0, 6) * (1 / 6)),
    "hard_swish": Function(FLOATS, lambda m, x: x * (clip(m, x + 3, 0, 6) * (1 / 6))),
    "exp": Function(FLOATS, lambda m, x: m.exp(x)),
    "log": Function(FLOATS, lambda m, x: m.log(x)),
    "sqrt": Function(FLOATS, lambda m, x: m.sqrt(x)),
    "erf": Function(FLOATS, lambda m, x: m.erf(x)),
    "abs": Function(NUMBERS, lambda m, x: m.abs(x)),
    "neg": Function(NUMBERS, lambda m, x: -x),
    "floor": Function(FLOATS, lambda m, x: m.floor(x)),
    "ceil": Function(FLOATS, lambda m, x: m.ceil(x)),
    "round": Function(FLOATS, lambda m, x: m.rint(x)),
    "sign": Function(NUMBERS, lambda m, x: m.sign(x)),
    "reciprocal": Function(FLOATS, lambda m, x: 1 / x),
    "softplus": Function(FLOATS, lambda m, x: m.where(x < 0, 0, x) + m.log1p(m.exp(-m.abs(x)))),
    "expm1": Function(FLOATS, lambda m, x: m.expm1(x)),
    "sin": Function(FLOATS, lambda m, x: m.sin(x)),
    "cos": Function(FLOATS, lambda m, x: m.cos(x)),
    "is_nan": Function(FLOATS, lambda m, x: m.isnan(x), gives_bool=True),
    "not": Function(BOOLS, lambda m, x: ~x),
}
BINARY = {
    "add": Function(NUMBERS, lambda m, a, b: a + b),
    "sub": Function(NUMBERS, lambda m, a, b: a - b),
    "mul": Function(NUMBERS, lambda m, a, b: a * b),
    "div": Function(FLOATS, lambda m, a, b: a / b),
    "pow": Function(FLOATS, lambda m, a, b: m.power(a, b)),
    "max": Function(NUMBERS, lambda m, a, b: m.where((a < b) | m.isnan(b), b, a)),
    "min": Function(NUMBERS, lambda m, a, b: m.where((a > b) | m.isnan(b), b, a)),
    "prelu": Function(NUMBERS, lambda m, a, b: m.where(a < 0, a * b, a)),
    "fmod": Function(NUMBERS, lambda m, a, b: m.fmod(a, b)),
    "mod": Function(INTEGERS, lambda m, a, b: a % b),
    "truncated_div": Function(INTEGERS, lambda m, a, b: (a - m.fmod(a, b)) // b),
    "equal": Function(EVERY_KIND, lambda m, a, b: m.equal(a, b), gives_bool=True),
    "less": Function(NUMBERS, lambda m, a, b: a < b, gives_bool=True),
    "greater": Function(NUMBERS, lambda m, a, b: a > b, gives_bool=True),
    "less_equal": Function(NUMBERS, lambda m, a, b: (a < b) | m.equal(a, b), gives_bool=True),
    "greater_equal": Function(NUMBERS, lambda m, a, b: (a > b) | m.equal(a, b), gives_bool=True),
    "and": Function(BOOLS, lambda m, a, b: a & b),
    "or": Function(BOOLS, lambda m, a, b: a | b),
    "xor": Function(BOOLS, lambda m, a, b: a ^ b),
}
FUNCTIONS = UNARY | BINARY
