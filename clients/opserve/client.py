"""The two clients. An op's method takes its signature and docstring from the op's model."""

import tempfile
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Sequence
from contextlib import aclosing, closing
from typing import Any, Concatenate, ParamSpec, Self

import anyio
import httpx

from opserve import files
from opserve.connections import PerLoop, PerProcess, http_options
from opserve.exchange import Exchange, Get, Result, Run
from opserve_host.outputs import compression_for, finished_file
from opserve_schema.errors import OpserveError
from opserve_schema.graph import Pipeline
from opserve_schema.ops import arrays, examples
from opserve_schema.ops.conv import Conv
from opserve_schema.ops.op import Op, documented_as
from opserve_schema.ops.pool import Pool
from opserve_schema.porting.explain import ExplainConv
from opserve_schema.records.tfrecord import (
    Conversion,
    ConvertOptions,
    Format,
    PathLike,
    Report,
    format_for,
)

Arguments = ParamSpec("Arguments")

_URL = "http://localhost:8000"
_TIMEOUT = 120.0  # past the server's default deadline, whose error says more
_RETRIES = 5


def _method(
    model: Callable[Arguments, Op[Result]],
) -> Callable[Concatenate["Client", Arguments], Result]:
    def call(self: "Client", /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return self._send(Run(model(*args, **kwargs)))

    return documented_as(model, call, method=True)


def _coroutine(
    model: Callable[Arguments, Op[Result]],
) -> Callable[Concatenate["AsyncClient", Arguments], Coroutine[Any, Any, Result]]:
    async def call(
        self: "AsyncClient", /, *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Result:
        return await self._send(Run(model(*args, **kwargs)))

    return documented_as(model, call, method=True)


class Client:
    """Calls a service, and may be shared by threads, forked and pickled.

    Ops are pure, so failed connections, 429 and 503 are tried again, up to `retries` times.
    Other keywords, such as `headers`, `verify` and `transport`, go to `httpx.Client`.
    """

    def __init__(
        self,
        url: str = _URL,
        *,
        api_key: str | None = None,
        timeout: float | None = _TIMEOUT,
        retries: int = _RETRIES,
        **httpx_options: Any,
    ) -> None:
        self._http = PerProcess(http_options(url, api_key, timeout, httpx_options))
        self._retries = retries

    conv = _method(Conv)
    explain_conv = _method(ExplainConv)
    pool = _method(Pool)
    concat = _method(arrays.Concat)
    split = _method(arrays.Split)
    concat_grad = _method(arrays.ConcatGrad)
    round = _method(arrays.Round)
    cast = _method(arrays.Cast)
    affine = _method(arrays.Affine)
    reshape = _method(arrays.Reshape)
    transpose = _method(arrays.Transpose)
    parse_examples = _method(examples.ParseExamples)
    decode_examples = _method(examples.DecodeExamples)
    encode_examples = _method(examples.EncodeExamples)
    has_feature = _method(examples.HasFeature)
    pipeline = _method(Pipeline)

    def info(self) -> dict[str, Any]:
        """The server's version, limits, threads and vector instructions."""
        return self._send(Get("/v1/info"))

    def inspect_tfrecord(self, file: PathLike, *, salvage: bool = False) -> Report:
        """Uploads a file, and returns its keys, their statistics and a spec."""
        return self._send(files.Inspect(file, salvage))

    def convert_tfrecord(
        self,
        file: PathLike,
        output: PathLike,
        *,
        format: Format | None = None,
        features: Sequence[str] | None = None,
        offset: int = 0,
        limit: int | None = None,
        salvage: bool = False,
    ) -> Conversion:
        """Writes `output`, in the format that its suffix names. It appears only on success."""
        options = ConvertOptions(format_for(output, format), features, offset, limit, salvage)
        with finished_file(output, compression_for(output, options.format), [file]) as sink:
            return self._send(files.Convert(file, sink, options))

    def read_tfrecord(self, file: PathLike, *, salvage: bool = False) -> Iterator[bytes]:
        """Yields each record's bytes, once the server has checked the whole file."""
        with tempfile.TemporaryFile() as spool:
            exchange = files.Convert(file, spool, ConvertOptions("records", salvage=salvage))
            yield from files.each_record(spool, self._send(exchange))

    def _send(self, exchange: Exchange[Result]) -> Result:
        http = self._http.get()
        while True:
            try:
                with closing(http.send(exchange.request(http), stream=True)) as response:
                    exchange.begin(response)
                    for chunk in response.iter_bytes():
                        exchange.feed(chunk)
                return exchange.finish()
            except (httpx.TransportError, OpserveError) as error:
                time.sleep(exchange.pause_after(error, self._retries, http.base_url))

    def close(self) -> None:
        self._http.get().close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class AsyncClient:
    """`Client`, with every method awaitable, in any event loop."""

    def __init__(
        self,
        url: str = _URL,
        *,
        api_key: str | None = None,
        timeout: float | None = _TIMEOUT,
        retries: int = _RETRIES,
        **httpx_options: Any,
    ) -> None:
        self._http = PerLoop(http_options(url, api_key, timeout, httpx_options))
        self._retries = retries

    conv = _coroutine(Conv)
    explain_conv = _coroutine(ExplainConv)
    pool = _coroutine(Pool)
    concat = _coroutine(arrays.Concat)
    split = _coroutine(arrays.Split)
    concat_grad = _coroutine(arrays.ConcatGrad)
    round = _coroutine(arrays.Round)
    cast = _coroutine(arrays.Cast)
    affine = _coroutine(arrays.Affine)
    reshape = _coroutine(arrays.Reshape)
    transpose = _coroutine(arrays.Transpose)
    parse_examples = _coroutine(examples.ParseExamples)
    decode_examples = _coroutine(examples.DecodeExamples)
    encode_examples = _coroutine(examples.EncodeExamples)
    has_feature = _coroutine(examples.HasFeature)
    pipeline = _coroutine(Pipeline)

    async def info(self) -> dict[str, Any]:
        return await self._send(Get("/v1/info"))

    async def inspect_tfrecord(self, file: PathLike, *, salvage: bool = False) -> Report:
        return await self._send(files.Inspect(file, salvage))

    async def convert_tfrecord(
        self,
        file: PathLike,
        output: PathLike,
        *,
        format: Format | None = None,
        features: Sequence[str] | None = None,
        offset: int = 0,
        limit: int | None = None,
        salvage: bool = False,
    ) -> Conversion:
        options = ConvertOptions(format_for(output, format), features, offset, limit, salvage)
        with finished_file(output, compression_for(output, options.format), [file]) as sink:
            return await self._send(files.Convert(file, sink, options))

    async def read_tfrecord(self, file: PathLike, *, salvage: bool = False) -> AsyncIterator[bytes]:
        with tempfile.TemporaryFile() as spool:
            exchange = files.Convert(file, spool, ConvertOptions("records", salvage=salvage))
            for record in files.each_record(spool, await self._send(exchange)):
                yield record

    async def _send(self, exchange: Exchange[Result]) -> Result:
        http = await self._http.get()
        while True:
            try:
                response = await http.send(exchange.request(http), stream=True)
                async with aclosing(response):
                    exchange.begin(response)
                    async for chunk in response.aiter_bytes():
                        exchange.feed(chunk)
                return exchange.finish()
            except (httpx.TransportError, OpserveError) as error:
                await anyio.sleep(exchange.pause_after(error, self._retries, http.base_url))

    async def aclose(self) -> None:
        await self._http.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()
