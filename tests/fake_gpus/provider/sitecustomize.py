"""In engines and compilers: a CUDA provider that computes on the CPU, and fails when told to."""

import ctypes
import os
import sys
import weakref
from pathlib import Path

CUDA, CPU = "CUDAExecutionProvider", "CPUExecutionProvider"


def state(name):
    board = ctypes.CDLL("libcuda.so.1").fake_board()
    return Path(os.environ["FAKE_GPUS"], f"{board}.{name}")


def install():
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    on_gpu = weakref.WeakSet()

    def check_room(wanted):
        if (room := state("room")).exists() and wanted > int(room.read_text()):
            raise RuntimeError("CUDA failure 2: out of memory")

    class Session(onnxruntime.InferenceSession):
        def __init__(self, path, options=None, providers=None, **others):
            if wants_gpu := bool(providers) and providers[0][0] == CUDA:
                check_room(len(on_gpu) + 1)
            super().__init__(path, options, [CPU] if wants_gpu else providers, **others)
            if wants_gpu:
                on_gpu.add(self)

        def get_providers(self):
            return [CUDA] * (self in on_gpu) + super().get_providers()

        def get_provider_graph_assignment_info(self):
            return []

        def run_with_iobinding(self, binding, options):
            if (fault := state("fault")).exists():
                fault.unlink()
                ctypes.CDLL("libcuda.so.1").fake_poison()
                raise RuntimeError("CUDA failure 700: an illegal memory access was encountered")
            check_room(len(on_gpu))
            super().run_with_iobinding(binding, options)

    bind_output = onnxruntime.IOBinding.bind_output
    onnxruntime.IOBinding.bind_output = lambda binding, name, *_: bind_output(binding, name)
    onnxruntime.InferenceSession = Session
    onnxruntime.get_available_providers = lambda: [CUDA, CPU]
    onnxruntime.preload_dlls = lambda: None
    onnxruntime.cuda_version = "13.0"


if {"inferd_daemon.engine", "inferd_daemon.compiler"} & set(sys.orig_argv):
    install()
