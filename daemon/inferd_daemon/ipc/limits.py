"""Limits that the daemon and the engine both enforce, in the same words."""

from inferd.errors import ResourceExhausted
from inferd.units import format_size


def check_request_size(size: int, limit: int) -> None:
    if size > limit:
        raise ResourceExhausted(
            f"the call's inputs take {format_size(size)}, and the daemon's max_request_size is "
            f"{format_size(limit)}"
        )


def overloaded(model: str, priority: str, max_queue: int) -> ResourceExhausted:
    return ResourceExhausted(
        f"model {model!r} is overloaded: {max_queue} calls of {priority} priority are waiting, "
        "which is the daemon's max_queue; try again later"
    )
