"""Times the steps of a graph as they were planned."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from opserve_kernels.codegen.peak import peak_flops
from opserve_kernels.graphs.graph import Graph, GraphRun, Values
from opserve_kernels.planner.cache import Cache
from opserve_kernels.planner.draft import Draft
from opserve_kernels.planner.plan import ARENA, Plan
from opserve_schema.graph import Origin
from opserve_schema.porting.explain import layer_of
from opserve_schema.showing import short_repr
from opserve_schema.tensors.dtypes import Array, Shape
from opserve_schema.tensors.tensor import Sources

_RUNS = 5  # of which each step's fastest counts
_Layers = dict[Origin, dict[str, Any]]


@dataclass(frozen=True)
class StepProfile:
    names: tuple[str, ...]
    """The model's steps that were fused into this one."""
    kernel: str
    input_shapes: list[Shape]
    """Without weights and other constants. Channels are last, where the planner moved them.
    A large batch may run in parts, and these are then one part's."""
    output_shapes: list[Shape]
    seconds: float
    share_of_peak: float | None = None
    """A convolution's rate over the threads' peak. Winograd skips work, and so can pass 1."""
    flops: int = 0
    """Its multiplies and adds, as a plain loop would do them."""
    layer: dict[str, Any] | None = None
    """For a convolution or a pool: its `op`, and the arguments of `explain_<op>`."""

    __repr__ = short_repr("names", "kernel", "seconds")


@dataclass(frozen=True)
class Profile:
    """Printing it gives a table."""

    steps: list[StepProfile]
    arena_bytes: int
    threads: int

    @property
    def seconds(self) -> float:
        return sum(step.seconds for step in self.steps)

    __repr__ = short_repr("seconds", "arena_bytes", "threads")

    def __str__(self) -> str:
        table: list[tuple[str, ...]] = [
            ("steps", "kernel", "input", "output", "ms", "time", "peak")
        ]
        for step in self.steps:
            shapes = (" ".join(map(_shown, s)) for s in (step.input_shapes, step.output_shapes))
            peak = "" if step.share_of_peak is None else f"{step.share_of_peak:.0%}"
            times = f"{step.seconds * 1e3:.3f}", f"{step.seconds / self.seconds:.0%}", peak
            table.append((" + ".join(step.names), step.kernel, *shapes, *times))
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        line = "  ".join(
            f"{{:{side}{width}}}" for side, width in zip("<<<<>>>", widths, strict=True)
        )
        total = (
            f"{self.seconds * 1e3:.3f} ms in all, with threads={self.threads} "
            f"and an arena of {self.arena_bytes / 1e6:.2f} MB"
        )
        return "\n".join([*(line.format(*row).rstrip() for row in table), total])


def _shown(shape: Shape) -> str:
    return "×".join(map(str, shape)) or "scalar"


def measure(graph: Graph, inputs: Values, cache: Cache, threads: int) -> Profile:
    run, arena_bytes = GraphRun(graph, inputs, Sources(), cache, threads), 0
    steps: list[StepProfile] = []
    for span, stretch in graph.parts:
        if stretch:
            plan = stretch.plan(run.values, cache, threads)
            layers = _layers(stretch.draft(run.values, deciding=stretch.deciding))
            steps += _planned_steps(plan, stretch.inputs(run.values), threads, layers)
            arena_bytes = max(arena_bytes, plan.buffers[ARENA].nbytes)
            run.do(span, stretch)
            continue
        for index in span:
            (name, *_), op, _ = graph.nodes[index]
            read = [run.values[reference].shape for reference in graph.uses.reads[index]]
            start = time.perf_counter()
            run.do(range(index, index + 1), None)
            seconds = time.perf_counter() - start
            made = [run.values[reference].shape for reference in graph.uses.wanted(name)]
            steps.append(StepProfile((name,), op.name, read, made, seconds))
    return Profile(steps, arena_bytes, threads)


def _layers(draft: Draft) -> _Layers:
    """As they were written. A plan has lost that, with their layouts and their names for pads."""
    return {
        origin: layer
        for result, op in draft.ops.items()
        if result in draft.producers and (layer := layer_of(op))
        for origin in draft.producers[result].origins
    }


def _planned_steps(
    plan: Plan, inputs: list[Array], threads: int, layers: _Layers
) -> Iterator[StepProfile]:
    times = map(min, zip(*(plan.seconds_by_step(inputs) for _ in range(_RUNS)), strict=True))
    for index, (step, seconds) in enumerate(zip(plan.steps, times, strict=True)):
        if plan.starts[index] == plan.starts[index + 1]:
            continue  # such as a reshape, which costs nothing
        action, outputs = step.action, list(filter(None, step.outputs))
        flops = action.flops * plan.parts
        share = flops and flops / seconds / threads / peak_flops(outputs[0].dtype)
        written = (layers[origin] for origin in step.origins if origin in layers)
        yield StepProfile(
            names=tuple(origin.shown for origin in step.origins),
            kernel=f"{action.name} {action.method}".rstrip(),
            input_shapes=[o.shape for o in step.inputs if o and o not in plan.fixed],
            output_shapes=[operand.shape for operand in outputs],
            seconds=seconds,
            share_of_peak=share or None,
            flops=flops,
            layer=next(written, None) if action.name in ("conv", "pool") else None,
        )
