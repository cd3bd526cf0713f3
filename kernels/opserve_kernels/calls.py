"""One op on given tensors. That is a plan of one op, found by its attributes and shapes.

A call whose plan is kept has passed every rule before, so it is not checked again.
"""

import hashlib
import inspect
import pickle
from collections.abc import Callable, Hashable, Iterable
from functools import partial
from typing import Any, ParamSpec, TypeVar

import numpy as np

from opserve_kernels.codegen import threads
from opserve_kernels.ops.images import decode_image
from opserve_kernels.planner.cache import Cache
from opserve_kernels.planner.draft import Draft
from opserve_kernels.planner.passes import keep, make_plan
from opserve_kernels.planner.plan import Plan
from opserve_kernels.porting.diagnose import diagnose
from opserve_kernels.records.examples.decode import decode_examples
from opserve_kernels.records.examples.encode import encode_examples
from opserve_kernels.records.examples.parse import has_feature, parse_examples
from opserve_schema import budget
from opserve_schema.model import check_names, lazy, read
from opserve_schema.ops import examples
from opserve_schema.ops.conv import Conv
from opserve_schema.ops.images import DecodeImage
from opserve_schema.ops.op import ContentOp, Op, documented_as, named_tensors, roles_of
from opserve_schema.ops.operands import Roles, map_tensors, read_operands
from opserve_schema.ops.table import Entry
from opserve_schema.porting.diagnose import DiagnoseConv
from opserve_schema.porting.explain import ExplainConv, ExplainConvTranspose, ExplainPool
from opserve_schema.served import ServedStep
from opserve_schema.tensors.dtypes import Array
from opserve_schema.tensors.tensor import Cached, Operand, Sources

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Model = TypeVar("Model")

IN_PROCESS = Cache(capacity=budget.GIB, most_entries=1024)
_LONGEST_KEY = 256  # bytes of attributes, beyond which their digest stands for them
_CONTENT_KERNELS: dict[type, Callable[[Any], Any]] = {
    ExplainConv: ExplainConv.explain,
    ExplainConvTranspose: ExplainConvTranspose.explain,
    ExplainPool: ExplainPool.explain,
    DiagnoseConv: lambda op: diagnose(op, partial(run_once, Conv)),
    DecodeImage: decode_image,
    examples.ParseExamples: parse_examples,
    examples.DecodeExamples: decode_examples,
    examples.EncodeExamples: encode_examples,
    examples.HasFeature: has_feature,
    ServedStep: ServedStep.run,
}


class Call:
    """An op and its unchecked fields. Nothing is read until `most_work` or `run` needs it."""

    def __init__(
        self, op: type[Op[Any]], fields: Any, sources: Sources, cache: Cache, most_threads: int
    ) -> None:
        self._op, self._given, self._sources = op, fields, sources
        self._cache, self._most_threads = cache, most_threads

    @lazy
    def _fields(self) -> dict[str, Any]:
        check_names(self._op, self._given)
        fields = read_operands(roles_of(self._op), self._given, self._sources)
        self._sources.check()
        return self._op.settled(fields)

    @lazy
    def _content_op(self) -> Any:
        op = read(self._op, self._fields, self._sources)
        self._sources.check()
        return op

    @lazy
    def _signature(self) -> tuple[Hashable, list[Any]]:
        return _signature(self._op, roles_of(self._op), self._fields, self._most_threads)

    @lazy
    def _kept_plan(self) -> Any:
        return self._cache.get(self._signature[0])

    def most_work(self) -> int:
        """A bound for `run`. There is none while it may have to plan, and so to compile."""
        if issubclass(self._op, ContentOp):
            return int(self._content_op.most_work())
        return self._kept_plan.most_work if self._kept_plan else budget.UNKNOWN_WORK

    def run(self) -> Any:
        if issubclass(self._op, ContentOp):
            return _CONTENT_KERNELS[self._op](self._content_op)
        key, tensors = self._signature
        if not (plan := self._kept_plan):
            keep(self._cache, key, plan := self.plan())
        return _run(plan, tensors)

    def plan(self) -> Plan:
        """Its inputs are the tensors in the order of the fields."""
        draft, roles = Draft(), roles_of(self._op)
        given = {name: roles[name] for name in self._fields if name in roles}
        fields = map_tensors(given, self._fields, lambda tensor, *_: draft.input(tensor))
        form = draft.lower(read(self._op, fields))
        draft.results = [operand for _, operand in named_tensors(form, "")]
        plan = make_plan(draft, self._cache, self._most_threads)
        plan.form = form
        return plan


def run_once(op: type[Op[Any]], **fields: Any) -> Any:
    """For a trial, whose plan nobody will need again."""
    return Call(op, fields, Sources(), Cache(), 1).run()


def _signature(
    op: type, roles: Roles, fields: dict[str, Any], most_threads: int
) -> tuple[Hashable, list[Any]]:
    """The key of a call's plan, or None if it can have none, and the call's tensors."""
    key: list[Any] = [op, most_threads]
    tensors: list[Any] = []
    attributes: list[Any] = []
    for name, value in fields.items():
        if name not in roles or value is None:
            attributes += name, value
            continue
        key.append(name)
        for tensor in value if roles[name].is_list and type(value) is list else (value,):
            if isinstance(tensor, Cached):
                key.append(tensor.sha256)
            elif type(tensor) is not np.ndarray:
                return None, []
            key += tensor.dtype, tensor.shape
            tensors.append(tensor)
        key.append(type(value) is list)
    if attributes:
        try:  # unlike `==`, a pickle tells 1 from True, and it takes lists and arrays
            pickled = pickle.dumps(attributes)
        except (pickle.PicklingError, TypeError, AttributeError):
            return None, tensors
        key.append(pickled if len(pickled) <= _LONGEST_KEY else hashlib.sha256(pickled).digest())
    return tuple(key), tensors


def contiguous(tensors: Iterable[Any]) -> list[Array]:
    return [np.ascontiguousarray(t) if type(t) is np.ndarray else t.array for t in tensors]


def _run(plan: Plan, tensors: list[Any]) -> Any:
    results = plan.run(contiguous(tensors))
    if type(plan.form) is Operand:
        return results[0]
    if type(plan.form) is dict:
        return dict(zip(plan.form, results, strict=True))
    results.reverse()
    if type(plan.form) is list:
        return [part and results.pop() for part in plan.form]
    return type(plan.form)(*(part and results.pop() for part in vars(plan.form).values()))


def function(entry: Entry[Arguments, Result]) -> Callable[Arguments, Result]:
    """The in-process function of an op in the table."""
    op, roles = entry.op, roles_of(entry.op)
    if issubclass(op, ContentOp):
        return function_of(op, _CONTENT_KERNELS[op])
    parameters = inspect.signature(op).parameters.values()
    positional = [each.name for each in parameters if each.kind == each.POSITIONAL_OR_KEYWORD]

    def call(*args: Any, **kwargs: Any) -> Any:
        fields = dict(zip(positional, args), **kwargs)  # noqa: B905
        if len(fields) != len(args) + len(kwargs):
            op(*args, **kwargs)  # which says what is wrong
        key, tensors = _signature(op, roles, fields, most_threads := threads.size())
        # An array of objects must be read each time, as its elements need not be bytes.
        if (plan := IN_PROCESS.get(key)) and not plan.takes_strings:
            return _run(plan, tensors)
        return Call(op, fields, Sources(), IN_PROCESS, most_threads).run()

    return _exported(op, call)


def function_of(
    model: Callable[Arguments, Model], kernel: Callable[[Model], Result]
) -> Callable[Arguments, Result]:
    """`kernel`, with the signature of its model's constructor."""

    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return kernel(model(*args, **kwargs))

    return _exported(model, call)


def _exported(model: Any, call: Callable[..., Result]) -> Callable[..., Result]:
    call.__module__ = "opserve_kernels"  # where pickle will look for it
    return documented_as(model, call)
