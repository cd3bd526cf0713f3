"""If. Exporters write it where a rank depends on a size, so each plan holds only one branch."""

import math
from dataclasses import dataclass
from typing import Any

from opserve_kernels.formats.definition import Definition, input_reference
from opserve_kernels.formats.onnx.node import OnnxNode, Scope
from opserve_kernels.formats.onnx.table import translates
from opserve_schema.tensors.tensor import Operand

BRANCHES = ("then_branch", "else_branch")


@dataclass(frozen=True, repr=False)
class Branch:
    definition: Definition
    outputs: list[str]
    """References, in order. One may stand twice."""

    def __repr__(self) -> str:
        return f"a graph of {dict(self.definition.ops)}"


def pass_outer_tensors(graph: Any) -> None:
    """Makes what branches read from around them into inputs, of the If and of both branches."""
    for node in graph.node:
        branches = [each.g for each in node.attribute if each.name in BRANCHES and each.g.output]
        outer: dict[str, None] = {}
        for branch in branches:
            pass_outer_tensors(branch)
            own = {"", *(tensor.name for tensor in branch.initializer)}
            own.update(name for inner in branch.node for name in inner.output)
            read = [name for inner in branch.node for name in inner.input]
            read += [value.name for value in branch.output]
            outer |= {name: None for name in read if name not in own and isinstance(name, str)}
        node.input.extend(outer)
        for branch in branches:
            for name in outer:
                kind = branch.input.add(name=name).type.tensor_type  # of which no use is made
                kind.elem_type = 1
                kind.shape.SetInParent()


@translates("If", outputs=math.inf, since=11)
def _if(
    g: Scope, condition: Operand, /, *outer: Operand, then_branch: Any, else_branch: Any
) -> list[Operand]:
    (holds,) = g.numbers(condition)
    branch: Branch = then_branch if holds else else_branch
    known = dict(zip(map(input_reference, branch.definition.inputs), outer, strict=True))
    for origin, op, fields in branch.definition.nodes:
        if op is OnnxNode:
            inputs = [known[reference] for reference in fields["inputs"]]
            choices = {"algorithm": g.algorithm, "rounding": g.node.rounding}
            made = dict(enumerate(g(op, **fields | choices | {"inputs": inputs})))
        else:
            weights = (g.draft.constant(tensor.array) for tensor in fields["inputs"])
            made = dict(zip(fields["types"], weights, strict=True))
        known |= {f"{origin.name}/{part}": tensor for part, tensor in made.items()}
    return [known[reference] for reference in branch.outputs]
