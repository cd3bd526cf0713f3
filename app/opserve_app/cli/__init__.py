"""The `opserve` command."""

from opserve_app.cli.commands import main as main
