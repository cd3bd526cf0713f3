"""Many ops in one request. Each step's own fields are checked just before it runs."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import is_dataclass
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from pydantic import ConfigDict, with_config
from typing_extensions import TypedDict

from opserve_schema import budget
from opserve_schema.errors import InvalidArgument, brief, not_one_of, within
from opserve_schema.model import Converted, Output, field, model, reader
from opserve_schema.ops import arrays
from opserve_schema.ops.conv import Conv
from opserve_schema.ops.examples import ParseExamples, Spec, read_records
from opserve_schema.ops.op import Op
from opserve_schema.ops.pool import Pool
from opserve_schema.tensors.dtypes import Array
from opserve_schema.tensors.tensor import Cached, Sources

_OPS: tuple[type[Op[Any]], ...] = (
    Conv, arrays.Concat, arrays.Split, arrays.ConcatGrad, arrays.Round, ParseExamples, Pool,
    arrays.Cast, arrays.Affine, arrays.Reshape, arrays.Transpose,
)  # fmt: skip
STEP_OPS = {op.name: op for op in _OPS}
_NAME = re.compile(r"[A-Za-z0-9_-]+")


class Step(NamedTuple):
    name: str
    op: type[Op[Any]]
    fields: dict[str, Any]


@with_config(ConfigDict(extra="allow"))
class StepForm(TypedDict):
    """A name, an op, and that op's fields. A tensor may be `{"from": reference}`."""

    name: str
    op: Annotated[str, reader(str, Literal[*STEP_OPS])]


def named_tensors(result: Any, name: str) -> Iterator[tuple[str, Array]]:
    """Each tensor of a result, under a path such as `name/features/KEY/row_splits/0`."""
    if isinstance(result, list | dict) or is_dataclass(result):
        parts = dict(enumerate(result)) if isinstance(result, list) else result
        for key, part in (parts if isinstance(parts, dict) else vars(parts)).items():
            yield from named_tensors(part, f"{name}/{key}")
    elif result is not None:
        yield name, result


def _read_steps(given: Any) -> list[Step]:
    if not isinstance(given, list | tuple) or not given:
        raise InvalidArgument(f"must be a list of at least one step, got {brief(given)}")
    budget.check("max_steps", len(given), "steps")
    steps: dict[str, Step] = {}
    for index, entry in enumerate(given):
        with within(index):
            if not isinstance(entry, Mapping):
                raise InvalidArgument(f"must have a name, an op and its fields, got {brief(entry)}")
            fields = dict(entry)
            name, op = fields.pop("name", None), fields.pop("op", None)
            if not isinstance(name, str) or not _NAME.fullmatch(name):
                raise InvalidArgument(
                    f"must be letters, digits, _ and -, got {brief(name)}", "name"
                )
            if name in steps:
                raise InvalidArgument(f"{brief(name)} is taken by an earlier step", "name")
            if not isinstance(op, str) or op not in STEP_OPS:
                raise InvalidArgument(f"in step {brief(name)}, {not_one_of(op, STEP_OPS)}", "op")
        steps[name] = Step(name, STEP_OPS[op], fields)
    return list(steps.values())


def _read_references(given: Any) -> list[str]:
    if not isinstance(given, list | tuple) or not given or set(map(type, given)) != {str}:
        raise InvalidArgument(f'must be a list of references, like ["step"], got {brief(given)}')
    budget.check("max_tensors", len(given), "outputs")
    return list(given)


@model
class Pipeline(Op[dict[str, Output]]):
    """Runs steps in order, and returns only the named results."""

    name = "pipeline"
    path = "/v1/pipeline"
    tensors = ()
    reply_key = "outputs"
    example: ClassVar[dict[str, Any]] = {
        "steps": [
            {"name": "scaled", "op": "affine", "input": [1, 2, 3], "scale": 0.5},
            {"name": "whole", "op": "round", "input": {"from": "scaled"}},
        ],
        "outputs": ["whole"],
    }

    steps: Annotated[
        Converted[Sequence[Mapping[str, Any]], list[Step]], reader(_read_steps, list[StepForm])
    ] = field("Each may use the results of those before it.")
    outputs: Annotated[Converted[Sequence[str], list[str]], reader(_read_references, list[str])] = (
        field("References: `step`, `step/0`, `step/features/KEY`, `step/features/KEY/values`...")
    )

    def request(self) -> dict[str, Any]:
        steps = [{"name": name, "op": op.name, **fields} for name, op, fields in self.steps]
        for index, step in enumerate(steps):
            # As a plain list, a record that happens to be UTF-8 would be read as base64.
            if "records" in step and not isinstance(step["records"], dict | Cached):
                with within("steps", index, "records"):
                    step["records"] = read_records(step["records"], Sources())
            if isinstance(step.get("features"), Spec):
                step |= step["features"]
        return {"steps": steps, "outputs": self.outputs}
