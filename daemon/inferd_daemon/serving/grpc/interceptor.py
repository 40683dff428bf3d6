"""What every RPC passes through: the guard, a request id, the log, and one form of error.

RPCs are counted while they work, so that a stop can wait for them.
"""

import asyncio
import inspect
import itertools
import os
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import aclosing, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from functools import partial
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from google.rpc import error_details_pb2, status_pb2

from inferd.errors import Error, InvalidArgument, Unavailable
from inferd_daemon import logs
from inferd_daemon.ipc.channel import explain
from inferd_daemon.ipc.limits import MAX_ID
from inferd_daemon.logs import log
from inferd_daemon.serving.grpc.guard import Guard

request_id = ContextVar("request_id", default="")
_ID_PREFIX = os.urandom(4).hex()
_HEALTH_CHECK = "/grpc.health.v1.Health/Check"
"""This may come with no message, since HAProxy's checks cannot send the zeros that frame one."""
_MALFORMED = "the request is not a message of its type, or is nested too deep"


class Activity:
    def __init__(self) -> None:
        self._working = 0
        self._stopping = False
        self._idle = asyncio.Event()

    @contextmanager
    def working(self) -> Iterator[None]:
        self._working += 1
        try:
            yield
        finally:
            self._leave()

    @contextmanager
    def resting(self, grace: float = 0) -> Iterator[None]:
        """Mark an open stream as having no call.

        Once it has had none for `grace` seconds, a stop neither waits for it nor resumes it.
        """
        at_rest = False

        def rest() -> None:
            nonlocal at_rest
            at_rest = True
            self._leave()

        timer = asyncio.get_running_loop().call_later(grace, rest) if grace else None
        if not timer:
            rest()
        try:
            yield
        finally:
            self._working += at_rest
            if timer:
                timer.cancel()
        if at_rest:
            self.check_open()

    @property
    def is_working(self) -> bool:
        return self._working > 0

    @property
    def is_stopping(self) -> bool:
        return self._stopping

    def check_open(self) -> None:
        if self._stopping:
            raise Unavailable("the daemon is stopping")

    async def wind_down(self) -> None:
        self._stopping = True
        if self._working:
            await self._idle.wait()

    def _leave(self) -> None:
        self._working -= 1
        if self._stopping and not self._working:
            self._idle.set()


class Interceptor(grpc.aio.ServerInterceptor):
    def __init__(self, activity: Activity, guard: Guard, totals: Counter[tuple[str, str]]) -> None:
        self._totals = totals
        self._activity, self._guard, self._numbers = activity, guard, itertools.count(1)

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any
    ) -> Any:
        """Make each handler a streaming one, so that no request is read before the guard."""
        handler, method = await continuation(handler_call_details), handler_call_details.method
        if handler is None:
            return None
        metadata = dict(handler_call_details.invocation_metadata or ())
        id = metadata.get("x-request-id", "")[:MAX_ID] or f"{_ID_PREFIX}-{next(self._numbers)}"

        make = (
            grpc.stream_stream_rpc_method_handler
            if handler.response_streaming
            else grpc.stream_unary_rpc_method_handler
        )
        serve = partial(self._serve, handler, method, id, metadata)
        return make(serve, handler.request_deserializer, handler.response_serializer)

    async def _serve(
        self, handler: Any, method: str, id: str, metadata: Any, requests: Any, context: Any
    ) -> Any:
        request_id.set(id)
        logs.rpc_id.set(id)
        name, start = method.rpartition("/")[2], time.perf_counter()
        try:
            # A stop does not wait for gRPC's own services, such as a health watch.
            if not (builtin := method.startswith("/grpc.")):
                self._activity.check_open()
            with nullcontext() if builtin else self._activity.working():
                self._guard.admit(method, metadata, context)
                answer = await _call_handler(handler, method, requests, context)
        except grpc.aio.AbortError:
            raise
        except Exception as exception:
            if not context.done():  # Otherwise a write failed because the caller has gone.
                await self._refuse(name, exception, context)
            return None
        if logs.is_verbose():
            log.debug("call answered", method=name, seconds=round(time.perf_counter() - start, 6))
        return answer

    async def _refuse(self, method: str, exception: Exception, context: Any) -> None:
        malformed = isinstance(exception, DecodeError)
        error = InvalidArgument(_MALFORMED) if malformed else explain(exception)
        self._totals["rpc_error", error.reason] += 1
        (log.debug if method == "Check" else log.info)(  # A balancer asks every second.
            "call failed",
            method=method,
            request_id=request_id.get(),
            reason=error.reason,
            message=str(error),
        )
        with suppress(grpc.aio.InternalError):  # Its deadline passed just now.
            await _abort(context, error)


async def _call_handler(handler: Any, method: str, requests: Any, context: Any) -> Any:
    request = requests if handler.request_streaming else await context.read()
    if request is grpc.aio.EOF:
        if method != _HEALTH_CHECK:
            raise InvalidArgument("the call has no request")
        request = handler.request_deserializer(b"")
    kinds = (handler.unary_unary, handler.unary_stream, handler.stream_unary, handler.stream_stream)
    answer = next(filter(None, kinds))(request, context)
    if not inspect.isasyncgen(answer):
        return await answer
    async with aclosing(answer) as parts:
        async for part in parts:
            await context.write(part)
    return None


async def _abort(context: Any, error: Error) -> None:
    code = grpc.StatusCode[error.code]
    status = status_pb2.Status(code=code.value[0], message=str(error))
    status.details.add().Pack(error_details_pb2.ErrorInfo(reason=error.reason, domain="inferd"))
    await context.abort(
        code, str(error), (("grpc-status-details-bin", status.SerializeToString()),)
    )
