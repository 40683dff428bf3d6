"""The daemon's background loops. A fault in one must end neither it nor the daemon."""

import asyncio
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
