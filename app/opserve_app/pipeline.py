"""Runs a pipeline's steps under one budget, and frees each result after its last use."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from opserve_app.sources import RequestSources, tensor_objects
from opserve_kernels import calls as ops
from opserve_schema import budget
from opserve_schema.errors import InvalidArgument, OpserveError, brief, did_you_mean, join_path
from opserve_schema.graph import Pipeline, Step, named_tensors
from opserve_schema.model import read
from opserve_schema.tensors.dtypes import BYTES, Array, content_size

_STEP_WORK = 200_000  # what validating and dispatching a step is worth


def run_pipeline(pipeline: Pipeline, sources: RequestSources) -> dict[str, Array]:
    steps = pipeline.steps
    budget.spend(work=_STEP_WORK * len(steps))
    uses = _Uses(pipeline)
    for index, step in enumerate(steps):
        with _naming(index, step):
            sources.load_cached(step.op, step.fields)
    sources.check_nothing_missing()
    live = sources.results = {}
    sizes: dict[str, int] = {}
    for index, step in enumerate(steps):
        with _naming(index, step), budget.scratch():
            result = ops.run(read(step.op, step.fields, sources))
        kept = uses.pick(step, result)
        del result
        live |= kept
        sizes |= {reference: _size(array) for reference, array in kept.items()}
        budget.spend(memory=sum(sizes[reference] for reference in kept))
        del kept
        for reference in uses.ending_at[index]:
            del live[reference]
            budget.spend(memory=-sizes[reference])
    sources.check_ranges()
    return {reference: live[reference] for reference in pipeline.outputs}


def _size(array: Array) -> int:
    return array.nbytes + (content_size(array) if array.dtype == BYTES else 0)


@contextmanager
def _naming(index: int, step: Step) -> Iterator[None]:
    try:
        yield
    except OpserveError as error:
        error.field = join_path("steps", index, error.field)
        error.reason = f"in step {brief(step.name)}, {error.reason}"
        raise


class _Uses:
    """Who needs which result, and until when. Unknown steps are refused before any work."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._wanted: dict[str, dict[str, str]] = {}  # step, reference, the field that has it
        last_use: dict[str, int] = {}
        for index, step in enumerate(pipeline.steps):
            for container, key, path in tensor_objects(step.op, step.fields):
                if isinstance(reference := container[key].get("from"), str):
                    self._note(reference, f"steps[{index}].{path}", f"in step {brief(step.name)}, ")
                    last_use[reference] = index
            self._wanted[step.name] = {}
        for index, reference in enumerate(pipeline.outputs):
            self._note(reference, f"outputs[{index}]", "")
            last_use.pop(reference, None)
        self.ending_at: dict[int, list[str]] = defaultdict(list)
        for reference, index in last_use.items():
            self.ending_at[index].append(reference)

    def _note(self, reference: str, field: str, context: str) -> None:
        name = reference.partition("/")[0]
        if name not in self._wanted:
            hint = did_you_mean(name, self._wanted)
            raise InvalidArgument(f"{context}no earlier step is named {brief(name)}{hint}", field)
        self._wanted[name].setdefault(reference, field)

    def pick(self, step: Step, result: object) -> dict[str, Array]:
        """The parts of a step's result that something refers to."""
        wanted, kept, offered = self._wanted[step.name], {}, []
        for reference, array in named_tensors(result, step.name):
            if reference in kept:
                raise InvalidArgument(
                    f"{brief(reference)} could mean two tensors, as one key looks like a part of "
                    "another; parse them in separate steps",
                    wanted[reference],
                )
            offered.append(reference)
            if reference in wanted:
                kept[reference] = array
        for reference in wanted.keys() - kept.keys():
            raise InvalidArgument(
                f"step {brief(step.name)} gives no {brief(reference)}, but {brief(offered)}",
                wanted[reference],
            )
        return kept
