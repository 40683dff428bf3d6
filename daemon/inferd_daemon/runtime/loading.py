"""Opening onnxruntime's sessions, in the same way for the engine and the compiler."""

import re
import shutil
import weakref
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from msgspec.structs import replace

from inferd.errors import Error, LoadFailed, ResourceExhausted
from inferd_daemon.devices.cpu import usable_cores
from inferd_daemon.ipc.artifacts import Artifact, Recipe
from inferd_daemon.runtime import arenas, exclusion, providers

LEVELS = {
    "none": onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL,
    "basic": onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC,
    "extended": onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED,
    "all": onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL,
}

ERRORS, FATAL_ONLY = 3, 4
_DEFAULTS = {
    # A pool that spins on after its run takes the cores from the next model's.
    "session.force_spinning_stop": "1",
}
_CUDA_DEFAULTS = {
    # The arena doubles as it grows. Weights in it would waste up to half, and stop it shrinking.
    # To grow only as asked is no cure: a decoder asks for a little more at every step.
    "session.use_device_allocator_for_initializers": "1",
}
_GRAPH_OPTIONS = {
    "cuda": {"enable_cuda_graph": "1"},
    "tensorrt": {"trt_cuda_graph_enable": "True"},
    "webgpu": {"enableGraphCapture": "1"},
}
_GPU_UNAVAILABLE = "busy or unavailable"
"""The end of CUDA's words for cudaErrorDevicesUnavailable."""
_OUT_OF_MEMORY = re.compile(
    r"failed to allocate|alloc(ation)?[ _]failed|bad_alloc|cudaErrorMemoryAllocation|"
    r"out.?of.?(device.|host.)?memory|available memory of \d+ is smaller",
    re.IGNORECASE,
)
"""The words of onnxruntime, CUDA and its libraries, TensorRT and Vulkan."""

# Every failure is also an exception, which reaches the caller. Logging it too is only noise.
onnxruntime.set_default_logger_severity(FATAL_ONLY)


def ort_options(recipe: Recipe, *, optimized: bool) -> onnxruntime.SessionOptions:
    wanted = recipe.options
    options = onnxruntime.SessionOptions()
    options.log_severity_level = FATAL_ONLY
    # onnxruntime's own default ignores the affinity mask and the cgroup's quota.
    options.intra_op_num_threads = wanted.threads or usable_cores()
    options.graph_optimization_level = LEVELS["none" if optimized else wanted.optimization]
    if wanted.cuda_graph and recipe.provider.name == "webgpu":
        options.enable_mem_pattern = False
    defaults = _DEFAULTS | (_CUDA_DEFAULTS if has_gpu_arena(recipe) else {})
    for key, value in (defaults | wanted.config).items():
        options.add_session_config_entry(key, value)
    for name, size in wanted.dimensions.items():
        options.add_free_dimension_override_by_name(name, size)
    for library in recipe.custom_ops:
        options.register_custom_ops_library(library.path)
    if recipe.provider.library:
        options.add_provider_for_devices(
            [providers.plugin_device(recipe.provider)], provider_options(recipe)
        )
    return options


def open_ort_session(
    path: str | bytes, recipe: Recipe, options: onnxruntime.SessionOptions
) -> onnxruntime.InferenceSession:
    provider = recipe.provider
    built_in = None if provider.library else providers.built_in(provider, provider_options(recipe))
    if isinstance(path, str):  # onnxruntime would go by the file's name, which is not its owner's.
        kind = "ORT" if is_ort_format(path) else "ONNX"
        options.add_session_config_entry("session.load_model_format", kind)
    ort_session = onnxruntime.InferenceSession(path, options, built_in, enable_fallback=False)
    if (
        provider.runtime_name not in ort_session.get_providers()
    ):  # It falls back whatever it is told.
        raise LoadFailed(f"onnxruntime could not start provider {provider.name!r}")
    return ort_session


def is_ort_format(path: str) -> bool:
    with Path(path).open("rb") as file:
        return file.read(8)[4:] == b"ORTM"


def on_cpu(recipe: Recipe) -> Recipe:
    """The recipe for a load that only examines a graph, and needs no accelerator."""
    options = replace(recipe.options, config={}, provider_options={}, cuda_graph=False)
    return replace(recipe, options=options, provider=providers.find("cpu", {}))


def load(artifact: Artifact, profile_prefix: str = "") -> onnxruntime.InferenceSession:
    """Open an artifact on the registered arena. With a prefix, it profiles itself from its load."""
    try:
        recipe, caches = artifact.recipe, ""
        if recipe.provider.name == "tensorrt":
            recipe = providers.with_tensorrt_caches(
                recipe, caches := providers.copy_tensorrt_caches(artifact)
            )
        options = ort_options(recipe, optimized=artifact.optimized)
        options.add_session_config_entry(arenas.USE_REGISTERED, "1")
        if profile_prefix:
            options.enable_profiling, options.profile_file_prefix = True, profile_prefix
        if caches:  # onnxruntime's session keeps its options alive.
            weakref.finalize(options, shutil.rmtree, caches, ignore_errors=True)
        with exclusion.using(recipe.provider.device):
            ort_session = open_ort_session(artifact.path, recipe, options)
            if has_gpu_arena(recipe):  # Its first block is never freed, so make that a small one.
                allocate(ort_session, (1,), np.dtype(np.float32), "cuda")
            return ort_session
    except Error:
        raise
    except Exception as error:
        kind = ResourceExhausted if is_out_of_memory(error) else LoadFailed
        raise kind(f"onnxruntime cannot load the model: {reason(error)}") from None


def allocate(
    ort_session: onnxruntime.InferenceSession, shape: Any, dtype: np.dtype[Any], device: str
) -> onnxruntime.OrtValue:
    """A tensor from the model's own arena, where this onnxruntime can make one."""
    if hasattr(ort_session, "create_ortvalue_from_shape_and_type"):
        return ort_session.create_ortvalue_from_shape_and_type(shape, dtype.type, device)
    return onnxruntime.OrtValue.ortvalue_from_shape_and_type(shape, dtype.type, device, 0)


def has_gpu_arena(recipe: Recipe) -> bool:
    return recipe.provider.name in ("cuda", "tensorrt")


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(str(error)) is not None


def is_beyond_webgpu(error: Exception, device: str) -> bool:
    """WebGPU counts a tensor's elements in 32 bits, and says no more than this of a larger one."""
    return device == "webgpu" and "narrowing_error" in str(error)


def status(error: Exception) -> str:
    """The name of onnxruntime's status and a colon, unless that is the plain FAIL.

    `InferenceSession` reads it, to raise what onnxruntime would.
    """
    found = re.match(r"\[ONNXRuntimeError\] : \d+ : (\w+) : ", str(error))
    return f"{found[1]}: " if found and found[1] != "FAIL" else ""


def reason(error: Exception) -> str:
    """onnxruntime's message, without the status codes and the places in its C++ source."""
    text = re.sub(r"\[ONNXRuntimeError\] : \d+ : \w+ : ", "", str(error))
    text = re.sub(r"\S+\.(?:cc|h|cpp|cu):\d+ .*<lambda\([^()]*\)> ", "", text)
    # A place is a file, a line and then a function, with or without its signature.
    signature = r"(?:[\w:<>,*&\[\] ]+?\((?:[^()]|\([^()]*\))*\)(?: const)?(?: \[with .*?\])?|\w+) "
    text = re.sub(rf"\S+\.(?:cc|h|cpp|cu):\d+ {signature}", "", text)
    if _GPU_UNAVAILABLE in text:
        text += (
            " (a GPU in exclusive mode has no room for the compiler's process beside the engine's; "
            "run `nvidia-smi -c DEFAULT`, or use MPS)"
        )
    return " ".join(text.split())


def provider_options(recipe: Recipe) -> dict[str, str]:
    provider, wanted = recipe.provider, recipe.options
    if wanted.cuda_graph and provider.name not in _GRAPH_OPTIONS:
        raise LoadFailed(
            f"a CUDA graph needs a GPU's own provider, and the model's is {provider.name!r}"
        )
    graph = _GRAPH_OPTIONS[provider.name] if wanted.cuda_graph else {}
    return provider.options | wanted.provider_options | graph
