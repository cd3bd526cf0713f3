"""Puts the schema into the client's packages. It lies beside us in git, and inside an sdist."""

import runpy
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

_HERE = Path(__file__).parent
_PLACES = (_HERE / "opserve_schema", _HERE.parent / "schema" / "opserve_schema")
_SCHEMA = next(place for place in _PLACES if place.is_dir())


def version() -> str:
    return str(runpy.run_path(str(_SCHEMA / "__init__.py"))["__version__"])


class IncludeSchema(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        build_data["force_include"][str(_SCHEMA)] = "opserve_schema"
