"""The one policy for trying a call again.

| An attempt raises | Because | The next attempt comes |
|---|---|---|
| `Retry` | The engine lacks the model or has died, or an idle connection had gone stale | At once |
| `DaemonAway` | The daemon is stopping, restarting or out of reach | Soon, for a while |
| `Overloaded` | A queue is full | Soon, if the caller prefers that to the error |
"""

import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from inferd.errors import Error, Overloaded, Unavailable, timed_out
from inferd.transport.waiting import Deadline, Waiter, time_left

T = TypeVar("T")

_MOST_RETRIES = 12
_AWAY_SECONDS = 0.05
_OVERLOAD_SECONDS = 0.01


class Retry(Exception):
    """The attempt has seen to it that another may succeed."""


class DaemonAway(Exception):
    def __init__(self, error: Error, *, was_reached: bool = True) -> None:
        self.error = error
        """What to raise if the daemon stays away."""
        self.was_reached = was_reached
        """Whether something took the connection, which may have been a balancer."""


class TurnedAway(DaemonAway):
    """A new connection was hung up on, as by a daemon that has no descriptor for it."""


async def retrying(
    attempt: Callable[[], Awaitable[T]],
    waiter: Waiter,
    deadline: Deadline = None,
    *,
    patience: float = 0.0,
    outlast_overload: bool = False,
) -> T:
    """A daemon that is away is waited for until the deadline, or with none for `patience`."""
    retries, give_up = 0, deadline
    while True:
        try:
            return await attempt()
        except Retry:
            if (retries := retries + 1) == _MOST_RETRIES:
                raise Unavailable(
                    f"the engine failed {retries} times to take up the call; "
                    "the daemon's log has more"
                ) from None
        except DaemonAway as away:
            give_up = give_up or time.monotonic() + patience
            if time.monotonic() + 2 * _AWAY_SECONDS > give_up:
                raise away.error from None
            await waiter.sleep(_AWAY_SECONDS)
        except Overloaded:
            if not outlast_overload:
                raise
            if time_left(deadline) == 0:
                raise timed_out() from None
            await waiter.sleep(_OVERLOAD_SECONDS)
