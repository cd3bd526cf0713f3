"""What every reader of model files gives."""

from typing import NamedTuple

from opserve_schema.graph import Node
from opserve_schema.saved import TensorType


class Definition(NamedTuple):
    inputs: dict[str, TensorType]
    nodes: list[Node]
    """With every tensor read, and every weight `Cached`."""
    outputs: dict[str, str]
    """References, by name."""
