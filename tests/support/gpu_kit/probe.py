"""Prints, as JSON, the device that one part would run on or what it lacks; or else the versions."""

import ctypes
import importlib.util
import json
import platform
import struct
import sys
from collections.abc import Callable
from functools import cache
from importlib import metadata
from typing import Any

from gpu_kit.results import FAKE, HARDWARE, SOFTWARE
from gpu_kit.wheels import normalized

PACKAGES = """inferd onnxruntime onnxruntime-gpu onnxruntime-ep-webgpu cuda-bindings nvidia-ml-py
    nvidia-cuda-runtime nvidia-cudnn-cu13 tensorrt-cu13-libs cupti-python nvidia-cuda-cupti
    numpy onnx grpcio protobuf""".split()  # noqa: SIM905
_VULKAN_CPU = 4
Found = dict[str, Any]


class Missing(Exception):
    """What a part needs, and this machine lacks."""


@cache
def facts() -> Found:
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise Missing("NVIDIA's driver") from None
    _need("cuda.bindings", "cuda-bindings")
    from inferd_daemon.devices import cuda, nvml

    first = cuda.list_gpus()[0]
    return {
        "kind": FAKE if hasattr(library, "fake_board") else HARDWARE,
        "card": first.name,
        "driver": nvml.driver_version(),
        "uuid": first.uuid,
    }


def cuda() -> Found:
    if (found := facts())["kind"] == FAKE:  # It comes with a stand-in for the providers.
        _need("onnxruntime", "onnxruntime")
        return found
    if "onnxruntime-gpu" not in versions():
        raise Missing("the package onnxruntime-gpu")
    import onnxruntime

    onnxruntime.preload_dlls()
    major = onnxruntime.cuda_version.partition(".")[0]
    for library in (f"libcudart.so.{major}", f"libcublas.so.{major}", "libcudnn.so.9"):
        try:
            ctypes.CDLL(library)
        except OSError:
            raise Missing(f"{library}, from the wheels of `cuda-libraries`") from None
    return found


def tensorrt() -> Found:
    found = cuda()
    try:
        ctypes.CDLL("libnvinfer.so.10")
    except OSError:
        _need("tensorrt_libs", "tensorrt-cu13-libs")
    return found


def kernels() -> Found:
    found = facts()
    _need("cupti", "cupti-python")
    return found


def webgpu() -> Found:
    """Vulkan says what the adapter is, since the provider lists devices without asking it."""
    _need("onnxruntime", "onnxruntime")
    _need("onnxruntime_ep_webgpu", "onnxruntime-ep-webgpu")
    adapters = _vulkan_adapters()
    import onnxruntime
    import onnxruntime_ep_webgpu as plugin

    onnxruntime.register_execution_provider_library(plugin.get_ep_name(), plugin.get_library_path())
    listed = any(
        each.ep_name == plugin.get_ep_name()
        and each.device.type == onnxruntime.OrtHardwareDeviceType.GPU
        for each in onnxruntime.get_ep_devices()
    )
    # If the provider lists no GPU and Vulkan has both kinds, assume the one that proves less.
    found = (min if listed else max)(adapters, key=lambda each: each["kind"] == SOFTWARE)
    if not listed:
        found["variables"] = {"ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER": "1"}
    if (nvidia := _attempt(facts)).get("card") == found["card"]:
        found |= {"uuid": nvidia["uuid"], "driver": nvidia["driver"]}
    return found


@cache
def versions() -> dict[str, str]:
    installed = {normalized(each.name or ""): each.version for each in metadata.distributions()}
    found = {name: installed[name] for name in PACKAGES if name in installed}
    return {"Python": platform.python_version()} | found


def _vulkan_adapters() -> list[Found]:
    try:
        vulkan = ctypes.CDLL("libvulkan.so.1")
    except OSError:
        raise Missing("Vulkan's loader, libvulkan.so.1") from None
    request = struct.pack("i60x", 1)  # A VkInstanceCreateInfo with nothing but its type.
    instance, count, devices = ctypes.c_void_p(), ctypes.c_uint32(16), (ctypes.c_void_p * 16)()
    if (
        vulkan.vkCreateInstance(request, None, ctypes.byref(instance)) < 0
        or vulkan.vkEnumeratePhysicalDevices(instance, ctypes.byref(count), devices) < 0
        or not count.value
    ):
        raise Missing("a Vulkan driver")
    adapters = []
    for device in devices[: count.value]:
        properties = ctypes.create_string_buffer(4096)
        vulkan.vkGetPhysicalDeviceProperties(ctypes.c_void_p(device), properties)
        api, kind, name = struct.unpack_from("I12xI256s", properties)
        adapters.append(
            {
                "kind": SOFTWARE if kind == _VULKAN_CPU else HARDWARE,
                "card": name.partition(b"\0")[0].decode(),
                "driver": f"Vulkan {api >> 22}.{api >> 12 & 0x3FF}",
            }
        )
    return adapters


def _need(module: str, package: str) -> None:
    try:
        if importlib.util.find_spec(module):
            return
    except ModuleNotFoundError:  # Its parent is missing.
        pass
    raise Missing(f"the package {package}")


def _attempt(part: Callable[[], Found]) -> Found:
    try:
        return part()
    except Missing as missing:
        return {"missing": str(missing)}
    except Exception as error:
        return {"problem": f"{type(error).__name__}: {error}"}


if __name__ == "__main__":
    parts = {each.__name__: each for each in (facts, cuda, kernels, webgpu, tensorrt, versions)}
    print(json.dumps(_attempt(parts[sys.argv[1]])))
