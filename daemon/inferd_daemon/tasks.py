"""The daemon's background loops. A fault in one must end neither it nor the daemon."""

import asyncio
import time
from collections.abc import Awaitable, Callable

from inferd_daemon.logs import log

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.1, 60.0


async def keep(name: str, loop: Callable[[], Awaitable[None]]) -> None:
    """Run a loop until it returns or is cancelled. If it raises, log that and start it again."""
    pause = _FIRST_PAUSE_SECONDS
    while True:
        try:
            return await loop()
        except Exception:
            log.exception("a background task failed, and will start again", task=name)
        await asyncio.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)


async def wait_until_idle(timeout: Callable[[], float], work: Callable[[], object]) -> None:
    """`work` gives a value that changes with each piece of work, or None while one goes on."""
    last, since, most = work(), time.monotonic(), 60.0
    while True:
        await asyncio.sleep(min(timeout() / 8, most) or most)
        if not timeout() or (now := work()) is None or last != (last := now):
            since = time.monotonic()
        elif time.monotonic() - since >= timeout():
            log.info("idle for too long", seconds=timeout())
            return
