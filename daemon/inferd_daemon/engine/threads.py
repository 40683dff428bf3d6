"""An engine's own threads. None may end unnoticed, since the engine would go on without it."""

import os
import threading
import time
from collections.abc import Callable

from inferd_daemon.logs import log

_LOST_THREAD_STATUS = 71


def start(name: str, work: Callable[[], None]) -> None:
    threading.Thread(target=work, name=name, daemon=True).start()


def keep(name: str, work: Callable[[], None]) -> None:
    """Start work that never ends. If it does, so does the engine, and the daemon starts another."""

    def run() -> None:
        try:
            work()
        finally:
            log.exception("an engine's thread has ended", thread=name)
            os._exit(_LOST_THREAD_STATUS)

    start(name, run)


def repeat(name: str, seconds: float, *chores: Callable[[], None]) -> None:
    """Do some chores for ever. One that raises is logged, once in a row, and stops no other."""

    def run() -> None:
        failing: set[int] = set()
        while True:
            time.sleep(seconds)
            for number, chore in enumerate(chores):
                try:
                    chore()
                    failing.discard(number)
                except Exception:
                    if number not in failing:
                        log.exception("a chore failed, and will be tried again", thread=name)
                    failing.add(number)

    keep(name, run)
