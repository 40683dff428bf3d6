"""Steering a profiler that is attached to the daemon, such as Nsight Systems."""

from collections.abc import Callable
from functools import partial

import structlog

from inferd.errors import Error, FailedPrecondition
from inferd_daemon.devices import cuda

log = structlog.get_logger()


class ProfilerRange:
    """From cuProfilerStart to cuProfilerStop. Both do nothing unless a profiler is attached."""

    def __init__(self, context: cuda.Context) -> None:
        try:
            import nvtx
        except ImportError:
            raise FailedPrecondition(
                f"the package nvtx is missing; {cuda.HOW_TO_INSTALL}"
            ) from None
        self._nvtx, self._context = nvtx, context
        context.start_profiler()

    def mark(self, message: str) -> Callable[[], None]:
        """Begin an NVTX range, and give the means to end it."""
        return partial(self._nvtx.end_range, self._nvtx.start_range(message, domain="inferd"))

    def close(self) -> None:
        try:
            self._context.stop_profiler()
        except Error as error:
            log.error("cannot stop the CUDA profiler", reason=str(error))
