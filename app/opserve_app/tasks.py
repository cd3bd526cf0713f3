"""The work that a request asks for, with a bound that says where it should run."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

from opserve_app.sources import RequestSources
from opserve_kernels.calls import Call
from opserve_kernels.codegen import threads
from opserve_kernels.graphs.graph import PipelineCall
from opserve_schema.graph import Pipeline
from opserve_schema.ops.op import Op

Reply = TypeVar("Reply")

# Up to here a request runs on the event loop, which is quicker than handing it to a thread.
SMALL_BODY_BYTES = 1 << 14
_SMALL_CACHED_BYTES = 1 << 16
_SMALL_WORK = 2_000_000


class Task(Generic[Reply]):
    """An op and its fields. `reply` writes the result out, `copies` times at most."""

    def __init__(
        self,
        op: type[Op[Any]],
        fields: Any,
        sources: RequestSources,
        reply: Callable[[Any], Reply],
        copies: int = 1,
    ) -> None:
        self._fields, self._lease, self._reply, self._copies = fields, sources.lease, reply, copies
        context = fields, sources, sources.lease.cache, threads.size()
        self._call = PipelineCall(*context) if op is Pipeline else Call(op, *context)

    def is_small(self) -> bool:
        """For a small body, this is quick whatever the body asks for."""
        if self._lease.bytes_named_in(self._fields) > _SMALL_CACHED_BYTES:
            return False
        return self._call.most_work() * self._copies <= _SMALL_WORK

    def run(self) -> Reply:
        return self._reply(self._call.run())
