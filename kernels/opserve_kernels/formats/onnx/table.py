"""The table of ONNX ops. formats/signatures.py says how a translation is declared."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])


class Translation(NamedTuple):
    function: Callable[..., Any]
    outputs: float
    """The most that it gives."""
    since: int
    """The oldest opset in which the op meant the same."""


TRANSLATIONS: dict[str, Translation] = {}


def translates(*names: str, outputs: float = 1, since: int = 7) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        TRANSLATIONS.update(dict.fromkeys(names, Translation(function, outputs, since)))
        return function

    return register
