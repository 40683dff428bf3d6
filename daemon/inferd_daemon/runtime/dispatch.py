"""Running a call once it has a slot: alone, or in a batch with other waiting calls."""

import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from time import monotonic_ns
from typing import Any, NamedTuple

import onnxruntime

from inferd.errors import Error
from inferd_daemon.ipc.records import Batch, Profile
from inferd_daemon.runtime import batches
from inferd_daemon.runtime.arenas import OverLimit
from inferd_daemon.runtime.calls import Call, Slot, new_id
from inferd_daemon.runtime.runner import Runner
from inferd_daemon.runtime.scheduler import Scheduler

_SWEEP_NS = 250_000_000
"""How long a thread may run models before it calls `sweep`, to free what they left behind."""


class Probe(NamedTuple):
    """How to make one profiled run."""

    runner: Runner | None
    """A profiling copy of the model to run instead, if the profiler needs one."""
    options: onnxruntime.RunOptions
    finish: Callable[[int, int], Profile | None]
    """Takes the run's start and end, and returns its profile if its operators were timed."""
    around: Callable[..., list[Any]] | None = None
    """Makes the run, given the function that does so and its arguments."""


class Dispatcher:
    """A call may still have its slot when `run` returns. Answer it, and then `release` it."""

    def __init__(
        self,
        scheduler: Scheduler,
        is_worth_retrying: Callable[[Error], bool],
        sweep: Callable[[], None] = lambda: None,
        probe: Callable[[list[Call], bool], Probe | None] = lambda *_: None,
    ) -> None:
        self._scheduler, self._is_worth_retrying = scheduler, is_worth_retrying
        self._sweep, self._probe = sweep, probe

    def run(self, call: Call) -> list[Any]:
        """Return the outputs. If a batch fails, each of its calls runs again alone."""
        call.queued_ns = monotonic_ns()
        if call.runner.trimmer and (values := self._run_trimmed(call)) is not None:
            return values
        slot = self._scheduler.enter(call, call.may_batch)
        if slot is None or len(slot.calls) > 1:
            if slot:
                self._run_batch(slot)
            if call.results is not None:
                return call.results
            call.batch, slot = None, self._scheduler.enter(call, False)
            assert slot
        values = self._run(slot, call.feed)
        if self._scheduler.queues.size:  # If not, the answer is more urgent than the bookkeeping.
            self._scheduler.leave(slot)
        return values

    def run_suspect(self, call: Call, announce: Callable[[], None]) -> list[Any]:
        """Run a call that is suspected of a crash, with nothing beside it.

        It keeps its slot until it is answered, or it would be blamed for the next crash.
        """
        call.queued_ns = monotonic_ns()
        slot = self._scheduler.enter(call, False)
        assert slot
        with suppress(OSError):  # If the caller has gone, the run stops at once.
            announce()
        return self._run(slot, call.feed)

    def release(self, call: Call) -> None:
        if call.slot:
            self._scheduler.leave(call.slot)

    def _run_trimmed(self, call: Call) -> list[Any] | None:
        """None if the call is to run as it is. The first of each length makes the proof."""
        trimmer, feed = call.runner.trimmer, call.feed
        if call.session or call.is_trimmed or not trimmer:
            return None
        if not (cut := trimmer.cut_for(feed, call.names)):
            return None
        if proof := trimmer.proofs.get(cut):
            call.feed, call.is_trimmed = trimmer.trim(feed, cut), True
            call.size = sum(getattr(each, "nbytes", 0) for each in call.feed.values())
            return proof.restore(self.run(call), cut)
        slot = self._scheduler.enter(call, False)
        assert slot
        whole, slot.is_typical = self._run(slot, feed), False
        options = call.caller.options  # Not the slot's, which may ask for a profile.
        slot.use(options)
        try:
            proof = trimmer.prove(cut, feed, whole, partial(slot.runner.run, options=options))
        except Error:
            if slot.stopped:
                raise slot.stopped from None
            proof = trimmer.proofs[cut] = None
        return proof.restore(whole, cut) if proof else whole

    def _run_batch(self, slot: Slot) -> None:
        calls = slot.calls
        try:
            batch = Batch(new_id(), len(calls), threading.get_native_id())
            for call in calls:
                call.batch = batch
            with suppress(Error, MemoryError):
                batches.split(calls, self._run(slot, batches.join(calls)))
        finally:
            self._scheduler.leave(slot)

    def _run(self, slot: Slot, feed: dict[str, Any]) -> list[Any]:
        calls, runner = slot.calls, slot.runner
        caller = (first := calls[0]).caller
        profiled = None
        if first.recorder or len(calls) > 1:
            profiled = self._probe(calls, runner is not first.runner)
        if profiled:
            runner = profiled.runner or runner
            slot.use(profiled.options)
        # A profiled run would sweep too, but count the time as its first operator's.
        if caller.unswept_ns > (0 if profiled else _SWEEP_NS):
            caller.unswept_ns = 0
            with suppress(Exception):
                self._sweep()
        run = partial(profiled.around, runner.run) if profiled and profiled.around else runner.run
        if runner.first_profile:
            run = runner.first_profile.around_run(bool(profiled))(run)
        start_ns = monotonic_ns()
        try:
            try:
                return run(first.names, feed, slot.options, first.keep)
            except Error as error:
                slot.is_typical = False
                if slot.stopped or len(calls) > 1:
                    raise
                if isinstance(error, OverLimit):
                    return runner.run_again(error, first.names, feed, slot.options, first.keep)
                if not self._is_worth_retrying(error):
                    raise
                return run(first.names, feed, slot.options, first.keep)
        except Error as error:
            raise slot.stopped or error from None
        finally:
            run_ns = start_ns, monotonic_ns()
            if not profiled:
                caller.unswept_ns += run_ns[1] - start_ns
            for call in calls:
                call.slot_ns, call.run_ns = slot.start_ns, run_ns
