"""Who needs which result, and until when."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from opserve_schema.errors import InvalidArgument, brief, did_you_mean, join_path
from opserve_schema.graph import Node
from opserve_schema.ops.op import named_tensors, roles_of
from opserve_schema.ops.operands import Reference, list_tensors


def references_of(node: Node) -> dict[str, str]:
    """Each reference of a step, and a field that has it."""
    tensors = list_tensors(roles_of(node.op), node.fields)
    return {str(tensor): path for tensor, _, path in reversed(tensors) if type(tensor) is Reference}


class Uses:
    """Refuses a reference to an unknown step before any work. One to a part must wait for it."""

    def __init__(
        self,
        nodes: Sequence[Node],
        inputs: Collection[str],
        outputs: Mapping[str, str],
        other_names: Collection[str],
    ) -> None:
        """`outputs` maps each field that names an output to its reference.

        `other_names` only serve as hints for a misspelt one.
        """
        self._other_names = other_names
        self._wanted: dict[str, dict[str, str]] = {name: {} for name in inputs}
        self.reads = list(map(references_of, nodes))
        self.last_use: dict[str, int] = {}
        """For an output, that is after the last step."""
        for index, (origin, _, _) in enumerate(nodes):
            for reference, path in self.reads[index].items():
                self._note(
                    reference, join_path(origin.path, path), f"in step {brief(origin.shown)}, "
                )
                self.last_use[reference] = index
            self._wanted[origin.name] = {}
        for field, reference in outputs.items():
            self._note(reference, field, "")
            self.last_use[reference] = len(nodes)
        for name in inputs:
            self.pick(name, name)

    def _note(self, reference: str, field: str, context: str) -> None:
        name = reference.partition("/")[0]
        if name not in self._wanted:
            hint = did_you_mean(reference, self._other_names) or did_you_mean(name, self._wanted)
            raise InvalidArgument(
                f"{context}no earlier step is named {brief(name or reference)}{hint}", field
            )
        self._wanted[name].setdefault(reference, field)

    def wanted(self, name: str) -> Collection[str]:
        return self._wanted[name].keys()

    def pick(self, name: str, result: object) -> dict[str, Any]:
        """The parts of a step's result that something refers to."""
        wanted, kept, offered = self._wanted[name], {}, []
        for reference, tensor in named_tensors(result, name):
            if reference in kept:
                raise InvalidArgument(
                    f"{brief(reference)} could mean two tensors, as one key looks like a part of "
                    "another; parse them in separate steps",
                    wanted[reference],
                )
            offered.append(reference)
            if reference in wanted:
                kept[reference] = tensor
        for reference in wanted.keys() - kept.keys():
            raise InvalidArgument(
                f"step {brief(name)} gives no {brief(reference)}, but {brief(offered)}",
                wanted[reference],
            )
        return kept
