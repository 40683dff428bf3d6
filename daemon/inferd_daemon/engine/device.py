"""The device that an engine owns for its whole life, and recovery from its failures."""

import ctypes
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import onnxruntime

from inferd.errors import Error, FailedPrecondition, ResourceExhausted
from inferd.types import GpuFacts, ModelOptions, kind_of
from inferd_daemon.devices import cpu, cuda
from inferd_daemon.ipc.artifacts import Provider, Recipe
from inferd_daemon.ipc.commands import EngineSettings
from inferd_daemon.logs import log
from inferd_daemon.runtime import exclusion, loading, providers
from inferd_daemon.runtime.policy import slots_for
from inferd_daemon.runtime.run_profiling import NEGATE

_FATAL_STATUS = 70
_SHARE_OF_FREE = 0.8
"""The default budget's share of a GPU. The rest is for activations, cuDNN and cuBLAS."""
_LARGEST_CONTEXT = 1 << 30
"""Memory in use beyond this is taken to belong to other processes."""
_MISSING = re.compile(r"(\S+): cannot open shared object file")


class Device:
    """What every device has. Its subclass checks it, and overrides what differs."""

    is_accelerator = False
    gpu: GpuFacts | None = None
    context: cuda.Context | None = None
    context_size = 0
    """What one more process on the device takes of its memory."""
    provider: Provider

    def __init__(self, settings: EngineSettings) -> None:
        self.cpu = cpu.query()
        self.name = self.cpu.name
        self.usual_budget = cpu.usable_memory() // 2
        self.slots = slots_for(kind_of(settings.device), self.cpu.cores)

    def check(self) -> None:
        """Called after a failure. If that has left the device unusable, this process ends."""


class _Cpu(Device):
    def __init__(self, settings: EngineSettings) -> None:
        super().__init__(settings)
        self.provider = providers.find("cpu", settings.providers)


class _Cuda(Device):
    is_accelerator = True

    def __init__(self, settings: EngineSettings) -> None:
        super().__init__(settings)
        problems = []
        try:
            self.context = cuda.context()
            self.gpu = self.context.facts()
        except Error as error:
            problems.append(str(error))
        try:
            self.provider = provider = providers.find("cuda", settings.providers)
        except Error as error:
            problems.append(str(error))
        if problems or not (self.context and self.gpu):
            raise FailedPrecondition(", and ".join(problems))
        _check_driver_version(self.gpu)
        _try_out(provider)
        _check_cudnn()
        free = self.context.free_memory()
        self.name = self.gpu.name
        self.usual_budget = int(free * _SHARE_OF_FREE)
        self.context_size = min(self.gpu.total_memory - free, _LARGEST_CONTEXT)

    def check(self) -> None:
        with exclusion.using("cuda"):
            error = cuda.context().fatal_error()
        if error:
            log.error("fatal CUDA error", reason=error)
            os._exit(_FATAL_STATUS)


class _WebGpu(Device):
    is_accelerator = True

    def __init__(self, settings: EngineSettings) -> None:
        super().__init__(settings)
        self.provider = provider = providers.find("webgpu", settings.providers)
        adapter = providers.plugin_device(provider).device
        _try_out(provider)
        software = adapter.type == onnxruntime.OrtHardwareDeviceType.CPU
        pci = f"{adapter.vendor} GPU {adapter.vendor_id:04x}:{adapter.device_id:04x}".strip()
        self.name = "software adapter" if software else pci


def open_device(settings: EngineSettings) -> Device:
    return {"cpu": _Cpu, "cuda": _Cuda, "webgpu": _WebGpu}[kind_of(settings.device)](settings)


def _check_driver_version(gpu: GpuFacts) -> None:
    needed = (onnxruntime.cuda_version or "0").partition(".")[0]
    if int(gpu.cuda_version.partition(".")[0]) < int(needed):
        raise FailedPrecondition(
            f"the NVIDIA driver supports CUDA {gpu.cuda_version}, and onnxruntime-gpu needs "
            f"{needed}; upgrade the driver"
        )


def _check_cudnn() -> None:
    """The CUDA provider starts without cuDNN, and then fails each model that has a convolution."""
    try:
        ctypes.CDLL(library := "libcudnn.so.9")
    except OSError:
        raise FailedPrecondition(
            f"the library {library} is missing; {cuda.HOW_TO_INSTALL}"
        ) from None


def _try_out(provider: Provider) -> None:
    """Run a tiny model, so that a missing library is found now and not at each load."""
    recipe = Recipe(ModelOptions(threads=1), provider)
    with _captured_log() as logged:
        try:
            options = loading.ort_options(recipe, optimized=False)
            ort_session = loading.open_ort_session(NEGATE, recipe, options)
            ort_session.run(None, {"x": np.array(1, np.float32)})
            return
        except Exception as error:
            failure = loading.reason(error)
    causes = [line.rpartition("with error: ")[2] for line in logged if "with error: " in line]
    if causes and provider.name == "cuda" and (missing := _MISSING.match(causes[0])):
        raise FailedPrecondition(f"the library {missing[1]} is missing; {cuda.HOW_TO_INSTALL}")
    raise FailedPrecondition(f"{failure}: {causes[0].strip()}" if causes else failure)


@contextmanager
def _captured_log() -> Iterator[list[str]]:
    """onnxruntime names a library that it cannot load only in its log."""
    lines: list[str] = []
    with os.fdopen(os.memfd_create("log"), "w+", errors="replace") as file:
        original = os.dup(sys.stderr.fileno())
        os.dup2(file.fileno(), sys.stderr.fileno())
        onnxruntime.set_default_logger_severity(loading.ERRORS)
        try:
            yield lines
        finally:
            onnxruntime.set_default_logger_severity(loading.FATAL_ONLY)
            os.dup2(original, sys.stderr.fileno())
            os.close(original)
            file.seek(0)
            lines += file.read().replace("\x1b[m", "").splitlines()


class Recovery:
    def __init__(self, device: Device, make_room: Callable[[], bool]) -> None:
        self._device, self._make_room = device, make_room

    def check(self) -> None:
        self._device.check()

    def is_worth_retrying(self, error: Error) -> bool:
        """Make room after running out of memory. After a fatal error, this does not return.

        On the CPU only an absurd request is refused memory, and that must not empty the cache.
        """
        self.check()
        out_of_memory = isinstance(error, ResourceExhausted) and self._device.is_accelerator
        return out_of_memory and self._make_room()
