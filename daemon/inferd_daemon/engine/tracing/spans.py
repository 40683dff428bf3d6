"""Continuing a caller's distributed trace, with OpenTelemetry spans that go out by OTLP.

A call only puts its record in a queue. Another thread makes the spans, and a third sends them, so
a collector that is slow or dead costs spans and no time.
"""

import logging
import queue
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from msgspec.structs import replace
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExportResult
from opentelemetry.sdk.trace.sampling import ALWAYS_ON
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from inferd.version import __version__
from inferd_daemon.engine import threads
from inferd_daemon.logs import log
from inferd_daemon.sinks import Record, RequestEvent, Sink
from inferd_daemon.traces.profiles import parse, profiled_runs

_MOST_WAITING, _MOST_SPANS = 256, 8192
_MOST_OPERATORS = 500
"""Of one run. The longest are kept."""
_DELAY_MS, _EXPORT_SECONDS, _CLOSING_SECONDS = 500, 5, 2.0


class SpanSink(Sink):
    def __init__(self, endpoint: str, device: str) -> None:
        logging.getLogger("opentelemetry").setLevel(logging.CRITICAL)  # It logs every attempt.
        url = (
            endpoint if urlsplit(endpoint).path.strip("/") else f"{endpoint.rstrip('/')}/v1/traces"
        )
        resource = Resource.create({"service.version": __version__, "inferd.device": device})
        if str(resource.attributes["service.name"]).startswith("unknown_service"):
            resource = resource.merge(Resource({"service.name": "inferd"}))
        self._provider = TracerProvider(ALWAYS_ON, resource, shutdown_on_exit=False)
        self._exporter = _Exporter(url, timeout=_EXPORT_SECONDS)
        self._provider.add_span_processor(
            BatchSpanProcessor(self._exporter, _MOST_SPANS, _DELAY_MS)
        )
        self._tracer = self._provider.get_tracer("inferd", __version__)
        self._events = queue.Queue[RequestEvent](_MOST_WAITING)
        threads.repeat("spans", 0, self._convert_one)

    def record(self, record: Record) -> None:
        if isinstance(record, RequestEvent):
            with suppress(queue.Full):
                self._events.put_nowait(replace(record, feed=b""))

    def close(self) -> None:
        def flush() -> None:
            self._events.join()
            self._provider.force_flush()

        (flushing := threading.Thread(target=flush, daemon=True)).start()
        flushing.join(_CLOSING_SECONDS)

    def _convert_one(self) -> None:
        event = self._events.get()
        try:
            self._convert(event)
        finally:
            self._events.task_done()

    def _convert(self, event: RequestEvent) -> None:
        offset = time.time_ns() - time.monotonic_ns()

        def add(name: str, parent: Any, span_ns: tuple[int, int], **options: Any) -> Any:
            span = self._tracer.start_span(name, parent, start_time=span_ns[0] + offset, **options)
            if event.error and "kind" in options:
                span.set_status(trace.StatusCode.ERROR, event.error)
            span.end(span_ns[1] + offset)
            return trace.set_span_in_context(span)

        caller = TraceContextTextMapPropagator().extract({"traceparent": event.traceparent})
        names = "model", "version", "request_id", "caller", "inputs"
        about = {f"inferd.{name}": getattr(event, name) for name in names}
        whole = event.arrival_ns, event.answer_ns
        call = add(
            f"infer {event.model}", caller, whole, kind=trace.SpanKind.SERVER, attributes=about
        )
        if not (event.queue_ns and event.run_ns):
            return
        behind = {"inferd.behind": event.behind} if event.behind else {}
        add("queue", call, event.queue_ns, attributes=behind)
        size = event.batch.size if event.batch else 1
        run = add("run", call, event.run_ns, attributes={"inferd.batch_size": size})
        if (profile := event.profile) and (runs := profiled_runs(parse(profile.data))):
            for each in sorted(runs[-1].operators, key=lambda op: -op.dur)[:_MOST_OPERATORS]:
                start, end = (profile.origin_ns + us * 1000 for us in (each.ts, each.ts + each.dur))
                inside = min(start, event.run_ns[1]), min(end, event.run_ns[1])
                add(each.args.op_name, run, inside, attributes={"inferd.node": each.node})


class _Exporter(OTLPSpanExporter):
    _is_failing = False

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        result = SpanExportResult.FAILURE
        with suppress(Exception):
            result = super().export(spans)
        if (fails := result is not SpanExportResult.SUCCESS) and not self._is_failing:
            log.warning("the OTLP collector takes no spans; they are dropped until it does")
        self._is_failing = fails
        return result
