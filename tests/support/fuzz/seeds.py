"""Sound inputs, for the fuzzer to start from."""

import tempfile
from contextlib import suppress
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
from msgspec import msgpack

import inferd
import made_traces
import small_models
from inferd.client.arguments import build_request
from inferd.inputs.saving import write_outputs
from inferd.types import Machine, ModelOptions, ValueSpec
from inferd.v1 import inference_pb2
from inferd.wire import protos
from inferd.wire.frames import Request, Span, Tensor
from inferd_daemon.models import stamps
from inferd_daemon.serving.kserve import protocol_pb2

VALUES = {
    ValueSpec("a", "float32", ("N", 2)): np.float32([[1.5, -2], [3e9, 4]]),
    ValueSpec("b", "int64", ("N", "M")): np.int64([[1, -2], [3, 4]]),
    ValueSpec("c", "string", ("N",)): np.array(["one", "zwölf, dreizehn"], object),
    ValueSpec("d", "bool", ()): np.array(True),
    ValueSpec("e", "bfloat16"): np.ones(2, ml_dtypes.bfloat16),
    ValueSpec("f", "int4", (3,)): np.ones(3, ml_dtypes.int4),
    ValueSpec("g", "sequence(float32)"): [np.float32([1]), np.float32([2, 3])],
    ValueSpec("h", "map(int64,float32)"): {1: 0.5, 2: 1.5},
    ValueSpec("i", "optional(uint8)", ("N",)): np.uint8([1, 255]),
}
SPECS = tuple(VALUES)
MACHINE = Machine("1.32.0", "CPU", "", "x86_64", ("avx2",), {})

CONFIG = b"""listen = ["unix:~/a.sock", "127.0.0.1:1"]
memory_budget = "8GB"
keep_alive = 1.5
max_lanes = 4
[models.m]
source = "m.onnx"
threads = 2
[tokens."a.b"]
file = "token"
role = "admin"
"""
PBTXT = b"""backend: "onnxruntime" max_batch_size: 8  # A comment.
input [{ name: "x" data_type: TYPE_FP32 dims: [-1, 4] reshape { shape: [-1, 2, 2] } }]
version_policy: { specific { versions: [1] } }
instance_group [{ kind: KIND_GPU gpus: [1] count: 2 }]
parameters { key: "intra_op_thread_count" value: { string_value: "2" } }
"""
PROFILE = b"""[{"cat":"Node","name":"a_kernel_time","tid":1,"ts":2,"dur":3,"args":{"op_name":"Add",
"input_type_shape":[{"float":[1,16]}],"mem_bytes_in_use":"64"}},
{"cat":"Session","name":"model_run","tid":1,"ts":1,"dur":9}]"""


def requests():
    typed = [{spec.name: value} for spec, value in VALUES.items()]
    untyped = [{"a": [[1, 2]]}, {"f": [1, 2, 3]}, {"g": [[1.5], [2]]}, {"b": [np.int64([1])] * 2}]
    spanning = Request("m", {"a": Tensor(onnx.TensorProto.FLOAT, (4, 2), Span(64, 32))}, 96)
    return [spanning, *(build_request("m", feed, ["a"], None)[0] for feed in typed + untyped)]


def frames():
    return list(map(msgpack.encode, requests()))


def grpc_calls():
    messages = [(inference_pb2.InferRequest(), request) for request in requests()]
    for message, request in messages:
        protos.fill_request(message, request)
    return [message.SerializeToString() for message, _ in messages]


def oip_calls():
    def call(name, datatype, shape, raw=(), **contents):
        given = {"name": name, "datatype": datatype, "shape": shape, "contents": contents}
        return protocol_pb2.ModelInferRequest(
            model_name="m", model_version="1", inputs=[given], raw_input_contents=raw
        ).SerializeToString()

    return [
        call("a", "FP32", [1, 2], [bytes(8)]),
        call("b", "INT64", [1, 2], int64_contents=[1, 2]),
        call("c", "BYTES", [2], bytes_contents=[b"one", b"two"]),
        call("i", "UINT8", [2], uint_contents=[1, 255]),
    ]


def input_files(suffix):
    """What `-o` writes, in each case that the format can hold."""
    feeds = [{spec.name: value} for spec, value in VALUES.items()]
    found = []
    with tempfile.TemporaryDirectory() as folder:
        for choice, feed in enumerate([*feeds, feeds[0] | feeds[1]]):
            with suppress(inferd.InvalidArgument):
                write_outputs(feed, path := Path(folder, f"seed{suffix}"))
                found.append(bytes([choice]) + path.read_bytes())
    return found


def traces():
    runs = [made_traces.run({"/a/MatMul": 50, "Add": 5}, batch_size=size) for size in (1, 2)]
    with tempfile.TemporaryDirectory() as folder:
        return [made_traces.saved(made_traces.trace(runs), Path(folder, "seed")).read_bytes()]


def models():
    proto = onnx.load_from_string(small_models.add(1))
    proto.graph.initializer[0].data_location = onnx.TensorProto.EXTERNAL
    proto.graph.initializer[0].external_data.add(key="location", value="weights")
    context = onnx.helper.make_node("EPContext", [], [], embed_mode=0, ep_cache_context="weights")
    proto.graph.node.append(context)
    return [proto.SerializeToString()]


def stamped():
    with tempfile.TemporaryDirectory() as folder:
        stamps.append(path := Path(folder, "seed"), stamps.BuiltFor(1, MACHINE, ModelOptions()))
        return [path.read_bytes()]
