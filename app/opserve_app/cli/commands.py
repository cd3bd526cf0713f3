"""The `opserve` command. Each command imports what it needs, so that the others start at once."""

import ast
import dataclasses
import gc
import json
import os
import re
import signal
import sys
import warnings
from typing import Annotated, Any, Literal

import typer

from opserve_app.cli import records
from opserve_app.cli.escapes import printable
from opserve_app.cli.options import AsJson
from opserve_app.cli.run import run

app = typer.Typer(
    help="TensorFlow's and Paddle's core ops, without the frameworks.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Numbers = Annotated[str | None, typer.Option(help="A number, or a list such as 2,1.")]


def _print_version(asked: bool) -> None:
    if asked:
        from opserve_schema import __version__

        print(f"opserve {__version__}")
        raise typer.Exit


@app.callback()
def options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


@app.command(
    context_settings={"allow_extra_args": True, "ignore_unknown_options": True},
    add_help_option=False,
)
def serve(context: typer.Context) -> None:
    """Start the service. `opserve serve --help` lists its settings."""
    gc.disable()  # until the kernels are warm: collecting during imports only slows the start
    from opserve_app.settings import read_settings

    settings = read_settings(context.args)
    from opserve_app import main

    main.serve(settings)


for command in (run, records.inspect, records.head, records.convert, records.verify, records.index):
    app.command()(command)


@app.command()
def explain(
    input_shape: Annotated[str, typer.Argument(help="Such as 1,224,224,3 or 1x224x224x3.")],
    filter_shape: Annotated[str, typer.Argument(help="Such as 7,7,3,64.")],
    bias_shape: Numbers = None,
    strides: Numbers = None,
    dilations: Numbers = None,
    groups: int = 1,
    padding: Annotated[str | None, typer.Option(help="SAME, VALID or EXPLICIT.")] = None,
    explicit_paddings: Numbers = None,
    paddings: Annotated[str | None, typer.Option(help="A number, a list, or JSON pairs.")] = None,
    data_format: Annotated[str | None, typer.Option(help="Such as NHWC or NCHW.")] = None,
    filter_format: Annotated[str | None, typer.Option(help="Such as HWIO or OIHW.")] = None,
    activation: Literal["relu", "relu6"] | None = None,
    code: Annotated[
        Literal["tensorflow", "pytorch", "paddle", "onnx"] | None,
        typer.Option(help="Print the same convolution in this framework."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show a convolution's output shape, pads, cost and porting traps."""
    from opserve_schema.model import read
    from opserve_schema.porting import explain as explaining

    lists = {"input_shape": input_shape, "filter_shape": filter_shape, "bias_shape": bias_shape}
    lists |= {"explicit_paddings": explicit_paddings}
    spelt = {"strides": strides, "dilations": dilations, "paddings": paddings}
    fields = {
        name: _numbers(name, text, name in lists) for name, text in (lists | spelt).items() if text
    }
    fields |= {"groups": groups, "padding": padding, "activation": activation}
    fields |= {"data_format": data_format, "filter_format": filter_format}
    explanation = explaining.explain(read(explaining.ExplainConv, fields))
    if as_json:
        print(json.dumps(dataclasses.asdict(explanation)))
    elif code:
        print(explanation.equivalents[code], end="")
    else:
        print(explanation)


def _numbers(name: str, text: str, always_list: bool) -> Any:
    """Reads 1,2 and 1x2, and lists and tuples pasted from Python."""
    from opserve_schema.errors import InvalidArgument

    listed = re.sub(r"(?<=\d)\s*[x×\s]\s*(?=\d)", ",", text)
    try:
        value = ast.literal_eval(listed.strip())
    except (SyntaxError, ValueError, TypeError):
        raise InvalidArgument(f"{text!r} is not a list of integers, such as 1,2", name) from None
    return [value] if always_list and isinstance(value, int) else value


def main() -> None:
    """Exit codes: 1 for a file that is missing or damaged, and 2 for a wrong argument."""
    from opserve_schema.errors import InvalidArgument, OpserveError

    # As an exit, so that unfinished output is removed.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    warnings.showwarning = lambda message, *_, **__: _say(f"warning: {message}")
    try:
        try:
            app()
        finally:
            sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes at exit
        sys.exit(1)
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        _fail(place + (error.strerror or str(error)), 1)
    except OpserveError as error:
        _fail(str(error), 2 if isinstance(error, InvalidArgument) else 1)


def _say(message: str) -> None:
    print("opserve:", "\n".join(map(printable, message.split("\n"))), file=sys.stderr)


def _fail(message: str, code: int) -> None:
    _say(message)
    sys.exit(code)
