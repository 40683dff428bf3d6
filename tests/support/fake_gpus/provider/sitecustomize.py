"""In engines and compilers: CUDA providers that compute on the CPU, and fail when told to."""

import ctypes
import os
import sys
import weakref
from pathlib import Path

CUDA, CPU = "CUDAExecutionProvider", "CPUExecutionProvider"
TENSORRT = "TensorrtExecutionProvider"


def state(name):
    board = ctypes.CDLL("libcuda.so.1").fake_board()
    return Path(os.environ["FAKE_GPUS"], f"{board}.{name}")


def note(name, word):
    with state(name).open("a") as file:
        print(word, file=file)


def install():
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    on_gpu = weakref.WeakSet()

    def check_room(wanted):
        if (room := state("room")).exists() and wanted > int(room.read_text()):
            raise RuntimeError("CUDA failure 2: out of memory")

    class Session(onnxruntime.InferenceSession):
        def __init__(self, path, options=None, providers=None, **others):
            self.path = path
            self.asked = dict(each for each in providers or () if isinstance(each, tuple))
            if wants_gpu := CUDA in self.asked:
                check_room(len(on_gpu) + 1)
            super().__init__(path, options, [CPU] if wants_gpu else providers, **others)
            if wants_gpu:
                on_gpu.add(self)

        def get_providers(self):
            return [*self.asked, *super().get_providers()]

        def get_provider_graph_assignment_info(self):
            return []

        def build_engine(self):
            """TensorRT does so in a run, unless its cache has one for a file of this name."""
            if (options := self.asked.get(TENSORRT)) and options["trt_engine_cache_enable"]:
                engine = Path(options["trt_engine_cache_path"], f"{Path(self.path).name}.engine")
                if not engine.exists():
                    note("engines", engine)
                engine.write_text("built")

        def run(self, *arguments):
            self.build_engine()
            return super().run(*arguments)

        def run_with_iobinding(self, binding, options):
            self.build_engine()
            if (fault := state("fault")).exists():
                fault.unlink()
                ctypes.CDLL("libcuda.so.1").fake_poison()
                raise RuntimeError("CUDA failure 700: an illegal memory access was encountered")
            check_room(len(on_gpu))
            super().run_with_iobinding(binding, options)

    bind_output = onnxruntime.IOBinding.bind_output
    onnxruntime.IOBinding.bind_output = lambda binding, name, *_: bind_output(binding, name)
    onnxruntime.InferenceSession = Session
    onnxruntime.get_available_providers = lambda: [TENSORRT, CUDA, CPU]
    onnxruntime.preload_dlls = lambda: None
    onnxruntime.cuda_version = "13.0"


if {"inferd_daemon.engine", "inferd_daemon.compiler"} & set(sys.orig_argv):
    install()
