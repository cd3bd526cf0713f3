"""Walks the follower's layers, and judges each: the same, cut differently, changed, or extra."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np

from opserve_kernels.porting.advice import Finding
from opserve_kernels.porting.causes import ROUNDING, cause_of
from opserve_kernels.porting.forms import Form
from opserve_kernels.porting.layers import WEIGHTED, Layer
from opserve_kernels.porting.matching import HALF_TOLERANCE, Gap
from opserve_kernels.porting.partners import Partners
from opserve_kernels.porting.tracing import Run
from opserve_schema.errors import InvalidArgument

_MOST_MISSING = 12  # layers with weights
_MOST_SEARCHED = 3  # differences; after those, the models are hardly the same one
_BETWEEN = {"join": "a residual", "pool": "a pool", "reduce": "a pool"}
_HARDEST_SHAKE = 0.3  # of the largest value
_MOST_CLIPPED, _COARSEST = 0.3, 0.2


class Pair(NamedTuple):
    """Tensors' references. One is None where only the other model has the layer."""

    kind: str
    lead: str | None
    follower: str | None
    gap: Gap | None = None
    finding: Finding | None = None


class Walk(Partners):
    def __init__(
        self,
        lead: Run,
        follower: Run,
        inputs: dict[str, str],
        sides: str,
        framework: str,
        judges_ranges: bool,
    ) -> None:
        """`inputs` maps the follower's to the lead's, and `sides` calls the two A or B."""
        super().__init__(lead, follower, inputs)
        self._sides, self._framework, self._faults = sides, framework, 0
        self._judges_ranges = judges_ranges
        """Not on noise, which may lie far from what a model was calibrated for."""
        self._excused: set[Layer] = set()
        """Our layers on the way to one whose partner is known."""

    def pairs(self) -> Iterator[Pair]:
        try:
            for layer in self.ours:
                pair = self._pair(layer)
                self._faults += bool(pair.finding)
                yield pair
            yield from () if self._faults else self._outputs()
        except InvalidArgument:  # after a fault, the lead's shapes may not suit the follower
            if not self._faults:
                raise

    def _pair(self, layer: Layer) -> Pair:
        other, alone = (
            next(iter(self.counterparts(layer)), None),
            Pair(layer.kind, None, layer.output),
        )
        if other and self.agree(layer.output, other.output):
            return self._joined(layer, other)
        finding = self._cause(layer, other) if other and layer not in self._excused else None
        if other and layer not in self._excused and finding in (None, ROUNDING):
            return self._joined(layer, other)
        for candidate in self.candidates(layer):
            if self.agree(layer.output, candidate.output):
                return self._joined(layer, candidate)
        if layer in self._excused or (not other and self._faults):
            return alone
        if self._faults < _MOST_SEARCHED:
            # Quantization is so coarse that a small fault would soon be lost in it.
            stands = finding and finding.cause != "unknown" and self.lead.network.grids
            if not stands and self._meet_again(layer, other):
                return alone
            is_vague = finding and finding.cause in ("unknown", "weights", "structure")
            if other and is_vague and (pair := self._unshared(layer, other)):
                return pair
        return (
            self._joined(layer, other, finding)
            if other
            else alone._replace(finding=self._only_in(1, layer))
        )

    def _cause(self, layer: Layer, other: Layer) -> Finding | None:
        forms = Form(other, self.lead), Form(layer, self.follower)
        a, b = forms if self._sides == "AB" else forms[::-1]
        finding = cause_of(a, b, self._framework)
        nexts = self.theirs.after(other.output), self.ours.after(layer.output)
        # The rest of a tail may be there, but behind a layer that the other side lacks.
        for side in (0, 1) if finding and finding.cause in ("activation", "normalization") else ():
            kinds, others = (
                {_BETWEEN.get(each.kind) for each in nexts[at]} for at in (side, 1 - side)
            )
            if len(nexts[side]) == 1 and (lacking := kinds - others - {None}):
                words = f"only {self._sides[side]} has {lacking.pop()} before this layer's end"
                return Finding("structure", words)
        return finding

    def _joined(self, layer: Layer, other: Layer, finding: Finding | None = None) -> Pair:
        found = self.gap(layer.output, other.output)
        finding = finding or (_ill_fitting(found) if self._judges_ranges else None)
        names = _blamed(other, self.lead, finding), _blamed(layer, self.follower, finding)
        self.partners[layer.output] = other.output
        self.feed(layer.output, other.output, self.follower)
        return Pair(other.kind, *names, found, finding)

    def _meet_again(self, layer: Layer, other: Layer | None) -> bool:
        """Whether a layer soon after it agrees, so that the models are only cut differently.

        That proves something only if an error of the same size would have shown there.
        """
        ahead, others = self.follower.copy(), self.candidates(layer)
        found = self.gap(layer.output, other.output) if other else None
        shaken = self.shaken(layer, min(found.error if found else 1, _HARDEST_SHAKE))
        halves = self.lead.network.has_half_weights or ahead.network.has_half_weights
        for later, each in product(
            self.ours.downstream([layer.output], 2 - (layer.kind in WEIGHTED)), others
        ):
            agrees = partial(self.agree, later.output, each.output, error=HALF_TOLERANCE * halves)
            if agrees(ahead) and not agrees(shaken):
                self._excuse_before(later)
                return True
        return False

    def _excuse_before(self, later: Layer) -> None:
        waiting = list(later.sources)
        for name in waiting:
            earlier = self.ours.by_output.get(name)
            if earlier and name not in self.partners and earlier not in self._excused:
                self._excused.add(earlier)
                waiting += earlier.sources

    def _unshared(self, layer: Layer, other: Layer) -> Pair | None:
        """Tries leaving out layers that only one of the two may have."""
        for theirs in self.theirs.downstream([other.output], _MOST_MISSING):
            if trial := self._trial(layer, theirs):
                self.follower = trial
                self._joined(layer, theirs)
                return Pair(other.kind, other.output, layer.output, None, self._only_in(0, other))
        for ours in self.ours.downstream([layer.output], _MOST_MISSING):
            if trial := self._trial(ours, other):
                self._excuse_before(ours)
                self.follower, self.partners[ours.sources[0]] = trial, other.sources[0]
                return Pair(layer.kind, other.output, layer.output, None, self._only_in(1, layer))
        return None

    def _trial(self, layer: Layer, other: Layer) -> Run | None:
        """The run in which ours gets the input of theirs, if it then gives the same."""
        if layer.kind != other.kind or len(layer.sources) > 1:
            return None
        with suppress(InvalidArgument):
            found = self.gap(
                layer.output, other.output, run := self.with_input(layer, other.sources[0])
            )
            if found and (found.is_rounding or (found.steps or 2) < 2) and np.ptp(found.wanted):
                return run
        return None

    def _only_in(self, side: int, layer: Layer) -> Finding:
        words = f"only {self._sides[side]} has this {layer.kind} layer"
        is_first = layer.sources[0] in (self.lead, self.follower)[side].network.inputs
        if is_first and layer.kind not in (*WEIGHTED, "pool"):
            return Finding("input", f"{words}, which changes the input")
        return Finding("structure", words)

    def _outputs(self) -> Iterator[Pair]:
        """Glue after the last layers may differ too, and the lead may go on."""
        ours = self.follower.network.outputs
        for theirs in self.lead.network.outputs:
            last = self.theirs.by_output.get(self.theirs.source_of(theirs))
            if any(self.agree(each, theirs) for each in ours):
                continue
            if last and last.output not in self.partners.values():
                yield Pair(last.kind, last.output, ours[0], None, self._only_in(0, last))
            else:
                words = "the last layers agree, but the outputs are then arranged differently"
                yield Pair(
                    "output",
                    theirs,
                    ours[0],
                    self.gap(ours[0], theirs),
                    Finding("structure", words),
                )


def _ill_fitting(found: Gap | None) -> Finding | None:
    """Rounding is no fault, but a range that does not suit the values is."""
    advice = "; calibrate the model on inputs like this one"
    if found and (found.clipped or 0) > _MOST_CLIPPED:
        return Finding(
            "quantization", f"{found.clipped:.0%} of the values are out of range{advice}"
        )
    if found and found.is_rounding and found.error > _COARSEST and found.wanted.size > 1000:
        return Finding("quantization", f"the values span only a few steps{advice}")
    return None


def _blamed(layer: Layer, run: Run, finding: Finding | None) -> str:
    """The first of its tensors that the cause changes."""
    if not finding or finding.cause in ("activation", "quantization", "unknown"):
        return layer.output
    return (
        Form(layer, run).last_affine if finding.cause == "normalization" else layer.core.writes[0]
    )
