"""Two GPUs behind fake driver libraries, which the real pynvml and cuda-bindings load.

NVML's board 0 has 8 GiB and is CUDA's device 1. Board 1 has 16 GiB and is `cuda:0`.
"""

import os
import subprocess
from pathlib import Path

HERE = Path(__file__).parent
NOT_SUPPORTED, UNKNOWN_ERROR = 3, 999
_LIBRARIES = {
    "cuda.c": "libcuda.so.1",
    "cudnn.c": "libcudnn.so.9",
    "nvml.c": "libnvidia-ml.so.1",
    "tensorrt.c": "libnvinfer.so.10",
}


def build(folder):
    for source, library in _LIBRARIES.items():
        flags = ["-shared", "-fPIC", f"-Wl,-soname,{library}", "-o", folder / library]
        subprocess.run(["cc", HERE / source, *flags], check=True)
    return folder


def uuid(board):
    return "-".join(f"a{board}" * pairs for pairs in (4, 2, 2, 2, 6))


class FakeGpus:
    def __init__(self, libraries, folder):
        self._folder = folder
        self.driver = {"LD_LIBRARY_PATH": libraries, "FAKE_GPUS": folder, "INFERD_DEVICE": "auto"}
        """Variables for a daemon that has the driver."""
        path = os.pathsep.join([str(HERE / "provider"), os.environ.get("PYTHONPATH", "")])
        self.env = self.driver | {"PYTHONPATH": path}
        """For one that has a stand-in for the CUDA provider too."""

    def set(self, board, **figures):
        """The C files have the names. A function's name sets the status that it returns."""
        for name, value in figures.items():
            (new := self._folder / "new").write_text(str(value))
            new.rename(self._folder / f"{board}.{name}")

    def reset(self):
        for path in self._folder.iterdir():
            path.unlink()

    def profiler_calls(self, board):
        return self.noted(board, "profiler")

    def noted(self, board, name):
        path = self._folder / f"{board}.{name}"
        return path.read_text().split() if path.exists() else []
