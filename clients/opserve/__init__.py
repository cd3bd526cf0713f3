"""The client of an opserve service: NumPy in and out, binary on the wire."""

from opserve.client import AsyncClient as AsyncClient
from opserve.client import Client as Client
from opserve.serving import ServedModel as ServedModel
from opserve_schema import __version__ as __version__
from opserve_schema.public import *  # noqa: F403
