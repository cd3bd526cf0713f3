"""What all tiles share: the loop over taps, and the way sums leave their registers."""

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from opserve_kernels.codegen.jit import VECTORS
from opserve_kernels.codegen.vector import Emitter, Fields, Mask, Value, Variable
from opserve_schema.ops.conv import flops
from opserve_schema.ops.window import Geometry
from opserve_schema.tensors.dtypes import Array, DType

CLAMPS = {None: (-math.inf, math.inf), "relu": (0.0, math.inf), "relu6": (0.0, 6.0)}
CACHE_BYTES = 1 << 20  # a core's L2 on current servers


class Packed(NamedTuple):
    """Weights in the order that a family reads them."""

    weights: Array
    finite: bool

    @property
    def nbytes(self) -> int:
        return self.weights.nbytes


class Operands(NamedTuple):
    """One call's arrays, flat and contiguous. `residual` is empty when there is none."""

    x: Array
    weights: Array
    bias: Array
    residual: Array
    y: Array
    low: float
    high: float


class Family(ABC):
    """One way to compute one geometry. Instances are cached, so they hold no call's data."""

    def __init__(self, geometry: Geometry, dtype: DType) -> None:
        self.geometry, self.dtype = geometry, dtype
        self.lanes = VECTORS.lanes(dtype)
        self.taps = math.prod(axis.window for axis in geometry.axes)
        self.group_in = geometry.in_channels // geometry.groups
        self.group_out = geometry.out_channels // geometry.groups
        self.flops = flops(geometry)
        self.packing: Hashable = type(self).__name__
        """With the filter and groups, this decides what `pack` gives."""

    @abstractmethod
    def pack(self, filter: Array) -> Packed:
        """Reorders a contiguous `[taps, channels in a group, output channels]` filter."""

    def spread_bias(self, bias: Array) -> Array:
        """The bias as `run` reads it."""
        return bias

    @abstractmethod
    def run(self, operands: Operands, threads: int | None) -> Sequence[int]:
        """Fills `y`. Returns the samples that it could not do, which go to a direct family."""


@contextmanager
def each_tap(v: Emitter, grid: Fields, taps: Sequence[Value]) -> Iterator[tuple[Value, Value]]:
    """Loops over a window, giving each tap's offset in the input and in the weights."""
    x_steps, w_steps = grid.x_tap, grid.w_tap
    with v.loop(taps[0]) as d, v.loop(taps[1]) as h, v.loop(taps[2]) as w:
        yield (
            d * x_steps[0] + h * x_steps[1] + w * x_steps[2],
            d * w_steps[0] + h * w_steps[1] + w * w_steps[2],
        )


def clamp(total: Value, low: Value, high: Value) -> Value:
    """The activation. Comparing and selecting, unlike max and min, keeps NaN."""
    total = (total < low).choose(low, total)
    return (total > high).choose(high, total)


class Ending(NamedTuple):
    """Where sums go, and what happens to them on the way."""

    y: Value
    residual: Value
    has_residual: Value
    low: Value
    high: Value

    def write(self, v: Emitter, sums: Sequence[tuple[Variable, Value, Mask | None]]) -> None:
        """Adds the residual to each (sum, offset, mask), activates it and stores it."""
        with v.when(self.has_residual):
            for total, at, mask in sums:
                total.value += v.load(self.residual + at, mask)
        low, high = v.splat(self.low), v.splat(self.high)
        for total, at, mask in sums:
            v.store(self.y + at, clamp(total.value, low, high), mask)
