"""Requests that are absurd, cut short or malformed get a quick error that names the cause."""

import asyncio
import hashlib
from contextlib import AsyncExitStack, closing

import grpc
import pytest

import small_models
from harness import memory_of
from inferd.v1 import blobs_pb2, blobs_pb2_grpc, inference_pb2, inference_pb2_grpc, jobs_pb2
from inferd.v1.jobs_pb2_grpc import JobServiceStub
from inferd_daemon.calls.lanes import Lanes

FLOAT, STRING = "DATA_TYPE_FLOAT32", "DATA_TYPE_STRING"


@pytest.fixture
def channel(daemon, client):
    client.load(small_models.add(1), "limits")
    with grpc.insecure_channel(daemon.address) as opened:
        yield opened


def nested(depth):
    value = inference_pb2.InferRequest(model="limits")
    inner = value.inputs["x"]
    for _ in range(depth):
        inner = inner.sequence.items.add()
    return value


def call(**tensor):
    return inference_pb2.InferRequest(model="limits", inputs={"x": {"tensor": tensor}})


def refusal(method, request):
    with pytest.raises(grpc.RpcError) as failure:
        method(request, timeout=30)
    return f"{failure.value.code().name}: {failure.value.details()}"


@pytest.mark.parametrize(
    ("request_", "says"),
    [
        (call(data_type=FLOAT, shape=[2**40], data=bytes(4)), "4 bytes are not a float32 tensor"),
        (call(data_type=FLOAT, shape=[2**62, 2**62]), "0 bytes are not a float32 tensor"),
        (call(data_type=STRING, shape=[2**40], untyped=True), "0 bytes are not a string tensor"),
        (call(data_type=FLOAT, shape=[1], span={"offset": 2**64 - 2, "size": 4}), "lie outside"),
        (call(data_type=FLOAT, shape=[1] * 33, data=bytes(4)), "33 dimensions; the most is 32"),
        (nested(33), "nested more than 32 deep"),
        (nested(200), "nested too deep"),
    ],
    ids=range(7),
)
def test_an_absurd_value_is_refused_before_memory_is_taken(daemon, channel, request_, says):
    before = memory_of(daemon.engine_pid)
    said = refusal(inference_pb2_grpc.InferenceServiceStub(channel).Infer, request_)
    assert said.startswith("INVALID_ARGUMENT")
    assert says in said
    assert memory_of(daemon.engine_pid) < before + 20e6


def test_a_payload_that_claims_terabytes_or_is_cut_short_makes_no_job(daemon, client, channel):
    def submit(size):
        head = {"call": {"model": "limits", "payload_size": size}, "group": "limits"}
        parts = [{"submit": head}, {"chunk": bytes(1 << 20)}]
        parts = (jobs_pb2.StreamJobsRequest(**part) for part in parts)
        method = JobServiceStub(channel).StreamJobs
        return refusal(lambda *given, timeout: list(method(*given, timeout=timeout)), parts)

    assert "max_request_size" in submit(2**42)
    assert "do not add up" in submit(3 << 20)
    assert client.jobs(group="limits") == list((daemon.state_dir / "jobs").iterdir()) == []


def test_an_upload_that_claims_terabytes_or_is_cut_short_is_refused(channel):
    def upload(size):
        head = {"digest": hashlib.sha256(bytes(100)).hexdigest(), "size": size, "chunk": bytes(50)}
        method = blobs_pb2_grpc.BlobServiceStub(channel).UploadBlob
        return refusal(method, iter([blobs_pb2.UploadBlobRequest(**head)]))

    assert "max_model_size" in upload(2**42)
    assert "only 50 of the 100 bytes" in upload(100)


def test_bytes_that_are_no_message_are_the_callers_fault(channel):
    method = channel.unary_unary("/inferd.v1.ModelService/GetModel")
    assert refusal(method, b"\xff\xff").startswith("INVALID_ARGUMENT: the request is not a message")


def test_large_calls_keep_to_their_own_memory_however_small_calls_come_between():
    async def borrowed_for_large_calls():
        with closing(Lanes(256, 1 << 30)) as lanes:
            for _ in range(4):
                async with AsyncExitStack() as burst:
                    calls = [await burst.enter_async_context(AsyncExitStack()) for _ in range(3)]
                    for call in calls:
                        await call.enter_async_context(lanes.borrow(1, 16))
                    await calls[0].aclose()  # Out of order, which shuffles the idle ones.
                async with lanes.borrow(1, 8 << 20) as lane:
                    used.add(lane)

    used = set()
    asyncio.run(borrowed_for_large_calls())
    assert len(used) == 1
