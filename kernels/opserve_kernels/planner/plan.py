"""A plan: all that is worked out once for a graph and its input shapes. Any thread may run it."""

import math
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
from opserve_schema.tensors.dtypes import Array, Shape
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
    parts: int
    """Of a batch. The steps and all their tensors are those of one part."""
    part_shapes: list[Shape]
    """Of the inputs. One that is given whole to every part has its full shape."""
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
        result_bytes = sum(result.nbytes for result in self.results)
        self._temporary_bytes += result_bytes * (self.parts > 1)
        self.memory = self._temporary_bytes + self.parts * result_bytes

    @lazy
    def most_work(self) -> int:
        """A bound for a run and for writing its results out. Strings may have any length."""
        if any(result.dtype.hasobject for result in self.results):
            return budget.UNKNOWN_WORK
        mending = sum(step.action.mending_work for step in self.steps)
        writing = sum(budget.work_on(each.shape) for each in self.results)
        return self.work + self.parts * (mending + writing)

    @property
    def nbytes(self) -> int:
        """What it takes to keep the plan, apart from its constants."""
        arrays = sum(array.nbytes for array in (self.code, self.words, *self.tables))
        return arrays + _OBJECT_BYTES_PER_TENSOR * len(self.places)

    def run(self, inputs: Sequence[Array], mends: bool = True) -> list[Array]:
        """Takes C-contiguous arrays, of exactly the dtypes and sizes that were planned."""
        if held := budget.current():
            held.spend(self.memory, self.work)
        run = self._run_in_parts if self.parts > 1 else self._run_once
        results = run(inputs, mends, held)
        if held:
            held.spend(-self._temporary_bytes, 0)
        return results

    def seconds_by_step(self, inputs: Sequence[Array]) -> list[float]:
        seconds, held = [0.0] * len(self.steps), budget.current()
        for part in range(self.parts):
            arrays = self._with_buffers(self._inputs_of(part, inputs))
            for index, (start, end) in enumerate(pairwise(self.starts)):
                began = time.perf_counter()
                self._advance(arrays, start, end, True, held)
                seconds[index] += time.perf_counter() - began
        return seconds

    def _with_buffers(self, inputs: Sequence[Array]) -> tuple[Array, ...]:
        return (*[aligned_empty(each.shape, each.dtype) for each in self.buffers], *inputs)

    def _inputs_of(self, part: int, inputs: Sequence[Array]) -> list[Array]:
        return [
            x if x.size == math.prod(shape) else x.reshape(self.parts, *shape)[part]
            for x, shape in zip(inputs, self.part_shapes, strict=True)
        ]

    def _run_once(
        self, inputs: Sequence[Array], mends: bool, held: budget.Budget | None
    ) -> list[Array]:
        arrays = self._with_buffers(inputs)
        self._advance(arrays, 0, self.starts[-1], mends, held)
        return [
            Run(self, arrays).array(result).copy() if slot == ARENA else arrays[slot]
            for result, slot in zip(self.results, self._result_slots, strict=True)
        ]

    def _run_in_parts(
        self, inputs: Sequence[Array], mends: bool, held: budget.Budget | None
    ) -> list[Array]:
        wholes = [aligned_empty((self.parts, *each.shape), each.dtype) for each in self.results]
        for part in range(self.parts):
            results = self._run_once(self._inputs_of(part, inputs), mends, held)
            for whole, result in zip(wholes, results, strict=True):
                whole[part] = result
        return [whole.reshape(-1, *whole.shape[2:]) for whole in wholes]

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
