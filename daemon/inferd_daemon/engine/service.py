"""Answering calls. A lane's own thread does it all: a hand-off costs more than a small model."""

import time
from contextlib import suppress
from time import monotonic_ns, perf_counter
from typing import Any

import msgspec

from inferd.errors import Error, InvalidArgument
from inferd.wire.codec import Payload, align
from inferd.wire.frames import Failure, NotHere, Reply, RunningAlone, Value
from inferd.wire.lane import REQUESTS, SPIN_SECONDS, Lane
from inferd_daemon.engine.call import Call, Caller
from inferd_daemon.engine.recovery import Recovery
from inferd_daemon.engine.runner import Runner
from inferd_daemon.engine.scheduler import Scheduler
from inferd_daemon.engine.tracer import Tracer
from inferd_daemon.engine.warm import Absent, WarmCache
from inferd_daemon.engine.watch import Watch
from inferd_daemon.ipc.limits import check_request_size
from inferd_daemon.ipc.outcomes import explain


class Service:
    def __init__(
        self,
        models: WarmCache,
        scheduler: Scheduler,
        tracer: Tracer,
        recovery: Recovery,
        max_request_size: int,
        cores: int,
    ) -> None:
        self._models, self._scheduler, self._tracer = models, scheduler, tracer
        self._recovery, self._max_request_size = recovery, max_request_size
        self._has_spare_core = cores > 1
        self._busy: set[Lane] = set()
        self._latest: Lane | None = None
        self._closed = False

    def serve(self, lane: Lane, caller: Caller) -> None:
        """Answer a lane's requests until it closes, which raises OSError."""
        eager = False
        while True:
            # Polling saves a wake-up, but takes a core and the GIL from any other caller.
            idle_since = perf_counter()
            if eager and self._latest is lane and not self._busy:
                lane.spin()
            try:
                request = lane.receive(REQUESTS)
            except (msgspec.DecodeError, InvalidArgument, RecursionError, UnicodeError) as error:
                lane.send(Failure(InvalidArgument.reason, f"the request is malformed: {error}"))
                continue
            alone = self._latest is lane and self._has_spare_core
            eager = alone and perf_counter() - idle_since < SPIN_SECONDS
            self._latest = lane
            self._busy.add(lane)
            call = Call(request, caller, monotonic_ns())
            try:
                self._answer(lane, call)
            finally:
                # A suspect stays alone until it is answered, or it is blamed for the next crash.
                if request.suspect and call.queue_ns:
                    self._scheduler.leave(alone=True)
                self._busy.discard(lane)

    def drain(self, timeout: float) -> None:
        """Send new calls back to the daemon, and wait for those that have begun."""
        self._closed = True
        give_up = time.monotonic() + timeout
        while self._busy and time.monotonic() < give_up:
            time.sleep(0.005)

    def _answer(self, lane: Lane, call: Call) -> None:
        request = call.request
        try:
            if self._closed:
                raise Absent
            check_request_size(request.payload_size, self._max_request_size)
            payload = lane.arena.read(0, request.payload_size)
            resident = self._models.acquire(request.model, request.version)
        except Absent:
            return lane.send(NotHere())
        except Error as refusal:
            return lane.send(Failure(refusal.reason, str(refusal)))

        runner, tracer = resident.runner, self._tracer
        assert runner
        watch = tracer.watch(call, runner) if tracer.outlets else None
        outputs: dict[str, Value] = {}
        error, used = None, request.payload_size
        answer: Reply | Failure | NotHere
        try:
            call.feed = runner.signature.feed(request.inputs, payload)
            call.names = runner.signature.output_names(request.outputs)
            results = Payload()
            outputs = runner.encode(call.names, self._run(lane, call, runner, watch), results)
            answer = Reply(outputs, align(used), results.size, resident.version)
            if results.size:
                results.write(lane.arena.reserve(answer.payload_offset, results.size))
                used = answer.payload_offset + results.size
        except Exception as exception:
            error = explain(exception)
            answer = Failure(error.reason, str(error))
        for file in runner.files:  # After the run, so that no change can slip in between.
            if not file.is_sound():
                self._models.condemn(resident)
                answer = NotHere()
        self._models.release(resident, call.arrival_ns, error is not None)

        if watch is None:
            return lane.send(answer, used)
        try:
            watch.before_answer(payload)
            return lane.send(answer, used)
        finally:
            if watch.finish(outputs, error):
                tracer.read_memory(runner.name)

    def _run(self, lane: Lane, call: Call, runner: Runner, watch: Watch | None) -> list[Any]:
        alone, options = call.request.suspect, call.caller.options
        queued_ns = monotonic_ns()
        self._scheduler.enter(alone)
        start_ns = monotonic_ns()
        call.queue_ns = queued_ns, start_ns
        try:
            if alone:
                with suppress(OSError):  # If the caller has gone, the run stops at once.
                    lane.send(RunningAlone())
            if probe := watch and watch.probe():
                runner, options = probe.runner, call.caller.stoppable(probe.options)
                start_ns = monotonic_ns()
            try:
                values = runner.run(call.names, call.feed, options)
            except Error as error:
                if not self._recovery.is_worth_retrying(error):
                    raise
                values = runner.run(call.names, call.feed, options)
        finally:
            call.run_ns = start_ns, (end_ns := monotonic_ns())
            if not alone:
                self._scheduler.leave(alone=False)
        if not probe:
            runner.recent.append((call.input_size(), end_ns - start_ns))
        return values
