"""Sets aside the steps whose inputs are all constant, and computes them once, when first needed."""

from collections.abc import Iterable

import numpy as np

from opserve_kernels.planner.cache import Cache
from opserve_kernels.planner.draft import Draft, NeedsValue, Step, digest
from opserve_kernels.planner.plan import Plan
from opserve_kernels.planner.program import Program
from opserve_schema.tensors.dtypes import Array
from opserve_schema.tensors.tensor import Operand

_SMALL_BYTES = 1 << 16  # a larger result is kept only if its inputs are about as large
_MOST_GROWTH = 4  # as when int8 weights become float32


def fold(draft: Draft) -> None:
    """A step that gives a result stays, so that each run does its own work."""
    results = set(draft.results)
    for step in draft.rewrite():
        inputs, outputs = list(filter(None, step.inputs)), list(filter(None, step.outputs))
        worth = step.action.packs or _bytes(outputs) <= max(
            _SMALL_BYTES, _MOST_GROWTH * _bytes(inputs)
        )
        if not (worth and all(o in draft.keys for o in inputs) and results.isdisjoint(outputs)):
            draft.steps.append(step)
            continue
        recipe = digest(step.action, [draft.keys.get(o) for o in step.inputs], step.outputs)
        for index, output in enumerate(outputs):
            draft.keys[output], draft.producers[output] = digest(recipe, index), step


def _bytes(operands: Iterable[Operand]) -> int:
    return sum(operand.nbytes for operand in operands)


def drop_unused(draft: Draft) -> None:
    needed, kept = set(draft.results), []
    for step in reversed(draft.steps):
        if not needed.isdisjoint(step.outputs):
            needed.update(filter(None, step.inputs))
            kept.append(step)
    draft.steps = kept[::-1]


def value_of(draft: Draft, operand: Operand) -> Array:
    """Runs the steps that lead to a tensor, as a plan of their own. Raises `NeedsValue`."""
    if not operand.size:
        return np.empty(operand.shape, operand.dtype)
    if operand not in draft.values:
        part = Draft()
        part.steps, part.results = _steps_to(draft, operand), [operand]
        read = dict.fromkeys(each for step in part.steps for each in step.inputs)
        part.inputs = [each for each in read if each in draft.values]
        _expand(part)
        draft.before_making(max(_bytes(filter(None, step.outputs)) for step in part.steps))
        plan = Program(part, most_threads=1).build()
        (draft.values[operand],) = plan.run([draft.values[each] for each in part.inputs])
    return draft.values[operand]


def _steps_to(draft: Draft, result: Operand) -> list[Step]:
    """Each after those that it needs."""
    found: dict[int, Step] = {}
    wanted: list[Operand | Step] = [result]
    while wanted:
        if isinstance(item := wanted.pop(), Step):
            found.setdefault(id(item), item)
        elif item and item.size and item not in draft.values:
            if item not in draft.producers:
                raise NeedsValue(draft.inputs.index(item))
            if id(step := draft.producers[item]) not in found:
                wanted += step, *step.inputs
    return list(found.values())


def _expand(draft: Draft) -> None:
    for step in draft.rewrite():
        step.action.expand(draft, step)


def finish(draft: Draft, cache: Cache, most_threads: int, parts: int = 1) -> Plan:
    """Chooses kernels, packs the weights that are constant, and writes the program."""
    _expand(draft)
    fold(draft)
    given, constants = set(draft.inputs), {}
    for operand in [*(each for step in draft.steps for each in step.inputs), *draft.results]:
        if operand in draft.keys and operand not in given:
            kept = cache.constants.get(key := draft.keys[operand])
            value = value_of(draft, operand) if kept is None else kept
            cache.constants[key] = draft.values[operand] = constants[operand] = value
    draft.values = constants  # and no longer those that were only needed for planning
    return Program(draft, most_threads).build(parts)
