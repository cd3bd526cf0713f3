"""Brings a layer's tensors into the layout and dtype that vector kernels read, and back."""

from opserve_kernels.ops.casting import converted, widened
from opserve_kernels.ops.moving import Padding, inverse, padded, transposed
from opserve_kernels.planner.draft import Draft
from opserve_schema import budget
from opserve_schema.ops.window import Geometry
from opserve_schema.tensors.dtypes import DType
from opserve_schema.tensors.tensor import Operand


class KernelForm:
    """Channels last, unless the layer `keeps_layout`, and float32 in place of float16."""

    def __init__(self, draft: Draft, geometry: Geometry, keeps_layout: bool = False) -> None:
        self._draft = draft
        rank = geometry.layout.spatial_rank + 2
        moves = geometry.layout.channels_first and not keeps_layout
        self._order = (0, *range(2, rank), 1) if moves else tuple(range(rank))
        self.geometry = geometry._replace(layout=geometry.layout.other) if moves else geometry

    def of(self, x: Operand) -> Operand:
        return transposed(self._draft, widened(self._draft, x), self._order)

    def undone(self, y: Operand, dtype: DType) -> Operand:
        return converted(self._draft, transposed(self._draft, y, inverse(self._order)), dtype)


def with_real_padding(draft: Draft, x: Operand, geometry: Geometry) -> tuple[Operand, Geometry]:
    """The input with its zeros written out, and the same layer without padding."""
    if not geometry.is_padded:
        return x, geometry
    pads = [(0, 0)] * x.ndim
    pads[geometry.layout.spatial] = [(axis.before, axis.after) for axis in geometry.axes]
    x = padded(draft, x, Padding(tuple(pads)))
    with budget.scratch():  # before tables are made for it
        budget.spend_on(x.shape, x.dtype.itemsize)
    sizes = zip(geometry.axes, x.shape[geometry.layout.spatial], strict=True)
    axes = tuple(axis._replace(size=size, before=0, after=0) for axis, size in sizes)
    return x, geometry._replace(axes=axes)
