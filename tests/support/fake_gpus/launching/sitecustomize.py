"""The stand-in provider, whose runs also tell the fake CUPTI of two kernels, a fill and copies."""

import ctypes
import json
import runpy
import sys
import time
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

MEMCPY, MEMSET, DRIVER, RUNTIME, KERNEL = 1, 2, 4, 5, 10
TO_DEVICE, TO_HOST = 1, 2


def inside_first_node_ns():
    """When the run's first node was half done, by the profile that it has just written."""
    with suppress(OSError, ValueError, StopIteration):
        events = json.loads(next(Path().glob("profile-*/run*.json")).read_text())
        node = next(event for event in events if event["name"].endswith("_kernel_time"))
        return (node["ts"] + node["dur"] // 2) * 1000
    return 0


def install():
    import onnxruntime

    cupti = ctypes.CDLL("libcupti.so.13")  # cupti-python prefers one that is loaded to its own.

    def launch(api, kind, at, ns, name=b"", direction=0):
        cupti.fake_launch(api, kind, name, direction, ctypes.c_uint64(at), ctypes.c_uint64(ns))

    class Session(onnxruntime.InferenceSession):
        def get_input_memory_infos(self):
            return [SimpleNamespace(name="Cuda") for _ in self.get_inputs()]

        def create_ortvalue_from_shape_and_type(self, shape, dtype, device):
            return onnxruntime.OrtValue.ortvalue_from_shape_and_type(shape, dtype, "cpu", 0)

        def run_with_iobinding(self, binding, options):
            launch(RUNTIME, MEMCPY, time.time_ns(), 1000, direction=TO_DEVICE)
            start = time.time_ns()
            super().run_with_iobinding(binding, options)
            middle = start + inside_first_node_ns()
            launch(RUNTIME, KERNEL, middle, 1500, b"_Z4gemmIfEvPT_")
            launch(DRIVER, KERNEL, middle + 2000, 2250, b"split_k")
            launch(RUNTIME, MEMSET, time.time_ns(), 1000)
            launch(RUNTIME, MEMCPY, time.time_ns(), 1000, direction=TO_HOST)

    onnxruntime.InferenceSession = Session


runpy.run_path(Path(__file__).parents[1] / "provider" / "sitecustomize.py")
if {"inferd_daemon.engine", "inferd_daemon.compiler"} & set(sys.orig_argv):
    install()
