"""In engines and compilers: CUDA providers that compute on the CPU, and fail when told to."""

import ctypes
import os
import sys
import weakref
from pathlib import Path
from types import SimpleNamespace

CUDA, CPU = "CUDAExecutionProvider", "CPUExecutionProvider"
TENSORRT, PLUGIN = "TensorrtExecutionProvider", "FakeGpuExecutionProvider"


def state(name):
    board = ctypes.CDLL("libcuda.so.1").fake_board()
    return Path(os.environ["FAKE_GPUS"], f"{board}.{name}")


def note(name, word):
    with state(name).open("a") as file:
        print(word, file=file)


def install():
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import numpy as np
    import onnxruntime

    on_gpu, with_plugin = weakref.WeakSet(), weakref.WeakSet()

    def use_arena(options, strategy):
        """Give the model a CPU arena that grows as CUDA's was told to."""
        kinds = onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, onnxruntime.OrtMemType.DEFAULT
        config = {"arena_extend_strategy": int(strategy == "kSameAsRequested")}
        onnxruntime.create_and_register_allocator(
            onnxruntime.OrtMemoryInfo("Cpu", *kinds), onnxruntime.OrtArenaCfg(config)
        )
        options.add_session_config_entry("session.use_env_allocators", "1")

    def check_room(wanted):
        if (room := state("room")).exists() and wanted > int(room.read_text()):
            words, usual = state("shortage"), "CUDA failure 2: out of memory"
            raise RuntimeError(words.read_text() if words.exists() else usual)

    class Session(onnxruntime.InferenceSession):
        def __init__(self, path, options=None, providers=None, **others):
            self.path = path
            self.asked = dict(each for each in providers or () if isinstance(each, tuple))
            if wants_gpu := CUDA in self.asked:
                check_room(len(on_gpu) + 1)
                use_arena(options, self.asked[CUDA].get("arena_extend_strategy"))
            if options in with_plugin:
                self.asked[PLUGIN] = {}
            super().__init__(path, options, [CPU] if wants_gpu else providers, **others)
            if wants_gpu:
                on_gpu.add(self)

        def get_providers(self):
            return [*self.asked, *super().get_providers()]

        def get_provider_graph_assignment_info(self):
            return []

        def get_input_memory_infos(self):
            return [SimpleNamespace(name="Cuda") for _ in self.get_inputs()]

        def create_ortvalue_from_shape_and_type(self, shape, dtype, device):
            return super().create_ortvalue_from_shape_and_type(shape, dtype, "cpu")

        def build_engine(self):
            """TensorRT does so in a run, unless its cache has one for a file of this name."""
            if (options := self.asked.get(TENSORRT)) and options["trt_engine_cache_enable"]:
                engine = Path(options["trt_engine_cache_path"], f"{Path(self.path).name}.engine")
                if not engine.exists():
                    note("engines", engine)
                engine.write_text("built")

        def run(self, *arguments):
            self.build_engine()
            outputs = super().run(*arguments)
            if CUDA in self.asked and state("rounding").exists():  # Other kernels for a batch.
                error = np.float32(state("rounding").read_text())
                return [each * (1 + error) if len(each) > 1 else each for each in outputs]
            return outputs

        def run_with_iobinding(self, binding, options):
            self.build_engine()
            if (fault := state("fault")).exists():
                fault.unlink()
                ctypes.CDLL("libcuda.so.1").fake_poison()
                raise RuntimeError("CUDA failure 700: an illegal memory access was encountered")
            check_room(len(on_gpu))
            super().run_with_iobinding(binding, options)

    def add_plugin(options, devices, _):
        with_plugin.add(options)

    board = SimpleNamespace(type=onnxruntime.OrtHardwareDeviceType.GPU, vendor_id=0x10DE)
    onnxruntime.get_ep_devices = lambda: [SimpleNamespace(ep_name=PLUGIN, device=board)]
    onnxruntime.register_execution_provider_library = lambda *_: None
    onnxruntime.SessionOptions.add_provider_for_devices = add_plugin
    bind_output = onnxruntime.IOBinding.bind_output
    onnxruntime.IOBinding.bind_output = lambda binding, name, *_: bind_output(binding, name)
    onnxruntime.InferenceSession = Session
    onnxruntime.get_available_providers = lambda: [TENSORRT, CUDA, CPU]
    onnxruntime.preload_dlls = lambda: None
    onnxruntime.cuda_version = "13.0"


if {"inferd_daemon.engine", "inferd_daemon.compiler"} & set(sys.orig_argv):
    install()
