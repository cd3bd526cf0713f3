"""The service and the `opserve` command."""
