"""Any frame, and any damage to one, between the two ends of a lane."""

import os
import socket
from contextlib import closing, contextmanager, suppress

import msgspec
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import inferd
from inferd.wire import frames
from inferd.wire.lane import ANSWERS, REQUESTS, Arena, Lane

COUNTS = st.integers(0, 9) | st.integers(0, 2**64 - 1)
NAMES = st.text(max_size=5)
DATA = st.binary(max_size=9) | st.integers(65_000, 66_000).map(bytes)
"""The longer kind is about where a frame stops fitting the socket."""
SPANS = st.builds(frames.Span, COUNTS, COUNTS)
SHAPES = st.lists(COUNTS, max_size=3).map(tuple)
TENSORS = st.builds(frames.Tensor, st.integers(0, 30), SHAPES, DATA | SPANS, st.booleans())
LEAVES = TENSORS | st.none() | st.builds(frames.Map, TENSORS, TENSORS)
VALUES = st.dictionaries(
    NAMES, LEAVES | st.builds(frames.Sequence, st.lists(LEAVES, max_size=2)), max_size=2
)
ASKED = st.builds(
    frames.Request,
    NAMES,
    VALUES,
    COUNTS,
    st.none() | st.lists(NAMES, max_size=2),
    COUNTS,
    st.booleans(),
    priority=st.integers(0, 2),
)
ANSWERED = (
    st.builds(frames.Reply, VALUES, COUNTS, COUNTS, st.integers(0, 9), DATA)
    | st.builds(frames.Failure, NAMES, NAMES)
    | st.sampled_from([frames.NotHere(), frames.RunningAlone(), frames.Welcome()])
)


@contextmanager
def two_ends():
    one, other = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with (
        closing(Lane(one, Arena.create())) as client,
        closing(Lane(other, Arena.adopt(os.dup(client.arena.fd)))) as engine,
    ):
        yield client, engine


@given(ASKED, ANSWERED, st.sampled_from([0, 1, 100, 2**20 - 1]))
def test_any_frame_arrives_whole_and_leaves_the_payload_as_it_was(request_, answer, used):
    with two_ends() as (client, engine):
        client.arena.reserve(0, used)[:] = payload = b"\xee" * used
        client.send(request_, used)
        assert engine.receive(REQUESTS) == request_
        engine.send(answer, used)
        assert client.receive(ANSWERS) == answer
        assert bytes(engine.arena.read(0, used)) == payload


def test_a_frame_of_each_size_around_the_sockets_limit_arrives():
    with two_ends() as (client, engine):
        for size in range(2**16 - 20, 2**16 + 2):
            engine.send(answer := frames.Failure("", "x" * size))
            assert client.receive(ANSWERS) == answer


@given(ASKED, st.integers(0, 60), st.binary(max_size=3), st.integers(0, 3))
def test_a_damaged_frame_is_refused_or_read_and_the_next_is_unharmed(request_, at, junk, cut):
    data = msgspec.msgpack.encode(request_)
    with two_ends() as (client, engine):
        client.socket.send((data[:at] + junk + data[at + cut :])[: 2**16] or b"\0")
        client.send(request_)
        with suppress(msgspec.DecodeError, UnicodeError, inferd.InvalidArgument):
            assert isinstance(engine.receive(REQUESTS), frames.Request)
        assert engine.receive(REQUESTS) == request_


@given(COUNTS, COUNTS.filter(bool))
@example(2**64 - 1, 2)
def test_a_frame_that_is_said_to_lie_outside_the_memory_is_refused(offset, size):
    with two_ends() as (client, engine):
        offset = max(offset, os.fstat(client.arena.fd).st_size - size + 1)
        client.socket.send(msgspec.msgpack.encode(frames.Spilled(offset, size)))
        with pytest.raises(inferd.InvalidArgument, match="outside the lane's memory"):
            engine.receive(REQUESTS)


@given(ASKED)
def test_a_field_that_a_later_release_adds_at_the_end_is_passed_over(request_):
    fields = msgspec.msgpack.decode(msgspec.msgpack.encode(request_))
    assert REQUESTS.decode(msgspec.msgpack.encode([*fields, "new"])) == request_
