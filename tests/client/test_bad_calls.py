"""A wrong call gets the same error by lane and by gRPC, which shows how to put it right."""

import grpc
import numpy as np
import pytest

import inferd
from inferd.v1 import inference_pb2, inference_pb2_grpc
from small_models import model, relu

X, IDS = np.ones((2, 4), np.float32), np.zeros(2, np.int64)
GOOD = {"x": X, "ids": IDS}
TAKES = "it takes x: float32[batch,4], ids: int64[N]"


@pytest.fixture(scope="module")
def clients(daemon):
    with daemon.connect("lane") as by_lane, daemon.connect("grpc") as by_grpc:
        rows = "(float[batch,4] x, int64[N] ids) => (float[N,4] y) { y = Gather(x, ids) }"
        containers = """(seq(float[]) items, map(string, float) scores) => (int64 n, float[1,1] y) {
            n = SequenceLength(items)
            y = ai.onnx.ml.DictVectorizer<string_vocabulary = ["a"]>(scores)
        }"""
        by_lane.load(model(rows), "rows")
        by_lane.load(model(containers), "containers")
        yield by_lane, by_grpc


def refusal(clients, kind, *arguments, **options):
    """The message that both paths give."""
    messages = []
    for client in clients:
        with pytest.raises(inferd.Error) as caught:
            client.infer(*arguments, **options)
        assert caught.type is kind, caught.value
        messages.append(str(caught.value))
    assert messages[0] == messages[1]
    return messages[0]


def nested(depth):
    value = X
    for _ in range(depth):
        value = [value, None]
    return value


@pytest.mark.parametrize(
    ("value", "described"),
    [
        (X.astype(np.float64), "float64[2,4]"),
        (X[:, :3], "float32[2,3]"),
        (X[0], "float32[4]"),
        (np.float32(1), "float32[]"),
        (np.ones((5000, 5), np.float32), "float32[5000,5]"),
        (np.array([["a"] * 4]), "string[1,4]"),
        ([1, 2, 3, 4], "a list of shape [4]"),
        ([[1, 2, 3, 4], [5]], "sequence(a list of shape [4],a list of shape [1])"),
        (3, "a number"),
        ({"a": 1.0}, "map(string,float64)"),
        (None, "None"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_type_or_shape_is_shown_beside_the_right_one(clients, value, described):
    assert refusal(clients, inferd.InvalidArgument, "rows", GOOD | {"x": value}) == (
        f"input 'x' of model 'rows' is {described}, but the model takes float32[batch,4]"
    )


def test_a_wrong_name_is_shown_beside_the_right_ones(clients):
    message = refusal(clients, inferd.InvalidArgument, "rows", {"X": X, "ids": IDS})
    assert message == f"model 'rows' has no input 'X'; {TAKES}"


def test_missing_inputs_are_named(clients):
    message = refusal(clients, inferd.InvalidArgument, "rows", {})
    assert message == f"the call to model 'rows' lacks 'ids', 'x'; {TAKES}"


def test_a_wrong_output_is_shown_beside_the_right_ones(clients):
    message = refusal(clients, inferd.InvalidArgument, "rows", GOOD, outputs=["z"])
    assert message == "model 'rows' has no output 'z'; it gives y: float32[N,4]"


@pytest.mark.parametrize(
    "feed", [{"x": IDS, "ids": X}, {"z": X, "a": X}, {"x": IDS, "extra": X}], ids=",".join
)
def test_of_several_mistakes_both_paths_report_the_same_one(clients, feed):
    assert "takes" in refusal(clients, inferd.InvalidArgument, "rows", feed)


def test_an_operator_that_refuses_its_inputs_says_why(clients):
    message = refusal(clients, inferd.RunFailed, "rows", GOOD | {"ids": [7]})
    assert "idx=7" in message
    assert message.endswith(TAKES)
    assert ".cc:" not in message


@pytest.mark.parametrize(
    ("feed", "takes"),
    [
        ({"items": X}, "sequence(float32)"),
        ({"items": [X, IDS]}, "sequence(float32)"),
        ({"items": [X, None]}, "sequence(float32)"),
        ({"scores": {}}, "map(string,float32)"),
        ({"scores": [1.0]}, "map(string,float32)"),
        ({"scores": {1: 1.0}}, "map(string,float32)"),
        ({"scores": {"a": "b"}}, "map(string,float32)"),
    ],
)
def test_a_wrong_container_is_shown_beside_the_right_one(clients, feed, takes):
    feed = {"items": [X], "scores": {"a": 1.0}} | feed
    assert f"the model takes {takes}" in refusal(
        clients, inferd.InvalidArgument, "containers", feed
    )


@pytest.mark.parametrize(
    ("value", "says"),
    [
        (X.astype(np.complex64), "no tensors of complex64"),
        (np.zeros(2, "datetime64[s]"), "no tensors of datetime64"),
        (np.array([1, "a"], object), "only strings"),
        (np.ma.masked_equal(X, 1), "mask would be lost"),
        ([[2**70] * 4], "64-bit number"),
        ({1, 2}, "neither a numpy array"),
        ({"a": 1, 2: 1}, "all numbers or all text"),
        ("\ud800", "UTF-8"),
        (b"\xff", "UTF-8"),
        (nested(60), "nested"),
    ],
    ids=lambda value: ascii(value) if isinstance(value, str) else "",
)
def test_what_is_no_value_at_all_is_refused_with_its_name(clients, value, says):
    message = refusal(clients, inferd.InvalidArgument, "rows", GOOD | {"x": value})
    assert message.startswith("input 'x' of model 'rows': ")
    assert says in message


@pytest.mark.parametrize(
    "arguments",
    [
        {"model": None},
        {"model": "\udc80"},
        {"inputs": X},
        {"inputs": {0: X}},
        {"inputs": {"\udc80": X}},
        {"outputs": 0},
        {"outputs": ["\udc80"]},
        {"version": 0},
        {"version": "1"},
        {"timeout": -1},
        {"timeout": "5s"},
        {"timeout": float("nan")},
    ],
    ids=lambda arguments: ascii(arguments)[:30],
)
def test_a_wrong_argument_is_an_error_of_inferd(clients, arguments):
    refusal(clients, inferd.InvalidArgument, **{"model": "rows", "inputs": GOOD} | arguments)


def test_an_unknown_model_or_version_is_not_found(clients):
    assert "'absent'" in refusal(clients, inferd.NotFound, "absent", GOOD)
    assert "9" in refusal(clients, inferd.NotFound, "rows", GOOD, version=9)


def test_an_error_too_long_for_a_header_keeps_its_two_ends(clients):
    message = refusal(clients, inferd.InvalidArgument, "rows", {"語" * 50_000: X})
    assert message.startswith("model 'rows' has no input '語")
    assert message.endswith(TAKES)


def test_a_sequence_of_maps_is_refused_rather_than_misread(clients):
    clients[0].load(model("(seq(map(int64, float)) x) => (seq(map(int64, float)) x) {}"), "maps")
    message = refusal(clients, inferd.InvalidArgument, "maps", {"x": [{1: 2.0}, {3: 4.0}]})
    assert "takes no sequence of map(int64,float32)" in message


def test_a_refusal_leaves_the_client_working(clients):
    refusal(clients, inferd.InvalidArgument, "rows", {"x": np.ones(10**6)})
    for client in clients:
        assert client.infer("rows", GOOD)["y"].shape == (2, 4)


def test_max_request_size_bounds_every_way_in(start_daemon, shared_cache):
    daemon = start_daemon(max_request_size="1MB", cache_dir=shared_cache)
    clients = daemon.connect("lane"), daemon.connect("grpc")
    clients[0].load(relu(), "m")
    fits, too_large = np.ones((62_500, 4), np.float32), np.ones((200_000, 4), np.float32)
    message = refusal(clients, inferd.ResourceExhausted, "m", {"x": too_large})
    assert message == "the call's inputs take 3.2 MB, and the daemon's max_request_size is 1.0 MB"
    for client in clients:
        assert client.infer("m", {"x": fits})["y"].shape == fits.shape

    tensor = {"data_type": 1, "shape": too_large.shape, "data": too_large.tobytes()}
    request = inference_pb2.InferRequest(model="m", inputs={"x": {"tensor": tensor}})
    with grpc.insecure_channel(daemon.address) as channel, pytest.raises(grpc.RpcError) as caught:
        inference_pb2_grpc.InferenceServiceStub(channel).Infer(request)
    assert caught.value.details() == message
