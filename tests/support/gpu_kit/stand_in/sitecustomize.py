"""The fake GPUs' stand-in provider, for the benchmark's peers too. It fails after a fault."""

import ctypes
import os
import runpy
import sys


def extend(is_peer):
    import fake_gpus

    provider = runpy.run_path(str(fake_gpus.HERE / "provider/sitecustomize.py"))
    (driver := ctypes.CDLL("libcuda.so.1")).cuInit(0)
    if is_peer:
        provider["install"]()
    import onnxruntime

    class Session(onnxruntime.InferenceSession):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            if self.asked:
                provider["note"]("users", os.getpid())

        def run_with_iobinding(self, binding, options=None):
            if driver.fake_is_poisoned():
                raise RuntimeError("CUDA failure 700: an illegal memory access was encountered")
            super().run_with_iobinding(binding, options)

    onnxruntime.InferenceSession = Session


if '"name": "webgpu"' not in os.environ.get("GPU_PART", ""):
    is_peer = any(word.startswith("in process, cuda") for word in sys.orig_argv)
    if is_peer or {"inferd_daemon.engine", "inferd_daemon.compiler"} & set(sys.orig_argv):
        extend(is_peer)
