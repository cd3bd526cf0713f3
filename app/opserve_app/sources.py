"""Where a request's tensors come from on the server: its body, the cache and earlier steps."""

from collections.abc import Iterator
from typing import Any, TypeVar

from opserve_app.cache import Lease
from opserve_schema.errors import InvalidArgument, NotCached, brief, join_path, within
from opserve_schema.model import read
from opserve_schema.ops.op import Op
from opserve_schema.tensors.dtypes import Array, DType, Shape
from opserve_schema.tensors.tensor import Cached, Sources, read_tensor
from opserve_schema.tensors.wire import Decoded

Model = TypeVar("Model", bound=Op[Any])


def tensor_objects(op: type[Op[Any]], fields: dict[str, Any]) -> Iterator[tuple[Any, Any, str]]:
    """The tensors of an op that are JSON objects, each as a container, a key in it and a path."""
    for name in (*op.tensors, *op.other_tensors):
        value = fields.get(name)
        if isinstance(value, dict):
            yield fields, name, name
        elif name == "inputs" and isinstance(value, list):
            objects = (index for index, entry in enumerate(value) if isinstance(entry, dict))
            yield from ((value, index, join_path(name, index)) for index in objects)


class RequestSources(Sources):
    def __init__(self, decoded: Decoded, lease: Lease) -> None:
        super().__init__(decoded.tail, decoded.infinities_are_overflow)
        self._lease = lease
        self._missing: list[str] = []
        self.results: dict[str, Array] | None = None
        """In a pipeline, the results that later steps need."""

    def remember(self, sha256: str, array: Array) -> Array | Cached:
        return self._lease.remember(sha256, array)

    def recall(self, sha256: str, dtype: DType, shape: Shape) -> Cached:
        return self._lease.recall(sha256, dtype, shape)

    def earlier_result(self, reference: object) -> Array:
        if self.results is None:
            return super().earlier_result(reference)
        if not isinstance(reference, str) or reference not in self.results:
            raise InvalidArgument(f"cannot take {brief(reference)} from an earlier step")
        return self.results[reference]

    def load_cached(self, op: type[Op[Any]], fields: dict[str, Any]) -> None:
        """Replaces each tensor that has a digest by its array, and notes those that are missing."""
        for container, key, path in tensor_objects(op, fields):
            if "sha256" in container[key]:
                try:
                    with within(path):
                        container[key] = read_tensor(container[key], self)
                except NotCached as miss:
                    self._missing += miss.missing

    def check_nothing_missing(self) -> None:
        if missing := list(dict.fromkeys(self._missing)):
            raise NotCached(
                f"the cache lacks {len(missing)} of the tensors; send them with their data",
                missing=missing,
            )

    def read_op(self, op: type[Model], fields: Any) -> Model:
        if isinstance(fields, dict):
            self.load_cached(op, fields)
            self.check_nothing_missing()
        built = read(op, fields, self)
        self.check_ranges()
        return built
