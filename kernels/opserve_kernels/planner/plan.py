"""A plan: all that is worked out once for a graph and its input shapes. Any thread may run it."""

import time
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from opserve_host.memory import aligned_empty
from opserve_kernels.codegen import threads
from opserve_kernels.codegen.routine import Trouble
from opserve_kernels.planner.draft import Step
from opserve_kernels.planner.loop import execute
from opserve_schema import budget
from opserve_schema.errors import OpserveError
from opserve_schema.model import lazy
from opserve_schema.tensors.dtypes import Array
from opserve_schema.tensors.tensor import Operand

ARENA = 0
_NEVER_STOPPED = np.zeros(1, np.int64)
_OBJECT_BYTES_PER_TENSOR = 1024  # its share of the Python objects that a plan is made of


class Place(NamedTuple):
    """Where a tensor lies: in one of a run's arrays, or in a table of the plan's."""

    slot: int = ARENA
    offset: int = 0
    table: Array | None = None


class Run(NamedTuple):
    """One run's memory, as Python sees it."""

    plan: "Plan"
    arrays: tuple[Array, ...]

    def array(self, operand: Operand) -> Array:
        slot, offset, table = self.plan.places[operand]
        if table is None and slot == ARENA:
            return np.ndarray(operand.shape, operand.dtype, self.arrays[ARENA], offset)
        array = self.arrays[slot] if table is None else table
        return array if array.shape == operand.shape else array.reshape(operand.shape)


@dataclass(eq=False)
class Plan:
    steps: list[Step]
    starts: list[int]
    """Each step's first instruction, and the end of the last."""
    code: Array
    words: Array
    hosts: dict[int, Callable[[Run], None]]
    tables: list[Array]
    constants: list[Array]
    """Such as packed weights, which other plans may share."""
    fixed: set[Operand]
    """The tensors that are the same in every run."""
    buffers: list[Operand]
    """What a run allocates. Its slots are these, and then its inputs."""
    places: dict[Operand, Place]
    results: list[Operand]
    team: int
    work: int
    takes_strings: bool
    form: Any = None
    """For a plan of one op: its result, with an `Operand` for each of `results`."""

    def __post_init__(self) -> None:
        slots = {buffer: slot for slot, buffer in enumerate(self.buffers)}
        # A result that is an input, a constant or another result has no slot, and is copied.
        self._result_slots = [slots.pop(result, ARENA) for result in self.results]
        self._temporary_bytes = sum(buffer.nbytes for buffer in slots)
        self.memory = self._temporary_bytes + sum(result.nbytes for result in self.results)

    @lazy
    def most_work(self) -> int:
        """A bound for a run and for writing its results out. Strings may have any length."""
        if any(result.dtype.hasobject for result in self.results):
            return budget.UNKNOWN_WORK
        mending = sum(step.action.mending_work for step in self.steps)
        return self.work + mending + sum(budget.work_on(each.shape) for each in self.results)

    @property
    def nbytes(self) -> int:
        """What it takes to keep the plan, apart from its constants."""
        arrays = sum(array.nbytes for array in (self.code, self.words, *self.tables))
        return arrays + _OBJECT_BYTES_PER_TENSOR * len(self.places)

    def run(self, inputs: Sequence[Array], mends: bool = True) -> list[Array]:
        """Takes C-contiguous arrays, of exactly the dtypes and sizes that were planned."""
        if held := budget.current():
            held.spend(self.memory, self.work)
        arrays = (*[aligned_empty(each.shape, each.dtype) for each in self.buffers], *inputs)
        self._advance(arrays, 0, self.starts[-1], mends, held)
        results = [arrays[slot] for slot in self._result_slots]
        if ARENA in self._result_slots:
            for index, slot in enumerate(self._result_slots):
                if slot == ARENA:
                    results[index] = Run(self, arrays).array(self.results[index]).copy()
        if held:
            held.spend(-self._temporary_bytes, 0)
        return results

    def seconds_by_step(self, inputs: Sequence[Array]) -> list[float]:
        arrays = (*[aligned_empty(each.shape, each.dtype) for each in self.buffers], *inputs)
        clock = [time.perf_counter()]
        for start, end in pairwise(self.starts):
            self._advance(arrays, start, end, True, None)
            clock.append(time.perf_counter())
        return [after - before for before, after in pairwise(clock)]

    def _advance(
        self, arrays: tuple[Array, ...], at: int, end: int, mends: bool, held: budget.Budget | None
    ) -> None:
        stopped = held.stopped if held else _NEVER_STOPPED
        try:
            while at < end:
                if stopped is not _NEVER_STOPPED:
                    budget.spend()
                if host := self.hosts.get(at):
                    host(Run(self, arrays))
                    at += 1
                    continue
                if self.team > 1:
                    threads.rouse(self.team)
                at = execute(self.code, self.words, id(arrays), stopped, at, end)
                if at < 0:
                    if not mends:
                        raise Trouble
                    step = self.steps[index := self._step_of(at := ~at)]
                    with budget.scratch():
                        step.action.mend(Run(self, arrays), step)
                    at = self.starts[index + 1]
        except OpserveError as error:
            for origin in self.steps[self._step_of(at)].origins[:1]:
                origin.blame(error)
            raise

    def _step_of(self, instruction: int) -> int:
        return bisect_right(self.starts, instruction) - 1
