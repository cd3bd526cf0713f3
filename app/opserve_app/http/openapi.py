"""Mounts routes that read their own bodies, and still documents them with their models."""

import dataclasses
from collections.abc import Awaitable, Callable
from typing import Any

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic import TypeAdapter
from starlette.convertors import StringConvertor, register_url_convertor
from starlette.requests import Request
from starlette.responses import Response

from opserve_app.http import form
from opserve_app.http.gateway import OPEN_PATHS
from opserve_schema import __version__
from opserve_schema.ops.op import Op, roles_of
from opserve_schema.tensors import forms, wire

Handler = Callable[[Request], Awaitable[Response]]
FILE = {"type": "string", "format": "binary"}

_TAGS = {
    "/v1/examples": "tf.Example",
    "/v1/tfrecord": "TFRecord files",
    "/v1/models": "Models",
    "/v1/info": "Operations",
    "/v1": "Tensors",
    "/v2": "Open Inference Protocol",
    "/": "Operations",
}
_DESCRIPTION = """TensorFlow's and Paddle's core ops, without the frameworks.

A tensor is a bare list or `{"dtype", "shape", "data"}`. For speed, send JSON followed by raw bytes,
with the JSON's length in the header `Opserve-Json-Length`, and ask for the same with
`Accept: application/octet-stream`.

A form may stand for any JSON body: a `.npy` part is a tensor, another file is one `bytes` value,
and a text part is JSON or a plain word. `Accept: application/x-npy` gives a lone tensor."""


@dataclasses.dataclass
class Route:
    """`body`, `query` and `reply` are types that pydantic can describe."""

    method: str
    path: str
    name: str
    handler: Handler
    reply: Any = None
    body: Any = None
    example: Any = None
    query: Any = None
    takes_file: bool = False
    other_replies: tuple[str, ...] = ()
    """Media types, beside JSON."""
    path_schemas: dict[str, Any] = dataclasses.field(default_factory=dict)


class _BeforeVerb(StringConvertor):
    """Or `/v1/models/{name}` would answer for `/v1/models/NAME:run` and any unknown verb."""

    regex = "[^/:]+"


register_url_convertor("before_verb", _BeforeVerb())


def mount(app: FastAPI, routes: list[Route]) -> None:
    for route in routes:
        pattern = route.path.replace("}", ":before_verb}")
        # FastAPI's own body handling would parse on the event loop, before any limit applies.
        app.add_route(pattern, _labelled(route), [route.method], route.name, False)

    def openapi() -> dict[str, Any]:
        app.openapi_schema = app.openapi_schema or _document(routes)
        return app.openapi_schema

    app.openapi = openapi  # type: ignore[method-assign]


def _labelled(route: Route) -> Handler:
    async def handle(request: Request) -> Response:
        request.scope["route"] = route
        return await route.handler(request)

    return handle


def _document(routes: list[Route]) -> dict[str, Any]:
    types: dict[Any, Any] = {"error": forms.Error}
    for route in routes:
        types |= {(route.name, part): getattr(route, part) for part in ("body", "reply", "query")}
    found, definitions = TypeAdapter.json_schemas(
        [(key, "validation", TypeAdapter(kind)) for key, kind in types.items() if kind],
        ref_template="#/components/schemas/{model}",
    )
    schemas, components = {key: schema for (key, _), schema in found.items()}, definitions["$defs"]
    document = get_openapi(
        title="opserve", version=__version__, description=_DESCRIPTION, routes=[]
    )
    for route in routes:
        operation = _operation(route, schemas, components)
        document["paths"].setdefault(route.path, {})[route.method.lower()] = operation
    bearer = {"bearer": {"type": "http", "scheme": "bearer"}}
    return document | {"components": {"schemas": components, "securitySchemes": bearer}}


def _operation(route: Route, schemas: dict[Any, Any], components: dict[str, Any]) -> dict[str, Any]:
    replies = {media: {"schema": FILE} for media in route.other_replies}
    if route.reply:
        replies = {wire.JSON: {"schema": schemas[route.name, "reply"]}} | replies
    failure = {"description": "A failure.", "content": {wire.JSON: {"schema": schemas["error"]}}}
    summary, _, description = (route.handler.__doc__ or "").partition("\n")
    operation: dict[str, Any] = {
        "operationId": route.name,
        "summary": summary,
        "description": " ".join(description.split()),
        "tags": [next(tag for start, tag in _TAGS.items() if route.path.startswith(start))],
        "parameters": [
            {"name": name, "in": "path", "required": True, "schema": schema}
            for name, schema in route.path_schemas.items()
        ],
        "responses": {
            "200": {"description": "Success.", "content": replies},
            "4XX": failure,
            "5XX": failure,
        },
    }
    if not OPEN_PATHS.fullmatch(route.path):
        operation["security"] = [{}, {"bearer": []}]
    if route.query:
        for name, schema in components[route.query.__name__]["properties"].items():
            about = schema.get("description", "")
            present = next(iter(schema.get("anyOf", [])), schema)  # a parameter is never null
            operation["parameters"].append(
                {"name": name, "in": "query", "description": about, "schema": present}
            )
    if route.body:
        content = {"schema": schemas[route.name, "body"], "example": route.example}
        parts = {"schema": _form_schema(route.body, components)}
        bodies = {wire.JSON: content, form.MEDIA_TYPE: parts}
        operation["requestBody"] = {"required": True, "content": bodies}
    if route.takes_file:
        operation["requestBody"] = {"content": {wire.BINARY: {"schema": FILE}}}
    return operation


def _form_schema(body: Any, components: dict[str, Any]) -> dict[str, Any]:
    """An op's tensors are files, and its other fields text. A model names its own parts."""
    roles = roles_of(body) if Op in body.__mro__ else {}
    parts: dict[str, Any] = {}
    for name, schema in components[body.__name__]["properties"].items():
        part: dict[str, Any] = {"type": "string"}
        if role := roles.get(name):
            part = {"type": "array", "items": FILE} if role.is_list else FILE
        parts[name] = part | {"description": schema.get("description", "")}
    return {"type": "object", "properties": parts, "additionalProperties": not roles and FILE}
