"""Walks one model's layers beside another's, and finds each one's partner.

The *lead* runs as it is. After each layer the *follower* goes on from the lead's values, so that
both of a pair have one input, and an early difference is not blamed on later layers.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from opserve_kernels.porting.advice import Finding
from opserve_kernels.porting.causes import ROUNDING, cause_of
from opserve_kernels.porting.forms import Form
from opserve_kernels.porting.layers import WEIGHTED, Layer, Layers
from opserve_kernels.porting.matching import HALF_TOLERANCE, Gap, gap, layouts
from opserve_kernels.porting.tracing import Run
from opserve_schema.errors import InvalidArgument
from opserve_schema.tensors.dtypes import Array

_AHEAD = 24  # layers, in which two models that are cut differently must meet again
_MOST_MISSING = 12
_MOST_SEARCHED = 3  # differences; after those, the models are hardly the same one
_LOSSY = 0.1  # of the largest value: rounding that loses more is a fault


class Pair(NamedTuple):
    """Tensors' references. One is None where only the other model has the layer."""

    kind: str
    lead: str | None
    follower: str | None
    gap: Gap | None = None
    finding: Finding | None = None


class Walk:
    def __init__(
        self, lead: Run, follower: Run, inputs: dict[str, str], sides: str, framework: str
    ) -> None:
        """`inputs` maps the follower's to the lead's, and `sides` calls the two A or B."""
        self._lead, self._run, self._sides, self._framework = lead, follower, sides, framework
        self._theirs, self._ours = Layers(lead.network), Layers(follower.network)
        self._partners = dict(inputs)
        self._excused: set[Layer] = set()
        """The follower's layers on the way to one whose partner is known."""
        self._faults = 0
        self._drift = HALF_TOLERANCE * (
            lead.network.has_half_weights or follower.network.has_half_weights
        )

    def pairs(self) -> Iterator[Pair]:
        try:
            for layer in self._ours:
                pair = self._pair(layer)
                self._faults += bool(pair.finding)
                yield pair
            yield from self._outputs()
        except InvalidArgument:  # after a fault, the lead's shapes may not suit the follower
            if not self._faults:
                raise

    def _gap(self, run: Run, ours: str, theirs: str) -> Gap | None:
        grid = self._lead.network.grids.get(theirs) or run.network.grids.get(ours)
        return gap(run.real(ours), self._lead.real(theirs), grid)

    def _equal_to(
        self, run: Run, layer: Layer, candidates: list[Layer], error: float = 0
    ) -> Layer | None:
        for other in candidates:
            if (found := self._gap(run, layer.output, other.output)) and (
                found.is_rounding or found.error < error
            ):
                return other
        return None

    def _pair(self, layer: Layer) -> Pair:
        near = self._counterparts(layer)
        if other := self._equal_to(
            self._run, layer, near[:1] if self._lead.network.grids else near
        ):
            return self._joined(layer, other)
        alone = Pair(layer.kind, None, layer.output)
        if layer in self._excused or (not near and self._faults):
            return alone
        finding = self._cause(layer, near[0]) if near else None
        if near and finding in (None, ROUNDING):
            pair = self._joined(layer, near[0])
            is_lossy = finding and pair.gap and pair.gap.error > _LOSSY
            return pair._replace(finding=finding if is_lossy else None)
        if self._faults < _MOST_SEARCHED:
            if other := self._equal_to(self._run, layer, self._downstream_of_sources(layer)):
                return self._joined(layer, other)
            # Quantization is so coarse that a small fault would soon be lost in it.
            is_proven = finding and finding.cause != "unknown" and self._lead.network.grids
            if not is_proven and self._meet_again(layer):
                return alone
            is_vague = not finding or finding.cause in ("unknown", "weights", "structure")
            if is_vague and (pair_found := self._missing(layer, near)):
                return pair_found
        if not near:
            return alone._replace(finding=self._only_in(1, layer))
        return self._joined(layer, near[0], finding)

    def _cause(self, layer: Layer, other: Layer) -> Finding | None:
        forms = Form(other, self._lead), Form(layer, self._run)
        a, b = forms if self._sides == "AB" else forms[::-1]
        finding = cause_of(a, b, self._framework)
        nexts = [self._theirs.after(other.output), self._ours.after(layer.output)]
        joins = [[each for each in layers if each.kind == "join"] for layers in nexts]
        if finding and finding.cause == "activation" and bool(joins[0]) != bool(joins[1]):
            side = int(bool(joins[1]))
            if len(nexts[side]) == 1:  # the activation is there, but behind a residual
                return Finding(
                    "structure", f"only {self._sides[side]} adds a residual before the activation"
                )
        return finding

    def _joined(self, layer: Layer, other: Layer, finding: Finding | None = None) -> Pair:
        found = self._gap(self._run, layer.output, other.output)
        names = [self._blamed(other, self._lead, finding), self._blamed(layer, self._run, finding)]
        self._partners[layer.output] = other.output
        self._feed(self._run, layer.output, other.output, found)
        return Pair(other.kind, names[0], names[1], found, finding)

    def _blamed(self, layer: Layer, run: Run, finding: Finding | None) -> str:
        """The first of its tensors that the cause changes."""
        if not finding or finding.cause in ("activation", "quantization", "unknown"):
            return layer.output
        return (
            Form(layer, run).last_affine
            if finding.cause == "normalization"
            else layer.core.writes[0]
        )

    def _feed(self, run: Run, ours: str, theirs: str, found: Gap | None = None) -> None:
        own, found = np.asarray(self._run.stored(ours)), found or self._gap(self._run, ours, theirs)
        values = found.wanted if found else _nearest_layout(self._lead.real(theirs), own.shape)
        if values.ndim == own.ndim:
            run.put(ours, values, own.dtype)

    def _counterparts(self, layer: Layer) -> list[Layer]:
        """The lead's free layers that read what it reads, the most alike first."""
        sources, taken = (
            {self._partners.get(each) for each in layer.sources},
            set(self._partners.values()),
        )
        free = [
            each
            for each in self._theirs
            if each.output not in taken and sources.intersection(each.sources)
        ]

        def unlikeness(other: Layer) -> tuple[Any, ...]:
            found = self._gap(self._run, layer.output, other.output)
            is_equal = bool(found and found.is_rounding)
            return (
                not is_equal,
                set(other.sources) != sources,
                other.kind != layer.kind,
                self._weights_apart(layer, other),
                found.error if found else np.inf,
            )

        return sorted(free, key=unlikeness) if len(free) > 1 else free

    def _weights_apart(self, layer: Layer, other: Layer) -> float:
        """By a number for each channel that minds neither its scale nor the order of its weights."""
        filters = [Form(layer, self._run).stored_filter, Form(other, self._lead).stored_filter]
        if filters[0] is None or filters[1] is None or filters[0].shape[-1] != filters[1].shape[-1]:
            return np.inf
        columns = [each.reshape(-1, each.shape[-1]) for each in filters if each is not None]
        first, second = (
            abs(each.sum(0)) / (np.linalg.norm(each, axis=0) + 1e-30) for each in columns
        )
        return float(abs(first - second).mean())

    def _downstream_of_sources(self, layer: Layer) -> list[Layer]:
        """The lead's next layers, after those that it reads from."""
        partners = [self._partners[each] for each in self._roots(layer)]
        own = [self._theirs.by_output[each] for each in partners if each in self._theirs.by_output]
        return [*_downstream(self._theirs, partners), *own * (layer.kind == "elementwise")]

    def _roots(self, layer: Layer) -> list[str]:
        """The nearest tensors before it that have partners."""
        roots, waiting = [], list(layer.sources)
        for name in waiting:
            if name in self._partners:
                roots.append(name)
            elif name in self._ours.by_output:
                waiting += [
                    each for each in self._ours.by_output[name].sources if each not in waiting
                ]
        return roots

    def _meet_again(self, layer: Layer) -> bool:
        """Whether a layer soon after it agrees, so that the models are only cut differently."""
        ahead, others, path = self._run.copy(), self._downstream_of_sources(layer), [layer]
        for later in _downstream(
            self._ours, [layer.output], most_weighted=2 - (layer.kind in WEIGHTED)
        ):
            values = ahead.real(later.output).astype(np.float64)
            is_telling = np.ptp(values) > 0.01 * np.abs(values).max() and later.kind != "softmax"
            if is_telling and self._equal_to(ahead, later, others, self._drift):
                self._excused |= {each for each in path if _leads_to(self._ours, each, later)}
                return True
            path.append(later)
        return False

    def _missing(self, layer: Layer, near: list[Layer]) -> Pair | None:
        """Tries leaving out the layers that only one of the two may have."""
        if len(layer.sources) > 1 or not near or (source := layer.sources[0]) not in self._partners:
            return None
        for other in _downstream(self._theirs, [near[0].output], _MOST_MISSING):
            if other.kind == layer.kind and self._gives(layer, source, other):
                self._run = self._fed(layer, source, other.sources[0])
                pair = self._joined(layer, other)
                return pair._replace(
                    kind=near[0].kind,
                    lead=near[0].output,
                    gap=None,
                    finding=self._only_in(0, near[0]),
                )
        for later in _downstream(self._ours, [layer.output], _MOST_MISSING):
            if (
                later.kind == near[0].kind
                and len(later.sources) == 1
                and self._gives(later, later.sources[0], near[0])
            ):
                self._excused |= {each for each in self._ours if _leads_to(self._ours, each, later)}
                self._partners[later.sources[0]] = near[0].sources[0]
                self._run = self._fed(later, later.sources[0], near[0].sources[0])
                return Pair(layer.kind, near[0].output, layer.output, None, self._only_in(1, layer))
        return None

    def _fed(self, layer: Layer, ours: str, theirs: str) -> Run:
        """A run in which that layer has the lead's tensor for its input."""
        run = self._run.copy()
        self._feed(run, ours, theirs)
        run.forget(layer.output, ours)
        return run

    def _gives(self, layer: Layer, source: str, other: Layer) -> bool:
        with suppress(InvalidArgument):
            run = self._fed(layer, source, other.sources[0])
            found = self._gap(run, layer.output, other.output)
            return (
                bool(found and (found.is_rounding or (found.steps or np.inf) < 2))
                and np.ptp(found.wanted) > 0
            )  # type: ignore[union-attr]
        return False

    def _only_in(self, side: int, layer: Layer) -> Finding:
        inputs = (self._lead, self._run)[side].network.inputs
        prepares = layer.sources[0] in inputs and layer.kind not in (*WEIGHTED, "pool")
        what = f"only {self._sides[side]} has this {layer.kind} layer"
        return (
            Finding("input", f"{what}, which changes the input")
            if prepares
            else Finding("structure", what)
        )

    def _outputs(self) -> Iterator[Pair]:
        """Glue after the last layers may differ too, and the lead may go on."""
        ours = self._run.network.outputs
        for theirs in self._lead.network.outputs if not self._faults else ():
            if any(self._delivers(each, theirs) for each in ours):
                continue
            last = self._theirs.by_output.get(self._theirs.source_of(theirs))
            if last and last.output not in self._partners.values():
                yield Pair(last.kind, last.output, ours[0], None, self._only_in(0, last))
            else:
                words = "the last layers agree, but the outputs are then arranged differently"
                yield Pair(
                    "output",
                    theirs,
                    ours[0],
                    self._gap(self._run, ours[0], theirs),
                    Finding("structure", words),
                )

    def _delivers(self, ours: str, theirs: str) -> bool:
        return bool((found := self._gap(self._run, ours, theirs)) and found.is_rounding)


def _nearest_layout(values: Array, shape: tuple[int, ...]) -> Array:
    def distance(each: Array) -> int:
        return sum(abs(one - other) for one, other in zip(each.shape, shape, strict=False))

    return min(layouts(values), key=distance)


def _downstream(layers: Layers, names: list[str], most_weighted: int = 3) -> list[Layer]:
    """The nearest layers that depend on those tensors."""
    depths, found = dict.fromkeys(names, 0), []
    for layer in layers:
        known = [depths[each] for each in layer.sources if each in depths]
        if known and (depth := min(known) + (layer.kind in WEIGHTED)) <= most_weighted:
            depths[layer.output] = depth
            found.append(layer)
    return found[:_AHEAD]


def _leads_to(layers: Layers, layer: Layer, later: Layer) -> bool:
    return later in _downstream(layers, [layer.output], _MOST_MISSING)
