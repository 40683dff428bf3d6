"""Execution providers, by the names that users know them by, and what each needs to start."""

import contextlib
import ctypes
import importlib
import io
import shutil
import tempfile
import threading
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import onnxruntime
from msgspec.structs import replace

from inferd.errors import FailedPrecondition, InvalidArgument
from inferd_daemon.devices.cuda import HOW_TO_INSTALL
from inferd_daemon.devices.selection import DEVICE_KINDS, WEBGPU_PACKAGE
from inferd_daemon.ipc.artifacts import Artifact, Provider, Recipe
from inferd_daemon.ipc.children import scratch_folder
from inferd_daemon.ipc.commands import PluginSettings
from inferd_daemon.storage.disk import checksum

BUILT_IN = {
    "cpu": "CPUExecutionProvider",
    "cuda": "CUDAExecutionProvider",
    "tensorrt": "TensorrtExecutionProvider",
}
_PACKAGES = {
    "webgpu": WEBGPU_PACKAGE,
    "qnn": "onnxruntime_qnn",
    "openvino": "onnxruntime_ep_openvino",
}
_DEFAULT_OPTIONS = {
    # Its usual cache keeps a large call's buffers until the last model has gone.
    "webgpu": {"storageBufferCacheMode": "lazyRelease"},
}
_NVIDIA = 0x10DE

_registered: set[str] = set()
_registering = threading.Lock()
TENSORRT_FOLDER = "tensorrt"


def find(name: str, configured: Mapping[str, PluginSettings]) -> Provider:
    """Describe a provider, or say what is missing. A plugin's `device` is for the caller to set."""
    settings = configured.get(name, PluginSettings())
    options = _DEFAULT_OPTIONS.get(name, {}) | settings.options
    device = DEVICE_KINDS.get(name, "cpu")
    if name in BUILT_IN:
        if BUILT_IN[name] not in onnxruntime.get_available_providers():
            raise FailedPrecondition(
                f"this onnxruntime has no {BUILT_IN[name]}, which comes with onnxruntime-gpu; "
                + HOW_TO_INSTALL
            )
        version = tensorrt_version() if name == "tensorrt" else onnxruntime.__version__
        return Provider(name, BUILT_IN[name], version, "", options, name == "tensorrt", device)
    package = settings.package or _PACKAGES.get(name)
    if not package:
        known = ", ".join(dict.fromkeys([*BUILT_IN, *_PACKAGES, *configured]))
        raise InvalidArgument(f"there is no provider {name!r}; the daemon knows {known}")
    try:
        importlib.invalidate_caches()  # It may have been installed since the engine started.
        module = importlib.import_module(package.replace("-", "_"))
        library, runtime_name = module.get_library_path(), module.get_ep_name()
    except (ImportError, AttributeError) as error:
        raise FailedPrecondition(
            f"provider {name!r} needs the plugin package {package.replace('_', '-')} in the "
            f"daemon's environment, which its administrator can install ({error})"
        ) from None
    if name == "qnn" and "backend_type" not in options:  # It takes one or the other.
        options = {"backend_path": module.get_qnn_htp_path()} | options
    version = _version(package, library)
    return Provider(name, runtime_name, version, library, options, name != "webgpu", device)


def plugin_device(provider: Provider) -> Any:
    """The first device that a plugin finds, of the kind that the model's engine owns."""
    for device in _plugin_devices(provider):
        if DEVICE_KINDS.get(provider.name, _kind(device)) == provider.device:
            return device
    raise FailedPrecondition(f"provider {provider.name!r} finds no device for {provider.device}")


def plugin_device_kinds(provider: Provider) -> list[str]:
    """The kinds of engine in which a plugin can run, in its own order of preference."""
    return list(dict.fromkeys(map(_kind, _plugin_devices(provider))))


def _plugin_devices(provider: Provider) -> list[Any]:
    with _registering:
        if provider.library not in _registered:
            onnxruntime.register_execution_provider_library(provider.runtime_name, provider.library)
            _registered.add(provider.library)
    if found := [d for d in onnxruntime.get_ep_devices() if d.ep_name == provider.runtime_name]:
        return found
    needs = "; it needs a GPU with a Vulkan driver" if provider.name == "webgpu" else ""
    raise FailedPrecondition(f"provider {provider.name!r} finds no device on this machine{needs}")


def _kind(ep_device: Any) -> str:
    """WebGPU's engine owns any GPU but NVIDIA's. An NPU computes in the CPU's memory."""
    if ep_device.device.type != onnxruntime.OrtHardwareDeviceType.GPU:
        return "cpu"
    return "cuda" if ep_device.device.vendor_id == _NVIDIA else "webgpu"


def built_in(provider: Provider, options: dict[str, str]) -> list[tuple[str, dict[str, str]]]:
    """What to ask onnxruntime for, with the libraries that it needs loaded."""
    if provider.device == "cuda":
        _load_cuda_libraries()
    if provider.name != "tensorrt":
        return [(provider.runtime_name, options)]
    tensorrt_version()
    # What TensorRT cannot take runs on the same GPU, rather than on the CPU.
    return [(provider.runtime_name, options), (BUILT_IN["cuda"], {})]


@cache
def tensorrt_version() -> str:
    """Load TensorRT, from its pip package if that is installed, and ask for its version."""
    with contextlib.suppress(ImportError):
        importlib.import_module("tensorrt_libs")
    try:
        return str(ctypes.CDLL("libnvinfer.so.10").getInferLibVersion())
    except OSError as error:
        raise FailedPrecondition(
            f"provider 'tensorrt' needs TensorRT 10 on the daemon's machine ({error}); "
            "`pip install 'tensorrt-cu13-libs<11'` installs it"
        ) from None


@cache
def _load_cuda_libraries() -> None:
    """pip puts CUDA and cuDNN where the system's loader does not look."""
    with contextlib.redirect_stdout(io.StringIO()):  # What is missing is reported when it is used.
        onnxruntime.preload_dlls()


def _version(package: str, library: str) -> str:
    from importlib import metadata  # It takes 1.5 MB, and only plugins need it.

    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return checksum(Path(library))


def with_tensorrt_caches(recipe: Recipe, folder: Path | str) -> Recipe:
    options = {
        "trt_engine_cache_enable": "True",
        "trt_engine_cache_path": str(folder),
        "trt_timing_cache_enable": "True",
        "trt_timing_cache_path": str(folder),
    }
    return replace(
        recipe, provider=replace(recipe.provider, options=recipe.provider.options | options)
    )


def copy_tensorrt_caches(artifact: Artifact) -> str:
    """Copy an artifact's TensorRT caches to a new folder, which the caller deletes.

    TensorRT rewrites its engine and timing caches whenever it meets a new shape. The compiler fills
    and seals them in an entry of our cache, and each load works on a copy, so the entry never
    changes.
    """
    folder = tempfile.mkdtemp(prefix=f"{TENSORRT_FOLDER}-", dir=scratch_folder())
    for path in artifact.seals:
        shutil.copyfile(path, Path(folder, Path(path).name))
    return folder
