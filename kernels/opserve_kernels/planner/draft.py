"""A graph on its way to a plan: steps between tensors whose dtypes and shapes are all known."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypeVar

import numpy as np

from opserve_host.memory import check_fits
from opserve_schema import budget
from opserve_schema.graph import Origin
from opserve_schema.ops.op import Op, named_tensors, roles_of
from opserve_schema.ops.operands import list_tensors
from opserve_schema.tensors.dtypes import Array, DType, Shape
from opserve_schema.tensors.tensor import Cached, Operand

if TYPE_CHECKING:
    from opserve_kernels.planner.plan import Run
    from opserve_kernels.planner.program import Program

Lowering = TypeVar("Lowering", bound=Callable[..., Any])
_LARGEST_IN_A_TRIAL = 64 * budget.MIB
Operands = Sequence[Any]
"""Each is an `Operand`, or None where a tensor is optional."""


@dataclass(frozen=True)
class Action:
    """What a step does. Its `repr` holds all that decides its results, given its inputs."""

    name: ClassVar[str]
    """For profiles."""
    packs: ClassVar[bool] = False
    """Whether its result is worth keeping for constant inputs, however large that is."""

    def expand(self, draft: "Draft", step: "Step") -> None:
        """Adds the steps that do the work, once no pass will change this one."""
        draft.steps.append(step)

    def prepare(self, program: "Program", step: "Step") -> None:
        """Makes tables, asks for scratch, and adds the calls of kernels."""
        raise NotImplementedError

    def mend(self, run: "Run", step: "Step") -> None:
        """Fills the outputs another way, after a routine has raised `Trouble`."""
        raise NotImplementedError

    def permuted(self, order: Shape) -> "Action | None":
        """The same action on tensors that are transposed by `order`, if there is one."""
        return None

    @property
    def method(self) -> str:
        """How it is computed, where there is a choice."""
        return ""

    @property
    def mending_work(self) -> int:
        """The most that `mend` does, beyond the step's own work."""
        return 0

    @property
    def flops(self) -> int:
        return 0


class Step(NamedTuple):
    action: Action
    inputs: Operands
    outputs: Operands
    origins: tuple[Origin, ...]
    """The steps of the pipeline that it stands for."""


class NeedsValue(Exception):
    """The values of the draft's input at `index` decide a shape."""

    def __init__(self, index: int) -> None:
        self.index = index


class Draft:
    def __init__(self, is_real: bool = True) -> None:
        """One that is not real only tries out sizes, however large."""
        self.is_real = is_real
        self.steps: list[Step] = []
        self.inputs: list[Operand] = []
        self.results: list[Operand] = []
        self.work = 0
        self.origins: tuple[Origin, ...] = ()
        """For the steps that are being added."""
        self.keys: dict[Operand, bytes] = {}
        """For each constant, a name for its content. Plans share constants by these."""
        self.values: dict[Operand, Array] = {}
        """The constants that are at hand."""
        self.producers: dict[Operand, Step] = {}
        """A step stays here after it is folded, fused or dropped."""
        self.ops: dict[Operand, Op[Any]] = {}
        """The op that first gave a tensor as its only result."""

    def input(self, tensor: Array | Cached | Operand) -> Operand:
        """A tensor that each run is given. A `Cached` one is the same in each, so it can fold."""
        self.inputs.append(operand := Operand(tensor.dtype, tensor.shape))
        if isinstance(tensor, Cached):
            self._know(operand, tensor)
        return operand

    def constant(self, array: Array) -> Operand:
        self._know(operand := Operand(array.dtype, array.shape), Cached(array))
        return operand

    def _know(self, operand: Operand, tensor: Cached) -> None:
        self.keys[operand], self.values[operand] = digest(tensor.sha256, operand), tensor.array

    def before_making(self, size: int) -> None:
        """For a constant of `size` bytes. A trial gives up on a large one."""
        if not self.is_real and size > _LARGEST_IN_A_TRIAL:
            raise NeedsValue(-1)
        check_fits(size)
        with budget.scratch():
            budget.spend(memory=size)

    def lower(self, op: Op[Any]) -> Any:
        """Adds an op's steps, and gives its result. One past the limits is refused here."""
        result, work = op.description
        self.work += work
        size = sum(operand.nbytes for _, operand in named_tensors(result, ""))
        with budget.trial():
            budget.spend(size, self.work)
        if self.is_real:
            check_fits(size)
        for operand, _, _ in list_tensors(roles_of(type(op)), vars(op)):
            if operand.data is not None and operand not in self.keys:
                self._know(operand, Cached(np.asarray(operand)))
        if isinstance(made := _LOWERINGS[type(op)](self, op), Operand):
            self.ops.setdefault(made, op)
        return made

    def add(self, action: Action, inputs: Operands, outputs: Operands) -> None:
        """Leaves out a step that has nothing to write, so no kernel meets an empty output."""
        if any(output and output.size for output in outputs):
            self.steps.append(step := Step(action, inputs, outputs, self.origins))
            self.producers |= dict.fromkeys(filter(None, outputs), step)

    def apply(
        self, action: Action, inputs: Operands, shape: Shape, dtype: DType | None = None
    ) -> Operand:
        """Adds a step with one output, by default of its first input's dtype."""
        output = Operand(inputs[0].dtype if dtype is None else dtype, shape)
        self.add(action, inputs, [output])
        return output

    def rewrite(self) -> Iterator[Step]:
        """Takes out every step. A pass puts each back, or others that give the same outputs."""
        steps, self.steps = self.steps, []
        for step in steps:
            self.origins = step.origins
            yield step


def digest(*parts: object) -> bytes:
    return hashlib.sha256(repr(parts).encode()).digest()


_LOWERINGS: dict[type[Op[Any]], Callable[[Draft, Any], Any]] = {}


def lowers(*ops: type[Op[Any]]) -> Callable[[Lowering], Lowering]:
    """Marks the function that turns `ops` into steps."""

    def register(lowering: Lowering) -> Lowering:
        _LOWERINGS.update(dict.fromkeys(ops, lowering))
        return lowering

    return register
