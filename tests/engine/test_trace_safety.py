"""Starting a trace harms no call, whatever is running, and leaves nothing behind."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

import numpy as np
import pytest

import small_models
from harness import Daemon, memory_of, wait_until
from processes import cpu_seconds
from small_models import in_process, model
from traffic import traffic

POOLED = {"batching": "off", "threads": 2}
LONG, SHORT = (np.arange(rows * 256, dtype=np.float32).reshape(-1, 256) for rows in (4096, 1))
SINK = """
import os
from inferd_daemon.sinks import Interest, Sink

class WhenAsked(Sink):
    def __init__(self, path):
        self.path = path

    def sample(self, model):
        return Interest(operators=True) if os.path.exists(self.path) else None

    def record(self, record):
        if getattr(record, "profile", None):
            with open(self.path, "ab") as file:
                file.write(record.profile.data)
"""


@pytest.fixture(scope="module")
def asking(tmp_path_factory):
    """While this file is there, the daemon's sink has calls profiled, and adds their profiles."""
    (folder := tmp_path_factory.mktemp("sink")).joinpath("asked.py").write_text(SINK)
    return folder / "profiles"


@pytest.fixture(scope="module")
def daemon(asking):
    config = f'[sinks.mine]\nclass = "asked:WhenAsked"\noptions = {{ path = "{asking}" }}'
    with closing(Daemon(config, env={"PYTHONPATH": asking.parent})) as own:
        yield own.start()


def by_capture(client, name, asking):
    with client.trace(name) as capture:
        client.infer(name, {"x": SHORT})
    return "MatMul" in [event.args.op_type for event in client.pull_trace(capture.id).events]


def by_profile(client, name, asking):
    return client.profile(name, {"x": SHORT})[1].report().operators[0].op_type == "MatMul"


def by_sink(client, name, asking):
    asking.touch()
    try:
        client.infer(name, {"x": SHORT})
        return wait_until(lambda: b"MatMul" in asking.read_bytes())
    finally:
        asking.unlink()


@pytest.mark.parametrize("profile_a_run", [by_capture, by_profile, by_sink])
def test_a_long_run_does_not_notice_a_models_first_profile(daemon, client, asking, profile_a_run):
    """The first copy is warmed up by its load. The others are loaded by their first call."""
    client.load(small_models.shifts(100), profile_a_run.__name__, options=POOLED)
    profile_beside_a_long_run(daemon, client, profile_a_run, asking)


def test_nor_does_it_for_a_model_that_cannot_be_primed(start_daemon, optional):
    library = optional("onnxruntime_extensions").get_library_path()
    client = (daemon := start_daemon(config=f'[custom_ops]\ntext = "{library}"')).connect()
    client.load(small_models.shifts(100), "by_capture", options=POOLED | {"custom_ops": ["text"]})
    profile_beside_a_long_run(daemon, client, by_capture, None)


def profile_beside_a_long_run(daemon, client, profile_a_run, asking):
    name, pid = profile_a_run.__name__, daemon.engine_pid
    with ThreadPoolExecutor(1) as pool:
        for _ in range(2):
            started = cpu_seconds(pid) + 0.1
            long = pool.submit(client.infer, name, {"x": LONG})
            wait_until(lambda started=started, long=long: cpu_seconds(pid) > started or long.done())
            assert profile_a_run(client, name, asking)
            assert np.array_equal(long.result()["y"], np.roll(LONG, 100, axis=1))
            client.unload(name)
    assert daemon.engine_pid == pid


def test_unprofiled_runs_leave_no_log_of_their_loops_to_grow(daemon, client, name):
    """onnxruntime would keep 8 bytes for each of these 320,000 products."""
    client.load(small_models.shifts(400, 42), name, options=POOLED)
    feed = {"x": np.ones((42, 42), np.float32)}  # Just large enough for two threads to share.
    for _ in range(200):
        client.infer(name, feed)
    before = memory_of(daemon.engine_pid)
    for _ in range(800):
        client.infer(name, feed)
    assert memory_of(daemon.engine_pid) - before < 1_500_000


@pytest.mark.parametrize("profiler", ["run", "session"])
def test_a_trace_does_not_disturb_a_seeded_sequence(daemon, start_daemon, name, profiler):
    source = model("() => (float[4] y) { y = RandomUniform<seed = 5.0, shape = [4]>() }")
    session = small_models.open_session(source)
    client = (daemon if profiler == "run" else start_daemon(profiler=profiler)).connect()
    client.load(source, name)
    drawn = [client.infer(name, {})["y"]]
    with client.trace():
        drawn.append(client.infer(name, {})["y"])
    drawn.append(client.infer(name, {})["y"])
    assert np.array_equal(drawn, [session.run(None, {})[0] for _ in drawn])


def test_a_model_that_runs_for_ever_on_no_input_still_loads(client, name):
    endless = model(
        """(int64 n) => (float total) <int64 n = {4611686018427387904}, float zero = {0}> {
        total = Loop(n, , zero) <body = g (int64 i, bool go, float sum) => (bool on, float more) {
            on = Identity(go)  more = Add(sum, sum)
        }>
    }"""
    )
    client.load(endless, name, options={"warmup_shapes": {"n": ()}})
    assert client.infer(name, {"n": 3})["total"] == 0


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("options", [{}, POOLED], ids=["default", "pooled"])
def test_eight_callers_of_minilm_do_not_notice_200_traces(start_daemon, minilm, options):
    daemon, random = start_daemon(), np.random.default_rng(0)
    operator = daemon.connect()
    operator.load(minilm, "minilm", options=options)

    def call(client, feed, expected):
        answer = client.infer("minilm", feed)["last_hidden_state"]
        np.testing.assert_allclose(answer, expected, rtol=0, atol=2e-5, strict=True)

    callers = []
    for length in (16, 16, 16, 16, 40, 40, 128, 512):
        ids = random.integers(1000, 30_000, (1, length))
        feed = {"input_ids": ids, "attention_mask": ids // ids, "token_type_ids": ids * 0}
        expected = in_process(minilm, feed)["last_hidden_state"]
        callers.append(partial(call, daemon.connect(), feed, expected))
    runs = 0
    with traffic(*callers) as answers:
        for number in range(200):
            if number % 10 == 0:  # So that traces also meet copies that were never profiled.
                operator.unload("minilm")
                answers.advance(1)
            with operator.trace() as capture:
                answers.advance(1)
            runs += operator.pull_trace(capture.id).report().runs
            operator.remove_trace(capture.id)
    print(f"{sum(map(len, answers))} calls, {runs} of them traced")
    assert runs >= 200
    assert daemon.status().engines[0].restarts == 0
