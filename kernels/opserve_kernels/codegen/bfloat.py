"""Vector code for bfloat16: a float32's upper half. A pair of them travels as one float32."""

from typing import Any

from llvmlite import ir

from opserve_kernels.codegen.jit import cpu_has
from opserve_kernels.codegen.vector import Emitter, Value

HAS_BFLOAT = cpu_has("avx512bf16") and cpu_has("avx512f")


class _Bfloat(ir.Type):  # type: ignore[misc]
    """llvmlite lacks it."""

    def _to_string(self) -> str:
        return "bfloat"


_HALVES = ir.VectorType(_Bfloat(), 32)


class Pairs(Emitter):
    def __init__(self, v: Emitter) -> None:
        super().__init__(v.builder, ir.FloatType())

    def of(self, first: Value, second: Value) -> Value:
        """The lanes of both in order, rounded to the nearest."""
        halves = self._bfloat("cvtne2ps2bf16", [second.raw, first.raw], _HALVES)
        return self._value(self.builder.bitcast(halves.raw, self._type))

    def fma(self, a: Value, b: Value, addend: Value) -> Value:
        """Adds to each lane the two products of its halves."""
        halves = [self.builder.bitcast(each.raw, _HALVES) for each in (a, b)]
        return self._bfloat("dpbf16ps", [addend.raw, *halves], self._type)

    def _bfloat(self, name: str, arguments: list[Any], result: Any) -> Value:
        return self._intrinsic(f"x86.avx512bf16.{name}.512", arguments, result)
