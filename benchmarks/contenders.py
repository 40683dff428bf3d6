"""The ways to call a model. Each takes an address or a file, and yields a call on arrays.

Triton's environment has no inferd, so each contender does its own imports.
"""

import math
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from multiprocessing.shared_memory import SharedMemory

import numpy as np

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

Tensors = dict[str, np.ndarray]
Call = Callable[[Tensors], Tensors]

MODEL = "m"


@contextmanager
def in_process(model: str) -> Iterator[Call]:
    import onnxruntime

    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    yield lambda feed: dict(zip(names, session.run(names, feed), strict=True))


@contextmanager
def in_process_on_gpu(provider: str, bound: bool, model: str) -> Iterator[Call]:
    """With `bound`, through an IOBinding whose input buffers stay on the device."""
    import onnxruntime

    options, providers = onnxruntime.SessionOptions(), None
    options.intra_op_num_threads = 1  # The GPU does the work, and idle pools would only spin.
    if provider == "cuda":
        onnxruntime.preload_dlls()
        name = "CUDAExecutionProvider"
        providers = [(name, {"arena_extend_strategy": "kSameAsRequested"})]  # The leaner one.
    else:
        import onnxruntime_ep_webgpu as plugin

        name = plugin.get_ep_name()
        onnxruntime.register_execution_provider_library(name, plugin.get_library_path())
        devices = [each for each in onnxruntime.get_ep_devices() if each.ep_name == name]
        options.add_provider_for_devices(devices[:1], {})
    session = onnxruntime.InferenceSession(model, options, providers, enable_fallback=False)
    if name not in session.get_providers():
        raise RuntimeError(f"onnxruntime could not start {name}")
    names, binding = [output.name for output in session.get_outputs()], session.io_binding()
    buffers: dict[str, onnxruntime.OrtValue] = {}

    def run_bound(feed: Tensors) -> list[np.ndarray]:
        if not buffers:
            for key, array in feed.items():
                buffers[key] = session.create_ortvalue_from_shape_and_type(
                    array.shape, array.dtype.type, provider
                )
                binding.bind_ortvalue_input(key, buffers[key])
            for key in names:
                binding.bind_output(key, provider)
        for key, array in feed.items():
            buffers[key].update_inplace(array)
        session.run_with_iobinding(binding)
        return binding.copy_outputs_to_cpu()

    run = run_bound if bound else partial(session.run, names)
    yield lambda feed: dict(zip(names, run(feed), strict=True))


@contextmanager
def library(address: str, priority: str = "normal") -> Iterator[Call]:
    import inferd

    with inferd.connect(address) as client:
        yield lambda feed: client.infer(MODEL, feed, priority=priority)


@contextmanager
def tritonclient(address: str) -> Iterator[Call]:
    from tritonclient.grpc import InferenceServerClient, InferInput

    with InferenceServerClient(address) as client:
        metadata = client.get_model_metadata(MODEL)
        names = [output.name for output in metadata.outputs]
        # Built once and refilled, which spares Triton's client that work on every call.
        inputs = [InferInput(each.name, each.shape, each.datatype) for each in metadata.inputs]

        def call(feed: Tensors) -> Tensors:
            for tensor in inputs:
                array = feed[tensor.name()]
                tensor.set_shape(array.shape)
                tensor.set_data_from_numpy(array)
            result = client.infer(MODEL, inputs)
            return {name: result.as_numpy(name) for name in names}

        yield call


@contextmanager
def tritonclient_shared_memory(address: str) -> Iterator[Call]:
    """For a model with one float32 input of a fixed shape. Its region is registered once."""
    from tritonclient.grpc import InferenceServerClient, InferInput

    with InferenceServerClient(address) as client:
        metadata = client.get_model_metadata(MODEL)
        names, (taken,) = [output.name for output in metadata.outputs], metadata.inputs
        region = SharedMemory(create=True, size=(size := 4 * math.prod(taken.shape)))
        try:
            client.register_system_shared_memory("input", f"/{region.name}", size)
            tensor = InferInput(taken.name, taken.shape, taken.datatype)
            tensor.set_shared_memory("input", size)
        finally:
            region.unlink()

        def call(feed: Tensors) -> Tensors:
            region.buf[:size] = feed[taken.name].data.cast("B")
            result = client.infer(MODEL, [tensor])
            return {name: result.as_numpy(name) for name in names}

        yield call


@contextmanager
def fastembed(folder: str, threads: int | None = None) -> Iterator[Call]:
    """This and the next run in the environment of `make test-libraries`, and take texts."""
    from libraries import text_embedding

    model = text_embedding(folder, threads=threads)
    yield lambda feed: {"vectors": np.stack(list(model.embed(feed["texts"].tolist())))}


@contextmanager
def chromadb(folder: str) -> Iterator[Call]:
    from libraries import collection

    query = partial(collection(folder).query, n_results=3)
    yield lambda feed: {"found": np.array(query(query_texts=feed["texts"].tolist())["distances"])}


CLIENTS: dict[str, Callable[[str], AbstractContextManager[Call]]] = {
    "in process": in_process,
    "in process, cuda": partial(in_process_on_gpu, "cuda", False),
    "in process, cuda, IOBinding": partial(in_process_on_gpu, "cuda", True),
    "in process, webgpu": partial(in_process_on_gpu, "webgpu", False),
    "in process, webgpu, IOBinding": partial(in_process_on_gpu, "webgpu", True),
    "inferd": library,
    "inferd, high": partial(library, priority="high"),
    "inferd, low": partial(library, priority="low"),
    "fastembed": fastembed,
    "fastembed, one thread": partial(fastembed, threads=1),
    "chromadb": chromadb,
    "tritonclient": tritonclient,
    "tritonclient, shared memory": tritonclient_shared_memory,
}
