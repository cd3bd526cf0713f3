"""Finds the reader for a model file, and the other models that it runs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from opserve_kernels.formats.definition import Definition
from opserve_kernels.formats.onnx.read import read_onnx
from opserve_kernels.formats.pipeline import read_pipeline
from opserve_kernels.formats.tflite.read import read_tflite
from opserve_schema.errors import InvalidArgument, OpserveError, brief, did_you_mean

READERS: dict[str, Callable[[Path, Callable[[str], Definition]], Definition]] = {
    ".json": read_pipeline,
    ".onnx": lambda path, _: read_onnx(path),
    ".tflite": lambda path, _: read_tflite(path),
}


@contextmanager
def naming(path: Path) -> Iterator[None]:
    try:
        yield
    except OpserveError as error:
        error.reason += f" (in {path.name})"
        raise


def read_model(path: Path, callers: tuple[Path, ...] = ()) -> Definition:
    def read_neighbour(name: str) -> Definition:
        files = sorted(path.parent.iterdir())
        models = {file.stem: file for file in files if file.suffix.lower() in READERS}
        if name not in models:
            raise InvalidArgument(
                f"the folder has no model {brief(name)}{did_you_mean(name, models)}"
            )
        if models[name] in (*callers, path):
            raise InvalidArgument(f"{brief(name)} would run itself")
        return read_model(models[name], (*callers, path))

    if not (reader := READERS.get(path.suffix.lower())):
        raise InvalidArgument(f"{brief(path.name)} must end in one of {', '.join(READERS)}", "path")
    with naming(path):
        return reader(path, read_neighbour)
