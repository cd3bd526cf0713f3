"""Lists what programs can depend on, a fact a line. `python -m tests.surface` records new ones."""

import dataclasses
import inspect
from pathlib import Path

import typer

import opserve
import opserve_kernels
from opserve_app.cli.commands import app
from opserve_app.settings import Settings
from tests.servers import Server

SNAPSHOT = Path(__file__).with_name("surface.txt")
_PLAIN = (type(None), bool, int, float, str, tuple)


def signature(name, function):
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # a built-in constructor
        return
    given = [each for each in parameters if each.name != "self"]
    required = []
    for place, each in enumerate(given):
        default = each.default
        default = default.default if isinstance(default, dataclasses.Field) else default
        position = f"{place}: " if each.kind == each.POSITIONAL_OR_KEYWORD else ""
        shown = f"={default!r}" if isinstance(default, _PLAIN) else ""
        yield f"{name}({position}{each.name}{shown})"
        if default in (each.empty, dataclasses.MISSING) and each.kind != each.VAR_KEYWORD:
            required.append(each.name)
    yield f"{name} requires {', '.join(required) or 'nothing'}"


def python_names(package):
    for name, value in vars(package).items():
        if (name.startswith("_") and name != "__version__") or inspect.ismodule(value):
            continue
        yield (path := f"{package.__name__}.{name}")
        if callable(value) and name not in ("PreparedConv", "Model"):  # only functions make these
            yield from signature(path, value)
        if not inspect.isclass(value):
            continue
        yield from (f"{path} is a {base.__name__}" for base in value.__mro__[1:-1]
                    if issubclass(base, Exception))  # fmt: skip
        for member, method in inspect.getmembers(value, inspect.isfunction):
            if member == "__call__" or not (member.startswith("_") or member == "derived"):
                yield from signature(f"{path}.{member}", method)


def commands():
    for name, command in typer.main.get_command(app).commands.items():
        yield f"opserve {name}"
        yield from (f"opserve {name} {flag}" for each in command.params for flag in each.opts)
    yield from (f"opserve serve --{name.replace('_', '-')}" for name in Settings.model_fields)


def routes(server):
    document = server.http.get("/openapi.json").json()

    def fields(content):
        reference = content.get("application/json", {}).get("schema", {}).get("$ref", "")
        return document["components"]["schemas"].get(reference.rpartition("/")[2], {})

    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            route = f"{method.upper()} {path}"
            yield f"{route} is {operation['operationId']}"
            yield from (f"{route} ?{each['name']}" for each in operation["parameters"])
            body = fields(operation.get("requestBody", {}).get("content", {}))
            yield from (f"{route} takes {name}" for name in body.get("properties", ()))
            if body:
                yield f"{route} requires {', '.join(sorted(body.get('required', ())))}"
            reply = fields(operation["responses"]["200"]["content"])
            yield from (f"{route} gives {name}" for name in reply.get("properties", ()))
    yield from (f"model {each['name']}" for each in server.http.post("/v2/repository/index").json())


def current(server):
    return {*python_names(opserve), *python_names(opserve_kernels), *commands(), *routes(server)}


def recorded():
    return set(SNAPSHOT.read_text().splitlines())


if __name__ == "__main__":
    with Server() as running:
        lines = sorted(recorded() | current(running))
    SNAPSHOT.write_text("".join(f"{line}\n" for line in lines))
