"""Traces of calls that ran together: a batch is one run, with one set of operators."""

from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

import numpy as np
import pytest

import made_traces
import small_models
from command_line import InProcess
from harness import Daemon, wait_until
from traced import contains, spans
from traffic import traffic

SIZE, CALLERS = 1024, 8


@pytest.fixture(scope="module", params=["run", "session"])
def client(request, shared_cache):
    """Its model is kept busy by more callers than it runs at once."""
    with closing(Daemon(profiler=request.param, cache_dir=shared_cache)) as daemon:
        client = daemon.start().connect()
        client.load(small_models.matmul(SIZE), "m", options={"parallel_runs": 1, "threads": 1})
        call = partial(client.infer, "m", {"x": np.ones((2, SIZE), np.float32)})
        with traffic(*[lambda: bool(call())] * CALLERS):
            yield client


def capture(client, **options):
    started = client.start_trace(**options)
    wait_until(lambda: client.status().capture is None)
    return client.pull_trace(started.id)


def record(client, runs=30, **options):
    """A trace that holds a batch."""
    return wait_until(lambda: spans(t := capture(client, runs=runs, **options), "batch") and t)


def by_run(trace):
    """The events of each run and its requests, by category."""
    found = defaultdict(lambda: defaultdict(list))
    for event in trace.events:
        if key := event.args.batch_id or event.args.request_id:
            found[key][event.cat].append(event)
    return found.values()


def assert_each_run_has_its_operators_once(trace):
    assert trace.header.complete
    for events in by_run(trace):
        (op,) = events["op"]
        first = min(events["request"], key=lambda request: request.ts)
        size = first.args.batch_size or 1
        assert op.args.request_id == first.args.request_id
        assert op.args.inputs.startswith(f"float32[{2 * size},{SIZE}]")
        assert all(contains(each, op) for each in (first, *events["batch"]))
        assert len(events["batch"]) == (size > 1)
        assert len(events["run"]) == len(events["request"]) <= size
        assert len({(run.ts, run.dur, run.args.writing_us) for run in events["run"]}) == 1
        assert all(run.args.profiled for run in events["run"])


def test_a_batch_has_its_operators_once_under_its_first_request(client):
    trace = record(client)
    assert_each_run_has_its_operators_once(trace)
    report, (node,) = trace.report(), trace.report().nodes
    assert report.runs == report.profiled_requests == report.latency.count == 30
    assert report.batches == len(spans(trace, "batch"))
    assert node.calls == report.profiled_runs == 30 - report.batched_requests + report.batches
    (version,) = report.versions
    assert version.macs == node.macs > version.macs_per_request
    assert version.macs_per_request == pytest.approx(2 * SIZE * SIZE, rel=0.001)
    assert "ran in batches" in report.notes[0]


def test_a_sampled_request_has_the_operators_of_its_whole_batch(client):
    trace = record(client, runs=6, sample=3)
    assert_each_run_has_its_operators_once(trace)
    assert (trace.header.runs, trace.header.sample, trace.header.slower_than) == (6, 3, None)
    assert "One request in 3 was recorded." in trace.report().notes


def test_a_slow_request_has_the_operators_though_the_rest_of_its_batch_is_not_kept(client):
    def splitting_a_batch():
        least = record(client).report().latency.p50_us / 1e6
        trace = capture(client, duration="100ms", slower_than=least, sample=1)
        assert trace.header.slower_than == pytest.approx(least, abs=1e-6)
        parts = (events["request"] for events in by_run(trace))
        return any(len(kept) < kept[0].args.batch_size for kept in parts) and trace

    assert_each_run_has_its_operators_once(trace := wait_until(splitting_a_batch))
    assert "Only requests that took" in trace.report().notes[0]


def test_a_batch_counts_as_profiled_for_all_its_requests_or_for_none(client):
    trace = record(client, runs=60, slower_than=0, sample=20)
    for events in by_run(trace):
        assert {run.args.profiled for run in events["run"]} == {bool(events["op"])}


def test_the_calls_of_a_batch_that_fails_are_traced_as_they_ran_again(client):
    lookup = small_models.model(
        f"(int64[N] id) => (float[N,{SIZE}] y) {{ row = Gather(w, id) y = MatMul(row, w) }}",
        {"w": np.eye(SIZE, dtype=np.float32)},
    )
    assert client.load(lookup, "lookup", options={"parallel_runs": 1}).batching.enabled
    ids = [SIZE if n % 6 == 5 else n for n in range(48)]
    with client.trace("lookup") as started, ThreadPoolExecutor(CALLERS) as pool:
        calls = [pool.submit(client.infer, "lookup", {"id": np.array([n])}) for n in ids]
    trace = client.pull_trace(started.id)
    report = trace.report()
    assert report.failed_runs == sum(bool(call.exception()) for call in calls) == 8
    assert (report.runs, report.complete) == (48, True)
    for events in by_run(trace):
        if not events["request"][0].args.error:
            assert events["op"][-1].args.outputs == f"float32[{len(events['request'])},{SIZE}]"


def made(size, us):
    """Thirty batches, in each of which the one node takes so long."""
    return made_traces.trace([made_traces.run({"/a/MatMul": us}, batch_size=size)] * 30)


def test_a_diff_divides_a_batch_among_its_requests_and_says_that_batches_differ():
    diff = made(1, 1000).diff(made(4, 4000))
    (model,) = diff.models
    assert not diff.slower_than(0.1)
    assert (model.runs, model.run.after_us, model.modules[0].after_us) == ((30, 30), 1000, 1000)
    assert any("1.0 requests on average, then 4.0" in caveat for caveat in model.caveats)
    assert made(4, 4000).diff(made(4, 6000)).slower_than(0.1)


def test_the_page_draws_a_batch_and_counts_all_its_requests_as_profiled():
    page = made(4, 4000).to_html()
    assert page.count("first in a batch of 4.") == 3
    assert "120 profiled" in page


def test_a_trace_of_batches_from_a_file_is_reported_with_their_sizes(tmp_path, capsys):
    path = made_traces.saved(made(4, 4000), tmp_path / "batches.json")
    text = InProcess(capsys)("trace", "report", path).out
    assert "120 of the requests ran in batches, of up to 4." in text
    assert "QUEUE  BATCH" in text
    assert "Operators were timed in" not in text
