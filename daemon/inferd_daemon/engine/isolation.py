"""Loading so that, if the engine dies meanwhile, the daemon knows which model to blame."""

import threading
import time
from collections.abc import Callable
from contextlib import nullcontext

from inferd_daemon.engine.resident import Resident
from inferd_daemon.engine.runner import Runner
from inferd_daemon.engine.scheduler import Scheduler
from inferd_daemon.engine.warm import Loader
from inferd_daemon.ipc.commands import LoadBegan

_WARY_SECONDS = 30.0


class IsolatedLoader:
    """No load runs beside a suspect. For a while after a crash, none runs beside another."""

    def __init__(
        self,
        loader: Loader,
        scheduler: Scheduler,
        notify: Callable[[LoadBegan], None],
        after_crash: bool,
    ) -> None:
        self._loader, self._scheduler, self._notify = loader, scheduler, notify
        self._wary_until = time.monotonic() + _WARY_SECONDS if after_crash else 0.0
        self._one_at_a_time = threading.Lock()

    def load(self, resident: Resident, rehearse: bool) -> Runner:
        wary = time.monotonic() < self._wary_until
        with self._one_at_a_time if wary else nullcontext(), self._scheduler.loading():
            self._notify(LoadBegan(resident.name, resident.version))
            return self._loader.load(resident, rehearse)

    def unloaded(self, runner: Runner, reason: str) -> None:
        self._loader.unloaded(runner, reason)
