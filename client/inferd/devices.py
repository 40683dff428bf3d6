"""What a machine has to run models on. devices.proto documents each field."""

import re

from msgspec import Struct

from inferd.errors import InvalidArgument

AUTO = "auto"
NO_DRIVER = "the NVIDIA driver is not installed (libcuda.so.1 is missing)"
"""The problem of `cuda` on any machine that has no NVIDIA GPU."""
_INSTRUCTION_SETS = re.compile(r"amx|asimd|avx|bf16|f16c|fma|i8mm|sme(?!p$)|sse|sve")


def device_name(text: str) -> str:
    """The usual spelling of `auto`, `cpu`, `cuda:N` or `webgpu`. A bare `cuda` is the first."""
    name = text.strip().lower() if isinstance(text, str) else ""
    if not re.fullmatch(r"auto|cpu|webgpu|cuda(:(0|[1-9][0-9]{0,2}))?", name):
        raise InvalidArgument(f"{text!r:.40} is not a device; write auto, cpu, cuda:N or webgpu")
    return "cuda:0" if name == "cuda" else name


def kind_of(device: str) -> str:
    return device.partition(":")[0]


class CpuFacts(Struct, frozen=True):
    """Read once by each engine. Selection, cache keys and trace headers all use that value."""

    name: str
    architecture: str
    features: tuple[str, ...]
    """Everything in /proc/cpuinfo. A kernel laid out for AVX-512 is silently wrong on AVX2."""
    cores: int
    caches: dict[str, int]

    @property
    def instruction_sets(self) -> tuple[str, ...]:
        """The features that onnxruntime chooses its kernels by."""
        return tuple(name for name in self.features if _INSTRUCTION_SETS.match(name))


class GpuFacts(Struct, frozen=True, kw_only=True):
    """Read once by the engine of a CUDA device, with its own context current."""

    name: str
    uuid: str
    compute_capability: str
    multiprocessors: int
    l2_cache_size: int
    shared_memory_per_block: int
    total_memory: int
    driver_version: str
    cuda_version: str


class GpuProcess(Struct, frozen=True):
    pid: int
    name: str
    memory: int | None = None


class GpuReading(Struct, frozen=True, kw_only=True):
    """A GPU's figures at one moment. Any of them may be absent."""

    memory_used: int | None = None
    memory_free: int | None = None
    load_percent: int | None = None
    temperature_celsius: int | None = None
    power_watts: float | None = None
    power_limit_watts: float | None = None
    throttling: tuple[str, ...] = ()
    other_processes: tuple[GpuProcess, ...] = ()
    problem: str = ""


class Device(Struct, frozen=True, kw_only=True):
    device: str
    name: str = ""
    problem: str = ""
    """Why no engine serves it. Empty if one does."""
    cpu: CpuFacts | None = None
    gpu: GpuFacts | None = None
    reading: GpuReading | None = None
