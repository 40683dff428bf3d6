"""The fake GPUs' stand-in provider, for the benchmark's peers too.

Here it also fails after a fault, and tells the fake CUPTI of a kernel for each profiled node.
"""

import ctypes
import json
import os
import runpy
import sys
import time
from contextlib import suppress
from pathlib import Path

MEMCPY, RUNTIME, KERNEL, TO_DEVICE = 1, 5, 10, 1


def inside_nodes_ns():
    """A moment late in each node, from the run's start, by the profile that it has just written."""
    with suppress(OSError, ValueError, StopIteration):
        events = json.loads(next(Path().glob("profile-*/run*.json")).read_text())
        nodes = [event for event in events if event["name"].endswith("_kernel_time")]
        return [(node["ts"] + node["dur"] * 9 // 10) * 1000 for node in nodes]
    return []


def extend(is_peer):
    import fake_gpus

    # In an engine or a compiler, it installs itself.
    provider = runpy.run_path(str(fake_gpus.HERE / "provider/sitecustomize.py"))
    if is_peer:
        provider["install"]()
    import onnxruntime

    driver, cupti = ctypes.CDLL("libcuda.so.1"), ctypes.CDLL("libcupti.so.13")

    def launch(kind, at):
        cupti.fake_launch(RUNTIME, kind, b"k", TO_DEVICE, *map(ctypes.c_uint64, (at, 1000)))

    class Session(onnxruntime.InferenceSession):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            if self.asked:
                provider["note"]("users", os.getpid())

        def run_with_iobinding(self, binding, options=None):
            if driver.fake_is_poisoned():
                raise RuntimeError("CUDA failure 700: an illegal memory access was encountered")
            launch(MEMCPY, time.time_ns())
            start = time.time_ns()
            super().run_with_iobinding(binding, options)
            for moment in inside_nodes_ns():
                launch(KERNEL, start + moment)

    def configure(options, key, value, real=onnxruntime.RunOptions.add_run_config_entry):
        real(options, key, value.removesuffix(";gpu:0"))  # Its only arena to shrink is the CPU's.

    onnxruntime.InferenceSession = Session
    onnxruntime.RunOptions.add_run_config_entry = configure


if json.loads(os.environ.get("GPU_PART", "{}")).get("kind") == "fake driver":
    is_peer = any(word.startswith("in process, cuda") for word in sys.orig_argv)
    if is_peer or {"inferd_daemon.engine", "inferd_daemon.compiler"} & set(sys.orig_argv):
        extend(is_peer)
