"""The gRPC API, as a program sees it that has only the generated stubs."""

import hashlib
import json
import struct

import grpc
import pytest
from google.rpc import error_details_pb2
from grpc_status import rpc_status

from harness import wait_until
from inferd.v1 import (
    blobs_pb2,
    blobs_pb2_grpc,
    inference_pb2,
    inference_pb2_grpc,
    models_pb2,
    models_pb2_grpc,
    traces_pb2,
    traces_pb2_grpc,
    values_pb2,
)
from small_models import add, model

FLOAT, STRING = values_pb2.DATA_TYPE_FLOAT32, values_pb2.DATA_TYPE_STRING


@pytest.fixture(scope="module")
def channel(daemon):
    with grpc.insecure_channel(daemon.tcp_address) as opened:
        yield opened


@pytest.fixture(scope="module")
def inference(channel):
    load(channel, "stubs", add(1))
    count = "(seq(string[]) x) => (int64 y) { y = SequenceLength(x) }"
    load(channel, "stubs-count", model(count))
    return inference_pb2_grpc.InferenceServiceStub(channel)


def load(channel, name, data):
    digest, blobs = hashlib.sha256(data).hexdigest(), blobs_pb2_grpc.BlobServiceStub(channel)
    if blobs.FindMissingBlobs(blobs_pb2.FindMissingBlobsRequest(digests=[digest])).digests:
        first = blobs_pb2.UploadBlobRequest(digest=digest, size=len(data), chunk=data[:10])
        blobs.UploadBlob(iter([first, blobs_pb2.UploadBlobRequest(chunk=data[10:])]))
    file = blobs_pb2.File(name="model.onnx", digest=digest, size=len(data))
    request = models_pb2.LoadModelRequest(name=name, files=[file])
    return list(models_pb2_grpc.ModelServiceStub(channel).LoadModel(request))[-1].model


def floats(*numbers):
    return struct.pack(f"<{len(numbers)}f", *numbers)


def request(model="stubs", payload_size=0, **tensor):
    inputs = {"x": {"tensor": {"data_type": FLOAT, "shape": [1]} | tensor}}
    return inference_pb2.InferRequest(model=model, inputs=inputs, payload_size=payload_size)


def stream(inference, *parts, **options):
    messages = [
        inference_pb2.StreamInferRequest(**{"chunk" if isinstance(part, bytes) else "head": part})
        for part in parts
    ]
    return list(inference.StreamInfer(iter(messages), **options))


def failure(call, *arguments, **options):
    """The status code, the reason and the message."""
    with pytest.raises(grpc.RpcError) as caught:
        call(*arguments, **options)
    info = error_details_pb2.ErrorInfo()
    assert rpc_status.from_call(caught.value).details[0].Unpack(info)
    assert info.domain == "inferd"
    return caught.value.code().name, info.reason, caught.value.details()


def test_the_stubs_alone_load_run_and_trace_a_model(channel, inference, name):
    loaded = load(channel, name, add(41))
    assert (loaded.state, loaded.inputs[0].type) == (models_pb2.MODEL_STATE_WARM, "float32")

    traces = traces_pb2_grpc.TraceServiceStub(channel)
    capture = traces.StartTrace(traces_pb2.StartTraceRequest(options={"models": [name]})).capture
    try:
        call = request(name, data=floats(1))
        response = inference.Infer(call, metadata=[("x-request-id", "single")])
        stream(inference, call, call, metadata=[("x-request-id", "streamed")])
    finally:
        traces.StopTrace(traces_pb2.StopTraceRequest())
    assert response.outputs["y"].tensor == values_pb2.Tensor(
        data_type=FLOAT, shape=[1], data=floats(42)
    )

    parts = traces.PullTrace(traces_pb2.PullTraceRequest(id=capture.id))
    events = json.loads(b"".join(part.chunk for part in parts))["traceEvents"]
    operators = [event["args"] for event in events if event.get("cat") == "op"]
    assert sorted((each["op_type"], each["request_id"]) for each in operators) == [
        ("Add", "single"),
        ("Add", "streamed"),
        ("Add", "streamed.1"),
    ]


def test_one_message_holds_a_call_too_large_for_a_frame(inference):
    response = inference.Infer(request(shape=[500_000], data=floats(1) * 500_000))
    assert response.outputs["y"].tensor.data == floats(2) * 500_000
    assert response.payload_size == 0


def test_one_stream_carries_call_after_call(inference):
    payload = b"odd" + floats(2) * 2000
    spanned = request(payload_size=len(payload), shape=[2000], span={"offset": 3, "size": 8000})
    first, second, chunk, third = stream(
        inference,
        request(data=floats(1)),
        *(spanned, payload[:5], b"", payload[5:]),
        request(data=floats(3)),
    )
    assert first.head.outputs["y"].tensor.data == floats(2)
    assert second.head.payload_size == second.head.outputs["y"].tensor.span.size == 8000
    assert chunk.chunk == floats(3) * 2000
    assert third.head.outputs["y"].tensor.data == floats(4)


def test_failures_carry_canonical_codes_and_reasons(channel, inference):
    assert failure(inference.Infer, request("absent"))[:2] == ("NOT_FOUND", "NOT_FOUND")
    too_large = request(payload_size=2**64 - 1)
    assert failure(stream, inference, too_large)[:2] == ("RESOURCE_EXHAUSTED",) * 2
    assert failure(load, channel, "junk", b"not a model")[:2] == ("INVALID_ARGUMENT", "LOAD_FAILED")


def test_a_request_id_reaches_the_log(daemon, inference):
    failure(inference.Infer, request("absent"), metadata=[("x-request-id", "find-me")])
    [line] = wait_until(lambda: [e for e in daemon.logs() if e.get("request_id") == "find-me"])
    assert (line["method"], line["reason"]) == ("Infer", "NOT_FOUND")


@pytest.mark.parametrize(
    ("fields", "says"),
    [
        ({"data": b"abc"}, "3 bytes are not a float32 tensor of shape [1]"),
        ({"data": bytes(8)}, "8 bytes are not"),
        ({"shape": []}, "0 bytes are not"),
        ({"shape": [2**40]}, "0 bytes are not"),
        ({"shape": [2**62, 4]}, "0 bytes are not"),
        ({"shape": [1] * 100, "data": bytes(4)}, "100 dimensions"),
        ({"shape": [-1], "data": bytes(4)}, "negative dimension"),
        ({"data_type": 0, "data": bytes(4)}, "the model takes float32[N]"),
        ({"data_type": -7, "untyped": True}, "-7 is not the number of a tensor type"),
        ({"data_type": STRING, "untyped": True, "data": b"\xff\0\0\0a"}, "not a string tensor"),
        ({"data_type": STRING, "untyped": True, "shape": [2**60]}, "not a string tensor"),
        ({"span": {"size": 4}}, "outside a payload of 0"),
        ({"span": {"offset": 2**64 - 2, "size": 4}}, "outside a payload of 0"),
        ({"payload_size": 4}, "payload_size"),
        ({"model": "stubs-count", "untyped": True, "shape": [2**22, 0]}, "the model takes"),
    ],
    ids=str,
)
def test_a_malformed_tensor_is_refused(inference, fields, says):
    code, _, message = failure(inference.Infer, request(**fields))
    assert code == "INVALID_ARGUMENT"
    assert says in message


SPANNED = request(payload_size=4, span={"size": 4})


@pytest.mark.parametrize(
    "parts",
    [
        [b"abcd"],
        [SPANNED],
        [SPANNED, b"abcde"],
        [SPANNED, b"ab", SPANNED],
        [SPANNED, b"abcd", b"e"],
    ],
    ids=["no-head", "no-chunk", "long-chunk", "early-head", "spare-chunk"],
)
def test_chunks_that_do_not_add_up_are_refused(inference, parts):
    code, _, message = failure(stream, inference, *parts)
    assert code == "INVALID_ARGUMENT"
    assert "chunks" in message
    assert stream(inference, SPANNED, floats(1))[0].head.outputs["y"].tensor.data == floats(2)
