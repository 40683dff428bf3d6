"""What every RPC passes through: the guard, a request id, the log, and one form of error."""

import inspect
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import aclosing, nullcontext, suppress
from functools import partial
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from google.rpc import error_details_pb2, status_pb2

from inferd.errors import Error, InvalidArgument
from inferd_daemon import logs
from inferd_daemon.ipc.channel import explain
from inferd_daemon.logs import log
from inferd_daemon.serving.activity import Activity
from inferd_daemon.serving.guard import Guard, Origin, begin, request_id

_HEALTH_CHECK = "/grpc.health.v1.Health/Check"
"""This may come with no message, since HAProxy's checks cannot send the zeros that frame one."""
_MALFORMED = "the request is not a message of its type, or is nested too deep"


class Interceptor(grpc.aio.ServerInterceptor):
    def __init__(self, activity: Activity, guard: Guard, totals: Counter[tuple[str, str]]) -> None:
        self._totals = totals
        self._activity, self._guard = activity, guard

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any
    ) -> Any:
        """Make each handler a streaming one, so that no request is read before the guard."""
        handler, method = await continuation(handler_call_details), handler_call_details.method
        if handler is None:
            return None
        metadata = dict(handler_call_details.invocation_metadata or ())
        make = (
            grpc.stream_stream_rpc_method_handler
            if handler.response_streaming
            else grpc.stream_unary_rpc_method_handler
        )
        serve = partial(self._serve, handler, method, metadata)
        return make(serve, handler.request_deserializer, handler.response_serializer)

    async def _serve(
        self, handler: Any, method: str, metadata: Any, requests: Any, context: Any
    ) -> Any:
        names = context.auth_context().get("x509_common_name") or [b""]
        common_name = names[0].decode(errors="backslashreplace")
        begin(Origin(context.peer(), metadata, common_name, context.time_remaining() is not None))
        name, start = method.rpartition("/")[2], time.perf_counter()
        try:
            # A stop does not wait for gRPC's own services, such as a health watch.
            if not (builtin := method.startswith("/grpc.")):
                self._activity.check_open()
            with nullcontext() if builtin else self._activity.working():
                self._guard.admit(method)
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
