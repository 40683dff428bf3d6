"""The ways to run a model. Each starts what it needs and yields a call from arrays to arrays.

No environment holds both inferd and tritonclient, so each contender does its own imports.
"""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path

import numpy as np

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

Tensors = dict[str, np.ndarray]
Call = Callable[[Tensors], Tensors]

IN_PROCESS = "onnxruntime in process"
LANE = "inferd, lane"
GRPC = "inferd, gRPC"
TRITON = "Triton, gRPC"


@contextmanager
def in_process(model: Path) -> Iterator[Call]:
    import onnxruntime

    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    yield lambda feed: dict(zip(names, session.run(names, feed), strict=True))


@contextmanager
def inferd_lane(model: Path) -> Iterator[Call]:
    import inferd

    with inferd.embedded() as client:
        client.load(model, name="m")
        yield partial(client.infer, "m")


@contextmanager
def inferd_grpc(model: Path) -> Iterator[Call]:
    import inferd

    with (
        tempfile.TemporaryDirectory(prefix="inferd-bench-") as folder,
        inferd.embedded(listen=[f"unix:{folder}/i.sock", "127.0.0.1:0"]) as local,
    ):
        local.load(model, name="m")
        (address,) = (each for each in local.status().addresses if not each.startswith("unix:"))
        with inferd.connect(address) as remote:
            yield partial(remote.infer, "m")


@contextmanager
def triton(model: Path) -> Iterator[Call]:
    from tritonclient.grpc import InferenceServerClient, InferInput

    import triton_server

    with triton_server.serve(model, name="m") as address, InferenceServerClient(address) as client:
        metadata = client.get_model_metadata("m")
        names = [output.name for output in metadata.outputs]
        # Built once and refilled, which spares Triton's client that work on every call.
        inputs = [InferInput(each.name, each.shape, each.datatype) for each in metadata.inputs]

        def call(feed: Tensors) -> Tensors:
            for tensor in inputs:
                array = feed[tensor.name()]
                tensor.set_shape(array.shape)
                tensor.set_data_from_numpy(array)
            result = client.infer("m", inputs)
            return {name: result.as_numpy(name) for name in names}

        yield call


CONTENDERS: dict[str, Callable[[Path], AbstractContextManager[Call]]] = {
    IN_PROCESS: in_process,
    LANE: inferd_lane,
    GRPC: inferd_grpc,
    TRITON: triton,
}
