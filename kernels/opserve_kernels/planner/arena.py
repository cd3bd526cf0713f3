"""Offsets in one buffer, so that tensors which are never alive together share their bytes."""

from collections.abc import Mapping
from typing import NamedTuple

from opserve_schema.tensors.dtypes import ALIGNMENT
from opserve_schema.tensors.tensor import Operand


class Lifetime(NamedTuple):
    """The first and the last step that touch a tensor."""

    first: int
    last: int


def fits(operand: Operand) -> bool:
    """Strings are Python objects, which need an array of their own."""
    return not operand.dtype.hasobject


def aligned(size: int) -> int:
    return size + -size % ALIGNMENT


def place(lifetimes: Mapping[Operand, Lifetime]) -> tuple[dict[Operand, int], int]:
    """Each tensor's offset, and the size of the whole. Each takes the first gap that holds it."""
    offsets: dict[Operand, int] = {}
    alive: list[tuple[int, int, int]] = []  # start, end and last step, in order of their starts
    total = 0
    now = -1
    for operand, lifetime in sorted(lifetimes.items(), key=lambda e: (e[1].first, -e[0].nbytes)):
        if now != lifetime.first:
            now = lifetime.first
            alive = [(start, end, last) for start, end, last in alive if last >= now]
            index = offset = 0
        size = aligned(operand.nbytes)
        # A step's smaller tensors search on from its larger ones, so a wide split stays linear.
        while index < len(alive) and alive[index][0] - offset < size:
            offset, index = alive[index][1], index + 1
        alive.insert(index, (offset, offset + size, lifetime.last))
        offsets[operand] = offset
        offset, index = offset + size, index + 1
        total = max(total, offset)
    return offsets, total
