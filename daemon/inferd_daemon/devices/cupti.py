"""The times of a GPU's kernels and copies, from CUPTI's activity records, through cupti-python.

CUPTI calls back into Python while it holds a lock that every CUDA call needs, and onnxruntime
makes some CUDA calls while it holds the GIL. Two threads could therefore deadlock. So only a thread
that has the device alone may use this module, and CUPTI's own thread is told to deliver nothing.
"""

import ctypes
import gc
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from inferd.errors import FailedPrecondition
from inferd_daemon.devices.cuda import HOW_TO_INSTALL
from inferd_daemon.ipc.records import GpuActivity, GpuWork

_BUFFER_SIZE = 1 << 20
_MOST_BUFFERS = 64
"""For one run. They hold the records of some 200,000 kernels."""
_FLUSH_PERIOD_MS = 24 * 60 * 60 * 1000
_FLUSH_FORCED = 1
_KINDS = ("CONCURRENT_KERNEL", "MEMCPY", "MEMSET", "RUNTIME", "DRIVER")
"""onnxruntime launches through the runtime's API, and cuDNN and TensorRT through the driver's."""
_COPIES = {1: "Copy to device", 2: "Copy to host", 8: "Copy on device"}
"""By `CUpti_ActivityMemcpyKind`."""
_TAKEN = "MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED"


class Cupti:
    """CUPTI in this process. Each method raises FailedPrecondition with the cause of a failure."""

    def __init__(self) -> None:
        """Import the bindings, which touches no device."""
        try:
            from cupti import cupti
        except ImportError:
            raise FailedPrecondition(
                f"the package cupti-python is missing; {HOW_TO_INSTALL}"
            ) from None
        self._api: Any = cupti
        self._kinds = [int(getattr(cupti.ActivityKind, name)) for name in _KINDS]
        self._subscriber: int | None = None
        self._buffers = self._unread = 0
        self._calls: dict[int, tuple[int, int, int]] = {}
        """The thread, start and end of each call of an API, by its correlation id."""
        self._work: list[tuple[tuple[int, ...], str, int, int, int, int | None]] = []

    @property
    def is_attached(self) -> bool:
        return self._subscriber is not None

    def attach(self) -> None:
        """Claim CUPTI, unless that was done. Nothing is recorded before `start`."""
        if self.is_attached:
            return
        api = self._api
        with _explained():
            # No callback is enabled. Subscribing is how one learns that another tool has CUPTI.
            self._subscriber = api.subscribe(_ignore, None)
        try:
            with _explained():
                api.set_thread_id_type(api.ActivityThreadIdType.SYSTEM)
                api.activity_register_callbacks(self._size_buffer, self._read_buffer)
                api.activity_flush_period(_FLUSH_PERIOD_MS)
            self.start()  # The first start is slow, and shows whether CUPTI takes this GPU.
            self.stop()
        except FailedPrecondition:
            with suppress(FailedPrecondition):
                self.detach()
            raise

    def detach(self) -> None:
        """Free CUPTI's thread and memory, and take its hooks out of the driver."""
        subscriber, self._subscriber = self._subscriber, None
        if subscriber is not None:
            with _explained():
                try:
                    self._api.unsubscribe(subscriber)
                finally:
                    self._api.finalize()

    def start(self) -> None:
        self._buffers = self._unread = 0
        gc.disable()  # In a callback, it could free a tensor, which is a CUDA call.
        try:
            with _explained():
                for kind in self._kinds:
                    self._api.activity_enable(kind)
        except FailedPrecondition:
            with suppress(FailedPrecondition):
                self.stop()
            raise

    def stop(self) -> GpuActivity:
        """Return what the GPU did since `start`. Work that has not ended counts as lost."""
        dropped = ctypes.c_size_t()
        try:
            with _explained():
                self._disable()
                self._api.activity_get_num_dropped_records(0, 0, ctypes.addressof(dropped))
                return self._activity(dropped.value + self._unread)
        finally:
            self._calls, self._work = {}, []
            gc.enable()

    def _disable(self) -> None:
        """Disable every kind and take every buffer back, whichever of those calls fail."""
        with ExitStack() as steps:
            steps.callback(self._api.activity_flush_all, _FLUSH_FORCED)
            for kind in self._kinds:
                steps.callback(self._api.activity_disable, kind)

    def _size_buffer(self) -> tuple[int, int]:
        """Give a buffer's size, and 0 for no limit on its records. An empty one drops them."""
        self._buffers += 1
        return _BUFFER_SIZE if self._buffers <= _MOST_BUFFERS else 0, 0

    def _read_buffer(self, records: list[Any]) -> None:
        """Copy the fields out, since the records' memory is freed when this returns."""
        kernel, memcpy, memset, runtime, driver = self._kinds
        for each in records:
            try:
                kind, size = each.kind, None
                if kind in (runtime, driver):
                    self._calls[each.correlation_id] = each.thread_id, each.start, each.end
                    continue
                ids: tuple[int, ...] = (each.correlation_id,)
                if kind == kernel:
                    name = each.name
                elif kind == memcpy:
                    name, size = _COPIES.get(each.copy_kind, "Copy"), each.bytes
                    ids += (each.runtime_correlation_id,)
                elif kind == memset:
                    name, size = "Fill", each.bytes
                else:
                    continue
                self._work.append((ids, name, each.stream_id, each.start, each.end, size))
            except Exception:  # Nothing may be raised into CUPTI.
                self._unread += 1

    def _activity(self, lost: int) -> GpuActivity:
        ahead, calls = self._clock_ahead_ns(), self._calls
        names: dict[str, int] = {}
        work = []
        for ids, name, stream, start, end, size in self._work:
            if not 0 < start <= end:
                lost += 1
                continue
            thread, called, returned = calls.get(ids[0]) or calls.get(ids[-1]) or (0, 0, 0)
            launch = (thread, called - ahead, returned - ahead) if called else None
            number = names.setdefault(name, len(names))
            work.append(GpuWork(number, stream, start - ahead, end - ahead, launch, size))
        return GpuActivity(names=list(names), work=work, lost=lost)

    def _clock_ahead_ns(self) -> int:
        """How far CUPTI's clock, which is usually the wall clock, is ahead of the monotonic one."""
        readings = [
            (time.monotonic_ns(), self._api.get_timestamp(), time.monotonic_ns()) for _ in range(3)
        ]
        before, theirs, after = min(readings, key=lambda reading: reading[2] - reading[0])
        return int(theirs - (before + after) // 2)


def _ignore(*_: object) -> None:
    pass


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if _TAKEN in str(error):
            raise FailedPrecondition("another tool, such as Nsight, has CUPTI") from None
        cause = str(error).partition("\n")[0].rstrip(". ")
        raise FailedPrecondition(f"CUPTI failed with {cause}") from None
