"""Which devices there might be, and which providers run on which."""

import importlib.util
import os
from pathlib import Path

from inferd.types import kind_of

WEBGPU_PACKAGE = "onnxruntime_ep_webgpu"
NO_RENDER_NODE = "there is no GPU under /dev/dri"

DEVICE_KINDS = {"cpu": "cpu", "cuda": "cuda", "tensorrt": "cuda", "webgpu": "webgpu"}
"""The devices' own providers, each with its kind of device. Any other is asked for its kinds."""


def environment_for(device: str) -> dict[str, str]:
    """Variables that show a child its own GPU alone, so that it can leave no context on another."""
    if kind_of(device) != "cuda":
        return {}
    ordinal = int(device.partition(":")[2])
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return {"CUDA_VISIBLE_DEVICES": str(ordinal)}
    return {"CUDA_VISIBLE_DEVICES": "".join(visible.split(",")[ordinal : ordinal + 1]).strip()}


def why_not_webgpu() -> str:
    """Why `auto` should skip WebGPU, if it should. A software adapter is slower than the CPU."""
    if not any(Path("/dev/dri").glob("renderD*")):
        return NO_RENDER_NODE
    if importlib.util.find_spec(WEBGPU_PACKAGE) is None:
        return f"the package {WEBGPU_PACKAGE.replace('_', '-')} is not installed"
    return ""
