"""A route for each op in the table, and one for pipelines."""

from typing import Any

from pydantic import create_model
from starlette.requests import Request
from starlette.responses import Response

from opserve_app.http.openapi import Route
from opserve_app.http.replies import TensorQuery, respond, style_of, work_on
from opserve_app.sources import RequestSources
from opserve_app.tasks import Task
from opserve_schema.graph import Pipeline
from opserve_schema.ops.op import Op, result_type, tensor_keys
from opserve_schema.ops.table import OPS, STEP_OPS
from opserve_schema.tensors import wire


def routes() -> list[Route]:
    single = [_route(op, tensor_keys(op)) for op in OPS.values()]
    return [*single, _route(Pipeline, tensor_keys(*STEP_OPS.values()))]


def _route(model: type[Op[Any]], keys: frozenset[str]) -> Route:
    async def handle(request: Request) -> Response:
        style = style_of(request)

        def task_for(fields: Any, sources: RequestSources) -> Task[wire.Body]:
            def reply(result: Any) -> wire.Body:
                return wire.Writer(style).body(model.reply(result, style))

            return Task(model, fields, sources, reply)

        return respond(await work_on(request, task_for, keys))

    handle.__doc__ = model.__doc__
    reply = result_type(model)
    if model.reply_key:
        fields: dict[str, Any] = {model.reply_key: reply}
        reply = create_model(f"{model.__name__}Reply", **fields)
    return Route(
        "POST", model.path, model.name, handle, reply, body=model, example=model.example,
        query=TensorQuery, other_replies=(wire.BINARY,),
    )  # fmt: skip
