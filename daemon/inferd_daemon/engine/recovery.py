"""What to do when a load or a run fails on an accelerator."""

from collections.abc import Callable

from inferd.errors import Error, ResourceExhausted
from inferd_daemon.engine.device import Device


class Recovery:
    def __init__(self, device: Device, evict_idle: Callable[[], bool]) -> None:
        self._device, self._evict_idle = device, evict_idle

    def check(self) -> None:
        self._device.check()

    def is_worth_retrying(self, error: Error) -> bool:
        """Make room after running out of memory. After a fatal error, this does not return.

        On the CPU only an absurd request is refused memory, and that must not empty the cache.
        """
        self.check()
        out_of_memory = isinstance(error, ResourceExhausted) and self._device.is_accelerator
        return out_of_memory and self._evict_idle()
