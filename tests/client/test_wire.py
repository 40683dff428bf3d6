"""The codec, casting and shared memory, with no daemon."""

import os
from contextlib import closing

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from msgspec import msgpack

import inferd
from inferd.v1 import inference_pb2, models_pb2
from inferd.wire import codec, dtypes, messages, protos
from inferd.wire.frames import Request, Span, Tensor
from inferd.wire.lane import REQUESTS, Arena
from inferd.wire.sizes import ALIGNMENT, CHUNK_SIZE
from inferd_daemon.ipc.artifacts import Description
from inferd_daemon.runtime.signature import Signature

NUMERIC = [name for name in dtypes.CODES if name != "string"]
SHAPES = arrays.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=4) | st.just((70, 61))


@st.composite
def numbers(draw):
    dtype, shape = dtypes.named(draw(st.sampled_from(NUMERIC))), draw(SHAPES)
    limit = 2 if dtype == np.bool_ else 256**dtype.itemsize
    bits = np.random.default_rng(0).integers(limit, size=shape, dtype=f"u{dtype.itemsize}")
    array = bits.view(dtype)
    return draw(st.sampled_from([array, array.T, array[::-2] if shape else array]))


TEXTS = st.lists(st.text(), max_size=4).map(lambda items: np.array(items, object))
MAPS = st.dictionaries(st.text(), st.floats(allow_nan=False), max_size=3) | st.dictionaries(
    st.integers(-(2**63), 2**63 - 1), st.text(), max_size=3
)
VALUES = st.recursive(
    numbers() | TEXTS | MAPS | st.none(), lambda items: st.lists(items, min_size=1), max_leaves=12
)


def comparable(value):
    if isinstance(value, list):
        return [comparable(item) for item in value]
    if isinstance(value, np.ndarray):
        return (
            value.dtype,
            value.shape,
            value.tolist() if value.dtype == object else value.tobytes(),
        )
    return value


@given(VALUES)
def test_any_value_survives_a_lane_and_grpc(value):
    payload = codec.Payload()
    request = Request("m", {"x": codec.encode(value, payload)}, payload.size)
    shared = memoryview(bytearray(payload.size))
    payload.write(shared)
    assert b"".join(payload.chunks()) == shared

    protos.fill_request(sent := inference_pb2.InferRequest(), request)
    message = inference_pb2.InferRequest.FromString(sent.SerializeToString())
    for arrived in REQUESTS.decode(msgpack.encode(request)), protos.request_from_proto(message):
        assert comparable(codec.decode(arrived.inputs["x"], shared)) == comparable(value)


def test_chunks_stay_near_their_size_whatever_the_tensors():
    payload = codec.Payload()
    for size in (5000, 3 * CHUNK_SIZE + 1, *[100_001] * 30):
        codec.encode(np.zeros(size, np.uint8), payload)
    sizes = [len(chunk) for chunk in payload.chunks()]
    assert sum(sizes) == payload.size
    assert max(sizes) < 2 * CHUNK_SIZE + ALIGNMENT


@pytest.mark.parametrize("value", [[2**53 + 1, 0.5], [[1.0], [2**63 - 1]], [np.int64(-1), 2**63]])
def test_an_integer_is_not_rounded_for_standing_beside_a_float(value):
    decoded = codec.decode(codec.encode(value, codec.Payload()), memoryview(b""))
    assert [np.asarray(item).tolist() for item in decoded] == value


@given(st.integers(-(2**63), 2**63 - 1) | st.integers(-300, 300), st.sampled_from(NUMERIC))
def test_an_integer_is_cast_exactly_or_not_at_all(number, name):
    try:
        result = dtypes.cast(np.array(number), name)
    except inferd.InvalidArgument:
        return
    assert result.dtype == dtypes.named(name)
    assert int(result.item()) == number


@pytest.mark.parametrize("name", [name for name in NUMERIC if "float" in name and "64" not in name])
def test_a_float_may_be_rounded_but_never_overflows(name):
    largest = float(ml_dtypes.finfo(dtypes.named(name)).max)
    assert dtypes.cast(np.array([1.001, largest]), name).astype(float).tolist() == pytest.approx(
        [1, largest], rel=0.01
    )
    with pytest.raises(inferd.InvalidArgument, match=f"is not a {name}"):
        dtypes.cast(np.array([1, largest * 1.9]), name)


def test_one_end_sees_what_the_other_wrote_after_growing_and_trimming_frees_it():
    with closing(Arena.create()) as ours, closing(Arena.adopt(os.dup(ours.fd))) as theirs:
        far = 100 << 20
        ours.reserve(far, 3)[:] = b"far"
        assert bytes(theirs.read(far, 3)) == b"far"
        with pytest.raises(PermissionError):
            os.ftruncate(ours.fd, 0)
        ours.trim()
        assert bytes(theirs.read(far, 3)) == bytes(3)


def test_options_survive_their_message():
    options = inferd.ModelOptions(
        threads=2, optimization="none", dimensions={"N": 0}, warmup_shapes={"x": (0, 3), "s": ()}
    )
    message = messages.build(models_pb2.LoadModelRequest, options=options)
    assert messages.read(message.options, inferd.ModelOptions) == options


@pytest.mark.parametrize(
    "fields", [{"name": 3}, {"name": "\udc80"}, {"keep_alive": float("inf")}], ids=ascii
)
def test_a_field_of_the_wrong_type_or_range_is_an_invalid_argument(fields):
    with pytest.raises(inferd.InvalidArgument):
        messages.build(models_pb2.LoadModelRequest, **fields)


def test_a_span_that_runs_past_its_payload_is_refused_though_the_rest_would_fit():
    tensor = Tensor(dtypes.CODES["uint8"], (64,), Span(0, 65))
    with pytest.raises(inferd.InvalidArgument, match="outside a payload of 64"):
        codec.view(tensor, memoryview(bytes(64)))


@pytest.mark.parametrize(("dtype", "is_shared"), [("int64", False), ("float32", True)])
def test_indices_are_copied_out_of_a_callers_memory_before_a_run(dtype, is_shared):
    description = Description(inputs=(inferd.ValueSpec("x", dtype),), outputs=(), memory=0)
    memory = np.zeros(5000, dtype)
    tensor = Tensor(dtypes.CODES[dtype], memory.shape, Span(0, memory.nbytes))
    feed = Signature("m", description).feed({"x": tensor}, memory.view(np.uint8).data)
    assert np.shares_memory(feed["x"], memory) == is_shared
