"""An ONNX node as an op. Its float16 is computed in float32."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

from opserve_kernels.formats.onnx.table import TRANSLATIONS
from opserve_kernels.formats.scope import BaseScope, ImportedNode
from opserve_kernels.ops.casting import Conversion, widened
from opserve_kernels.planner.draft import Draft, lowers
from opserve_schema.model import field, frozen_model
from opserve_schema.tensors.dtypes import BY_NAME
from opserve_schema.tensors.tensor import Operand

_HALF, _SINGLE = BY_NAME["float16"], BY_NAME["float32"]


@frozen_model
class OnnxNode(ImportedNode):
    name = "onnx"

    _: KW_ONLY
    opset: int = field("The model's.")
    fed: Any = field("For each input, whether it is one of the model's own.")


class Scope(BaseScope):
    def __init__(self, draft: Draft, node: OnnxNode) -> None:
        super().__init__(draft, node)
        self.opset, self.fed = node.opset, node.fed


@dataclass(frozen=True)
class _Narrowing(Conversion):
    """Rounds a result to float16, for a caller who asks. The next node takes it unrounded."""


def _unrounded(draft: Draft, x: Operand) -> Operand:
    step = draft.producers.get(x)
    return step.inputs[0] if step and type(step.action) is _Narrowing else widened(draft, x)


@lowers(OnnxNode)
def _translate(draft: Draft, node: OnnxNode) -> list[Operand]:
    g = Scope(draft, node)
    is_half = any(x.dtype == _HALF for x in g.inputs)
    if is_half := is_half and not node.op_type.startswith(("Cast", "If")):
        g.inputs = [_unrounded(draft, x) for x in g.inputs]
    made = g.translate(TRANSLATIONS[node.op_type].function)
    narrowing = _Narrowing(_SINGLE, _HALF)
    return [
        draft.apply(narrowing, [y], y.shape, _HALF) if is_half and y.dtype == _SINGLE else y
        for y in made
    ]
