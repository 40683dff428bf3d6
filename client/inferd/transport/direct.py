"""A blocking two-way stream that is driven on its caller's thread.

grpcio's own takes two more threads, and handing each message to them costs more than sending it.
It has no public way round that, so this uses the layer on which it builds its unary calls. Where
that layer has changed, `open_direct` gives None and the public stream is used.
"""

import threading
from collections.abc import Iterator
from typing import Any

import grpc

from inferd import errors
from inferd.transport.duplex import ENDED, Alarms

_core: Any = getattr(getattr(grpc, "_cython", None), "cygrpc", None)
_CODES = {code.value[0]: code for code in grpc.StatusCode}
_OPENED, _STEP, _STATUS = "opened", "step", "status"


class _Failure(grpc.RpcError):
    def __init__(self, status: Any) -> None:
        self._code, self._details = _CODES[status.code()], status.details()
        self._trailers = status.trailing_metadata()

    def code(self) -> grpc.StatusCode:
        return self._code

    def details(self) -> str:
        return self._details.decode() if isinstance(self._details, bytes) else str(self._details)

    def trailing_metadata(self) -> Any:
        return self._trailers


class DirectDuplex:
    def __init__(self, method: Any, metadata: Any, alarms: Alarms) -> None:
        self._serialize, self._parse = method._request_serializer, method._response_deserializer
        self._alarms, self._expired = alarms, False
        self._status: Any = None
        self._driving = threading.Lock()
        batches = (
            ((_core.SendInitialMetadataOperation(metadata, 0),), _OPENED),
            ((_core.ReceiveInitialMetadataOperation(0),), _OPENED),
            ((_core.ReceiveStatusOnClientOperation(0),), _STATUS),
        )
        self._call = method._channel.segregated_call(
            _core.PropagationConstants.GRPC_PROPAGATE_DEFAULTS,
            *(method._method, None, None, metadata, None, batches),
            *(method._context, method._registered_call_handle),
        )
        self._due = len(batches)
        """gRPC frees the call once each batch has given its event."""

    def has_ended(self) -> bool:
        """Nothing watches an idle stream, so that one has failed shows only when it is used."""
        return self._status is not None

    async def send(self, messages: Iterator[Any], timeout: float | None) -> None:
        for message in messages:
            if not self._step(_core.SendMessageOperation(self._serialize(message), 0), timeout):
                return

    async def receive(self, timeout: float | None) -> Any:
        step = self._step(_core.ReceiveMessageOperation(0), timeout)
        if step and (data := step.message()) is not None:
            return self._parse(data)
        self._drain()
        if self._expired:
            raise errors.timed_out()
        if self._status.code() == grpc.StatusCode.OK.value[0]:
            raise errors.Unavailable(ENDED)
        raise _Failure(self._status)

    def close(self) -> None:
        self._cancel()
        self._drain()

    def expire(self) -> None:
        self._expired = True
        self._cancel()

    def _step(self, operation: Any, timeout: float | None) -> Any:
        """The operation once it is done, or None if the stream has failed."""
        if timeout is not None:
            self._alarms.set(self, timeout)
        try:
            with self._driving:
                if self._status or not self._call.operate((operation,), _STEP):
                    return None
                self._due += 1
                while (event := self._next_event()).tag != _STEP:
                    pass
                return event.batch_operations[0] if event.success else None
        finally:
            if timeout is not None:
                self._alarms.clear(self)

    def _next_event(self) -> Any:
        try:
            event = self._call.next_event()
        except BaseException:  # Such as Ctrl-C, after which gRPC has freed the call.
            self._due = 0
            raise
        self._due -= 1
        if event.tag == _STATUS:
            self._status = event.batch_operations[0]
        return event

    def _drain(self) -> None:
        with self._driving:
            while self._due:
                self._next_event()

    def _cancel(self) -> None:
        self._call.cancel(_core.StatusCode.cancelled, "the call was given up")


def open_direct(method: Any, metadata: Any, alarms: Alarms) -> DirectDuplex | None:
    try:
        return DirectDuplex(method, metadata, alarms)
    except (AttributeError, TypeError):
        return None
