"""Stand-ins for every device, on which the tests and the benchmark themselves can be tried."""

import os
import subprocess
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import fake_gpus
from gpu_kit import ROOT

_STAND_IN = Path(__file__).with_name("stand_in")
_BOARD, _MEMORY = 1, 16 << 30
"""The fake board that is `cuda:0`."""


@contextmanager
def stand_ins(usual: dict[str, str]) -> Iterator[dict[str, str]]:
    """Yield the variables for software Vulkan, the fake driver and the stand-in provider."""
    with tempfile.TemporaryDirectory() as libraries, tempfile.TemporaryDirectory() as state:
        gpus = fake_gpus.FakeGpus(fake_gpus.build(Path(libraries)), Path(state))
        cupti = Path(libraries, "libcupti.so.13")
        _compile(cupti, fake_gpus.HERE / "cupti.c", "-pthread")
        _compile(Path(libraries, "libcuda.so.1"), _STAND_IN / "launches.c", cupti)
        lavapipe = ROOT.glob("build/lavapipe/share/vulkan/icd.d/lvp_icd.*.json")
        vulkan = str(next(lavapipe, os.devnull))
        stop = threading.Event()
        (meter := threading.Thread(target=_meter, args=(gpus, stop))).start()
        try:
            yield usual | {
                "LD_LIBRARY_PATH": libraries,
                "FAKE_GPUS": state,
                "CUDA_VISIBLE_DEVICES": "0",
                "PYTHONPATH": f"{_STAND_IN}{os.pathsep}{usual['PYTHONPATH']}",
                "VK_ICD_FILENAMES": vulkan,
                "VK_DRIVER_FILES": vulkan,
            }
        finally:
            stop.set()
            meter.join()


def _compile(library: Path, *inputs: str | Path) -> None:
    flags = ["-shared", "-fPIC", f"-Wl,-soname,{library.name}", f"-I{fake_gpus.HERE}"]
    subprocess.run(["cc", *inputs, *flags, "-o", library], check=True)


def _meter(gpus: fake_gpus.FakeGpus, stop: threading.Event) -> None:
    """The stand-in computes on the CPU, so the board's memory in use is that of its processes."""
    while not stop.wait(0.05):
        pages = 0
        for pid in set(gpus.noted(_BOARD, "users")):
            with suppress(OSError):
                pages += int(Path(f"/proc/{pid}/statm").read_text().split()[1])
        gpus.set(_BOARD, free=_MEMORY - pages * os.sysconf("SC_PAGE_SIZE"))
