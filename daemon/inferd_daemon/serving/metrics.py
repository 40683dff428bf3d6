"""Prometheus metrics, made from the same status and usage that the API gives.

The HTTP server has its own threads, which ask the event loop only for a snapshot.
"""

import asyncio
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from contextlib import asynccontextmanager
from typing import Any, NamedTuple
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from prometheus_client import CollectorRegistry, make_wsgi_app, start_http_server
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from inferd.errors import FailedPrecondition
from inferd.transport.addresses import TcpAddress
from inferd.types import Device, Histogram, Status, Usage, VersionUsage
from inferd_daemon.services import Services

_SECONDS = [2**power / 1e6 for power in range(4, 27)]
_SIZES = [float(2**power) for power in range(9)]
_BY_VERSION = ["model", "version"]

_HISTOGRAMS = {
    "latency": ("request_seconds", "A successful call's time in the engine", _SECONDS),
    "queue": ("queue_seconds", "A call's wait for its turn", _SECONDS),
    "run": ("run_seconds", "The run that a call was part of", _SECONDS),
    "batch_size": ("batch_size", "The calls in a run", _SIZES),
}
_EVENTS = {
    "load": ("model_loads", "Loads into memory", "model"),
    "eviction": ("model_evictions", "Evictions from memory", "model"),
    "cache_hit": ("cache_hits", "Compiled models found in the disk cache", "model"),
    "cache_miss": ("cache_misses", "Models that had to be compiled", "model"),
    "quarantine": ("models_set_aside", "Versions set aside for killing their engine", "model"),
    "job": ("jobs_ended", "Jobs that got their outcome", "outcome"),
    "rpc_error": ("rpc_errors", "gRPC calls that failed", "reason"),
}
_READINGS = {
    "memory_used": ("gpu_memory_used_bytes", "A GPU's memory in use, by any process"),
    "memory_free": ("gpu_memory_free_bytes", "A GPU's free memory"),
    "load_percent": ("gpu_load_percent", "A GPU's load"),
    "temperature_celsius": ("gpu_temperature_celsius", "A GPU's temperature"),
    "power_watts": ("gpu_power_watts", "A GPU's draw"),
}

Rows = Iterable[tuple[Sequence[object], Any]]
_PATIENCE_SECONDS = 10


@asynccontextmanager
async def serving(address: TcpAddress, services: Services) -> AsyncIterator[TcpAddress]:
    """Serve /metrics, and yield the address with the port that was chosen."""
    (registry := CollectorRegistry()).register(_Collector(services))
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


class Snapshot(NamedTuple):
    status: Status
    usage: Usage
    devices: list[Device]


def families(snapshot: Snapshot) -> Iterator[Metric]:
    yield from _of_the_daemon(snapshot.status)
    yield from _of_versions(snapshot.usage.versions)
    for kind, (name, meaning, label) in _EVENTS.items():
        rows = [([each.subject], each.count) for each in snapshot.usage.events if each.kind == kind]
        yield _counter(name, meaning, [label], rows)
    gpus = [([gpu.device], gpu.reading) for gpu in snapshot.devices if gpu.reading]
    for field, (name, meaning) in _READINGS.items():
        yield _gauge(name, meaning, ["device"], [(key, getattr(r, field)) for key, r in gpus])
    throttled = [(key, bool(reading.throttling)) for key, reading in gpus]
    yield _gauge("gpu_throttled", "Whether a GPU's clocks are held down", ["device"], throttled)


def _of_the_daemon(status: Status) -> Iterator[Metric]:
    jobs = status.jobs

    def per_engine(field: str) -> Rows:
        return [([engine.device], getattr(engine, field)) for engine in status.engines]

    yield _gauge("info", "The version of inferd", ["version"], [([status.version], 1)])
    yield _gauge("ready", "Whether it is ready", [], [([], status.ready)])
    yield _gauge("start_time_seconds", "When it started", [], [([], status.start_time.timestamp())])
    yield _counter("engine_restarts", "Engines that died", ["device"], per_engine("restarts"))
    yield _gauge("memory_used_bytes", "Warm models", ["device"], per_engine("memory_used"))
    yield _gauge("memory_budget_bytes", "Their limit", ["device"], per_engine("memory_budget"))
    yield _gauge("sessions", "Open sessions", ["device"], per_engine("sessions"))
    yield _gauge("session_bytes", "What they keep", ["device"], per_engine("session_size"))
    states = [([state], getattr(jobs, state)) for state in ("queued", "running", "ended")]
    yield _gauge("jobs", "The jobs in the store", ["state"], states)
    yield _gauge("job_store_bytes", "The size of the store", [], [([], jobs.size)])
    yield _gauge("job_store_limit_bytes", "Its limit", [], [([], jobs.max_size)])
    free = [([disk.name], disk.free) for disk in status.disks]
    yield _gauge("disk_free_bytes", "The free space on a folder's disk", ["disk"], free)
    full = [([disk.name], bool(disk.warning)) for disk in status.disks]
    yield _gauge("disk_full", "Whether that disk counts as full", ["disk"], full)


def _of_versions(versions: Sequence[VersionUsage]) -> Iterator[Metric]:
    def per_version(field: str) -> Rows:
        return [([each.model, each.version], getattr(each, field)) for each in versions]

    yield _counter("requests", "Calls that reached an engine", _BY_VERSION, per_version("calls"))
    yield _counter("request_errors", "Those that failed", _BY_VERSION, per_version("errors"))
    yield _gauge("model_memory_bytes", "Zero if it is cold", _BY_VERSION, per_version("memory"))
    for field, (name, meaning, bounds) in _HISTOGRAMS.items():
        family = HistogramMetricFamily(f"inferd_{name}", meaning, labels=_BY_VERSION)
        for labels, histogram in per_version(field):
            if histogram.counts:
                family.add_metric(
                    list(map(str, labels)), _cumulative(histogram, bounds), histogram.total
                )
        yield family


def _cumulative(histogram: Histogram, bounds: list[float]) -> list[tuple[str, float]]:
    pairs = list(zip(histogram.bounds, histogram.counts, strict=True))
    within = [(str(le), sum(n for bound, n in pairs if bound <= le * 1.001)) for le in bounds]
    return [*within, ("+Inf", histogram.count)]


def _counter(name: str, meaning: str, labels: list[str], rows: Rows) -> Metric:
    return _filled(CounterMetricFamily(f"inferd_{name}", meaning, labels=labels), rows)


def _gauge(name: str, meaning: str, labels: list[str], rows: Rows) -> Metric:
    return _filled(GaugeMetricFamily(f"inferd_{name}", meaning, labels=labels), rows)


def _filled(family: CounterMetricFamily | GaugeMetricFamily, rows: Rows) -> Metric:
    for labels, value in rows:
        if value is not None:
            family.add_metric(list(map(str, labels)), float(value))
    return family


class _Collector(Collector):
    def __init__(self, services: Services) -> None:
        self._services, self._loop = services, asyncio.get_running_loop()

    def collect(self) -> Iterable[Metric]:
        snapshot = asyncio.run_coroutine_threadsafe(self._snapshot(), self._loop)
        return families(snapshot.result(_PATIENCE_SECONDS))

    async def _snapshot(self) -> Snapshot:
        services = self._services
        return Snapshot(services.status(), services.usage(), await services.engines.describe())


def _only_at_metrics(metrics: WSGIApplication) -> WSGIApplication:
    """Prometheus's own application answers 200 on every path, which a health probe would trust."""

    def route(request: WSGIEnvironment, respond: StartResponse) -> Iterable[bytes]:
        if request["PATH_INFO"] == "/metrics":
            return metrics(request, respond)
        respond("404 Not Found", [("Content-Type", "text/plain")])
        return [b"This port serves only /metrics. For health, use gRPC's health check.\n"]

    return route
