"""The `opserve` command. Each command imports what it needs, so that the others start at once."""

import ast
import dataclasses
import gc
import json
import os
import re
import signal
import sys
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from opserve_app.cli.escapes import printable
from opserve_app.cli.run import STANDARD_OUTPUT, run

app = typer.Typer(
    help="TensorFlow's and Paddle's core ops, without the frameworks.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Files = Annotated[list[str], typer.Argument(help="TFRecord files or globs: plain or compressed.")]
Salvage = Annotated[bool, typer.Option("--salvage", help="Keep the records before any damage.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, as the HTTP route gives it.")]
Features = Annotated[str | None, typer.Option(help="The keys to keep, separated by commas.")]
Offset = Annotated[int, typer.Option(min=0, help="Records to skip.")]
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


app.command()(run)


@app.command()
def inspect(
    files: Annotated[list[str], typer.Argument(help="A model, or TFRecord files or globs.")],
    as_json: AsJson = False,
    salvage: Salvage = False,
) -> None:
    """Show what is in a model, or in TFRecord files with a spec that parses them."""
    from opserve_app.cli import models, terminal
    from opserve_kernels import inspect_tfrecord
    from opserve_kernels.records.tfrecord.read import find_files
    from opserve_kernels.scoring.outline import is_model, outline
    from opserve_schema.errors import InvalidArgument

    paths = find_files(files)
    if model := next(filter(is_model, paths), None):
        if len(paths) > 1:
            raise InvalidArgument(f"{model} is named like a model, which is inspected alone")
        (terminal.print_json if as_json else models.print_outline)(outline(model))
        return
    with terminal.progress_over(files) as progress:
        report = inspect_tfrecord(files, salvage=salvage, progress=progress)
    if as_json:
        terminal.print_json(report)
    else:
        terminal.print_report(report)


@app.command()
def head(
    files: Files,
    records: Annotated[int, typer.Option("--records", "-n", min=0, help="How many.")] = 5,
    features: Features = None,
    offset: Offset = 0,
    raw: Annotated[bool, typer.Option("--raw", help="Print any payload, as base64.")] = False,
    salvage: Salvage = False,
) -> None:
    """Print the first records, one line of JSON each."""
    from opserve_app.cli import terminal
    from opserve_kernels.records.tfrecord.convert import Converter
    from opserve_schema.records.tfrecord import ConvertOptions

    asked = ConvertOptions("records" if raw else "jsonl", _keys(features), offset, records, salvage)
    terminal.warn_of_damage(Converter(files, asked, checks_all=False).write(sys.stdout.buffer))


@app.command()
def convert(
    files: Files,
    output: Annotated[
        Path, typer.Option("--output", "-o", help="A file, or - for standard output.")
    ],
    format: Annotated[
        Literal["jsonl", "arrow", "parquet", "records"] | None,
        typer.Option(help="By default, the output's suffix decides."),
    ] = None,
    features: Features = None,
    offset: Offset = 0,
    limit: Annotated[int | None, typer.Option(min=0, help="The most records to write.")] = None,
    salvage: Salvage = False,
) -> None:
    """Write TFRecord files as one Parquet, Arrow or JSONL file."""
    from opserve_app.cli import terminal
    from opserve_kernels.records.tfrecord.convert import Converter, convert_tfrecord
    from opserve_schema.records.tfrecord import ConvertOptions

    asked = ConvertOptions(format or "jsonl", _keys(features), offset, limit, salvage)
    if output in STANDARD_OUTPUT:
        done = Converter(files, asked).write(sys.stdout.buffer)
    else:
        with terminal.progress_over(files) as progress:
            given: dict[str, Any] = vars(asked) | {"format": format}
            done = convert_tfrecord(files, output, **given, progress=progress)
        print(f"Wrote {done.records:,} records to {output}", file=sys.stderr)
    terminal.warn_of_damage(done)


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


def _keys(features: str | None) -> list[str] | None:
    return features.split(",") if features else None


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


def _fail(message: str, code: int) -> None:
    print("opserve:", "\n".join(map(printable, message.split("\n"))), file=sys.stderr)
    sys.exit(code)
