"""A route for each op in the kernel table, and one for pipelines."""

from typing import Any

from pydantic import create_model
from starlette.requests import Request
from starlette.responses import Response

from opserve_app.http.openapi import Route
from opserve_app.http.replies import TensorQuery, respond, style_of, work_on
from opserve_app.pipeline import run_pipeline
from opserve_app.sources import RequestSources
from opserve_kernels.calls import KERNELS, run
from opserve_schema.graph import Pipeline
from opserve_schema.ops.examples import EncodeExamples
from opserve_schema.ops.op import Op, result_type
from opserve_schema.tensors import wire
from opserve_schema.tensors.json_reader import parse_json
from opserve_schema.tensors.long_lists import parse_with_tensors


def routes() -> list[Route]:
    return [_route(model) for model in (*KERNELS, Pipeline)]


def _route(model: type[Op[Any]]) -> Route:
    # The keys of examples are the caller's own, so no name marks a tensor there.
    parse = parse_json if model is EncodeExamples else parse_with_tensors

    async def handle(request: Request) -> Response:
        style = style_of(request)

        def work(fields: Any, sources: RequestSources) -> wire.Body:
            op = sources.read_op(model, fields)
            result = run_pipeline(op, sources) if isinstance(op, Pipeline) else run(op)
            return wire.Writer(style).body(op.reply(result, style))

        return respond(await work_on(request, work, parse=parse))

    handle.__doc__ = model.__doc__
    reply = result_type(model)
    if model.reply_key:
        fields: dict[str, Any] = {model.reply_key: reply}
        reply = create_model(f"{model.__name__}Reply", **fields)
    return Route(
        "POST", model.path, model.name, handle, reply, body=model, example=model.example,
        query=TensorQuery, other_replies=(wire.BINARY,),
    )  # fmt: skip
