"""Three daemons behind a real HAProxy, on the config in deploy/."""

import asyncio
import itertools
import os
import shutil
import signal
from contextlib import suppress

import grpc
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import balancer
import inferd
import small_models
from harness import wait_until
from inferd.v1 import inference_pb2, inference_pb2_grpc
from processes import paused
from traffic import traffic

X = {"x": np.zeros(3, np.float32)}


@pytest.fixture(scope="module")
def fleet(require):
    require(shutil.which("haproxy"), "haproxy")
    with balancer.fleet(add=small_models.add(1)) as started:
        yield started


@pytest.fixture
def client(fleet):
    wait_until(lambda: fleet.states() == ["UP"] * 3)
    with fleet.connect() as connected:
        yield connected


def calls_to(daemon):
    with inferd.connect(daemon.address) as direct:
        return direct.model("add").calls


def await_calls(daemon):
    before = calls_to(daemon)
    wait_until(lambda: calls_to(daemon) > before + 5)


def caller(client, size=3):
    """Each call has inputs of its own, and checks its answer."""
    numbers = itertools.count()

    def call():
        x = np.full(size, next(numbers), np.float32)
        assert_array_equal(client.infer("add", {"x": x})["y"], x + 1)

    return call


def test_the_library_works_through_it_and_one_thread_reaches_every_daemon(fleet, client):
    large = np.arange(5 * 10**6, dtype=np.float32)
    assert_array_equal(client.infer("add", {"x": large})["y"], large + 1)
    assert [each["y"][0] for each in client.infer_many("add", [{"x": [n]} for n in range(99)])] == [
        *range(1, 100)
    ]
    assert client.status().balanced
    assert [model.name for model in client.models()] == ["add"]
    assert client.profile("add", X)[1].report().runs == 1
    with pytest.raises(inferd.NotFound):
        client.infer("absent", X)
    with client.session({"y": "x"}) as session, traffic(caller(client)):
        session.infer("add", X)
        for daemon in fleet.daemons:
            await_calls(daemon)
        assert session.infer("add", {}, outputs=["y"])["y"][0] == 2
    with pytest.raises(inferd.Unauthenticated):
        inferd.connect(fleet.address, tls=fleet.tls)


def test_calls_that_belong_to_one_daemon_always_fail_and_say_so(client):
    for call in [
        lambda: client.load(small_models.add(2), "add"),
        lambda: client.unload("add"),
        lambda: client.submit("add", X),
        lambda: client.job("0" * 16),
        lambda: client.infer("add", X, version=1),
        lambda: client.model("add", version=1),
        lambda: client.session().pin("add", version=1),
        *(client.start_trace, client.stop_trace, client.jobs, client.history, client.sessions),
    ]:
        for _ in range(3):
            with pytest.raises(inferd.FailedPrecondition, match="is a load balancer's"):
                call()


def test_no_request_is_lost_while_one_daemon_is_killed_and_another_restarted(fleet, client):
    killed, restarted, spared = fleet.daemons
    credentials = grpc.ssl_channel_credentials(fleet.tls.ca.read_bytes())
    channel = grpc.secure_channel(fleet.address, credentials)
    tensor = {"data_type": "DATA_TYPE_FLOAT32", "shape": [1], "data": bytes(4)}
    request = inference_pb2.InferRequest(model="add", inputs={"x": {"tensor": tensor}})

    def with_no_retries_of_its_own():
        stub = inference_pb2_grpc.InferenceServiceStub(channel)
        answer = stub.Infer(request, metadata=[("authorization", f"Bearer {fleet.token}")])
        assert answer.outputs["y"].tensor.data == np.float32(1).tobytes()

    def many():
        answers = client.infer_many("add", [{"x": [n]} for n in range(50)])
        assert [each["y"][0] for each in answers] == list(range(1, 51))

    async def awaited():
        async with inferd.aio.connect(fleet.address, token=fleet.token, tls=fleet.tls) as own:
            for n in range(200):
                assert (await own.infer("add", {"x": [n]}))["y"][0] == n + 1

    callers = caller(client), caller(client, 10**6), many, lambda: asyncio.run(awaited())
    with channel, traffic(*callers, with_no_retries_of_its_own, with_no_retries_of_its_own):
        await_calls(killed)
        killed.stop(signal.SIGKILL)
        await_calls(restarted)
        assert restarted.stop() == 0
        await_calls(spared)
        for daemon in restarted, killed:
            await_calls(daemon.start())


def test_a_daemon_that_stops_is_drained_and_its_busy_session_ends_whole(fleet, client):
    with client.session({"y": "x"}) as session:
        session.infer("add", X)
        (own,) = (each for each in fleet.daemons if each.status().engines[0].sessions)
        own.process.terminate()
        steps = 1

        def is_refusing():
            nonlocal steps
            steps += not session.infer("add", {})
            with suppress(inferd.Unavailable):
                return not own.status()
            return True

        wait_until(is_refusing)
        assert "NOLB" in fleet.states()
        assert session.infer("add", {}, outputs=["y"])["y"][0] == steps + 1
    own.restart()


def test_a_drained_daemon_gets_no_more_calls_and_a_silent_one_loses_none(fleet, client):
    drained, silent, _ = fleet.daemons

    def with_a_new_client():
        with fleet.connect() as own:
            caller(own)()

    with traffic(*[caller(client)] * 2, *[with_a_new_client] * 3) as answers:
        await_calls(drained)
        fleet.tell("set server inferd/gpu1 state drain")

        def is_left_alone():
            before, goal = calls_to(drained), len(answers[0]) + 200
            wait_until(lambda: len(answers[0]) > goal)
            return calls_to(drained) == before and fleet.states("scur")[0] == "0"

        wait_until(is_left_alone)
        await_calls(silent)
        with paused(silent.process.pid):
            wait_until(lambda: fleet.states()[1] == "DOWN")
            answers.advance(20)
        fleet.tell("set server inferd/gpu1 state ready")
        await_calls(drained)


def test_the_health_check_drains_a_daemon_that_answers_but_has_no_engine(fleet, client):
    daemon = fleet.daemons[2]
    pid, scratch = daemon.engine_pid, daemon.state_dir / "scratch"
    with paused(daemon.process.pid):  # Or it might make the folder again first.
        shutil.rmtree(scratch)
        scratch.touch()  # An engine cannot start in a file.
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: fleet.states()[2] == "NOLB")
    scratch.unlink()
    wait_until(lambda: fleet.states()[2] == "UP")


def test_a_daemon_that_lacks_a_configured_model_is_drained_until_it_has_it(fleet, client):
    daemon, model = fleet.daemons[0], fleet.folder / "add.onnx"
    daemon.stop()
    shutil.rmtree(daemon.state_dir)
    model.rename(moved := model.with_suffix(".moved"))
    with traffic(caller(client)):
        assert "add" in daemon.start().status().failed_models
        assert "not loaded  add: there is no file" in daemon.ctl("status").stdout
        wait_until(lambda: fleet.states()[0] == "NOLB")
        moved.rename(model)
        daemon.process.send_signal(signal.SIGHUP)
        wait_until(lambda: fleet.states()[0] == "UP")
        await_calls(daemon)


def test_with_no_daemon_left_the_error_names_the_proxy(fleet, client):
    for number in 1, 2, 3:
        fleet.tell(f"set server inferd/gpu{number} state maint")
    with pytest.raises(inferd.Unavailable, match=r"the proxy at .* reaches no daemon"):
        fleet.connect()
    for number in 1, 2, 3:
        fleet.tell(f"set server inferd/gpu{number} state ready")


def test_a_balancer_on_the_unix_socket_gets_neither_a_lane_nor_its_trust(fleet):
    with grpc.insecure_channel(fleet.daemons[0].address) as channel:
        stub, codes = inference_pb2_grpc.InferenceServiceStub(channel), []
        for token in [], [("authorization", f"Bearer {fleet.token}")]:
            request = inference_pb2.OpenLaneRequest(protocol_versions=[1])
            with pytest.raises(grpc.RpcError) as failure:
                stub.OpenLane(request, metadata=[("x-inferd-balancer", "1"), *token])
            codes.append(failure.value.code().name)
    assert codes == ["UNAUTHENTICATED", "FAILED_PRECONDITION"]


def test_a_unix_socket_that_leads_to_another_machine_is_offered_no_lane(daemon, name, monkeypatch):
    monkeypatch.setattr("inferd.transport.channel.boot_id", lambda: "that of another machine")
    monkeypatch.setattr("inferd.wire.lane.Lane.connect", lambda *_: pytest.fail("offered a lane"))
    with inferd.connect(daemon.address) as client, client.session() as session:
        client.load(small_models.add(1), name)
        assert client.infer(name, X)["y"][0] == session.infer(name, X)["y"][0] == 1
