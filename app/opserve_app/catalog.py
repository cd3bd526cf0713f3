"""The models of a folder: found at the start, loaded before the server is ready, then fixed."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from opserve_kernels.formats.files import READERS
from opserve_kernels.graphs.model import Model, load_model
from opserve_schema.errors import (
    InvalidArgument,
    Malformed,
    NotFound,
    OpserveError,
    Unavailable,
    brief,
    did_you_mean,
)
from opserve_schema.saved import MARKER
from opserve_schema.tensors.json_reader import parse_json

_log = logging.getLogger("uvicorn.error")


@dataclass
class Served:
    """One version of a model."""

    name: str
    version: str
    path: Path
    loaded: Model | None = None

    @property
    def model(self) -> Model:
        if not self.loaded:
            raise Unavailable(f"the model {brief(self.name)} is not loaded yet")
        return self.loaded


class Catalog:
    def __init__(self, folder: Path | None) -> None:
        self.versions: dict[str, dict[str, Served]] = {}
        """By name, and then in rising order."""
        self._skipped: list[Path] = []
        for entry in sorted(folder.iterdir()) if folder else ():
            if entry.name.startswith("."):  # such as Kubernetes' ..data, which holds them again
                continue
            if not (found := sorted(_models_in(entry), key=lambda served: int(served.version))):
                self._skipped.append(entry)
            for served in found:
                self._add(served)

    def _add(self, served: Served) -> None:
        if not served.name.isprintable() or ":" in served.name:
            raise InvalidArgument(f"rename {served.name!a}, as no route can hold it", "--models")
        versions = self.versions.setdefault(served.name, {})
        for other in versions.values():
            is_beside = other.path.parent.parent == served.path.parent.parent
            if other.version == served.version or not is_beside:
                reason = f"{other.path} and {served.path} are both {brief(served.name)}"
                raise InvalidArgument(reason, "--models")
        versions[served.version] = served

    def __iter__(self) -> Iterator[Served]:
        return (served for versions in self.versions.values() for served in versions.values())

    def load(self) -> bool:
        """Tries every model, so that one start logs all that is wrong."""
        for path in self._skipped:
            _log.info("Not a model: %r", str(path))
        for served in self:
            try:
                served.loaded = load_model(served.path)
                _log.info("Loaded %r, version %s.", served.name, served.version)
            except (OpserveError, OSError) as error:
                _log.error("%r did not load: %s", str(served.path), error)
        return all(served.loaded for served in self)

    def find(self, name: str, version: str | None = None) -> Served:
        """The highest version, unless one is named."""
        if not (versions := self.versions.get(name)):
            others = f"; there are {brief(list(self.versions))}"
            hint = others if self.versions else "; this server has none (OPSERVE_MODELS)"
            hint = did_you_mean(name, self.versions) or hint
            raise NotFound(f"there is no model {brief(name)}{hint}")
        if version is None:
            return next(reversed(versions.values()))
        if version not in versions:
            raise NotFound(f"{name} has no version {brief(version)}, but {brief(list(versions))}")
        return versions[version]


def _models_in(entry: Path) -> Iterator[Served]:
    """NAME.onnx is version 1. Triton's NAME/<version>/model.onnx says its own."""
    if not entry.is_dir() and _is_model(entry):
        yield Served(entry.stem, "1", entry)
    for file in entry.glob("*/model.*"):
        if file.parent.name.isdecimal() and file.stem == "model" and _is_model(file):
            yield Served(entry.name, str(int(file.parent.name)), file)


def _is_model(file: Path) -> bool:
    """Sound JSON of another kind, such as labels, is none. A damaged file must fail to load."""
    if (suffix := file.suffix.lower()) != ".json":
        return suffix in READERS
    if f'"{MARKER}"'.encode() in (text := file.read_bytes()):
        return True
    try:
        document = parse_json(text)
    except Malformed:
        return True
    return isinstance(document, dict) and document.keys() >= {"steps", "outputs"}
