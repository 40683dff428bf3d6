"""Tensors that stay in the engine: handles, carried outputs, and who may use them."""

import asyncio
import copy
import gc
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import grpc
import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import decoders
import inferd
import small_models
from decoders import AUDIO, CARRY, EMPTY, token
from harness import wait_until
from inferd.v1 import sessions_pb2, sessions_pb2_grpc, values_pb2
from inferd.wire import lane

X = np.arange(3, dtype=np.float32)


@pytest.fixture(scope="module")
def pair(daemon):
    client = daemon.connect()
    client.load(small_models.add(1), "sessions-add")
    return decoders.load(client, "sessions")


@pytest.fixture
def add(pair):
    return "sessions-add"


def listed(client, session):
    return next((each for each in client.sessions() if each.id == session.id), None)


def test_a_carried_cache_gives_what_onnxruntime_gives(either_client, pair):
    with either_client.session(CARRY) as session:
        assert_array_equal(list(decoders.decode(session, pair, 40)), decoders.expected(40))
        seen = listed(either_client, session)
    assert (seen.steps, seen.device, seen.models) == (41, "cpu", tuple(f"{n}:1" for n in pair))
    assert seen.size >= 4 * 40 * decoders.WIDTH * 4
    assert not listed(either_client, session)


def test_handles_passed_by_hand_give_the_same_and_old_ones_go(either_client, pair):
    with either_client.session() as session:
        audio = session.upload(AUDIO)
        feed = session.infer(pair[0], {"audio": audio}, keep="memory") | EMPTY
        for step, wanted in enumerate(decoders.expected(20)):
            out = session.infer(pair[1], feed | {"token": token(step)}, keep=["present.*"])
            assert_array_equal(out.pop("logits"), wanted)
            feed |= {name.replace("present", "past"): handle for name, handle in out.items()}
        handle = out["present.0.key"]
        assert (handle.shape, handle.dtype) == ((20, 16), np.float32)
        assert repr(handle) == "<inferd.Handle float32[20,16]>"
        wait_until(lambda: listed(either_client, session).tensors == 6)  # With no further call.


@pytest.mark.parametrize("path", ["lane", "grpc"])
def test_the_async_client_has_sessions_too(daemon, client, pair, path):
    async def utterance(client):
        async with client.session(CARRY) as session:
            audio = await session.upload(AUDIO)
            feed, found = await session.infer(pair[0], {"audio": audio}, keep=["memory"]), []
            for step in range(10):
                inputs = feed | {"token": token(step)} | ({} if step else EMPTY)
                found.append((await session.infer(pair[1], inputs))["logits"])
            assert_array_equal(await session.read(audio), AUDIO)
            del audio
            async with asyncio.timeout(30):
                while next(s for s in await client.sessions() if s.id == session.id).tensors != 5:
                    await asyncio.sleep(0.02)
            return found

    async def main():
        async with inferd.aio.connect(
            daemon.address if path == "lane" else daemon.tcp_address
        ) as c:
            return await asyncio.gather(*(utterance(c) for _ in range(4)))

    assert_array_equal(asyncio.run(main()), [decoders.expected(10)] * 4)


def test_what_crosses_the_lane_does_not_grow_with_the_cache(client, pair, monkeypatch):
    frames, real = [], lane.Lane.send
    monkeypatch.setattr(lane.Lane, "send", lambda *args: (frames.append(args[1]), real(*args)))
    with client.session(CARRY) as session:
        list(decoders.decode(session, pair, 300))
    steps = frames[2:301]
    assert len({len(lane._encode(step)) for step in steps}) == 1
    assert not any(step.request.payload_size for step in steps)


@pytest.mark.parametrize(
    ("kind", "array"),
    [
        ("float", np.array(2.5, np.float32)),
        ("float", np.zeros((2, 0), np.float32)),
        ("float", np.arange(2**20, dtype=np.float32)),
        ("bool", np.array([True, False])),
        ("bfloat16", np.array([1.5, -2], ml_dtypes.bfloat16)),
        ("string", np.array(["é", ""], object)),
    ],
    ids=["scalar", "empty", "large", "bool", "bfloat16", "string"],
)
def test_any_tensor_can_be_uploaded_used_kept_and_read(either_client, name, kind, array):
    graph = f"({kind}[] x) => ({kind}[] y) {{ y = Identity(x) }}"
    either_client.load(small_models.model(graph), name)
    with either_client.session() as session:
        handle = session.upload(array)
        kept = session.infer(name, {"x": handle}, keep=["y"])["y"]
        session.upload(np.ones(2**20, np.float32))  # Which takes the same place in the lane.
        assert (kept.dtype, kept.shape) == (array.dtype, array.shape)
        for got in session.read(handle), session.read(kept), session.infer(name, {"x": kept})["y"]:
            assert_array_equal(got, array, strict=True)


def test_a_kept_output_that_is_an_input_does_not_change_with_the_lane(client, name):
    client.load(small_models.model("(float[N] x) => (float[N] x) { y = Relu(x) }"), name)
    with client.session() as session:
        ones = session.infer(name, {"x": np.ones(5000, np.float32)}, keep=["x"])["x"]
        session.infer(name, {"x": np.zeros(5000, np.float32)})
        assert session.read(ones).all()


def test_a_carried_output_comes_back_only_if_asked_for_and_a_given_input_wins(either_client, add):
    with either_client.session({"y": "x"}) as session:
        assert session.infer(add, {"x": X}) == {}
        assert_array_equal(session.infer(add, {}, outputs=["y"])["y"], X + 2)
        assert_array_equal(session.read(session.infer(add, {}, keep=["y"])["y"]), X + 3)
        assert_array_equal(session.infer(add, {"x": X}, outputs=["y"])["y"], X + 1)
        assert_array_equal(session.infer(add, {}, outputs=["y"])["y"], X + 2)


def test_outputs_are_carried_from_one_model_to_another_and_by_several_stars(client, pair):
    with client.session({"memory": "memory", "present.*.*": "past.*.*"}) as session:
        session.infer(pair[0], {"audio": AUDIO})
        session.infer(pair[1], {"token": token(0), **EMPTY})
        assert_array_equal(
            session.infer(pair[1], {"token": token(1)})["logits"], decoders.expected(2)[1]
        )


def test_a_call_that_fails_leaves_the_session_as_it_was(either_client, pair):
    with either_client.session(CARRY | {"memory": "memory"}) as session:
        with pytest.raises(inferd.NotFound, match="nothing"):
            session.infer("nothing", {})
        steps = decoders.decode(session, pair, 3)
        found = [next(steps)]
        wrong, large = session.upload(np.zeros((2, 3))), np.zeros((2**16, 17), np.float32)
        for error, message, model, inputs, keep in [
            (inferd.RunFailed, "Gather", pair[1], {"token": np.array([999])}, []),
            (inferd.InvalidArgument, "lacks 'token'", pair[1], {}, []),
            (inferd.InvalidArgument, "no output 'z*'", pair[1], {"token": token(1)}, ["z*"]),
            (inferd.InvalidArgument, "is a session's float64[2,3]", pair[0], {"audio": wrong}, []),
            (inferd.InvalidArgument, "has no input 'x'", pair[0], {"x": wrong}, []),
            (inferd.InvalidArgument, "float32[65536,17]", pair[0], {"audio": large}, []),
            (inferd.NotFound, "nothing", "nothing", {"x": large}, []),
        ]:
            with pytest.raises(error, match=re.escape(message)):
                session.infer(model, inputs, keep=keep)
        assert_array_equal([*found, *steps], decoders.expected(3))


def test_only_tensors_are_kept(either_client, name):
    graph = "(float[N] x) => (seq(float[N]) y) { y = SequenceConstruct(x) }"
    either_client.load(small_models.model(graph), name)
    with either_client.session() as session:
        with pytest.raises(inferd.InvalidArgument, match="only tensors, and output 'y'"):
            session.infer(name, {"x": X}, keep=["y"])
        with pytest.raises(inferd.InvalidArgument, match="only tensors"):
            session.upload([X, X])
        assert_array_equal(session.infer(name, {"x": X})["y"], [X])


@pytest.mark.parametrize(
    ("carry", "message"),
    [
        ({"present.*": "past"}, "as many `*`"),
        ({"****": "****"}, "more than 3"),
        ({"present.0.key": "k", "present.1.key": "k"}, "carries both"),
        (["present.*"], "carry is a dict"),
    ],
)
def test_a_wrong_carry_is_refused(either_client, pair, carry, message):
    with pytest.raises(inferd.InvalidArgument, match=re.escape(message)):
        list(decoders.decode(either_client.session(carry), pair, 1))


def test_a_handle_serves_only_in_its_session_and_until_it_is_released(either_client, add):
    with either_client.session() as mine, either_client.session() as other:
        handle = mine.upload(X)
        for use in (lambda: other.infer(add, {"x": handle}), lambda: other.release(handle)):
            with pytest.raises(inferd.InvalidArgument, match="belongs to another session"):
                use()
        with pytest.raises(inferd.InvalidArgument, match="serves only in its session"):
            either_client.infer(add, {"x": handle})
        with pytest.raises(TypeError, match="cannot be copied"):
            copy.copy(handle)
        mine.release(handle, handle)
        assert listed(either_client, mine).size == 0
        with pytest.raises(inferd.InvalidArgument, match="released"):
            mine.read(handle)
    with pytest.raises(inferd.FailedPrecondition, match="session is closed"):
        mine.upload(X)


def test_the_engine_refuses_the_handle_of_another_caller_who_gives_the_same_id(daemon, client):
    with client.session() as victim, grpc.insecure_channel(daemon.tcp_address) as channel:
        handle = victim.upload(X)
        stolen = values_pb2.Value(handle=values_pb2.Handle(id=handle._held.id))
        step = sessions_pb2.Step(action=sessions_pb2.ACTION_READ, session_id=victim.id)
        step.call.inputs["x"].CopyFrom(stolen)
        release = sessions_pb2.Step(action=sessions_pb2.ACTION_RELEASE, release=[handle._held.id])
        parts = (sessions_pb2.RunSessionRequest(head=each) for each in (step, release))
        refusal, _ = sessions_pb2_grpc.SessionServiceStub(channel).RunSession(parts)
        assert "is not this session's" in refusal.failure.message
        assert_array_equal(victim.read(handle), X)


def test_threads_that_share_a_session_take_turns(either_client, add):
    with either_client.session({"y": "x"}) as session, ThreadPoolExecutor(6) as pool:
        session.infer(add, {"x": X})
        answers = pool.map(lambda _: session.infer(add, {}, outputs=["y"])["y"][0], range(200))
        assert sorted(answers) == list(range(2, 202))


def test_status_top_and_usage_show_sessions(start_daemon, shared_cache):
    daemon = start_daemon(cache_dir=shared_cache)
    client = daemon.connect()
    client.load(small_models.add(1), "add")
    assert re.search("sessions +none", daemon.ctl("status").stdout)
    with client.session() as session:
        _kept = session.infer("add", {"x": np.zeros(250_000, np.float32)}, keep=["y"])
        assert "1 on cpu, keeping 1 MB of 4 GB" in daemon.ctl("status").stdout.replace(".0 ", " ")
        view = daemon.ctl("top", "--interval", "50ms").stdout
        assert re.search(rf"{session.id} +\S+ \(\d+\) +cpu +add:1 +1 +1(.0)? MB", view)
        assert "when its sessions end" in daemon.ctl("model", "unload", "add").stdout
    assert (client.status().engines[0].sessions, client.model("add").calls) == (0, 1)


@pytest.mark.parametrize(
    ("carry", "message"),
    [({"y": "State"}, "to 'State', which none"), ({"z": "state"}, "carries 'z' to 'state'")],
)
def test_a_mistyped_carry_does_not_silently_reset_a_state(client, name, carry, message):
    graph = "(float[1] x, float[1] state) => (float[1] y) { y = Add(x, state) }"
    client.load(small_models.model(graph, {"state": X[:1]}), name)
    with client.session({"y": "state"}) as right, client.session(carry) as wrong:
        assert [right.infer(name, {"x": [1]}, outputs="y")["y"][0] for _ in range(3)] == [1, 2, 3]
        wrong.infer(name, {"x": [1]})
        with pytest.raises(inferd.InvalidArgument, match=message):
            wrong.infer(name, {"x": [1]})


def test_a_failed_call_keeps_no_handle_alive(either_client, add, request):
    gc.disable()
    request.addfinalizer(gc.enable)
    with either_client.session() as session:
        with suppress(inferd.InvalidArgument):
            session.infer(add, {"wrong": session.upload(X)})
        wait_until(lambda: listed(either_client, session).tensors == 0)


@pytest.mark.parametrize("path", ["lane", "grpc"])
def test_tasks_on_one_session_keep_their_order_and_end_with_it(daemon, add, path):
    async def main():
        async with inferd.aio.connect(
            daemon.address if path == "lane" else daemon.tcp_address
        ) as c:
            async with c.session() as session:
                x = await session.upload(X)
                calls = (session.infer(add, {"x": each}) for each in (X, X, x))
                *_, last, _ = await asyncio.gather(*calls, session.release(x))
                assert_array_equal(last["y"], X + 1)
            for cancelled in False, True:
                task = asyncio.create_task((session := c.session()).infer(add, {"x": X}))
                await asyncio.sleep(0)
                assert not cancelled or task.cancel()
                await session.close()
                with pytest.raises(
                    asyncio.CancelledError if cancelled else inferd.FailedPrecondition
                ):
                    await task

    asyncio.run(asyncio.wait_for(main(), 60))
