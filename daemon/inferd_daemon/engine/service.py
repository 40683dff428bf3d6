"""Answering calls. A lane's own thread does it all: a hand-off costs more than a small model."""

import time
from time import monotonic_ns, perf_counter
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from inferd.errors import Error, InvalidArgument, ResourceExhausted, StateLost
from inferd.wire.codec import Payload
from inferd.wire.frames import Failure, NotHere, Reply, Request, RunningAlone, Step, Value
from inferd.wire.lane import NOTHING, SPIN_SECONDS, Lane
from inferd.wire.mailbox import NO_TOKEN, Mailbox
from inferd.wire.prepared import Layout, Plan
from inferd.wire.sizes import align
from inferd_daemon.engine.admission import LaneCaller
from inferd_daemon.engine.history import call_log
from inferd_daemon.engine.history.call_log import PLAIN, SAMPLED, TRACED, CallLog, Kind
from inferd_daemon.engine.history.sampling import OperatorSampler
from inferd_daemon.engine.residency.cache import Absent, Resident, WarmCache
from inferd_daemon.engine.sessions.state import Session, Sessions
from inferd_daemon.engine.sessions.steps import StepCall, transfer
from inferd_daemon.engine.tracing.tracer import Tracer
from inferd_daemon.ipc.channel import explain
from inferd_daemon.ipc.limits import SESSION_PAUSE_SECONDS, check_request_size, idle_error
from inferd_daemon.runtime.calls import Call
from inferd_daemon.runtime.dispatch import Dispatcher
from inferd_daemon.runtime.runner import Runner
from inferd_daemon.runtime.signature import Signature

_QUICK_NS = SPIN_SECONDS * 1e9 / 2
_STREAK = 8
"""A lane gets to use its mailbox after so many quick calls, with no other lane's among them."""


class _Accepted(NamedTuple):
    plan: Plan
    signature: Signature
    """The one that it was checked against."""
    names: list[str]
    outputs: Layout | None
    size: int
    kind: Kind


class Service:
    def __init__(
        self,
        models: WarmCache,
        sessions: Sessions,
        dispatcher: Dispatcher,
        tracer: Tracer,
        sampler: OperatorSampler,
        history: CallLog,
        max_request_size: int,
        cores: int,
    ) -> None:
        self._models, self._dispatcher, self._tracer = models, dispatcher, tracer
        self._sessions, self._max_request_size = sessions, max_request_size
        self._sampler, self._history = sampler, history
        self._has_spare_core = cores > 1
        self._busy: set[Lane] = set()
        self._latest: Lane | None = None
        self._closed = False

    def serve(self, lane: Lane, caller: LaneCaller) -> None:
        """Answer a lane's requests until its session ends, or it closes, which raises OSError."""
        try:
            self._serve_lane(lane, caller)
        finally:
            if caller.session:
                caller.session.close()

    def drain(self, timeout: float) -> None:
        """Send new calls back to the daemon. Wait for those that have begun, and busy sessions."""
        self._closed = True
        give_up = time.monotonic() + timeout
        while time.monotonic() < give_up and (
            self._busy or self._sessions.any_used_within(SESSION_PAUSE_SECONDS)
        ):
            time.sleep(0.005)

    def close_if_unused(self) -> bool:
        """Send new calls back to the daemon, unless there is a call, a session or a warm model."""
        was_closed, self._closed = self._closed, True  # First, so that none begins unseen.
        if self._busy or self._sessions.describe() or not self._models.is_empty():
            self._closed = was_closed
            return False
        return True

    def _serve_lane(self, lane: Lane, caller: LaneCaller) -> None:
        should_spin = False
        plans: dict[int, _Accepted] = {}
        mailbox, streak = Mailbox(lane), 0
        while True:
            # Polling saves a wake-up, but takes a core and the GIL from any other caller.
            idle_since = perf_counter()
            should_spin = should_spin and self._latest is lane and not self._busy
            if caller.session and not self._wait_for_step(lane, caller.session, should_spin):
                return
            try:
                request = mailbox.receive(should_spin)
            except (msgspec.DecodeError, InvalidArgument, RecursionError, UnicodeError) as error:
                lane.send(Failure(InvalidArgument.reason, f"the request is malformed: {error}"))
                continue
            except ResourceExhausted as refusal:
                lane.send(Failure(refusal.reason, str(refusal)))
                continue
            alone = self._latest is lane and self._has_spare_core
            should_spin = alone and perf_counter() - idle_since < SPIN_SECONDS
            streak = streak + 1 if should_spin else 0
            self._latest = lane
            self._busy.add(lane)
            try:
                if isinstance(request, bytes):
                    self._serve_prepared(lane, caller, plans, mailbox, request, streak > _STREAK)
                elif isinstance(request, Request):
                    self._serve_request(lane, caller, plans, request, monotonic_ns())
                else:
                    self._serve_step(lane, caller, request)
            except Absent:
                lane.send(NotHere())
            except Error as refusal:
                lane.send(Failure(refusal.reason, str(refusal)))
            finally:
                self._busy.discard(lane)

    def _wait_for_step(self, lane: Lane, session: Session, should_spin: bool) -> bool:
        """Wait for a session's next step, and return False if the session is over.

        After a timeout the failure is sent at once, and the caller reads it at its next step.
        """
        if session.is_over:
            return False
        session.idle_since, limit = time.monotonic(), self._sessions.settings.session_timeout
        if (should_spin and lane.spin()) or lane.wait(limit or None):
            session.idle_since = None
            return True
        lane.send(Failure(StateLost.reason, str(idle_error(limit))))
        return False

    def _serve_request(
        self,
        lane: Lane,
        caller: LaneCaller,
        plans: dict[int, _Accepted],
        request: Request,
        arrival_ns: int,
    ) -> None:
        if self._closed:
            raise Absent
        payload = self._payload(lane, request) if request.payload_size else NOTHING
        resident = self._models.acquire(request.model, request.version)
        assert resident.runner
        call = Call(request, caller, resident.runner, arrival_ns)
        if not caller.program:  # Only the daemon's word is taken for it.
            call.held_ns = request.held_ns
        try:
            self._answer(lane, call, resident, payload, plans)
        finally:
            self._dispatcher.release(call)

    def _serve_prepared(
        self,
        lane: Lane,
        caller: LaneCaller,
        plans: dict[int, _Accepted],
        mailbox: Mailbox,
        frame: bytes,
        will_spin: bool,
    ) -> None:
        """Answer a prepared call. The checks of its plan hold for any bytes of the right length."""
        arrival_ns = monotonic_ns()
        accepted = plans.get(frame[1]) if len(frame) > 1 else None
        if not accepted or len(frame) != accepted.plan.inputs.size:
            raise InvalidArgument("the request is malformed: it fits no plan of this lane")
        plan, signature, names, layout, size, kind = accepted
        due = self._sampler.due
        if self._closed or self._tracer.sinks or (due and kind[1] and kind[0] in due):
            return self._serve_request(
                lane, caller, plans, replace(plan.expand(frame), plan=None), arrival_ns
            )
        request = plan.request
        resident = self._models.acquire(request.model, request.version)
        runner = resident.runner
        assert runner
        if runner.signature is not signature:  # The model has been swapped or loaded again.
            self._models.release(resident)
            return self._serve_request(lane, caller, plans, plan.expand(frame), arrival_ns)
        call = Call(request, caller, runner, arrival_ns)
        call.feed, call.names, call.row = plan.inputs.view(frame), names, resident.row
        call.size = size
        answer: Reply | Failure | NotHere | bytes | None
        outcome, used = PLAIN, 0
        try:
            try:
                values = self._dispatcher.run(call)
                is_quick = will_spin and monotonic_ns() - arrival_ns < _QUICK_NS
                token = mailbox.new_token() if is_quick else NO_TOKEN
                if not (answer := layout.pack(values, token) if layout else None):
                    outputs = call.encode(values, results := Payload())
                    answer = _reply(lane, request, outputs, results, resident.version)
                    used = results.size
            except Exception as exception:
                outcome = call_log.outcome_of(error := explain(exception))
                answer = Failure(error.reason, str(error))
                del error  # Its traceback keeps the tensors alive.
            if runner.files and not self._is_intact(resident, runner):
                answer = NotHere()
            answer_ns = self._models.release(resident, arrival_ns, outcome != PLAIN)
            mailbox.answer(answer) if type(answer) is bytes else lane.send(answer, used)
            return self._history.note(call, kind, resident, answer_ns, outcome)
        finally:
            self._dispatcher.release(call)

    def _serve_step(self, lane: Lane, caller: LaneCaller, step: Step) -> None:
        arrival_ns, request = monotonic_ns(), step.request
        if self._closed and not caller.session:
            raise Absent
        session = caller.session or self._sessions.open(step, caller.name or request.peer)
        caller.session, request.suspect = session, False
        session.release(step.release)
        payload, version = self._payload(lane, request), 0
        if step.action == "infer":
            resident = self._models.acquire_again(session.pin(request.model, request.version))
            call = StepCall(step, caller, session, resident, arrival_ns)
            try:
                return self._answer(lane, call, resident, payload, {})
            finally:
                self._dispatcher.release(call)
        if step.action == "pin":
            version = session.pin(request.model, request.version).version
        elif step.action == "close":
            session.close()
        outputs = transfer(step, session, payload, results := Payload())
        reply = _reply(lane, request, outputs, results, version)
        return lane.send(reply, reply.payload_offset + reply.payload_size)

    def _payload(self, lane: Lane, request: Request) -> memoryview:
        check_request_size(request.payload_size, self._max_request_size)
        return lane.arena.read(0, request.payload_size)

    def _answer(
        self,
        lane: Lane,
        call: Call,
        resident: Resident,
        payload: memoryview,
        plans: dict[int, _Accepted],
    ) -> None:
        request, runner, tracer = call.request, call.runner, self._tracer
        call.row, kind, outcome = resident.row, call_log.kind_of(call), PLAIN
        sample = None
        if self._sampler.due and kind[1] and not tracer.sinks:
            sample = self._sampler.claim(call, kind[0])
            outcome = SAMPLED if sample else PLAIN
        is_watched = tracer.sinks or sample or request.traceparent
        recorder = call.recorder = tracer.recorder_for(call, sample) if is_watched else None
        outputs: dict[str, Value] = {}
        error, used = None, request.payload_size
        answer: Reply | Failure | NotHere
        try:
            call.check_inputs(payload)
            if request.suspect:
                values = self._dispatcher.run_suspect(call, lambda: lane.send(RunningAlone()))
            else:
                values = self._dispatcher.run(call)
            outputs = call.encode(values, results := Payload())
            answer = _reply(lane, request, outputs, results, resident.version)
            used = answer.payload_offset + answer.payload_size
            call.commit()
        except Exception as exception:
            error = explain(exception).with_traceback(None)  # A traceback keeps the tensors alive.
            answer = Failure(error.reason, str(error))
        if runner.files and not self._is_intact(resident, runner):
            answer = call.answer_if_damaged()
        if request.plan is not None and type(answer) is Reply and type(call) is Call:
            _accept(plans, request.plan, call, kind, answer)
        answer_ns = self._models.release(resident, call.arrival_ns - call.held_ns, bool(error))
        if recorder and recorder.run and outcome != SAMPLED:
            outcome = TRACED
        self._history.note(
            call, kind, resident, answer_ns, call_log.outcome_of(error) if error else outcome
        )

        if recorder is None:
            return lane.send(answer, used)
        try:
            recorder.before_answer(payload)
            return lane.send(answer, used)
        finally:
            self._dispatcher.release(call)
            call.recorder = None
            if recorder.finish(outputs, error):
                tracer.read_memory(runner.name)

    def _is_intact(self, resident: Resident, runner: Runner) -> bool:
        """Ask this after a run, so that no change to the weights can slip in between."""
        for file in runner.files:
            if not file.is_intact():
                self._models.evict_damaged(resident)
                return False
        return True


def _accept(plans: dict[int, _Accepted], number: int, call: Call, kind: Kind, reply: Reply) -> None:
    """Keep a call that has passed every check as a plan, if it is plain enough."""
    request = call.request
    if request.payload_size or request.suspect or request.capture or request.request_id:
        return
    if request.traceparent:
        return
    if inputs := Layout.of(number, request.inputs, call.feed):
        plan, outputs = Plan(number, request, inputs), Layout.of(number, reply.outputs)
        size = 0 if call.runner.trimmer else call.input_size()
        plans[number] = _Accepted(plan, call.runner.signature, call.names, outputs, size, kind)
        reply.is_prepared = True


def _reply(
    lane: Lane, request: Request, outputs: dict[str, Value], results: Payload, version: int
) -> Reply:
    """Write the outputs' payload after the request's."""
    offset = request.payload_size and align(request.payload_size)
    if results.size:
        results.write(lane.arena.reserve(offset, results.size))
    return Reply(outputs, offset, results.size, version)
