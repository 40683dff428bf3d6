"""A GPU's live figures, from NVML. GPUs go by UUID, since NVML's numbers are not CUDA's."""

from collections.abc import Callable, Container
from contextlib import suppress
from typing import Any

from inferd.types import GpuProcess, GpuReading
from inferd_daemon import procfs

# The bits of nvmlClocksEventReasons that mean a GPU is slower than it was set up to be.
_THROTTLING = {
    0x04: "power cap",
    0x08: "hardware slowdown",
    0x10: "sync boost",
    0x20: "temperature",
    0x40: "temperature (hardware)",
    0x80: "power brake",
}

_library: Any = None


def driver_version() -> str:
    with suppress(Exception):
        return str(_nvml().nvmlSystemGetDriverVersion())
    return ""


def read(uuid: str, own_pids: Container[int] = ()) -> GpuReading:
    """Never raises. It may block for seconds if the GPU is failing."""
    try:
        nvml = _nvml()
    except ImportError:
        return GpuReading(problem="no live figures: the package nvidia-ml-py is missing")
    except Exception as error:
        return GpuReading(problem=f"no live figures: {error}")
    try:
        return _read(nvml, _handle(nvml, uuid), own_pids)
    except nvml.NVMLError as error:
        return GpuReading(problem=f"no live figures: {error}")


def _read(nvml: Any, handle: Any, own_pids: Container[int]) -> GpuReading:
    def ask(function: Callable[..., Any], *arguments: object, of: Any = handle) -> Any:
        try:
            return function(of, *arguments)
        except nvml.NVMLError as error:
            if error.value == nvml.NVML_ERROR_GPU_IS_LOST:
                raise
            return None

    # A MIG instance has memory and processes of its own. Heat and power are its whole board's.
    board = ask(nvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle) or handle
    memory, load = ask(nvml.nvmlDeviceGetMemoryInfo), ask(nvml.nvmlDeviceGetUtilizationRates)
    power = ask(nvml.nvmlDeviceGetPowerUsage, of=board)
    limit = ask(nvml.nvmlDeviceGetEnforcedPowerLimit, of=board)
    reasons = ask(nvml.nvmlDeviceGetCurrentClocksEventReasons, of=board) or 0
    # New drivers alone have the first, and CUDA 14 is to drop the second.
    sensors = (getattr(nvml, f"nvmlDeviceGetTemperature{end}", None) for end in ("V", ""))
    heat = (ask(sensor, nvml.NVML_TEMPERATURE_GPU, of=board) for sensor in sensors if sensor)
    return GpuReading(
        memory_used=memory and memory.used,
        memory_free=memory and memory.free,
        load_percent=load and load.gpu,
        temperature_celsius=next(filter(None, heat), None),
        power_watts=power and power / 1000,
        power_limit_watts=limit and limit / 1000,
        throttling=tuple(name for bit, name in _THROTTLING.items() if reasons & bit),
        other_processes=tuple(
            GpuProcess(process.pid, procfs.program_name(process.pid), process.usedGpuMemory)
            for process in ask(nvml.nvmlDeviceGetComputeRunningProcesses) or ()
            if process.pid not in own_pids
        ),
    )


def _handle(nvml: Any, uuid: str) -> Any:
    try:
        return nvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")
    except nvml.NVMLError_NotFound:
        return nvml.nvmlDeviceGetHandleByUUID(f"MIG-{uuid}")


def _nvml() -> Any:
    global _library
    if _library is None:
        import pynvml

        pynvml.nvmlInit()
        _library = pynvml
    return _library
