"""The driver and the packages beside this command. None of them is imported."""

import ctypes
import importlib.metadata
import importlib.util
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from inferd.cli.doctor.check import Check
from inferd.version import __version__

INSTALL_DRIVER = "install NVIDIA's driver; in a container, pass the GPU in"

_RUNTIMES = ("onnxruntime", "onnxruntime-gpu")
_FOR_CUDA = ("onnxruntime-gpu", "cuda-bindings", "nvtx")
_INSTALL_CUDA = f"in inferd's folder, run `deploy/install-cuda.sh {sys.executable}`"
_NVIDIA, _DISPLAY = "0x10de", "0x03"


def has_daemon() -> bool:
    return importlib.util.find_spec("inferd_daemon") is not None


def checks() -> Iterator[Check]:
    if not has_daemon():
        yield Check("install", "ok", f"inferd {__version__}, the client alone")
        return
    yield _runtime()
    yield (driver := _driver())
    if driver.result == "ok":
        yield _cuda_packages()


def _runtime() -> Check:
    present = _versions(_RUNTIMES)
    listed = " and ".join(present.values())
    if len(present) > 1:
        why = f"{listed} are both installed, and have overwritten each other's files"
        return Check("install", "problem", why, _INSTALL_CUDA)
    spec = importlib.util.find_spec("onnxruntime")
    if not (spec and spec.origin):  # As after removing one of the two.
        why = f"the files of {listed} are gone" if present else "onnxruntime is not installed"
        again = f"run `{sys.executable} -m pip install --force-reinstall --no-deps onnxruntime`"
        fix = _INSTALL_CUDA if "onnxruntime-gpu" in present else again
        return Check("install", "problem", why, fix)
    return Check("install", "ok", f"inferd {__version__}, with {listed or spec.origin}")


def _driver() -> Check:
    version = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        if not _has_nvidia_gpu():
            return Check("driver", "absent", "no NVIDIA driver, and no NVIDIA GPU on the PCI bus")
        why = "an NVIDIA GPU is there, but libcuda.so.1 is not"
        return Check("driver", "problem", why, INSTALL_DRIVER)
    major, minor = version.value // 1000, version.value % 1000 // 10
    return Check("driver", "ok", f"NVIDIA's, for CUDA {major}.{minor}")


def _cuda_packages() -> Check:
    """Whether CUDA's own libraries load is seen when a model runs."""
    present = _versions(_FOR_CUDA)
    if missing := [name for name in _FOR_CUDA if name not in present]:
        return Check("libraries", "problem", f"CUDA needs {', '.join(missing)}", _INSTALL_CUDA)
    return Check("libraries", "ok", ", ".join(present.values()))


def _versions(names: tuple[str, ...]) -> dict[str, str]:
    """`NAME VERSION` for each package that is installed."""
    found = {}
    for name in names:
        with suppress(importlib.metadata.PackageNotFoundError):
            found[name] = f"{name} {importlib.metadata.version(name)}"
    return found


def _has_nvidia_gpu() -> bool:
    for device in Path("/sys/bus/pci/devices").glob("*"):
        with suppress(OSError):
            vendor, kind = ((device / name).read_text() for name in ("vendor", "class"))
            if vendor.startswith(_NVIDIA) and kind.startswith(_DISPLAY):
                return True
    return False
