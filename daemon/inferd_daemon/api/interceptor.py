"""What every RPC has in common: a request id, a line in the log, and one form for its errors."""

import itertools
import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager, suppress
from contextvars import ContextVar
from typing import Any

import grpc
import structlog
from google.rpc import error_details_pb2, status_pb2

from inferd.errors import Error
from inferd_daemon.api.activity import Activity
from inferd_daemon.ipc.outcomes import explain

log = structlog.get_logger()

request_id = ContextVar("request_id", default="")

_ID_PREFIX = os.urandom(4).hex()
_MAX_ID = 128


class Interceptor(grpc.aio.ServerInterceptor):
    def __init__(self, activity: Activity) -> None:
        self._activity, self._numbers = activity, itertools.count(1)

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any
    ) -> Any:
        handler, method = await continuation(handler_call_details), handler_call_details.method
        if handler is None or not method.startswith("/inferd."):
            return handler
        given = dict(handler_call_details.invocation_metadata or ()).get("x-request-id", "")
        id = given[:_MAX_ID] or f"{_ID_PREFIX}-{next(self._numbers)}"
        kind = "_".join(
            "stream" if streams else "unary"
            for streams in (handler.request_streaming, handler.response_streaming)
        )
        behaviour = getattr(handler, kind)

        async def answer(request: Any, context: Any) -> Any:
            async with self._serving(method, id, context):
                return await behaviour(request, context)

        async def stream(request: Any, context: Any) -> None:
            async with (
                self._serving(method, id, context),
                aclosing(behaviour(request, context)) as parts,
            ):
                async for part in parts:
                    await context.write(part)

        return handler._replace(**{kind: stream if handler.response_streaming else answer})

    @asynccontextmanager
    async def _serving(self, method: str, id: str, context: Any) -> AsyncIterator[None]:
        request_id.set(id)
        structlog.contextvars.bind_contextvars(request_id=id)
        name, start = method.rpartition("/")[2], time.perf_counter()
        try:
            with self._activity.working():
                yield
        except Exception as exception:
            if context.done():  # The caller has gone, which is what made a write fail.
                return
            error = explain(exception)
            log.info(
                "call failed",
                method=name,
                request_id=request_id.get(),
                reason=error.reason,
                message=str(error),
            )
            with suppress(grpc.aio.InternalError):  # Its deadline passed just now.
                await _abort(context, error)
        else:
            log.debug("call answered", method=name, seconds=round(time.perf_counter() - start, 6))


async def _abort(context: Any, error: Error) -> None:
    code = grpc.StatusCode[error.code]
    status = status_pb2.Status(code=code.value[0], message=str(error))
    status.details.add().Pack(error_details_pb2.ErrorInfo(reason=error.reason, domain="inferd"))
    await context.abort(
        code, str(error), (("grpc-status-details-bin", status.SerializeToString()),)
    )
