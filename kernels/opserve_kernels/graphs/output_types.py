"""A model's output types, found by applying the shape rules to a few sizes. No data is made."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from opserve_kernels.calls import Call
from opserve_kernels.formats.definition import Definition, input_reference
from opserve_kernels.graphs.graph import Graph
from opserve_kernels.planner.cache import Cache
from opserve_kernels.planner.draft import NeedsValue
from opserve_schema.errors import InvalidArgument
from opserve_schema.graph import Node
from opserve_schema.ops.op import roles_of
from opserve_schema.saved import QuantizedType, TensorType
from opserve_schema.tensors.dtypes import BYTES
from opserve_schema.tensors.tensor import Operand, Sources

# In a trial, every free size has the same value. These two divide by any usual stride and window.
_LARGE = (322_560, 967_680)
# These are for a size that is free in name only, such as channels that a filter fixes.
_SMALL = (*range(1, 17), *(32 << doublings for doublings in range(8)))


def output_types(graph: Graph, definition: Definition) -> dict[str, TensorType | None]:
    """None where no size that was tried will do. An error that no size changes is raised."""
    with suppress(InvalidArgument, NeedsValue):
        _trial(graph, definition, 1, is_real=True)  # which refuses what no machine could hold
    trials = _trials(graph, definition)
    types: dict[str, TensorType | None] = {}
    for name, reference in definition.outputs.items():
        found = _merged([trial[reference] for trial in trials]) if trials else None
        declared = definition.declared.get(name)
        if found and isinstance(declared, QuantizedType):
            found = replace(declared, shape=found.shape)
        types[name] = found if len(trials) > 1 else declared or found
    return types


def _trials(graph: Graph, definition: Definition) -> list[dict[str, Operand]]:
    trials, errors = [], {}
    for size in (*_LARGE, *_SMALL):
        try:
            trials.append(_trial(graph, definition, size))
        except InvalidArgument as error:
            errors[str(error)] = error
        except NeedsValue:
            return []
        if len(trials) == len(_LARGE) or (trials and errors):
            break
    if not trials and len(errors) == 1:
        raise errors.popitem()[1]
    return trials


def _merged(found: list[Operand]) -> TensorType:
    """A size is fixed only if two trials agree on it."""
    by_axis = zip(*(operand.shape for operand in found), strict=True)
    shape = (first if others == [first] else None for first, *others in by_axis)
    return TensorType(found[0].dtype, tuple(shape))


def _trial(
    graph: Graph, definition: Definition, size: int, is_real: bool = False
) -> dict[str, Operand]:
    values = {
        input_reference(name): Operand(
            given.dtype, tuple(size if each is None else each for each in given.shape)
        )
        for name, given in definition.inputs.items()
    }
    for span, stretch in graph.parts:
        if stretch:
            values |= zip(stretch.writes, stretch.draft(values, is_real).results, strict=True)
            continue
        for node in graph.nodes[span.start : span.stop]:
            for name, array in graph.uses.pick(node.origin.name, _run_on_nothing(node)).items():
                # Whatever is empty without records depends on them. So does a count of splits.
                is_splits = name.rpartition("/")[0].endswith("/row_splits")
                shape = (size if is_splits or not each else each for each in array.shape)
                values[name] = Operand(array.dtype, tuple(shape))
    return values


def _run_on_nothing(node: Node) -> Any:
    nothing = dict.fromkeys(roles_of(node.op), np.empty(0, BYTES))
    with node.origin:
        return Call(node.op, node.fields | nothing, Sources(), Cache(), 1).run()
