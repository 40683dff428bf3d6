"""A gRPC connection: opening it, its calls and messages, and what its failures mean to a user."""

import base64
import errno
import functools
import socket
import struct
import time
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple
from urllib.parse import unquote

import numpy as np
from google.protobuf.message_factory import GetMessageClass

from inferd import errors
from inferd.forks import no_fork
from inferd.transport.addresses import SYSTEM_SOCKET, Address, TcpAddress, UnixAddress, user_socket
from inferd.transport.connections import Link, check_descriptors
from inferd.transport.credentials import Credentials, tls_context
from inferd.transport.http2 import Http2, would_block
from inferd.transport.retries import DaemonAway, Retry, TurnedAway
from inferd.transport.waiting import Deadline, Waiter, time_left, within
from inferd.v1 import inference_pb2, sessions_pb2
from inferd.wire import protos
from inferd.wire.codec import Payload
from inferd.wire.frames import Answer, Failure, Reply, Request, Step
from inferd.wire.lane import NOTHING
from inferd.wire.sizes import expect_chunks

CONNECT_SECONDS = 10.0
_PREFIX = struct.Struct(">BI")
"""Of each message: whether it is compressed, and its length."""
_CODES = """OK CANCELLED UNKNOWN INVALID_ARGUMENT DEADLINE_EXCEEDED NOT_FOUND ALREADY_EXISTS
    PERMISSION_DENIED RESOURCE_EXHAUSTED FAILED_PRECONDITION ABORTED OUT_OF_RANGE UNIMPLEMENTED
    INTERNAL UNAVAILABLE DATA_LOSS UNAUTHENTICATED"""
_CODE_NAMES = {str(number): name for number, name in enumerate(_CODES.split())}
_BY_CODE = {
    kind.code: kind for kind in errors.Error.__subclasses__() if kind.__module__ == errors.__name__
}


class _Method(NamedTuple):
    path: str
    response: Any


@functools.cache
def _method_for(request: Any) -> _Method:
    """Each RPC has a type of request of its own, in its service's file."""
    (service,) = request.file.services_by_name.values()
    (method,) = (each for each in service.methods if each.input_type is request)
    return _Method(f"/{service.full_name}/{method.name}", GetMessageClass(method.output_type))


def with_chunks(head: Any, payload: Payload) -> Iterator[Any]:
    """The messages of a call whose tensors follow its first one."""
    yield head
    for chunk in payload.chunks():
        yield type(head)(chunk=chunk)


class GrpcConnection(Link):
    """A socket with one RPC at a time. A two-way RPC stays open for call after call.

    It raises `DaemonAway` or `Retry` if the daemon cannot be reached, and otherwise its errors.
    """

    _http: Http2

    def __init__(self, address: Address, credentials: Credentials, waiter: Waiter) -> None:
        super().__init__()
        self._address, self._credentials, self._waiter = address, credentials, waiter
        self._method: _Method | None = None
        self._open_since = 0.0
        self._may_be_stale = False

    async def connect(self, deadline: Deadline) -> None:
        expect_chunks()
        until = within(CONNECT_SECONDS, deadline)
        try:
            self._http = Http2(await self._open_socket(until), self._waiter)
            await self._http.greet(until)
        except errors.DeadlineExceeded:
            if time_left(deadline) == 0:
                raise
            error = errors.Unavailable(f"the daemon at {self._address} does not answer")
            raise DaemonAway(error, was_reached=False) from None
        except OSError as error:
            check_descriptors(error)
            raise self._unreachable(error) from None

    @property
    def has_ended(self) -> bool:
        """Whether the daemon has ended the last RPC."""
        return self._http.has_ended

    def resume(self, longest_rpc: float | None) -> bool:
        """Make ready for another call after a time in the pool. False if it is of no more use."""
        self._may_be_stale = True
        if longest_rpc and time.monotonic() - self._open_since > longest_rpc:
            self._method = None
        return self._http.is_usable()

    async def write(self, messages: Iterable[Any], deadline: Deadline, *, is_all: bool) -> None:
        """Send requests, on a new RPC unless one of their kind is open. `is_all` ends them."""
        http = self._http
        for number, message in enumerate(messages):
            method = _method_for(message.DESCRIPTOR)
            if not number and (self._method != method or http.has_ended):
                self._start(method)
            if http.has_ended:  # The daemon has refused the call, and `read` will say why.
                return
            data = message.SerializeToString()
            is_last = is_all and isinstance(messages, list) and number == len(messages) - 1
            await self._send(_PREFIX.pack(0, len(data)) + data, deadline, is_last)
        if is_all and not isinstance(messages, list):
            await self._send(b"", deadline, True)

    async def read(self, deadline: Deadline) -> Any:
        """The next response, or None once the RPC has ended well."""
        http = self._http
        try:
            while True:
                if len(data := http.data) >= _PREFIX.size and http.headers.get(":status") == "200":
                    end = _PREFIX.size + _PREFIX.unpack_from(data)[1]
                    if len(data) >= end:
                        return self._take_message(end)
                if http.has_ended:
                    http.check_stream()
                    return self._check_status()
                await http.advance(deadline)
        except OSError as error:
            raise self._cut_off(error) from None

    def has_news(self) -> bool:
        """Whether an RPC that was left open has sent more, or has ended. It does not wait."""
        http = self._http
        return not http.is_usable() or bool(http.data) or http.has_ended

    async def read_more(self, deadline: Deadline) -> Any:
        """The next response of an RPC that owes one."""
        if (response := await self.read(deadline)) is None:
            raise self._cut_off(ConnectionAbortedError("it ended the stream"))
        return response

    async def read_payload(self, reply: Reply, first: bytes, deadline: Deadline) -> memoryview:
        size, received = reply.payload_size, len(first)
        if not size:
            return NOTHING
        (payload := np.empty(size, np.uint8).data)[:received] = first
        while received < size:
            chunk = (await self.read_more(deadline)).chunk
            payload[received : received + len(chunk)] = chunk
            received += len(chunk)
        return payload

    async def send(
        self, frame: Request | Step, payload: Payload, deadline: Deadline, *, profile: bool = False
    ) -> None:
        head: Any
        if isinstance(frame, Step):
            protos.fill_step((head := sessions_pb2.RunSessionRequest()).head, frame)
            if self._method and self._http.has_ended:  # Another RPC would be another session.
                return
        else:
            protos.fill_request((head := inference_pb2.StreamInferRequest()).head, frame)
            head.head.profile = profile
        await self.write(with_chunks(head, payload), deadline, is_all=False)

    async def receive(self, deadline: Deadline) -> tuple[Answer, memoryview]:
        response = await self.read_more(deadline)
        if not response.HasField("head"):
            return Failure(response.failure.reason, response.failure.message), NOTHING
        reply = protos.reply_from_proto(response.head)
        return reply, await self.read_payload(reply, b"", deadline)

    def _start(self, method: _Method) -> None:
        token, tls = self._credentials
        is_tcp = isinstance(self._address, TcpAddress)
        headers = {
            ":method": "POST",
            ":scheme": "https" if tls else "http",
            ":path": method.path,
            ":authority": str(self._address) if is_tcp else "localhost",
            "content-type": "application/grpc",
            "te": "trailers",
        } | ({"authorization": f"Bearer {token}"} if token else {})
        self._method, self._open_since = method, time.monotonic()
        self._http.open_stream(list(headers.items()))

    async def _send(self, data: bytes, deadline: Deadline, is_last: bool) -> None:
        try:
            await self._http.send(data, deadline, is_last=is_last)
        except OSError as error:
            raise self._cut_off(error) from None

    def _take_message(self, end: int) -> Any:
        assert self._method
        data, self._may_be_stale = self._http.data, False
        with memoryview(data) as view:
            message = self._method.response.FromString(bytes(view[_PREFIX.size : end]))
        del data[:end]
        return message

    def _check_status(self) -> None:
        headers = self._http.headers
        if (status := headers.get(":status", "")) != "200":
            problem = (
                "the proxy at {} reaches no daemon" if status[:1] == "5" else "{} is no daemon"
            )
            raise DaemonAway(errors.Unavailable(f"{problem.format(self._address)} (HTTP {status})"))
        code = _CODE_NAMES.get(headers.get("grpc-status", ""), "UNKNOWN")
        if code != "OK":
            raise self._failure(code)  # In a variable, it would keep the callers' frames alive.

    def _failure(self, code: str) -> Exception:
        headers = self._http.headers
        message = unquote(headers.get("grpc-message", ""))
        if details := headers.get("grpc-status-details-bin"):
            error = _described(details) or _BY_CODE.get(code, errors.Error)(message)
        elif code in ("UNAVAILABLE", "CANCELLED", "INTERNAL", "UNKNOWN"):  # Not the daemon's own.
            return self._cut_off(ConnectionAbortedError(message or "it gave no status"))
        elif code == "UNIMPLEMENTED":
            error = errors.FailedPrecondition(
                f"the server at {self._address} lacks this call; if it is an older inferd, "
                "upgrade it"
            )
        else:
            error = _BY_CODE.get(code, errors.Error)(message)
        return (
            DaemonAway(error) if isinstance(error, errors.Unavailable | errors.Cancelled) else error
        )

    def _cut_off(self, cause: OSError) -> Exception:
        if self._may_be_stale:
            return Stale()
        return DaemonAway(
            errors.Unavailable(f"the call to {self._address} was cut off: {_why(cause)}")
        )

    async def _open_socket(self, deadline: float) -> socket.socket:
        if isinstance(address := self._address, UnixAddress):
            return await self._connect(socket.AF_UNIX, str(address.path), deadline)
        *others, last = await self._waiter.offload(lambda: _resolve(address))
        for family, _, _, _, place in others:
            try:  # One that is silent must leave time for the next.
                sock = await self._connect(family, place, within(CONNECT_SECONDS / 4, deadline))
                break
            except (OSError, errors.DeadlineExceeded):
                self.close()
        else:
            sock = await self._connect(last[0], last[4], deadline)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return await self._secure(sock, address.host, deadline) if self._credentials.tls else sock

    async def _connect(self, family: int, place: Any, deadline: float) -> socket.socket:
        with no_fork:  # A child must find the socket, to close its copy.
            sock = self.socket = socket.socket(family, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        if (code := sock.connect_ex(place)) == errno.EINPROGRESS:
            if not await self._waiter.until_ready(sock, deadline, to_write=True):
                raise errors.timed_out()
            code = sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        if code:
            raise _NotReached(code, errno.errorcode.get(code))
        return sock

    async def _secure(self, plain: socket.socket, host: str, deadline: float) -> socket.socket:
        assert self._credentials.tls
        with no_fork:
            context = tls_context(self._credentials.tls)
            sock = context.wrap_socket(plain, server_hostname=host, do_handshake_on_connect=False)
            self.socket = sock
        while True:
            try:
                with no_fork:
                    sock.do_handshake()
                return sock
            except OSError as error:
                if not would_block(error):
                    raise
                to_write = "Write" in type(error).__name__
            if not await self._waiter.until_ready(sock, deadline, to_write=to_write):
                raise errors.timed_out()

    def _unreachable(self, cause: OSError) -> DaemonAway:
        address, was_reached = self._address, not isinstance(cause, _NotReached | socket.gaierror)
        if isinstance(address, UnixAddress):
            problem = _why_no_socket(address, cause)
        elif not was_reached:
            problem = f"no daemon answers at {address}; start one with `inferd --listen {address}`"
        elif not self._credentials.tls:
            problem = (
                f"{address} hung up; if the daemon there uses TLS, set INFERD_CA or INFERD_TLS=1. "
                "This must be a port of its --listen, not that of its --http"
            )
        elif getattr(cause, "reason", "") in ("CERTIFICATE_VERIFY_FAILED", "WRONG_VERSION_NUMBER"):
            problem = f"cannot agree on TLS with {address}: {_why(cause)}"
        else:
            problem = (
                f"{address} hung up; the daemon there may use no TLS, or want a client certificate "
                "(INFERD_CLIENT_CERT and INFERD_CLIENT_KEY) from its own authority"
            )
        kind = TurnedAway if was_reached else DaemonAway
        return kind(errors.Unavailable(problem), was_reached=was_reached)


class Stale(Retry):
    """The connection broke while it was idle, or before it had answered anything since."""


class _NotReached(OSError):
    """Nothing took the connection."""


def _resolve(address: TcpAddress) -> list[Any]:
    with no_fork:
        return socket.getaddrinfo(*address, type=socket.SOCK_STREAM)


def _why(cause: OSError) -> str:
    if problem := getattr(cause, "verify_message", ""):
        return f"its certificate cannot be verified: {problem}"
    return str(cause.strerror or cause)


def _why_no_socket(address: UnixAddress, cause: OSError) -> str:
    if not isinstance(cause, _NotReached) or cause.errno == errno.EAGAIN:
        return f"the daemon at {address.path} does not answer, or can open no more files"
    if cause.errno == errno.EACCES:
        return f"no permission to open {address.path}; only its owner and its group may"
    is_usual = address.path in (SYSTEM_SOCKET, user_socket())
    how = "`inferd`" if is_usual else f"`inferd --listen {address}`"
    if address.path == SYSTEM_SOCKET:
        how += ", or if you have installed the service, with `systemctl start inferd`"
    return f"no daemon at {address.path}; start one with {how}"


def _described(details: str) -> errors.Error | None:
    """The daemon names its error's class in the status's details."""
    with no_fork:
        from google.rpc import error_details_pb2, status_pb2

    status = status_pb2.Status.FromString(base64.b64decode(details + "=="))
    info = error_details_pb2.ErrorInfo()
    has_reason = any(each.Unpack(info) for each in status.details)
    return errors.from_reason(info.reason, status.message) if has_reason else None
