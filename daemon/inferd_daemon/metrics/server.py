"""The HTTP port that Prometheus scrapes. Its threads ask the event loop only for a snapshot."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from prometheus_client import CollectorRegistry, Metric, make_wsgi_app, start_http_server
from prometheus_client.registry import Collector

from inferd.address import TcpAddress
from inferd.errors import FailedPrecondition
from inferd_daemon.metrics.families import Snapshot, families
from inferd_daemon.parts import Parts

_PATIENCE_SECONDS = 10


class _Collector(Collector):
    def __init__(self, parts: Parts) -> None:
        self._parts, self._loop = parts, asyncio.get_running_loop()

    def collect(self) -> Iterable[Metric]:
        snapshot = asyncio.run_coroutine_threadsafe(self._snapshot(), self._loop)
        return families(snapshot.result(_PATIENCE_SECONDS))

    async def _snapshot(self) -> Snapshot:
        parts = self._parts
        return Snapshot(parts.status(), parts.usage(), await parts.engines.describe())


def _only_at_metrics(metrics: WSGIApplication) -> WSGIApplication:
    """Prometheus's own application answers 200 on every path, which a health probe would trust."""

    def route(request: WSGIEnvironment, respond: StartResponse) -> Iterable[bytes]:
        if request["PATH_INFO"] == "/metrics":
            return metrics(request, respond)
        respond("404 Not Found", [("Content-Type", "text/plain")])
        return [b"This port serves only /metrics. For health, use gRPC's health check.\n"]

    return route


@asynccontextmanager
async def serving(address: TcpAddress, parts: Parts) -> AsyncIterator[TcpAddress]:
    """Yields the address with the port that was chosen."""
    (registry := CollectorRegistry()).register(_Collector(parts))
    try:
        server, _ = start_http_server(address.port, address.host, registry)
    except OSError as error:
        raise FailedPrecondition(f"cannot serve metrics on {address}: {error.strerror}") from None
    server.set_app(_only_at_metrics(make_wsgi_app(registry)))
    try:
        yield TcpAddress(address.host, server.server_port)
    finally:
        await asyncio.to_thread(server.shutdown)
        server.server_close()
