"""Limits that the daemon and the engine both enforce, in the same words."""

import resource
from collections.abc import Iterator
from contextlib import contextmanager

from inferd.errors import Overloaded, ResourceExhausted, StateLost, state_lost
from inferd.units import format_duration, format_size
from inferd.wire.frames import Request
from inferd.wire.sizes import inline_size

MAX_PROOFS = 64
"""The most shapes of one version for which batching is proved one by one."""
USUAL_MAX_BATCH = 32
"""The most rows in a batch, for a model with no `max_batch`."""
MESSAGE_ALLOWANCE = 4 << 20
"""How far a call's names and shapes may take it past max_request_size."""
MAX_ID = 128
"""The most characters in the id of a request or a session."""
SESSION_PAUSE_SECONDS = 1.0
"""A stop waits for a session until it has made no step for so long."""
_OWN_DESCRIPTORS = 32
"""About as many as an idle daemon has open."""
_LARGEST_CALLS, _LEAST_ROOM = 4, 1 << 30
"""The inputs of all the calls under way may take as much as so many calls, or so many bytes."""


class InputBudget:
    """The memory for the inputs of the calls that are under way in the daemon."""

    def __init__(self, max_request_size: int) -> None:
        self._free = max(_LARGEST_CALLS * max_request_size, _LEAST_ROOM)

    @contextmanager
    def hold(self, size: int) -> Iterator[None]:
        if size > self._free:
            raise Overloaded(
                f"the daemon is overloaded: the remote calls under way have {_LARGEST_CALLS} times "
                "its max_request_size of inputs; try again later"
            )
        self._free -= size
        try:
            yield
        finally:
            self._free += size


def spare_descriptors() -> int:
    """Those that a process may use for callers. The rest are for models, databases and traces."""
    return max(resource.getrlimit(resource.RLIMIT_NOFILE)[0] * 3 // 4 - _OWN_DESCRIPTORS, 12)


def affordable_lanes() -> int:
    """How many lanes the clients may have, and the daemon as many. Each takes three descriptors."""
    return spare_descriptors() // 2 // 3


def grace_period(max_run_time: float) -> float:
    """How long a run that was told to stop, or an engine that was asked anything, may take."""
    return min(max(max_run_time or 60, 3), 60)


def check_request(request: Request, limit: int) -> None:
    """Check the size of a gRPC call. As in a lane, inline bytes are not added to a payload's."""
    inline = sum(map(inline_size, request.inputs.values()))
    check_request_size(max(request.payload_size, inline), limit)


def check_request_size(size: int, limit: int) -> None:
    if size > limit:
        raise ResourceExhausted(
            f"the call's inputs take {format_size(size)}, and the daemon's max_request_size is "
            f"{format_size(limit)}"
        )


def overloaded(model: str, priority: str, max_queue: int) -> Overloaded:
    return Overloaded(
        f"model {model!r} is overloaded: {max_queue} calls of {priority} priority are waiting, "
        "which is the daemon's max_queue; try again later"
    )


def idle_error(limit: float) -> StateLost:
    return state_lost(f"it was idle for the daemon's session_timeout of {format_duration(limit)}")
