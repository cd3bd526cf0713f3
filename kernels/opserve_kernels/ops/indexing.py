"""Slice, gather and expand."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from opserve_kernels.codegen.jit import FLOAT32
from opserve_kernels.codegen.routine import Int, Trouble, Words, Worker, routine
from opserve_kernels.codegen.threads import claim
from opserve_kernels.ops.casting import converted
from opserve_kernels.ops.elementwise import along, with_rank
from opserve_kernels.ops.moving import broadcast_to, reshaped
from opserve_kernels.ops.strided import copy, move_rows
from opserve_kernels.ops.sweep import Block, View
from opserve_kernels.planner.draft import Action, Draft, Step, lowers
from opserve_kernels.planner.plan import Run
from opserve_kernels.planner.program import BYTE_WORK, Program
from opserve_schema.errors import InvalidArgument
from opserve_schema.ops.indexing import Expand, Gather, Slice
from opserve_schema.tensors.dtypes import BY_NAME, Shape, ceil_div
from opserve_schema.tensors.tensor import Operand

_TASK_BYTES = 1 << 16  # of output, which is written across its rows and so must stay in the cache


@dataclass(frozen=True)
class Slicing(Action):
    name = "slice"
    ranges: tuple[range, ...]

    def permuted(self, order: Shape) -> "Slicing":
        return Slicing(tuple(self.ranges[axis] for axis in order))

    def prepare(self, program: Program, step: Step) -> None:
        (x,), (y,) = step.inputs, step.outputs
        copy(program, y.shape, View.of(y), View.of(x).taking(self.ranges))


def sliced(draft: Draft, x: Operand, ranges: tuple[range, ...]) -> Operand:
    if ranges == tuple(map(range, x.shape)):
        return x
    return draft.apply(Slicing(ranges), [x], tuple(map(len, ranges)))


@lowers(Slice)
def _slice(draft: Draft, op: Slice) -> Operand:
    return sliced(draft, op.input, op.ranges)


@lowers(Expand)
def _expand(draft: Draft, op: Expand) -> Operand:
    shape = op.description.result.shape
    return broadcast_to(draft, with_rank(draft, op.input, len(shape)), shape)


class _Job(NamedTuple):
    """The input is `[outer, size, width]` bytes, and the output `[outer, indices, width]`."""

    x: Int
    y: Int
    indices: Words
    outer: int
    size: int
    width: int
    outer_per_task: int
    indices_per_task: int


@dataclass(frozen=True)
class Gathering(Action):
    """Its inputs are a tensor, and int64 indices of the same rank, which lie along the axis."""

    name = "gather"
    axis: int

    def permuted(self, order: Shape) -> "Gathering":
        return Gathering(order.index(self.axis))

    def prepare(self, program: Program, step: Step) -> None:
        (x, indices), (y,) = step.inputs, step.outputs
        if x.dtype.hasobject:
            program.host(lambda run: self.mend(run, step))
            return
        outer, size = math.prod(x.shape[: self.axis]), x.shape[self.axis]
        width = math.prod(x.shape[self.axis + 1 :]) * x.dtype.itemsize
        per_task = ceil_div(_TASK_BYTES, indices.size * width), ceil_div(_TASK_BYTES, width)
        tasks = ceil_div(outer, per_task[0]) * ceil_div(indices.size, per_task[1])
        job = _Job(x, y, indices, outer, size, width, *per_task)
        program.call(_gather, FLOAT32, job, tasks, BYTE_WORK * y.nbytes)

    def mend(self, run: Run, step: Step) -> None:
        x, indices, y = map(run.array, [*step.inputs, *step.outputs])
        size = x.shape[self.axis]
        for extreme in (indices.min(), indices.max()):
            if not -size <= extreme < size:
                raise InvalidArgument(
                    f"holds {extreme}, but the axis has {size} entries", "indices"
                )
        np.take(x, indices.reshape(-1), self.axis, y, mode="wrap")


@routine(FLOAT32)
def _gather(job: _Job, worker: Worker) -> None:
    count, width = len(job.indices), job.width
    pieces = (count + job.indices_per_task - 1) // job.indices_per_task
    task = claim(worker)
    while task >= 0:
        row, first = task // pieces * job.outer_per_task, task % pieces * job.indices_per_task
        for at in range(first, min(first + job.indices_per_task, count)):
            index = job.indices[at] + (job.size if job.indices[at] < 0 else 0)
            if not 0 <= index < job.size:
                raise Trouble
            target = Block(job.y + (row * count + at) * width, count * width, 1)
            source = Block(job.x + (row * job.size + index) * width, job.size * width, 1)
            move_rows(target, source, min(job.outer_per_task, job.outer - row), width)
        task = claim(worker)


def gathered(draft: Draft, x: Operand, indices: Operand, axis: int) -> Operand:
    """The axis gets an entry for each index, whatever their shape."""
    flat = reshaped(draft, converted(draft, indices, BY_NAME["int64"]), (indices.size,))
    placed = with_rank(draft, along(draft, flat, axis, x.ndim), x.ndim)
    shape = (*x.shape[:axis], indices.size, *x.shape[axis + 1 :])
    return draft.apply(Gathering(axis), [x, placed], shape)


@lowers(Gather)
def _lower_gather(draft: Draft, op: Gather) -> Operand:
    taken = gathered(draft, op.input, op.indices, op.axis % op.input.ndim)
    return reshaped(draft, taken, op.description.result.shape)
