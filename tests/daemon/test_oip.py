"""The Open Inference Protocol, through the real tritonclient."""

import queue
import signal
import subprocess
import sys
from contextlib import closing

import grpc
import numpy as np
import pytest

import small_models
from harness import Daemon, wait_until
from small_models import add, model

PLAIN = [
    "bool",
    "uint8",
    "int8",
    "uint16",
    "int16",
    "uint32",
    "int32",
    "uint64",
    "int64",
    "float16",
    "float32",
    "float64",
]
ONNX_NAMES = {"float32": "float", "float64": "double", "object": "string"}
CONFIG = """
name: "kept"  # max_queue_delay_microseconds: 5
platform: "onnxruntime_onnx"
max_batch_size: 8
input [ { name: "x", data_type: TYPE_FP32, dims: [ ] reshape: { shape: [ ] } } ]
version_policy: { specific: { versions: [2, 7, 8] } }
instance_group [ { count: 2, kind: KIND_CPU } ]
parameters { key: "intra_op_thread_count" value: { string_value: "1" } }
parameters { key: "execution_mode" value: { string_value: "1" } }
response_cache { enable: true }
model_warmup [ { name: "a [b]" }, { name: "c" } ]
dynamic_batching { preferred_batch_size: [ 4, 8 ] }
optimization { execution_accelerators { cpu_execution_accelerator: [ { name: "openvino" } ] } }
model_metrics { metric_control [ { histogram_options { buckets: [ 1, 2.5 ] } } ] }
model_transaction_policy { decoupled: false }
batch_input [ ]
"""


@pytest.fixture(scope="module")
def triton(optional):
    return optional("tritonclient.grpc")


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("repository")
    for path in ("kept/2", "kept/7", "kept/9", "plain/1", "plain/10", "torch/1"):
        put(folder / path, add(int(path.partition("/")[2])))
    (folder / "kept/config.pbtxt").write_text(CONFIG)
    (folder / "torch/config.pbtxt").write_text('backend: "pytorch"')
    return folder


def put(folder, content):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "model.onnx").write_bytes(content)


@pytest.fixture(scope="module")
def daemon(repository):
    with closing(Daemon(model_repository=repository)) as own:
        own.start().connect().load(small_models.relu(), "relu")
        yield own


@pytest.fixture
def peer(triton, daemon):
    with triton.InferenceServerClient(daemon.tcp_address) as connected:
        yield connected


@pytest.fixture
def inputs(triton):
    from tritonclient.utils import np_to_triton_dtype

    def make(x):
        tensor = triton.InferInput("x", list(x.shape), np_to_triton_dtype(x.dtype))
        tensor.set_data_from_numpy(x)
        return [tensor]

    return make


@pytest.fixture
def added(peer, inputs):
    """What a model of the repository adds."""

    def call(name, version=""):
        return peer.infer(name, inputs(np.zeros(1, np.float32)), version).as_numpy("y")[0]

    return call


def identities(kinds):
    specs = [f"{ONNX_NAMES.get(kind, kind)}[N]" for kind in kinds]
    ins, outs = (", ".join(f"{s} {p}{n}" for n, s in enumerate(specs)) for p in "xy")
    nodes = " ".join(f"y{n} = Identity(x{n})" for n in range(len(kinds)))
    return model(f"({ins}) => ({outs}) {{ {nodes} }}")


def test_health_and_metadata(peer):
    assert (peer.is_server_live(), peer.is_server_ready()) == (True, True)
    assert peer.get_server_metadata().name == "inferd"
    asked = [("relu", ""), ("relu", "1"), ("relu", "2"), ("relu", "x"), ("absent", "")]
    assert [peer.is_model_ready(*each) for each in asked] == [True, True, False, False, False]
    described = peer.get_model_metadata("relu", as_json=True)
    assert described["inputs"] == [{"name": "x", "datatype": "FP32", "shape": ["-1", "4"]}]
    config = peer.get_model_config("relu").config
    assert (config.max_batch_size, config.input[0].dims, config.output[0].name) == (32, [4], "y")


@pytest.mark.parametrize("size", [0, 3, 400_000])
def test_every_type_comes_back_as_it_went_raw(triton, client, peer, size):
    from tritonclient.utils import np_to_triton_dtype

    client.load(identities([*PLAIN, "object"]), "identities")
    arrays = [(np.arange(size) % 100).astype(kind) for kind in PLAIN]
    arrays.append(np.array(["größe".encode()] * min(size, 3), object))
    tensors = []
    for number, array in enumerate(arrays):
        tensors.append(
            triton.InferInput(f"x{number}", array.shape, np_to_triton_dtype(array.dtype))
        )
        tensors[-1].set_data_from_numpy(array)
    result = peer.infer("identities", tensors, request_id="mine", parameters={"unknown": 1})
    assert (result.get_response().id, result.get_response().model_version) == ("mine", "1")
    for number, array in enumerate(arrays):
        np.testing.assert_array_equal(result.as_numpy(f"y{number}"), array, strict=True)


def test_typed_contents_are_read_and_checked(triton, daemon, client):
    client.load(identities(["int8", "uint64", "bool", "float32", "object"]), "typed")
    contents = {
        "INT8": {"int_contents": [-128, 127]},
        "UINT64": {"uint64_contents": [0, 2**64 - 1]},
        "BOOL": {"bool_contents": [True, False]},
        "FP32": {"fp32_contents": [0.5, -1]},
        "BYTES": {"bytes_contents": [b"", b"two"]},
    }

    def call(**changed):
        tensors = [
            {"name": f"x{n}", "datatype": kind, "shape": [2], "contents": values}
            for n, (kind, values) in enumerate((contents | changed).items())
        ]
        request = triton.service_pb2.ModelInferRequest(model_name="typed", inputs=tensors)
        with grpc.insecure_channel(daemon.address) as channel:
            stub = triton.service_pb2_grpc.GRPCInferenceServiceStub(channel)
            return triton.InferResult(stub.ModelInfer(request))

    sent = [values for each in contents.values() for values in each.values()]
    assert [call().as_numpy(f"y{n}").tolist() for n in range(5)] == sent
    for wrong, says in [([1, 128], "128"), ([1], "has 1 items")]:
        with pytest.raises(grpc.RpcError, match=f"input 'x0': .*{says}"):
            call(INT8={"int_contents": wrong})


def test_mistakes_come_back_with_their_codes(triton, client, peer, inputs):
    client.load(model("(float[N] x) => (seq(float[N]) y) { y = SequenceConstruct(x) }"), "listing")
    (shared := triton.InferInput("x", [1, 4], "FP32")).set_shared_memory("region", 16)
    for name, given, says in [
        ("absent", inputs(np.ones(1)), "NOT_FOUND.*no model 'absent'"),
        ("relu", inputs(np.ones(1)), r"INVALID_ARGUMENT.*takes float32\[batch,4\]"),
        ("listing", inputs(np.ones(1, np.float32)), "this protocol cannot carry"),
        ("relu", [shared], "shared memory is not served"),
    ]:
        with pytest.raises(triton.InferenceServerException, match=says):
            peer.infer(name, given)


def test_classification_gives_the_highest_scores(triton, peer, inputs):
    wanted = [triton.InferRequestedOutput("y", class_count=2)]
    result = peer.infer("relu", inputs(np.float32([[1, 5, -2, 3]])), outputs=wanted)
    assert result.as_numpy("y").tolist() == [[b"5.000000:1", b"3.000000:3"]]


def test_parameters_that_would_change_the_answer_are_refused(triton, daemon, peer, inputs):
    x = inputs(np.ones((1, 4), np.float32))
    for sequence_id in (7, "seven"):
        with pytest.raises(triton.InferenceServerException, match="sequences are not served"):
            peer.infer("relu", x, sequence_id=sequence_id)

    def call(parameters=None, outputs=(), contents=None):
        tensor = {"name": "x", "datatype": "FP32", "shape": [1, 4], "contents": contents}
        request = triton.service_pb2.ModelInferRequest(
            model_name="relu",
            inputs=[tensor],
            raw_input_contents=[bytes(16)],
            parameters=parameters,
            outputs=[{"name": "y", "parameters": each} for each in outputs],
        )
        with grpc.insecure_channel(daemon.address) as channel:
            return triton.service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer(request)

    for none in ({"int64_param": 0}, {"string_param": ""}):
        assert call({"sequence_id": none, "sequence_end": {"bool_param": False}}).outputs
    for mistake, says in [
        ({"parameters": {"sequence_start": {"bool_param": True}}}, "has sequence_start"),
        ({"parameters": {"timeout": {"string_param": "5"}}}, "timeout is an integer"),
        ({"outputs": [{"classification": {"int64_param": -1}}]}, "classification is an integer"),
        ({"outputs": [{"classification": {"int64_param": 1}}, {}]}, "asked for twice"),
        ({"contents": {"fp32_contents": [1] * 4}}, "both raw and typed"),
    ]:
        with pytest.raises(grpc.RpcError, match=says):
            call(**mistake)


def test_kserves_client_unloads_and_loads_a_model(daemon, client, peer):
    """Its stubs cannot be loaded beside tritonclient's, so these are the bytes of its messages."""
    client.load(small_models.relu(), "kserve")
    name, done = b"\x0a\x06kserve", b"\x10\x01"
    with grpc.insecure_channel(daemon.address) as channel:
        for verb, ready in [("Unload", False), ("Load", True)]:
            call = channel.unary_unary(f"/inference.GRPCInferenceService/RepositoryModel{verb}")
            assert (call(name), peer.is_model_ready("kserve")) == (name + done, ready)


def test_a_timeout_parameter_stops_the_run(triton, client, peer):
    client.load(small_models.counter(), "counter")
    (n := triton.InferInput("n", [], "INT64")).set_data_from_numpy(np.array(2**62))
    with pytest.raises(triton.InferenceServerException, match="DEADLINE_EXCEEDED"):
        peer.infer("counter", [n], timeout=50_000)


def test_a_stream_answers_in_order_and_outlives_a_bad_call(peer, inputs):
    answers = queue.Queue()
    peer.start_stream(lambda result, error: answers.put(error or result.as_numpy("y")[0, 0]))
    for number in range(100):
        peer.async_stream_infer("relu", inputs(np.full((1, 4 - (number == 50)), number, "float32")))
    peer.stop_stream()
    found = [answers.get(timeout=30) for _ in range(100)]
    assert "but the model takes" in str(found.pop(50))
    assert found == [*range(50), *range(51, 100)]


def test_statistics_count_calls_by_lane_too(client, peer, name):
    client.load(small_models.relu(), name)
    for _ in range(3):
        client.infer(name, {"x": [[1, 2, 3, 4]]})

    def read():
        (stats,) = peer.get_inference_statistics(name).model_stats
        return stats if stats.execution_count == 3 else None

    stats = wait_until(read)
    times = stats.inference_stats
    assert (stats.inference_count, times.success.count, times.queue.count) == (3, 3, 3)
    assert times.success.ns > times.compute_infer.ns > 0


def test_a_repository_keeps_its_numbers_and_its_policy(daemon, client, peer, added):
    assert [added("plain"), added("kept"), added("kept", "2")] == [10, 7, 2]
    index = {(m.name, m.version): m for m in peer.get_model_repository_index().models}
    assert {key for key in index if key[0] in ("kept", "plain")} == {
        ("kept", "2"),
        ("kept", "7"),
        ("plain", "10"),
    }
    assert index["torch", ""].state == "UNAVAILABLE"
    assert "serves only ONNX" in index["torch", ""].reason
    options = client.model("kept").options
    assert (options.max_batch, options.threads, options.device) == (8, 1, "cpu")
    assert daemon.logs("settings not honoured")[0]["keys"] == [
        *("count", "execution_mode", "model_metrics", "model_warmup", "optimization"),
        *("preferred_batch_size", "response_cache", "version 8, which has no folder"),
    ]


def test_load_and_unload_follow_the_repository(triton, daemon, peer, added, repository):
    put(repository / "late/3", add(3))
    assert not peer.is_model_ready("late")
    peer.load_model("late")
    assert added("late") == 3

    peer.unload_model("late")
    assert not peer.is_model_ready("late")
    with pytest.raises(triton.InferenceServerException, match="was unloaded"):
        added("late")
    put(repository / "late/3", add(30))
    peer.load_model("late")
    assert added("late", "3") == 30

    put(repository / "late/3", b"not a model")
    with pytest.raises(triton.InferenceServerException, match="INVALID_ARGUMENT"):
        peer.load_model("late")
    assert added("late") == 30

    put(repository / "late/4", add(4))
    daemon.process.send_signal(signal.SIGHUP)
    wait_until(lambda: added("late") == 4)


def test_a_reload_leaves_a_rollback_alone_and_the_highest_versions_are_kept(
    daemon, client, added, repository
):
    def reload():
        before = len(daemon.logs("reloaded"))
        daemon.process.send_signal(signal.SIGHUP)
        wait_until(lambda: daemon.logs("reloaded")[before:])

    for number in range(1, 8):
        put(repository / f"many/{number}", add(2 if number < 7 else 7))
    (repository / "many/config.pbtxt").write_text("version_policy { all {} }")
    reload()
    assert sorted(each.version for each in client.model("many").versions) == [3, 4, 5, 6, 7]
    client.rollback("many", 6)
    reload()
    assert added("many") == 2


def test_our_fields_have_the_numbers_and_types_of_tritons(triton):
    from google.protobuf import descriptor_pool

    script = (
        "from inferd_daemon.serving.kserve.protocol_pb2 import DESCRIPTOR as last; "
        "print(*(file.serialized_pb.hex() for file in [*last.dependencies, last]))"
    )
    pool, messages = descriptor_pool.DescriptorPool(), []
    for data in subprocess.check_output([sys.executable, "-c", script], text=True).split():
        messages += pool.AddSerializedFile(bytes.fromhex(data)).message_types_by_name.values()
    # Only KServe has the first two, and only newer versions of tritonclient the others.
    unknown = {"RepositoryModelLoadResponse", "RepositoryModelUnloadResponse", "ModelMetrics"}
    newer = {"runtime", "model_metrics", "is_non_linear_format_io"}
    messages = [message for message in messages if message.name not in unknown]
    for message in messages:
        messages += message.nested_types
        theirs = descriptor_pool.Default().FindMessageTypeByName(message.full_name).fields_by_name
        for field in message.fields:
            if field.name in newer and field.name not in theirs:
                continue
            other = theirs[field.name]
            assert (field.number, field.type) == (other.number, other.type), field.full_name
            assert field.is_repeated == other.is_repeated
    assert len(messages) > 40


def test_the_whole_client_package_loads_beside_tritonclient(triton):
    import importlib
    import pkgutil

    import inferd

    for module in pkgutil.walk_packages(inferd.__path__, "inferd."):
        assert importlib.import_module(module.name)
