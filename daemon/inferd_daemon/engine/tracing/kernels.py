"""Timing the kernels of single runs on a CUDA GPU.

CUPTI records only during such a run, and the run has the device alone. So every record is the
run's own, other runs are not recorded, and CUPTI's callbacks cannot deadlock with another thread.
"""

import threading
import time
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from inferd.errors import FailedPrecondition
from inferd_daemon.devices.cupti import Cupti
from inferd_daemon.ipc.records import GpuActivity
from inferd_daemon.logs import log
from inferd_daemon.runtime import exclusion

_PATIENCE_SECONDS = 1.0
"""How long a run waits for other work to leave the device. Nothing new starts meanwhile."""
_PAUSE_SECONDS = 10.0
"""How long no run waits, once one has waited in vain."""
_BUSY = "a load or another run kept the GPU busy, and timed runs need it alone"


class KernelTimer:
    """Keeps CUPTI attached for as long as any capture wants it. Its failures fail nothing."""

    def __init__(self) -> None:
        self._cupti: Cupti | None = None
        self._captures = 0
        self._problem = ""
        """Why CUPTI cannot be used. The next capture tries again."""
        self._paused_until = 0.0
        self._lock = threading.Lock()

    def open(self) -> None:
        """Count a capture in. Its first timed run attaches CUPTI, since it may have none here."""
        with self._lock:
            self._captures += 1
            self._problem, self._paused_until = "", 0.0
        try:
            self._cupti = self._cupti or Cupti()
        except Exception as error:
            self._problem = str(error)

    def close(self) -> None:
        """Count a capture out. CUPTI may be detached only while no other thread uses CUDA."""
        with self._lock:
            self._captures -= 1
        if self._captures or not (self._cupti and self._cupti.is_attached):
            return
        try:
            with exclusion.alone(_PATIENCE_SECONDS) as is_alone:
                if is_alone and not self._captures:
                    self._cupti.detach()
        except FailedPrecondition as error:
            log.error("cannot detach CUPTI", reason=str(error))

    def time(
        self, run: Callable[[], list[Any]], report: Callable[[GpuActivity], None]
    ) -> list[Any]:
        """Make a run and report its activity, even if it raises."""
        if not self._problem and time.monotonic() >= self._paused_until:
            with exclusion.alone(_PATIENCE_SECONDS) as is_alone:
                if not is_alone:
                    self._paused_until = time.monotonic() + _PAUSE_SECONDS
                elif cupti := self._started():
                    start_ns = time.monotonic_ns()
                    try:
                        return run()
                    finally:
                        run_ns = start_ns, time.monotonic_ns()
                        report(replace(_stop(cupti), run_ns=run_ns))
        problem, start_ns = self._problem or _BUSY, time.monotonic_ns()
        try:
            return run()
        finally:
            report(GpuActivity(run_ns=(start_ns, time.monotonic_ns()), problem=problem))

    def _attached(self) -> Cupti | None:
        if not (self._cupti and self._captures):
            return None
        try:
            self._cupti.attach()
        except FailedPrecondition as error:
            self._problem = str(error)
            return None
        return self._cupti

    def _started(self) -> Cupti | None:
        try:
            if cupti := self._attached():
                cupti.start()
        except FailedPrecondition as error:
            self._problem = str(error)
            return None
        return cupti


def _stop(cupti: Cupti) -> GpuActivity:
    try:
        return cupti.stop()
    except FailedPrecondition as error:
        return GpuActivity(problem=str(error))
