"""Ending the runs that go on too long."""

import os
from collections.abc import Callable
from contextlib import suppress
from time import monotonic_ns

import structlog

from inferd.errors import DeadlineExceeded
from inferd.units import format_duration
from inferd.wire.frames import Failure
from inferd_daemon.engine.call import Turn
from inferd_daemon.engine.scheduler import Scheduler
from inferd_daemon.ipc.commands import Stuck
from inferd_daemon.ipc.limits import patience_with

log = structlog.get_logger()

_STUCK_STATUS = 75


def check(scheduler: Scheduler, max_run_time: float, notify: Callable[[Stuck], None]) -> None:
    """onnxruntime stops between two operators. Inside one, only the end of the process will do."""

    def why(turn: Turn) -> DeadlineExceeded:
        return DeadlineExceeded(
            f"model {turn.runner.name!r} was stopped after {format_duration(max_run_time)}, "
            "which is the daemon's max_run_time"
        )

    if not max_run_time:
        return
    due_ns = monotonic_ns() - int(max_run_time * 1e9)
    for turn in scheduler.stop_overdue(due_ns, why):
        if turn.start_ns < due_ns - patience_with(max_run_time) * 1e9:
            log.error("a run does not stop", model=turn.runner.name)
            first, *others = turn.calls
            if not others and first.caller.lane:  # Those of a batch are sent again, each alone.
                notify(Stuck(turn.runner.name, turn.runner.version))
                with suppress(OSError):
                    first.caller.lane.send(Failure(DeadlineExceeded.reason, str(why(turn))))
            os._exit(_STUCK_STATUS)
