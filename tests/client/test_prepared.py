"""A call that repeats the last one's shapes travels as bare bytes, and nothing else differs."""

import random
import time

import numpy as np
import pytest

import inferd
from inferd.wire import codec, mailbox
from inferd.wire.lane import Lane
from small_models import add, counter, divide, model

PAIR = (
    "(float[N] a, float[N] b) => (float[N] gap, float[N] sum) { gap = Sub(a, b) sum = Add(a, b) }"
)


def floats(*values):
    return np.array(values, np.float32)


@pytest.fixture
def sent(monkeypatch):
    """The frames that went through a lane's socket."""
    frames, send = [], Lane.send
    monkeypatch.setattr(Lane, "send", lambda *args: frames.append(args[1]) or send(*args))
    return frames


def settle(client, name, feed, **options):
    for _ in range(4):
        answer = client.infer(name, feed, **options)
    return answer


def test_a_repeat_is_bare_and_its_outputs_are_the_callers_own(client, name, sent):
    client.load(add(1), name)
    answers = [client.infer(name, {"x": floats(n, -n)})["y"] for n in range(6)]
    assert [type(frame) is bytes for frame in sent] == 3 * [False] + 3 * [True]
    answers[4] += 10
    assert [each.tolist() for each in answers[3:]] == [[4, -2], [15, 7], [6, -4]]


def test_any_change_to_a_call_is_noticed(client, name):
    client.load(model(PAIR), name)
    a, b = floats(5, 7), floats(1, 2)
    for feed, options, expected in [
        ({"b": a, "a": b}, {}, {"gap": [-4, -5], "sum": [6, 9]}),
        ({"a": a[:1], "b": b[:1]}, {}, {"gap": [4], "sum": [6]}),
        ({"a": a[::-1], "b": b.astype(">f4")}, {}, {"gap": [6, 3], "sum": [8, 7]}),
        ({"a": [3, 3], "b": b}, {}, {"gap": [2, 1], "sum": [4, 5]}),
        ({"a": a, "b": b}, {"outputs": ["sum"]}, {"sum": [6, 9]}),
    ]:
        settle(client, name, {"a": a, "b": b})
        for _ in range(5):
            answer = client.infer(name, feed, **options)
            assert {key: value.tolist() for key, value in answer.items()} == expected
    for feed, options in [
        ({"a": a.view(np.int32), "b": b}, {}),
        ({"a": a}, {}),
        ({"a": np.ma.array(a, mask=[1, 0]), "b": b}, {}),
        ({"a": a, "b": b}, {"priority": "urgent"}),
    ]:
        settle(client, name, {"a": a, "b": b})
        with pytest.raises(inferd.InvalidArgument):
            client.infer(name, feed, **options)


def test_a_list_of_outputs_may_be_changed_between_calls(client, name):
    client.load(model(PAIR), name)
    for outputs in (["gap"], []):
        settle(client, name, feed := {"a": floats(5), "b": floats(1)}, outputs=outputs)
        outputs[:] = ["sum"]
        assert client.infer(name, feed, outputs=outputs) == {"sum": 6}
    settle(client, name, feed, version=1)
    with pytest.raises(inferd.InvalidArgument):
        client.infer(name, feed, version=1.0)


def test_outputs_may_change_their_shape_and_a_run_may_fail(client, name):
    client.load(model("(float[3] x) => (int64[1,N] y) { y = NonZero(x) }"), name)
    settle(client, name, {"x": floats(1, 0, 0)})
    assert client.infer(name, {"x": floats(0, 1, 1)})["y"].tolist() == [[1, 2]]
    assert client.infer(name, {"x": floats(0, 0, 1)})["y"].tolist() == [[2]]

    client.load(model("(float[2] x, int64[1] i) => (float[1] y) { y = Gather(x, i) }"), name)
    assert settle(client, name, {"x": floats(3, 4), "i": np.array([1])})["y"] == 4
    with pytest.raises(inferd.RunFailed):
        client.infer(name, {"x": floats(3, 4), "i": np.array([9])})
    assert client.infer(name, {"x": floats(3, 4), "i": np.array([0])})["y"] == 3


def test_a_plan_follows_its_model_through_a_swap_an_unload_and_a_removal(client, name):
    feed = {"x": floats(1)}
    client.load(add(1), name)
    assert settle(client, name, feed) == {"y": 2}
    client.load(model("(float[N] x) => (float[N] z) { z = Neg(x) }"), name)
    assert client.infer(name, feed) == settle(client, name, feed) == {"z": -1}
    client.unload(name)
    assert client.infer(name, feed) == settle(client, name, feed) == {"z": -1}
    client.load(divide(), name)
    with pytest.raises(inferd.InvalidArgument):
        client.infer(name, feed)
    client.remove(name)
    with pytest.raises(inferd.NotFound):
        client.infer(name, feed)


def test_a_trace_sees_each_repeats_own_inputs(client, name):
    client.load(add(1), name)
    settle(client, name, {"x": floats(0)})
    with client.trace(name, keep_inputs=True) as capture:
        for number in range(3):
            client.infer(name, {"x": floats(number)})
    feeds = [each.args.feed for each in client.pull_trace(capture.id).events if each.args.feed]
    assert [codec.unpack(feed)["x"].item() for feed in feeds] == [0, 1, 2]


def test_more_models_than_a_lane_has_plans_for_keep_their_own_answers(client, name):
    source = model(PAIR)
    names = [client.load(source, f"{name}-{n}").name for n in range(18)]
    for _ in range(5):
        for size, each in enumerate(names, 1):
            feed = {"a": np.full(size, size, np.float32), "b": np.ones(size, np.float32)}
            assert client.infer(each, feed)["sum"].tolist() == [size + 1] * size
    for each in names:
        client.remove(each)


def test_no_call_is_missed_or_run_twice_whatever_the_timing(client, name, monkeypatch):
    """Pauses before a call is posted, and long runs, make either end give up polling."""
    client.load(counter(), name)
    chance, posts, exchange = random.Random(0), [], mailbox.exchange

    def exchange_late(*args):
        if chance.random() < 0.05:
            time.sleep(chance.random() * 300e-6)
        posts.append(answer := exchange(*args))
        return answer

    monkeypatch.setattr(mailbox, "exchange", exchange_late)
    for _ in range(10_000):
        n = chance.randrange(200 if chance.random() < 0.03 else 3)
        assert client.infer(name, {"n": np.array(n)})["total"] == n
    assert client.model(name).calls == 10_000
    if not posts:
        pytest.skip("this machine has no core to spare for polling")
