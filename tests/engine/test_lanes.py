"""The engine trusts nothing in a lane."""

import fcntl
import os
import socket
from contextlib import ExitStack, closing

import grpc
import numpy as np
import pytest
from msgspec import msgpack

from harness import wait_until
from inferd.v1 import inference_pb2, inference_pb2_grpc
from inferd.wire.frames import (
    BARE,
    PROTOCOL_VERSION,
    Failure,
    Reply,
    Request,
    Span,
    Spilled,
    Tensor,
    Welcome,
)
from inferd.wire.lane import ANSWERS, Arena, Lane
from small_models import add

ONE, TWO = np.float32(1).tobytes(), np.float32(2).tobytes()


@pytest.fixture(scope="module", autouse=True)
def model(daemon):
    with daemon.connect() as client:
        client.load(add(1), "lanes")


@pytest.fixture(autouse=True)
def the_engine_lives_on(daemon):
    pid = daemon.engine_pid
    yield
    assert daemon.engine_pid == pid


@pytest.fixture
def connect():
    with ExitStack() as stack:
        yield lambda grant: stack.enter_context(
            closing(Lane.connect(grant.socket_path, grant.ticket, Arena.create()))
        )


@pytest.fixture
def lane(daemon, connect):
    opened = connect(open_lane(daemon.address))
    assert opened.receive(ANSWERS) == Welcome()
    return opened


def open_lane(address, version=PROTOCOL_VERSION):
    with grpc.insecure_channel(address) as channel:
        request = inference_pb2.OpenLaneRequest(protocol_versions=[version])
        return inference_pb2_grpc.InferenceServiceStub(channel).OpenLane(request)


def offer(grant, fds):
    """The engine's answer to a handshake with these descriptors."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as sock:
        sock.connect(grant.socket_path)
        socket.send_fds(sock, [grant.ticket], fds)
        return ANSWERS.decode(sock.recv(1 << 16))


def memfd(seals, size=4096):
    fd = os.memfd_create("test", os.MFD_ALLOW_SEALING)
    os.ftruncate(fd, size)
    fcntl.fcntl(fd, fcntl.F_ADD_SEALS, seals)
    return os.fdopen(fd, "rb")


def call(data, payload_size=0, shape=(1,)):
    return Request("lanes", {"x": Tensor(1, shape, data)}, payload_size)


def test_a_ticket_admits_one_lane(daemon, connect):
    grant = open_lane(daemon.address)
    assert connect(grant).receive(ANSWERS) == Welcome()
    assert "fresh ticket" in connect(grant).receive(ANSWERS).message
    grant.ticket = bytes(16)
    assert "fresh ticket" in connect(grant).receive(ANSWERS).message


SEALED = fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_SEAL


@pytest.mark.parametrize(
    ("seals", "size"),
    [(0, 4096), (fcntl.F_SEAL_SEAL, 4096), (SEALED | fcntl.F_SEAL_WRITE, 4096), (SEALED, 0)],
    ids=["unsealed", "can-shrink", "read-only", "empty"],
)
def test_memory_that_is_unsafe_or_unusable_is_refused(daemon, seals, size):
    with memfd(seals, size) as memory:
        answer = offer(open_lane(daemon.address), [memory.fileno()])
    assert "sealed against shrinking" in answer.message


def test_an_ordinary_file_or_no_memory_at_all_is_refused(daemon, tmp_path):
    (tmp_path / "file").write_bytes(bytes(4096))
    with (tmp_path / "file").open("r+b") as file:
        for fds in ([file.fileno()], []):
            assert "memfd" in offer(open_lane(daemon.address), fds).message


def test_memory_that_the_kernel_sealed_against_execution_is_taken(daemon):
    noexec_seal = 0x8  # What vm.memfd_noexec=1 adds to every memfd.
    try:
        fd = os.memfd_create("test", noexec_seal)
    except OSError:
        pytest.skip("this kernel has no MFD_NOEXEC_SEAL")
    with os.fdopen(fd, "rb"):
        os.ftruncate(fd, 4096)
        fcntl.fcntl(fd, fcntl.F_ADD_SEALS, SEALED)
        assert offer(open_lane(daemon.address), [fd]) == Welcome()


BAD_FRAMES = {
    "offset-near-the-top": call(Span(2**64 - 2, 4), 64),
    "size-near-the-top": call(Span(64, 2**64 - 60), 128),
    "negative-offset": call(Span(-4, 4), 64),
    "span-past-the-payload": call(Span(64, 4), 64),
    "payload-past-the-memory": call(Span(0, 4), 2**30),
    "payload-near-the-top": call(Span(0, 4), 2**64 - 1),
    "shape-near-the-top": call(ONE, shape=(2**64 - 1,)),
    "shape-that-wraps": call(b"", shape=(2**62,)),
    "spill-near-the-top": Spilled(2**64 - 8, 16),
    "spill-of-zeros": Spilled(0, 100),
    "an-answer": Welcome(),
    "no-msgpack": b"\xc1junk",
    "truncated": msgpack.encode(call(ONE))[:-5],
    "too-long": msgpack.encode(call(bytes(70_000))),
    "bad-utf8": msgpack.encode(call(ONE)).replace(b"lanes", b"\xff" * 5),
    "too-deep": b"\x93\x0a\xa5lanes\x81\xa1x" + b"\x92\x02\x91" * 20_000 + b"\xc0",
}


@pytest.mark.parametrize("kind", BAD_FRAMES)
def test_a_bad_frame_is_refused_and_the_lane_carries_on(lane, kind):
    frame = BAD_FRAMES[kind]
    lane.socket.send(frame if isinstance(frame, bytes) else msgpack.encode(frame))
    answer = lane.receive(ANSWERS)
    assert isinstance(answer, Failure)
    assert answer.reason in ("INVALID_ARGUMENT", "RESOURCE_EXHAUSTED"), answer.message
    lane.send(call(ONE))
    assert lane.receive(ANSWERS).outputs["y"].data == TWO


def test_no_corruption_of_a_frame_is_a_fault_of_the_engine(lane):
    frame, random = msgpack.encode(call(Span(0, 8), 8, (2,))), np.random.default_rng(0)
    for _ in range(500):
        corrupt = bytearray(frame)
        for place in random.integers(len(frame), size=2):
            corrupt[place] = random.integers(256)
        lane.socket.send(corrupt)
        answer = lane.receive(ANSWERS)
        assert not isinstance(answer, Failure) or answer.reason != "INTERNAL", (corrupt, answer)


def test_a_reply_leaves_the_inputs_fit_to_send_again(lane):
    lane.arena.reserve(0, 8000)[:] = ONE * 2000
    lane.send(call(Span(0, 8000), 8000, (2000,)), 8000)
    reply = lane.receive(ANSWERS)
    assert isinstance(reply, Reply)
    assert bytes(lane.payload(reply)) == TWO * 2000
    assert bytes(lane.arena.read(0, 8000)) == ONE * 2000


def test_lanes_are_offered_only_on_the_unix_socket_and_in_a_known_version(daemon):
    for arguments, says in [
        ((daemon.tcp_address,), "Unix socket"),
        ((daemon.address, 99), "speaks"),
    ]:
        with pytest.raises(grpc.RpcError, match=says) as caught:
            open_lane(*arguments)
        assert caught.value.code() == grpc.StatusCode.FAILED_PRECONDITION


def test_max_lanes_holds_against_hoarded_tickets_and_a_closed_lane_makes_room(
    start_daemon, connect
):
    daemon = start_daemon(max_lanes=1)
    first, second = open_lane(daemon.address), open_lane(daemon.address)
    lane = connect(first)
    assert lane.receive(ANSWERS) == Welcome()
    assert "raise max_lanes" in connect(second).receive(ANSWERS).message
    lane.close()

    def grant():
        try:
            return open_lane(daemon.address)
        except grpc.RpcError:
            return None

    assert connect(wait_until(grant)).receive(ANSWERS) == Welcome()


def test_a_bare_frame_must_fit_a_plan_that_passed_the_checks(lane):
    def ask(frame):
        lane.send(frame)
        return lane.receive(ANSWERS)

    def bare(number, data):
        return bytes([BARE, number]).ljust(16, b"\0") + data

    assert isinstance(ask(Request("lanes", {"x": Tensor(6, (1,), ONE)}, plan=1)), Failure)
    assert ask(Request("lanes", {"x": Tensor(1, (4,), ONE * 4)}, plan=2)).is_prepared
    assert "malformed" in ask(Request("lanes", {"x": Tensor(1, (1,), ONE)}, plan=16)).message
    for forged in (bytes([BARE]), bare(1, ONE * 4), bare(2, ONE), bare(2, ONE * 8), bare(99, b"")):
        assert "fits no plan" in ask(forged).message
    lane.send(bytes([BARE, 16]) + b"a token?")  # A ring for no call gets no answer.
    assert ask(bare(2, ONE * 4))[16:] == TWO * 4
