"""Answering calls. A lane's own thread does it all: a hand-off costs more than a small model."""

import time
from time import monotonic_ns, perf_counter

import msgspec

from inferd.errors import Error, InvalidArgument, ResourceExhausted
from inferd.wire.arena import NOTHING
from inferd.wire.codec import Payload, align
from inferd.wire.frames import Failure, NotHere, Reply, Request, RunningAlone, Value
from inferd.wire.lane import REQUESTS, SPIN_SECONDS, Lane
from inferd_daemon.engine.call import Call, Caller
from inferd_daemon.engine.dispatch import Dispatcher
from inferd_daemon.engine.tracer import Tracer
from inferd_daemon.engine.warm import Absent, Resident, WarmCache
from inferd_daemon.ipc.limits import check_request_size
from inferd_daemon.ipc.outcomes import explain


class Service:
    def __init__(
        self,
        models: WarmCache,
        dispatcher: Dispatcher,
        tracer: Tracer,
        max_request_size: int,
        cores: int,
    ) -> None:
        self._models, self._dispatcher, self._tracer = models, dispatcher, tracer
        self._max_request_size = max_request_size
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
            except ResourceExhausted as refusal:
                lane.send(Failure(refusal.reason, str(refusal)))
                continue
            alone = self._latest is lane and self._has_spare_core
            eager = alone and perf_counter() - idle_since < SPIN_SECONDS
            self._latest = lane
            self._busy.add(lane)
            try:
                self._take_up(lane, caller, request)
            finally:
                self._busy.discard(lane)

    def drain(self, timeout: float) -> None:
        """Send new calls back to the daemon, and wait for those that have begun."""
        self._closed = True
        give_up = time.monotonic() + timeout
        while self._busy and time.monotonic() < give_up:
            time.sleep(0.005)

    def _take_up(self, lane: Lane, caller: Caller, request: Request) -> None:
        arrival_ns = monotonic_ns()
        try:
            if self._closed:
                raise Absent
            payload = NOTHING
            if request.payload_size:
                check_request_size(request.payload_size, self._max_request_size)
                payload = lane.arena.read(0, request.payload_size)
            resident = self._models.acquire(request.model, request.version)
        except Absent:
            return lane.send(NotHere())
        except Error as refusal:
            return lane.send(Failure(refusal.reason, str(refusal)))
        assert resident.runner
        call = Call(request, caller, resident.runner, arrival_ns)
        call.row = resident.row
        try:
            return self._answer(lane, call, resident, payload)
        finally:
            self._dispatcher.dismiss(call)

    def _answer(self, lane: Lane, call: Call, resident: Resident, payload: memoryview) -> None:
        request, runner, tracer = call.request, call.runner, self._tracer
        watch = call.watch = tracer.watch(call) if tracer.outlets else None
        outputs: dict[str, Value] = {}
        error, used = None, request.payload_size
        answer: Reply | Failure | NotHere
        try:
            call.feed = runner.signature.feed(request.inputs, payload)
            call.names = runner.signature.output_names(request.outputs)
            if request.suspect:
                values = self._dispatcher.run_suspect(call, lambda: lane.send(RunningAlone()))
            else:
                values = self._dispatcher.run(call)
            results = Payload()
            outputs = runner.encode(call.names, values, results)
            answer = Reply(outputs, used and align(used), results.size, resident.version)
            if results.size:
                results.write(lane.arena.reserve(answer.payload_offset, results.size))
                used = answer.payload_offset + results.size
        except Exception as exception:
            error = explain(exception).with_traceback(None)  # Which would hold on to the tensors.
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
            self._dispatcher.dismiss(call)
            call.watch = None
            if watch.finish(outputs, error):
                tracer.read_memory(runner.name)
