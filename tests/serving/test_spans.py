"""A caller's distributed trace goes on into inferd, and reaches an OTLP receiver."""

import socket
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

import small_models
import text_models
import web
from harness import Daemon, wait_until

X = {"x": np.ones((1, 4), np.float32)}
PARENT = "00f067aa0ba902b7"


@pytest.fixture(scope="module")
def receiver(optional):
    """It decodes what comes to /v1/traces with OpenTelemetry's own protos."""
    protos = optional("opentelemetry.proto.collector.trace.v1.trace_service_pb2")

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            if self.path == "/v1/traces":
                for each in protos.ExportTraceServiceRequest.FromString(body).resource_spans:
                    server.spans += [span for scope in each.scope_spans for span in scope.spans]
            self.send_response(200)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.spans = []
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def daemon(receiver, shared_cache, tmp_path_factory):
    settings = {"otlp_endpoint": f"http://127.0.0.1:{receiver.server_port}", "http": "127.0.0.1:0"}
    with closing(Daemon(cache_dir=shared_cache, **settings)) as own:
        own.start().connect().load(small_models.relu(), "m")
        own.connect().load(text_models.folder(tmp_path_factory.mktemp("text")), "text")
        yield own


@pytest.fixture
def within(optional):
    """Makes a span of the caller's the current one."""
    trace = optional("opentelemetry.trace")

    def use(trace_id, flags=1):
        context = trace.SpanContext(trace_id, int(PARENT, 16), False, trace.TraceFlags(flags))
        return trace.use_span(trace.NonRecordingSpan(context))

    return use


def spans_of(receiver, trace_id, count=3):
    def found():
        own = {s.name: s for s in list(receiver.spans) if int.from_bytes(s.trace_id) == trace_id}
        return len(own) >= count and own

    return wait_until(found)


def by_http(daemon, traceparent):
    body, headers = web.tensor("x", "FP32", [1, 4], [1] * 4), {"traceparent": traceparent}
    assert web.request(f"{daemon.http_url}/v2/models/m/infer", body, headers).status == 200


def test_every_way_in_continues_the_trace(daemon, receiver, within, optional):
    lane, remote = daemon.connect(), daemon.connect("grpc")
    for _ in range(5):  # So that the call is prepared, and would carry no context.
        lane.infer("m", X)
    with within(1):
        lane.infer("m", X)
    with within(2):
        remote.infer("m", X)
    by_http(daemon, f"00-{3:032x}-{PARENT}-01")
    triton = optional("tritonclient.grpc")
    with triton.InferenceServerClient(daemon.tcp_address) as peer:
        given = triton.InferInput("x", [1, 4], "FP32").set_data_from_numpy(X["x"])
        peer.infer("m", [given], headers={"traceparent": f"00-{4:032x}-{PARENT}-01"})
    with within(5):
        lane.embed("text", ["a b"])

    for trace_id in range(1, 6):
        spans = spans_of(receiver, trace_id)
        call, queue, run = (
            spans.pop("infer m", None) or spans["infer text"],
            spans["queue"],
            spans["run"],
        )
        assert call.parent_span_id.hex() == PARENT
        assert queue.parent_span_id == run.parent_span_id == call.span_id
        assert call.start_time_unix_nano <= queue.end_time_unix_nano <= run.start_time_unix_nano
        assert run.end_time_unix_nano <= call.end_time_unix_nano


def test_timed_operators_are_spans_and_the_id_is_in_the_trace(daemon, client, receiver, within):
    with client.trace("m") as capture, within(0xABC):
        client.infer("m", X)
    spans = spans_of(receiver, 0xABC, 4)
    assert spans["Relu"].parent_span_id == spans["run"].span_id
    (request,) = (each for each in client.pull_trace(capture.id).events if each.cat == "request")
    assert request.args.trace_id == f"{0xABC:032x}"


def test_only_a_sampled_and_well_formed_context_gives_spans(daemon, client, receiver, within):
    receiver.spans.clear()
    client.infer("m", X)
    for context in (f"00-{7:032x}-{PARENT}-00", f"00-{0:032x}-{PARENT}-01", "nonsense"):
        by_http(daemon, context)
    with within(8), pytest.raises(Exception, match="lacks 'x'"):
        client.infer("m", {})
    assert "lacks 'x'" in spans_of(receiver, 8, 1)["infer m"].status.message
    assert len(receiver.spans) == 1


def test_a_collector_that_never_answers_fails_no_call_and_holds_up_no_stop(
    start_daemon, shared_cache, within
):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        endpoint = f"http://127.0.0.1:{silent.getsockname()[1]}"
        daemon = start_daemon(otlp_endpoint=endpoint, cache_dir=shared_cache)
        (client := daemon.connect()).load(small_models.relu(), "m")
        with within(9):
            assert all(client.infer("m", X, timeout=4)["y"].all() for _ in range(4000))
        assert daemon.stop() == 0
