"""A stretch: steps in a row whose shapes follow from their inputs', so that one plan runs them."""

import hashlib
import io
import pickle
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from opserve_kernels.calls import contiguous
from opserve_kernels.graphs.references import Uses
from opserve_kernels.planner.cache import Cache
from opserve_kernels.planner.draft import Draft, NeedsValue
from opserve_kernels.planner.passes import keep, make_plan
from opserve_kernels.planner.plan import Plan
from opserve_schema import budget
from opserve_schema.graph import Node
from opserve_schema.model import read
from opserve_schema.ops.op import roles_of
from opserve_schema.ops.operands import Reference, Role, map_tensors
from opserve_schema.tensors.dtypes import Array
from opserve_schema.tensors.tensor import Cached

_GIVEN = "="  # starts the name of a tensor that stood in a step, as no step's name can


class Stretch:
    """The tensors that stand in its steps are inputs of its plan, which so serves other values."""

    def __init__(self, nodes: Sequence[Node], span: range, uses: Uses) -> None:
        self._uses = uses
        self._given: dict[str, Array | Cached] = {}
        self._nodes = [self._lifted(nodes[at], has_references=bool(uses.reads[at])) for at in span]
        made = dict.fromkeys(name for at in span for name in uses.wanted(nodes[at].origin.name))
        read = dict.fromkeys(name for at in span for name in uses.reads[at])
        self.reads = [name for name in read if name not in made]
        self.writes = [name for name in made if uses.last_use[name] >= span.stop]
        self._arrays = contiguous(self._given.values())
        self._key = self._fingerprint()
        self.deciding: frozenset[str] = frozenset()
        """The inputs whose values decide a shape, and so belong to a plan's key."""

    def _lifted(self, node: Node, has_references: bool) -> Node:
        def lift(tensor: Any, role: Role, path: str) -> Any:
            # The rest take the dtype of a tensor that is not known yet, so they stay in the key.
            is_typed = isinstance(tensor, np.ndarray | Cached)
            if not is_typed or (role.dtype == "converted" and has_references):
                return tensor
            self._given[name := f"{_GIVEN}{len(self._given)}"] = tensor
            return Reference(name)

        return node._replace(fields=map_tensors(roles_of(node.op), node.fields, lift))

    def _fingerprint(self) -> bytes | None:
        steps = [(*node.origin, node.op.name, node.fields) for node in self._nodes]
        given = [(t.dtype.str, t.shape, getattr(t, "sha256", "")) for t in self._given.values()]
        pickler = pickle.Pickler(text := io.BytesIO())
        pickler.fast = True  # or the text would show which equal values are the same object
        try:
            pickler.dump((steps, given, self.writes))
        except (pickle.PicklingError, TypeError, AttributeError, ValueError, RecursionError):
            return None
        return hashlib.sha256(text.getbuffer()).digest()

    def key(
        self, values: Mapping[str, Array], most_threads: int, deciding: Collection[str] = ()
    ) -> Hashable:
        inputs: list[Any] = [(values[name].dtype, values[name].shape) for name in self.reads]
        inputs += [(name, Cached(values[name]).sha256) for name in sorted(deciding)]
        return self._key and (self._key, most_threads, *inputs)

    def draft(
        self, values: Mapping[str, Any], is_real: bool = True, deciding: Collection[str] = ()
    ) -> Draft:
        """Checks each step against the shapes that reach it, and lowers it."""
        draft, given = Draft(is_real), {name: values[name] for name in self.reads} | self._given
        given |= {name: Cached(values[name]) for name in deciding}
        operands = {name: draft.input(tensor) for name, tensor in given.items()}
        for node in self._nodes:
            draft.origins = (node.origin,)
            with node.origin:
                result = draft.lower(read(node.op, resolved(node, operands)))
            operands |= self._uses.pick(node.origin.name, result)
        draft.results = [operands[name] for name in self.writes]
        return draft

    def plan(self, values: Mapping[str, Array], cache: Cache, most_threads: int) -> Plan:
        """Raises `TooLarge` if the plan cannot run within the budget."""
        deciding = self.deciding
        plan: Plan | None = cache.get(key := self.key(values, most_threads, deciding))
        if not plan:
            try:
                draft = self.draft(values, deciding=deciding)
            except NeedsValue as need:
                self.deciding |= {self.reads[need.index]}
                return self.plan(values, cache, most_threads)
            keep(cache, key, plan := make_plan(draft, cache, most_threads))
        if budget.current():
            with budget.trial():
                budget.spend(plan.memory, plan.work)
        return plan

    def inputs(self, values: Mapping[str, Array]) -> list[Array]:
        return [np.ascontiguousarray(values[name]) for name in self.reads] + self._arrays


def resolved(node: Node, values: Mapping[str, Any]) -> dict[str, Any]:
    """A step's fields, with the tensors that it refers to."""

    def look_up(tensor: Any, role: Role, path: str) -> Any:
        return values[tensor] if type(tensor) is Reference else tensor

    return map_tensors(roles_of(node.op), node.fields, look_up)
