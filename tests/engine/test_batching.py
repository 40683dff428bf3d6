"""Batching: where it turns itself on, and that no caller can tell."""

import asyncio
import itertools
from functools import partial

import numpy as np
import pytest

import inferd
import small_models
from harness import Daemon, wait_until
from processes import cpu_seconds
from small_models import FRAMES, model
from traffic import traffic

ROWS = "(float[N,4] x) => (float[N,4] y)"
AXIS = "axis = Constant<value = int64[1] {%d}>()"
W = {"w": np.arange(16, dtype=np.float32).reshape(4, 4)}

SAFE = {
    "dense": model(f"{ROWS} {{ h = MatMul(x, w)  y = Softmax(h) }}", W),
    "sum of each row": model(f"{ROWS} {{ {AXIS % 1}  s = ReduceSum(x, axis)  y = Sub(x, s) }}"),
    "there and back": model(f"{ROWS} {{ t = Transpose(x)  r = Relu(t)  y = Transpose(r) }}"),
}
UNSAFE = {
    "sum of all rows": model(f"{ROWS} {{ {AXIS % 0}  s = ReduceSum(x, axis)  y = Sub(x, s) }}"),
    "softmax over rows": model(f"{ROWS} {{ y = Softmax<axis = 0>(x) }}"),
    "running sum": model(f"{ROWS} {{ a = Constant<value = int64 {{0}}>()  y = CumSum(x, a) }}"),
    "rows against rows": model(
        f"{ROWS} {{ t = Transpose(x)  g = MatMul(x, t)  y = MatMul(g, x) }}"
    ),
    "scaled by the count": model(
        f"{ROWS} {{ n = Shape<end = 1>(x)  f = Cast<to = 1>(n)  y = Div(x, f) }}"
    ),
    "dynamic quantization": model(
        f"{ROWS} {{ q, s, z = DynamicQuantizeLinear(x)  y = DequantizeLinear(q, s, z) }}"
    ),
    "random": model(f"{ROWS} {{ y = RandomUniformLike(x) }}"),
    "fixed batch": model("(float[1,4] x) => (float[1,4] y) { y = Relu(x) }"),
    # Rows mix only above 1000, which no probe's inputs reach: only the graph can show it.
    "hidden from a probe": model(
        f"{ROWS} {{ {AXIS % 0}  d = Sub(x, k)  r = Relu(d)"
        "  s = ReduceMax(r, axis)  y = Add(x, s) }",
        {"k": np.float32(1000)},
    ),
}
LOOKUP = model("(int64[N] i) => (float[N,4] y) { y = Gather(w, i) }", W)


@pytest.fixture(scope="module")
def daemon():
    own = Daemon(cores=2)
    own.start().connect().load(small_models.counter(), "counter")
    yield own
    own.close()


def together(daemon, name, feeds, path="lane"):
    """Each call's outputs or error, and the largest batch. They queue behind two endless runs."""
    client, pid = daemon.connect(), daemon.engine_pid

    async def main():
        async with inferd.aio.connect(daemon.connect(path).address) as own:
            before = cpu_seconds(pid)
            endless = [asyncio.create_task(own.infer("counter", {"n": 2**62})) for _ in range(2)]
            await asyncio.to_thread(wait_until, lambda: cpu_seconds(pid) > before + 0.1)
            calls = [asyncio.create_task(own.infer(name, feed)) for feed in feeds]
            await asyncio.to_thread(wait_until, lambda: cpu_seconds(pid) > before + 0.5)
            for each in endless:
                each.cancel()
            return await asyncio.gather(*calls, return_exceptions=True)

    with client.trace(name) as capture:
        answers = asyncio.run(main())
    events = client.pull_trace(capture.id).events
    return answers, max(event.args.batch_size or 1 for event in events if event.cat == "run")


def rows(count, seed):
    return {"x": np.random.default_rng(seed).standard_normal((count, 4), np.float32)}


def assert_as_alone(source, feeds, answers):
    session = small_models.open_session(source)
    names = [output.name for output in session.get_outputs()]
    for feed, answer in zip(feeds, answers, strict=True):
        for name, expected in zip(names, session.run(names, feed), strict=True):
            np.testing.assert_allclose(answer[name], expected, atol=1e-5, strict=True)


@pytest.mark.parametrize("kind", [*SAFE, *UNSAFE])
def test_it_is_on_only_where_rows_are_independent(client, kind):
    batching = client.load((SAFE | UNSAFE)[kind], "verdict").batching
    assert (batching.enabled, bool(batching.reason)) == (kind in SAFE, True), batching.reason


@pytest.mark.parametrize("path", ["lane", "grpc"])
def test_calls_that_wait_run_together_and_each_gets_its_own_rows(daemon, client, name, path):
    client.load(SAFE["dense"], name)
    feeds = [rows(seed % 4, seed) for seed in range(8)]
    answers, largest = together(daemon, name, feeds, path)
    assert_as_alone(SAFE["dense"], feeds, answers)
    assert largest > 1


def test_a_model_that_sums_over_rows_answers_eight_callers_as_it_would_each_alone(daemon, client):
    source = UNSAFE["sum of all rows"]
    assert "ReduceSum" in client.load(source, "sums").batching.reason
    answers, largest = together(daemon, "sums", feeds := [rows(2, seed) for seed in range(8)])
    assert_as_alone(source, feeds, answers)
    assert largest == 1


@pytest.mark.parametrize(("kind", "mode"), [("dense", "off"), ("dynamic quantization", "on")])
def test_a_user_can_overrule_the_verdict(daemon, client, name, kind, mode):
    client.load((SAFE | UNSAFE)[kind], name, options={"batching": mode})
    _, largest = together(daemon, name, [rows(1, seed) for seed in range(8)])
    assert (largest > 1) == (mode == "on")
    assert f"{mode}: as asked" in daemon.ctl("model", "show", name).stdout


def frames(length, count=8):
    random = np.random.default_rng(length)
    shapes = {"x": (1, length), "s": (1, 64)}
    return [{k: random.random(v, np.float32) for k, v in shapes.items()} for _ in range(count)]


def proofs(daemon, name):
    lines = daemon.logs("shape batched") + daemon.logs("shape not batched")
    return {line["shapes"]: line.get("reason") for line in lines if line["model"] == name}


def test_a_shape_runs_singly_until_it_is_proved_and_for_good_if_it_mixes(daemon, client, name):
    assert "for each shape once it is proved" in client.load(FRAMES, name).batching.reason
    feeds = frames(128) + frames(40)
    answers, largest = together(daemon, name, feeds)
    assert_as_alone(FRAMES, feeds, answers)
    assert largest == 1

    wait_until(lambda: len(proofs(daemon, name)) == 2)
    expected = {"[n,40] [n,64]": None, "[n,128] [n,64]": "Tile node 'tiled' mixes rows"}
    assert proofs(daemon, name) == expected
    client.unload(name)  # The proof outlasts the model's stay in memory.
    client.infer(name, feeds[0])
    for feeds, is_batched in ((frames(128), False), (frames(40), True), (frames(16), True)):
        answers, largest = together(daemon, name, feeds)
        assert_as_alone(FRAMES, feeds, answers)
        assert (largest > 1) == is_batched


def test_twelve_busy_callers_each_get_their_own_frames(daemon, client, name):
    client.load(FRAMES, name)

    def call(feed):
        return np.array_equal(client.infer(name, feed)["y"], feed["x"] + np.tile(feed["s"], 2))

    with traffic(*(partial(call, feed) for feed in frames(128, 12))) as answers:
        answers.advance(250)
    assert all(map(all, answers))


def test_proofs_are_for_shapes_that_recur_and_their_number_is_bounded(daemon, client, name):
    client.load(FRAMES, name)
    together(daemon, name, frames(99, 1))
    recurring = [feed for length in range(100, 200) for feed in frames(length, 2)]
    wait_until(lambda: list(client.infer_many(name, recurring)) and len(proofs(daemon, name)) >= 64)
    together(daemon, name, frames(200))
    client.load(FRAMES, "later")  # Proofs are made in order, so this one comes after any other.
    together(daemon, "later", frames(200))
    wait_until(lambda: proofs(daemon, "later"))
    assert len(proofs(daemon, name)) == 64
    assert "[n,99] [n,64]" not in proofs(daemon, name)


def test_one_bad_call_does_not_fail_its_batch(daemon, client, name):
    assert client.load(LOOKUP, name).batching.enabled
    feeds = [{"i": np.array([index])} for index in (0, 1, 99, 2, 3, 0)]
    answers, _ = together(daemon, name, feeds)
    assert isinstance(answers.pop(2), inferd.RunFailed)
    assert_as_alone(LOOKUP, feeds[:2] + feeds[3:], answers)


def test_minilm_is_batched_by_length_and_its_quantized_form_not_at_all(
    daemon, client, minilm, download
):
    assert client.load(minilm, "minilm").batching.any_shape
    tokens = [np.full((1, 8 + n % 2), 2000 + n) for n in range(6)]
    feeds = [{"input_ids": t, "attention_mask": t // t, "token_type_ids": t * 0} for t in tokens]
    answers, largest = together(daemon, "minilm", feeds)
    assert_as_alone(minilm, feeds, answers)
    assert 1 < largest <= 3
    int8 = download("hf://Xenova/all-MiniLM-L6-v2/onnx/model_quantized.onnx")
    assert "dynamically quantized" in client.load(int8, "int8").batching.reason


def test_infer_many_keeps_the_order_though_its_source_reuses_one_array(either_client, name):
    def feeds():
        x = np.empty((300, 4), np.float32)
        for number in range(200):
            x[:] = number
            yield {"x": x}

    either_client.load(small_models.relu(), name)
    answers = either_client.infer_many(name, feeds())
    assert [set(answer["y"].flat) for answer in answers] == [{n} for n in range(200)]


def test_infer_many_fails_in_its_place_and_may_be_left_early(either_client, name):
    either_client.load(LOOKUP, name)
    answers = either_client.infer_many(name, [{"i": [index]} for index in (0, 1, 99, 2)])
    assert [next(answers)["y"][0, 0] for _ in range(2)] == [0, 4]
    with pytest.raises(inferd.RunFailed):
        next(answers)
    for _ in range(3):  # Each takes most of the client's lanes, so each must give them back.
        endless = either_client.infer_many(name, itertools.repeat({"i": [1]}), timeout=30)
        assert next(endless)["y"][0, 0] == 4
        endless.close()
    with pytest.raises(inferd.InvalidArgument, match="a list or an iterator"):
        next(either_client.infer_many(name, {"i": [1]}))


def test_infer_many_takes_an_async_source(daemon, client, name):
    async def feeds():
        for index in range(4):
            yield {"i": [index]}

    async def main():
        async with inferd.aio.connect(daemon.address) as own:
            return [answer["y"][0, 0] async for answer in own.infer_many(name, feeds())]

    client.load(LOOKUP, name)
    assert asyncio.run(main()) == [0, 4, 8, 12]
