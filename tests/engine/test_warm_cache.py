"""Which models are in memory."""

import asyncio
from contextlib import closing
from functools import partial

import numpy as np
import pytest

import inferd
import small_models
from harness import Daemon, memory_of, wait_until
from traffic import traffic

SIZE = 1024  # 4 MB of weights, which count for about 8.7 MB: they are stored prepacked too.
FEED = {"x": np.ones((1, SIZE), np.float32)}
SOURCES = {name: small_models.matmul(SIZE, seed) for seed, name in enumerate("abc")}


@pytest.fixture(scope="module")
def room_for_two():
    with closing(Daemon(memory_budget="20MB", log_level="debug")) as daemon:
        yield daemon.start()


@pytest.fixture
def client(room_for_two):
    with room_for_two.connect() as client:
        yield client
        for model in client.models():
            client.remove(model.name)


def load(client, names, **settings):
    for name in names:
        client.load(SOURCES[name], name, **settings)


def warm(client):
    return "".join(model.name for model in client.models() if model.state == "warm")


def test_the_least_recently_used_model_goes_first(client):
    load(client, "ab")
    client.infer("a", FEED)

    load(client, "c")

    assert warm(client) == "ac"


@pytest.mark.parametrize("path", ["lane", "grpc"])
def test_a_call_to_an_evicted_model_loads_it(room_for_two, client, path):
    load(client, "abc")
    assert warm(client) == "bc"

    answer = room_for_two.connect(path).infer("a", FEED)["y"]

    assert answer.tobytes() == small_models.in_process(SOURCES["a"], FEED)["y"].tobytes()
    wait_until(lambda: warm(client) == "ac")  # A lane can answer before the daemon hears.


def test_three_busy_models_share_room_for_two(client):
    load(client, "abc")
    expected = {name: small_models.in_process(SOURCES[name], FEED)["y"] for name in "abc"}
    most = 0

    def call(name):
        return np.array_equal(client.infer(name, FEED, timeout=30)["y"], expected[name])

    with traffic(*(partial(call, name) for name in "aaabbbccc")) as answers:
        while min(map(len, answers)) < 20:
            most = max(most, client.status().engines[0].memory_used)

    assert all(map(all, answers))
    assert 0 < most <= 20e6


def test_a_model_in_use_is_not_evicted(room_for_two, client):
    endless = small_models.model(
        f"""(float[1,{SIZE}] x, int64 n) => (float[1,{SIZE}] y) {{
            h = MatMul(x, w)
            y = Loop(n, , h) <body = g (int64 i, bool go, float[1,{SIZE}] v) => (on, next) {{
                on = Identity(go)
                next = Neg(v)
            }}>
        }}""",
        {"w": np.eye(SIZE, dtype=np.float32)},
    )
    client.load(endless, "a")
    client.unload("a")

    async def while_a_runs():
        async with inferd.aio.connect(room_for_two.address) as caller:
            running = asyncio.create_task(caller.infer("a", FEED | {"n": 2**60}))
            await asyncio.to_thread(wait_until, lambda: warm(client) == "a")
            load(client, "bc")
            assert (warm(client), running.done()) == ("ac", False)
            running.cancel()

    asyncio.run(while_a_runs())


def test_a_pinned_model_stays(client):
    load(client, "a", pin=True)
    load(client, "bc")
    assert warm(client) == "ac"

    client.update("a", pin=False)
    client.infer("b", FEED)

    wait_until(lambda: warm(client) == "bc")


def test_pinned_models_that_leave_no_room_are_named_as_the_cause(client):
    load(client, "ab", pin=True)

    with pytest.raises(inferd.ResourceExhausted, match=r"of which pinned models take 17\.\d MB"):
        load(client, "c")

    assert [model.name for model in client.models()] == ["a", "b"]


def test_a_pinned_model_can_be_replaced_with_no_room_for_both(client):
    load(client, "ab", pin=True)

    assert client.load(SOURCES["c"], "a").version == 2
    assert client.rollback("a").version == 1
    assert warm(client) == "ab"


def test_a_model_that_can_never_fit_is_refused_with_both_sizes(client):
    load(client, "a")

    with pytest.raises(inferd.ResourceExhausted, match=r"needs 3\d\.\d MB, .* budget is 20\.0 MB"):
        client.load(small_models.matmul(2048), "huge")

    assert warm(client) == "a"


def test_an_idle_model_goes_after_its_keep_alive(client):
    load(client, "a", keep_alive="100ms")
    load(client, "b")

    wait_until(lambda: warm(client) == "b")

    assert client.infer("a", FEED)["y"].shape == (1, SIZE)


def test_the_daemons_keep_alive_applies_unless_a_model_has_its_own(start_daemon, shared_cache):
    client = start_daemon(keep_alive="100ms", cache_dir=shared_cache).connect()
    load(client, "a", keep_alive="1h")
    load(client, "b", pin=True)
    load(client, "c")

    wait_until(lambda: warm(client) == "ab")

    assert client.model("a").keep_alive == 3600


def test_models_show_their_use(client):
    load(client, "ab")
    for _ in range(3):
        client.infer("a", FEED)
    with pytest.raises(inferd.InvalidArgument):
        client.infer("a", {})
    client.unload("a")

    a, b = client.models()

    assert (a.state, a.calls, a.errors, a.last_use_time is None) == ("cold", 4, 1, False)
    assert (b.state, b.calls, b.errors, b.last_use_time is None) == ("warm", 0, 0, True)
    assert client.status().engines[0].memory_used == b.memory > b.size


def test_a_load_warms_up_but_a_waiting_call_does_not_wait_for_that(room_for_two, client):
    before = len(room_for_two.logs("warm-up run done"))

    load(client, "a")
    assert len(room_for_two.logs("warm-up run done")) == before + 1
    client.unload("a")
    client.infer("a", FEED)

    assert len(room_for_two.logs("warm-up run done")) == before + 1


def test_a_model_that_refuses_the_warm_up_still_loads(room_for_two, client):
    picky = small_models.model(
        "(float[N] x) => (float[7,11] y) { y = Reshape(x, to) }", {"to": np.array([7, 11])}
    )

    assert client.load(picky, "picky").state == "warm"
    assert room_for_two.logs("warm-up run skipped")[-1]["model"] == "picky"
    client.load(picky, "picky", options={"warmup_shapes": {"x": [77]}})
    assert room_for_two.logs("warm-up run done")[-1]["model"] == "picky"


def test_a_warm_up_that_kills_the_engine_is_left_out(client):
    restarts = client.status().engines[0].restarts
    fatal = small_models.model(
        "(int32[1] x) => (int32[1] y) { z = Sub(x, x) d = Add(z, b) y = Div(a, d) }",
        small_models.FATAL,
    )

    assert client.load(fatal, "fatal").state == "warm"
    assert client.status().engines[0].restarts == restarts + 1


def test_loading_and_unloading_leaves_memory_flat(start_daemon):
    daemon = start_daemon()
    client, engine, readings = daemon.connect(), daemon.engine_pid, []
    client.load(small_models.matmul(2048), "m")  # 17 MB.

    for _ in range(30):
        client.infer("m", {"x": np.ones((1, 2048), np.float32)})
        loaded = memory_of(engine)
        client.unload("m")
        # The call's thread may be a moment behind its answer, and has the model until then.
        wait_until(lambda loaded=loaded: loaded - memory_of(engine) > 14e6)
        readings.append(memory_of(engine))

    assert readings[-1] - readings[2] < 25e6  # glibc may keep one freed copy at a heap's top.


def test_a_large_calls_memory_is_given_back_even_if_it_was_the_models_first(start_daemon):
    daemon = start_daemon()
    client, engine = daemon.connect(), daemon.engine_pid
    client.load(small_models.hungry(), "m")
    client.unload("m")  # So that no warm-up comes before the call.
    before = memory_of(engine)
    assert client.infer("m", {"n": [30 << 20]})["y"] == 2
    assert memory_of(engine) - before > 120e6
    wait_until(lambda: memory_of(engine) - before < 30e6)


def test_the_config_file_preloads_models_and_a_restart_warms_the_pinned(
    start_daemon, shared_cache, tmp_path
):
    (tmp_path / "a.onnx").write_bytes(SOURCES["a"])
    daemon = start_daemon(
        config=f"""
        [models.a]
        source = "{tmp_path}/a.onnx"
        keep_alive = "10m"
        threads = 1
        dimensions = {{ batch = 1 }}

        [models.gone]
        source = "missing.onnx"
        """,
        cache_dir=shared_cache,
    )
    client = daemon.connect()
    (a,) = client.models()
    assert (a.state, a.keep_alive, a.options.threads, a.inputs[0].shape) == (
        "warm",
        600,
        1,
        (1, SIZE),
    )
    assert f"{daemon.folder}/missing.onnx" in daemon.logs("cannot preload a model")[0]["reason"]
    load(client, "b", pin=True)
    load(client, "c")

    daemon.restart()

    assert warm(client) == "ab"
    assert client.model("a").version == 1
