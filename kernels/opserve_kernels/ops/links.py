"""The functions that a chain's link can be, and the runs of links that one of them can replace."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from opserve_schema.ops.functions import FUNCTIONS, Function
from opserve_schema.ops.operands import FLOATS

SO_FAR = -1
"""In a link, the result of the link before it."""
MOST_ARGUMENTS = 3


class Link(NamedTuple):
    function: str
    arguments: tuple[int, ...]
    """Places among the step's inputs."""


# A *spelling* is a run of functions, each with its other argument if it has one. That is a number,
# the run's own start, or any tensor.
_START, _ANY = "start", "any"
_Spelling = Sequence[tuple[Any, ...]]
_HARD_SWISH: _Spelling = [("add", 3), ("relu6",), ("mul", _START), ("div", 6)]
_SCALE_AND_SHIFT: _Spelling = [("mul", _ANY), ("add", _ANY)]
_ONE_PLUS_ERF: _Spelling = [("div", math.sqrt(2)), ("erf",), ("add", 1)]
SPELLINGS: dict[str, _Spelling] = {
    "spelled_silu": [("sigmoid",), ("mul", _START)],
    "spelled_gelu": [*_ONE_PLUS_ERF, ("mul", _START), ("mul", 0.5)],
    "spelled_gelu_halved_first": [*_ONE_PLUS_ERF, ("mul", 0.5), ("mul", _START)],
    "spelled_hard_swish_scaled": [*_HARD_SWISH, *_SCALE_AND_SHIFT],
    "spelled_hard_swish": _HARD_SWISH,
    "scale_and_shift": _SCALE_AND_SHIFT,
}
"""What exporters write for one function, longest first. As one link, it stays in registers."""
_COMMUTATIVE = {"add", "mul"}


def _spelled_out(spelling: _Spelling) -> Function:
    """It does the same operations in the same order, and so gives the very bits."""

    def formula(m: Any, start: Any, second: Any, third: Any) -> Any:
        value, tensors = start, [second, third]
        for function, *others in spelling:
            others = [tensors.pop(0) if o == _ANY else start if o == _START else o for o in others]
            value = FUNCTIONS[function].formula(m, value, *others)
        return value

    return Function(FLOATS, formula)


def _round_away(m: Any, x: Any) -> Any:
    """Ties go away from zero, as in TFLite."""
    return m.where(m.equal(m.abs(x - m.rint(x)), 0.5), x + 0.5 * m.sign(x), m.rint(x))


LINKS = {
    **FUNCTIONS,
    **{name: _spelled_out(spelling) for name, spelling in SPELLINGS.items()},
    "round_away": Function(FLOATS, _round_away),
    # `where` is the sum of these two. Adding -0.0 changes no number.
    "if_set": Function(FLOATS, lambda m, x, flag: m.where(flag > 0, x, -0.0)),
    "if_clear": Function(FLOATS, lambda m, x, flag: m.where(flag > 0, -0.0, x)),
}


class Arguments(NamedTuple):
    """What is known of a chain's inputs, by their places."""

    are_same: Callable[[int, int], bool]
    is_number: Callable[[int, float], bool]


def shortened(links: Sequence[Link], known: Arguments) -> tuple[Link, ...]:
    """The same chain, with one link for each spelling in it."""
    done: list[Link] = []
    while links:
        matches = (
            (Link(name, arguments), len(spelling))
            for name, spelling in SPELLINGS.items()
            for start in links[0].arguments
            if (arguments := _match(spelling, links, start, known))
        )
        link, length = next(matches, (links[0], 1))
        done.append(link)
        links = links[length:]
    return tuple(done)


def _match(
    spelling: _Spelling, links: Sequence[Link], start: int, known: Arguments
) -> tuple[int, ...] | None:
    """The arguments of the one link, if `links` begin with that spelling, applied to `start`."""
    if [link.function for link in links[: len(spelling)]] != [each[0] for each in spelling]:
        return None
    arguments, value = [start], start
    for (function, *wanted), link in zip(spelling, links, strict=False):
        swaps = function in _COMMUTATIVE and link.arguments[0] != value
        first, *others = link.arguments[::-1] if swaps else link.arguments
        if first != value or SO_FAR in others:
            return None
        for kind, other in zip(wanted, others, strict=True):
            if kind == _ANY:
                arguments.append(other)
            elif kind == _START:
                if start == SO_FAR or not known.are_same(start, other):
                    return None
            elif not known.is_number(other, kind):
                return None
        value = SO_FAR
    return tuple(arguments)
