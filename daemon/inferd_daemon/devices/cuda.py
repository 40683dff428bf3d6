"""The CUDA driver, through cuda-bindings. Only the daemon's children initialise it."""

import ctypes
import uuid
from collections import deque
from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any, NamedTuple

from inferd.errors import Error, FailedPrecondition, ResourceExhausted
from inferd.types import NO_DRIVER, GpuFacts
from inferd_daemon.devices import nvml
from inferd_daemon.logs import log

HOW_TO_INSTALL = (
    "`make install-cuda` in inferd's folder installs it, "
    "or `deploy/install.sh --cuda` for a service"
)


class Listed(NamedTuple):
    name: str
    uuid: str


def check_driver() -> None:
    """Raise if there is no NVIDIA driver. This initialises nothing, so the daemon may call it."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise FailedPrecondition(NO_DRIVER) from None


def list_gpus() -> list[Listed]:
    """The GPUs that this process may see, in CUDA's order. It makes no context."""
    handles = [_call("cuDeviceGet", ordinal) for ordinal in range(_call("cuDeviceGetCount"))]
    return [Listed(_name(handle), _uuid(handle)) for handle in handles]


class Context:
    """The primary context of this process's one visible GPU, which onnxruntime uses too.

    It is never released: it goes with the process.
    """

    def __init__(self) -> None:
        self._device = _call("cuDeviceGet", 0)
        self._context = _call("cuDevicePrimaryCtxRetain", self._device)
        self._idle_streams: deque[Any] = deque()

    def facts(self) -> GpuFacts:
        self._make_current()
        cuda_version = _call("cuDriverGetVersion")
        major, minor = (
            self._attribute(f"COMPUTE_CAPABILITY_{part}") for part in ("MAJOR", "MINOR")
        )
        return GpuFacts(
            name=_name(self._device),
            uuid=_uuid(self._device),
            compute_capability=f"{major}.{minor}",
            multiprocessors=self._multiprocessors(),
            l2_cache_size=self._attribute("L2_CACHE_SIZE"),
            shared_memory_per_block=self._attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
            total_memory=_call("cuDeviceTotalMem", self._device),
            driver_version=nvml.driver_version(),
            cuda_version=f"{cuda_version // 1000}.{cuda_version % 1000 // 10}",
        )

    def free_memory(self) -> int:
        self._make_current()
        return int(_call("cuMemGetInfo")[0])

    def allocate_pinned(self, size: int) -> int | None:
        """The address of new page-locked host memory, or None if the system has none to give."""
        self._make_current()
        address = _call("cuMemHostAlloc", size, 0, tolerate=("OUT_OF_MEMORY",))
        return None if address is None else int(address)

    def free_pinned(self, address: int) -> None:
        self._make_current()
        _call("cuMemFreeHost", address)

    def copy(self, transfers: Iterable[tuple[int, int, int]]) -> None:
        """Make copies, each given as a destination, a source and a size, and wait for them.

        They have a stream to themselves, so they overlap with runs and wait for none.
        """
        self._make_current()
        try:
            stream = self._idle_streams.pop()
        except IndexError:
            stream = _call("cuStreamCreate", _driver().CUstream_flags.CU_STREAM_NON_BLOCKING.value)
        try:
            for destination, source, size in transfers:
                _call("cuMemcpyAsync", destination, source, size, stream)
        finally:
            _call("cuStreamSynchronize", stream)
            self._idle_streams.append(stream)

    def fatal_error(self) -> str:
        """The error, if any, after which every call fails until a new process takes the GPU."""
        try:
            self._make_current()
            _call("cuStreamQuery", 0, tolerate=("NOT_READY", "STREAM_CAPTURE_IMPLICIT"))
        except Error as error:
            return str(error)
        return ""

    def start_profiler(self) -> None:
        self._make_current()
        _call("cuProfilerStart")

    def stop_profiler(self) -> None:
        self._make_current()
        _call("cuProfilerStop")

    def _make_current(self) -> None:
        """Each thread has a current context of its own."""
        _call("cuCtxSetCurrent", self._context)

    def _attribute(self, name: str) -> int:
        attribute = getattr(_driver().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(_call("cuDeviceGetAttribute", attribute, self._device))

    def _multiprocessors(self) -> int:
        """Under MPS the device's own count is too many: a context may have only a share."""
        kind = _driver().CUexecAffinityType.CU_EXEC_AFFINITY_TYPE_SM_COUNT
        share = _call(
            "cuCtxGetExecAffinity", kind, tolerate=("UNSUPPORTED_EXEC_AFFINITY", "NOT_SUPPORTED")
        )
        count = (
            self._attribute("MULTIPROCESSOR_COUNT") if share is None else share.param.smCount.val
        )
        if count < 1:
            raise FailedPrecondition(
                "its CUDA context has no multiprocessors; check CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"
            )
        return int(count)


@cache
def context() -> Context:
    return Context()


class ProfilerRange:
    """The span that an attached profiler, such as Nsight Systems, records.

    It lasts from cuProfilerStart to cuProfilerStop, which do nothing when none is attached.
    """

    def __init__(self, context: Context) -> None:
        try:
            import nvtx
        except ImportError:
            raise FailedPrecondition(f"the package nvtx is missing; {HOW_TO_INSTALL}") from None
        self._nvtx, self._context = nvtx, context
        context.start_profiler()

    def mark(self, message: str) -> Callable[[], None]:
        """Begin an NVTX range, and return the function that ends it."""
        return partial(self._nvtx.end_range, self._nvtx.start_range(message, domain="inferd"))

    def close(self) -> None:
        try:
            self._context.stop_profiler()
        except Error as error:
            log.error("cannot stop the CUDA profiler", reason=str(error))


@cache
def _driver() -> Any:
    check_driver()
    try:
        from cuda.bindings import driver
    except ImportError:
        raise FailedPrecondition(
            f"the package cuda-bindings is missing; {HOW_TO_INSTALL}"
        ) from None
    if (status := driver.cuInit(0)[0]) == driver.CUresult.CUDA_ERROR_NO_DEVICE:
        raise FailedPrecondition("CUDA sees no such GPU; check nvidia-smi and CUDA_VISIBLE_DEVICES")
    if status:
        raise FailedPrecondition(f"the NVIDIA driver does not start ({status.name})")
    return driver


def _call(name: str, *arguments: object, tolerate: tuple[str, ...] = ()) -> Any:
    """Call a driver function, and return its result or results, or None for a tolerated error."""
    try:
        status, *results = getattr(_driver(), name)(*arguments)
    except RuntimeError as error:  # As for a function that this driver is too old to have.
        raise FailedPrecondition(f"the NVIDIA driver cannot do {name}: {error}") from None
    if status and status.name.removeprefix("CUDA_ERROR_") not in tolerate:
        kind = ResourceExhausted if status.name.endswith("OUT_OF_MEMORY") else FailedPrecondition
        raise kind(f"{name} failed with {status.name}")
    return None if status or not results else results[0] if len(results) == 1 else results


def _name(device: Any) -> str:
    return str(_call("cuDeviceGetName", 256, device).partition(b"\0")[0].decode())


def _uuid(device: Any) -> str:
    return str(uuid.UUID(bytes=bytes(_call("cuDeviceGetUuid", device).bytes)))
