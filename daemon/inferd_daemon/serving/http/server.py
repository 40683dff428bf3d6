"""The HTTP listener: uvicorn, with the daemon's TLS, and limits on connections and headers."""

import asyncio
import logging
import socket
import ssl
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from typing import Any, cast

import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from inferd.errors import FailedPrecondition
from inferd.transport.addresses import TcpAddress
from inferd_daemon.ipc.limits import spare_descriptors
from inferd_daemon.services import Services
from inferd_daemon.serving import sockets
from inferd_daemon.serving.grpc.server import Server
from inferd_daemon.serving.http.front import COMMON_NAME, Front
from inferd_daemon.serving.http.kserve import KServeRoutes
from inferd_daemon.serving.http.text import TextRoutes
from inferd_daemon.serving.tls import Certificate

_LONGEST_HEAD, _HEAD_SECONDS = 64 << 10, 20
_IDLE_SECONDS = 620
"""Longer than balancers keep a connection, or one might send a call just as it is closed."""
_LAST_WRITES_SECONDS = 1
_SHARE_OF_DESCRIPTORS = 4


@asynccontextmanager
async def serving(
    address: TcpAddress, services: Services, grpc: Server
) -> AsyncIterator[TcpAddress]:
    """Yield the address with the port that was chosen. gRPC's stop drains the calls of both."""
    routes = [*KServeRoutes(grpc.kserve, grpc.is_ready).routes, *TextRoutes(services).routes]
    config = uvicorn.Config(
        Front(routes, services, grpc.guard, grpc.activity, address),
        http=_Connection,
        ws="none",
        lifespan="off",
        interface="asgi3",
        log_config=None,
        log_level=logging.ERROR,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_IDLE_SECONDS,
        timeout_graceful_shutdown=_LAST_WRITES_SECONDS,
    )
    config.load()
    config.ssl = _tls(Certificate(services.settings)) if services.settings.tls_cert else None
    with _bind(address) as listener:
        server, port = _Server(config), listener.getsockname()[1]
        sockets.probe_peers(port)
        task = asyncio.create_task(server.serve([listener]))
        try:
            yield TcpAddress(address.host, port)
        finally:
            server.should_exit = True
            await task


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """The signals are the daemon's."""
        yield


class _Corked:
    """A transport that sends an answer's head with its body, so that the client wakes only once."""

    def __init__(self, transport: asyncio.Transport, loop: asyncio.AbstractEventLoop) -> None:
        self._transport, self._loop, self._head = transport, loop, b""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def write(self, data: bytes) -> None:
        if not self._head and data.startswith(b"HTTP/1.1 200"):
            self._head = data
            self._loop.call_soon(self._flush)
        else:
            head, self._head = self._head, b""
            self._transport.write(head + data)

    def close(self) -> None:
        self._flush()
        self._transport.close()

    def _flush(self) -> None:
        if self._head and not self._transport.is_closing():
            self.write(b"")


class _Connection(HttpToolsProtocol):
    """uvicorn neither bounds a request's head nor passes on the client's certificate."""

    _head_size: int | None = 0
    """How much has come of a head that is not whole yet."""
    _timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: Any) -> None:
        super().connection_made(cast(Any, _Corked(transport, self.loop)))
        subject = (transport.get_extra_info("peercert") or {}).get("subject", ())
        name = next((v for part in subject for key, v in part if key == "commonName"), "")
        self.app = partial(_with_name, self.app, name)
        self._timer = self.loop.call_later(_HEAD_SECONDS, transport.abort)
        if len(self.connections) > spare_descriptors() // _SHARE_OF_DESCRIPTORS:
            transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_timer()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        is_in_head = self._head_size is not None and self._timer is not None
        super().data_received(data)
        if self._head_size is not None:
            self._head_size += len(data) * is_in_head
            if self._head_size > _LONGEST_HEAD:
                self.send_400_response("The request's headers are too long.")
            self._timer = self._timer or self.loop.call_later(_HEAD_SECONDS, self.transport.abort)

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._head_size = 0

    def on_headers_complete(self) -> None:
        self._head_size = None
        self._stop_timer()
        super().on_headers_complete()

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None


async def _with_name(app: Any, name: str, scope: Any, receive: Any, send: Any) -> None:
    scope[COMMON_NAME] = name
    await app(scope, receive, send)


def _bind(address: TcpAddress) -> socket.socket:
    try:
        family, _, _, _, place = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)[0]
        both = family == socket.AF_INET6 and address.host == "::"
        return socket.create_server(
            place, family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=both
        )
    except OSError as error:
        raise FailedPrecondition(f"cannot serve HTTP on {address}: {error.strerror}") from None


def _tls(certificate: Certificate) -> ssl.SSLContext:
    def renew(connection: Any, *_: object) -> None:
        certificate.renew()
        connection.context = certificate.context

    certificate.context.sni_callback = (
        renew  # It is called for every handshake, with a name or not.
    )
    return certificate.context
