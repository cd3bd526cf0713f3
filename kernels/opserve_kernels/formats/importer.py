"""What the readers of ONNX and TFLite share: names for tensors, and a list of what is lacking."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from opserve_kernels.formats.definition import Definition
from opserve_schema.errors import DataLoss, InvalidArgument, brief
from opserve_schema.graph import Node, Origin
from opserve_schema.saved import Boundary
from opserve_schema.tensors.tensor import Cached

WEIGHTS = "#weights"
_PLACES_SHOWN = 3


class Unsupported(Exception):
    """Its argument names what is missing."""


def read_file(path: Path) -> bytes:
    if (data := path.read_bytes()).startswith(b"version https://git-lfs"):
        raise DataLoss("the file is a git-lfs pointer, and not the model; run `git lfs pull`")
    return data


def as_text(name: str | bytes) -> str:
    """A name need not be UTF-8."""
    return name if isinstance(name, str) else name.decode(errors="backslashreplace")


class Importer:
    def __init__(self) -> None:
        self._weights: dict[str, Cached] = {}
        self._references: dict[str, str] = {}
        self._lacking: dict[str, list[str]] = defaultdict(list)  # what, and where
        self._definition = Definition({}, [], {}, Counter(), [], self._references)

    @contextmanager
    def _noting(self, place: str) -> Iterator[None]:
        try:
            yield
        except Unsupported as missing:
            self._lacking[missing.args[0]].append(place)

    def _define(self, name: str, reference: str) -> None:
        if name in self._references:
            raise DataLoss(f"the tensor {brief(name)} is defined twice")
        self._references[name] = reference

    def _reference(self, name: str) -> str:
        if name not in self._references:
            raise DataLoss(f"the tensor {brief(name)} is used, but nothing gives it")
        return self._references[name]

    def _finished(self) -> Definition:
        definition = self._definition
        if self._weights:
            fields = {"inputs": list(self._weights.values()), "types": dict.fromkeys(self._weights)}
            definition.nodes.insert(0, Node(Origin(WEIGHTS, "initializer"), Boundary, fields))
        for what, places in self._lacking.items():
            more = f" and {len(places) - _PLACES_SHOWN} more" * (len(places) > _PLACES_SHOWN)
            where = ", ".join(places[:_PLACES_SHOWN]) + more
            definition.unsupported.append(InvalidArgument(f"{what} is not supported, at {where}"))
        return definition
