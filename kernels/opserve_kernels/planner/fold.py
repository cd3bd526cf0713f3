"""Sets aside the steps whose inputs are all constant, and computes them once, when first needed."""

from collections.abc import Iterable

from opserve_kernels.planner.cache import Cache
from opserve_kernels.planner.draft import Draft, Step, digest
from opserve_kernels.planner.plan import Plan
from opserve_kernels.planner.program import Program
from opserve_schema.tensors.dtypes import Array
from opserve_schema.tensors.tensor import Operand

_SMALL_BYTES = 1 << 16  # a larger result is kept only if its inputs are about as large


def fold(draft: Draft) -> None:
    """A step that gives a result stays, so that each run does its own work."""
    results = set(draft.results)
    for step in draft.rewrite():
        inputs, outputs = list(filter(None, step.inputs)), list(filter(None, step.outputs))
        worth = step.action.packs or _bytes(outputs) <= max(_SMALL_BYTES, 2 * _bytes(inputs))
        if not (worth and all(o in draft.keys for o in inputs) and results.isdisjoint(outputs)):
            draft.steps.append(step)
            continue
        recipe = digest(step.action, [draft.keys.get(o) for o in step.inputs], step.outputs)
        for index, output in enumerate(outputs):
            draft.keys[output], draft.recipes[output] = digest(recipe, index), step


def _bytes(operands: Iterable[Operand]) -> int:
    return sum(operand.nbytes for operand in operands)


def drop_unused(draft: Draft) -> None:
    needed, kept = set(draft.results), []
    for step in reversed(draft.steps):
        if not needed.isdisjoint(step.outputs):
            needed.update(filter(None, step.inputs))
            kept.append(step)
    draft.steps = kept[::-1]


def value_of(draft: Draft, constant: Operand) -> Array:
    """Runs the folded steps that lead to a constant, as a plan of their own."""
    if constant not in draft.values:
        part = Draft()
        part.steps, part.results = _steps_to(draft, constant), [constant]
        read = dict.fromkeys(operand for step in part.steps for operand in step.inputs)
        part.inputs = [operand for operand in read if operand in draft.values]
        _expand(part)
        plan = Program(part, most_threads=1).build()
        (draft.values[constant],) = plan.run([draft.values[each] for each in part.inputs])
    return draft.values[constant]


def _steps_to(draft: Draft, constant: Operand) -> list[Step]:
    found: dict[int, Step] = {}
    wanted = [constant]
    while wanted:
        if (operand := wanted.pop()) and operand not in draft.values:
            step = draft.recipes[operand]
            wanted += [] if id(step) in found else step.inputs
            found[id(step)] = step
    # Recipes were made in the order of their steps.
    return [found.pop(id(step)) for step in draft.recipes.values() if id(step) in found]


def _expand(draft: Draft) -> None:
    for step in draft.rewrite():
        step.action.expand(draft, step)


def finish(draft: Draft, cache: Cache, most_threads: int) -> Plan:
    """Chooses kernels, packs the weights that are constant, and writes the program."""
    _expand(draft)
    fold(draft)
    given = set(draft.inputs)
    for step in draft.steps:
        for operand in step.inputs:
            if operand in draft.keys and operand not in given:
                kept = cache.constants.get(draft.keys[operand])
                draft.values[operand] = value_of(draft, operand) if kept is None else kept
                cache.constants[draft.keys[operand]] = draft.values[operand]
    return Program(draft, most_threads).build()
