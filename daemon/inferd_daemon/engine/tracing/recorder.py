"""Recording one traced call."""

import re
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import onnxruntime
from msgspec.structs import replace

from inferd.analysis.trace.format import Padding
from inferd.errors import Error
from inferd.wire import codec
from inferd.wire.frames import Value
from inferd_daemon.engine.tracing.kernels import KernelTimer
from inferd_daemon.engine.tracing.profilers import Profiler
from inferd_daemon.engine.tracing.sinks import AttachedSink
from inferd_daemon.ipc.records import TRACEPARENT, GpuActivity, Profile, RequestEvent
from inferd_daemon.logs import log
from inferd_daemon.runtime.calls import Call, new_id
from inferd_daemon.runtime.dispatch import Probe
from inferd_daemon.runtime.signature import describe
from inferd_daemon.runtime.trimming import padding_of
from inferd_daemon.sinks import Interest
from inferd_daemon.traces.spool import SIZE_OF_GPU_WORK

_WHOLE_RUN = re.compile(rb'"dur" :(\d+),"ts" :(\d+),"ph" : "X","name" :"model_run"')
_LEFT_TO_NSIGHT = GpuActivity(problem="a capture with --cuda-gpu-trace leaves them to Nsight")


class RequestRecorder:
    """Gathers what the sinks asked for. Nothing here may fail the call."""

    def __init__(
        self,
        call: Call,
        interests: list[tuple[AttachedSink, Interest]],
        profiler: Profiler,
        kernels: KernelTimer,
    ) -> None:
        self._call, self._interests, self.profiler = call, interests, profiler
        self._runner = runner = call.runner
        self.wanting_operators = [sink for sink, interest in interests if interest.operators]
        self.kernels = kernels
        self.wanting_kernels = [
            sink for sink in self.wanting_operators if sink.on_cuda and runner.device == "cuda"
        ]
        if not profiler.can_time(runner.artifact):
            self.wanting_operators = []
        self.run: _ProfiledRun | None = None
        self._feed = b""
        self._padding: Padding | None = None
        self._answer_ns = 0
        self._id = call.request.request_id or new_id()
        self._end_marks = []
        for sink, _ in interests:
            sink.pending.add(self)
            if sink.profiler_range:
                self._end_marks.append(sink.profiler_range.mark(f"{runner.name} {self._id}"))

    def forget_run(self) -> None:
        """Discard the profile of a batch that failed, whose calls are about to run again."""
        if failed := self.run:
            self.run = None
            failed.finish(self._call)

    def before_answer(self, payload: memoryview) -> None:
        """Copy the inputs now, since a caller that has its answer may write over them."""
        self._answer_ns = time.monotonic_ns()
        try:
            for end_mark in self._end_marks:
                end_mark()
            self._keep_inputs(payload)
            if self._call.run_ns and not self._call.session:
                self._padding = padding_of(self._call.feed, self._runner.artifact)
        except Exception:
            log.exception("cannot keep a call's inputs", model=self._runner.name)

    def _keep_inputs(self, payload: memoryview) -> None:
        elapsed = self._answer_ns - self._call.arrival_ns
        for sink, interest in self._interests:
            # A session's call could not be replayed without the tensors that it keeps.
            wanted = (
                interest.inputs and not self._call.session and elapsed >= interest.slower_than_ns
            )
            if wanted and not self._feed and len(payload) < sink.max_size / 2:
                self._feed = codec.pack(self._call.request.inputs, payload)

    def finish(self, outputs: dict[str, Value], error: Error | None) -> bool:
        """Report the call, and say whether any sink took it."""
        try:
            return self._report(outputs, error)
        except Exception:
            log.exception("cannot trace a call", model=self._runner.name)
            return False
        finally:
            for sink, _ in self._interests:
                sink.pending.discard(self)

    def _report(self, outputs: dict[str, Value], error: Error | None) -> bool:
        call, runner, run = self._call, self._runner, self.run
        profile = run.finish(call) if run else None
        run_ns = (run and run.gpu and run.gpu.run_ns) or call.run_ns
        measuring_ns = _length(call.run_ns) - _length(run_ns) + _writing_ns(profile, run_ns)
        elapsed = self._answer_ns - call.arrival_ns - measuring_ns
        interested = [pair for pair in self._interests if elapsed >= pair[1].slower_than_ns]
        if not interested:
            return False
        context = call.request.traceparent
        event = RequestEvent(
            model=runner.name,
            version=runner.version,
            request_id=self._id,
            caller=call.caller.name or call.request.caller,
            behind=call.behind,
            traceparent=context if TRACEPARENT.fullmatch(context) else "",
            thread=threading.get_native_id(),
            arrival_ns=call.arrival_ns,
            queue_ns=call.run_ns and (call.queued_ns, call.slot_ns),
            run_ns=run_ns,
            answer_ns=self._answer_ns,
            inputs=_shapes(call.inputs()),
            outputs=_shapes(outputs),
            error=str(error or ""),
            usual_ns=runner.policy.usual_ns(run.input_size, run.single_threaded) if run else 0,
            batch=call.batch,
            padding=self._padding,
            session_id=call.session.id if call.session else "",
            step=call.session.steps if call.session else 0,
        )
        for sink, interest in interested:
            sink.introduce(runner.name, runner.version, runner.artifact)
            record = replace(event, feed=self._feed) if interest.inputs else event
            if run:
                run.report(sink, record)
            else:
                sink.record(record)
        return True


def probe(calls: list[Call], single_threaded: bool) -> Probe | None:
    """Prepare to profile a run if a sink wants the operators or kernels of any of its calls."""
    recorders = [call.recorder for call in calls if isinstance(call.recorder, RequestRecorder)]
    for recorder in recorders:
        recorder.forget_run()
    sinks = {sink for recorder in recorders for sink in recorder.wanting_operators}
    of_kernels = {sink for recorder in recorders for sink in recorder.wanting_kernels}
    if not sinks and not of_kernels:
        return None
    runner = calls[0].runner
    try:
        if sinks:
            prepared = recorders[0].profiler.prepare(runner, list(sinks))
        else:  # Such as a CUDA graph's replay, which has kernels and no operators.
            prepared = Probe(None, onnxruntime.RunOptions(), lambda *_: None)
    except Exception as error:
        log.error("cannot profile a run", model=runner.name, reason=str(error))
        return None
    run = _ProfiledRun(
        prepared, sum(call.input_size() for call in calls), single_threaded and not prepared.runner
    )
    for recorder in recorders:
        recorder.run = run
    if not all(sink.uses_cupti for sink in of_kernels):
        run.gpu = _LEFT_TO_NSIGHT
    elif of_kernels:
        return prepared._replace(around=partial(run.time_kernels, recorders[0].kernels))
    return prepared


class _ProfiledRun:
    """One profiled run, which the calls of a batch share.

    Each sink gets the profile with the first of those calls that is reported to it. So a sink that
    takes only some calls, such as the slow ones, still has their operators.
    """

    def __init__(self, probe: Probe, input_size: int, single_threaded: bool) -> None:
        self._probe, self.input_size, self.single_threaded = probe, input_size, single_threaded
        self._profile: Profile | None = None
        self.gpu: GpuActivity | None = None
        self._delivered_to: set[AttachedSink] = set()
        self._lock = threading.Lock()

    def time_kernels(
        self, timer: KernelTimer, run: Callable[..., list[Any]], *arguments: object
    ) -> list[Any]:
        def keep(activity: GpuActivity) -> None:
            self.gpu = activity

        return timer.time(partial(run, *arguments), keep)

    def finish(self, call: Call) -> Profile | None:
        with self._lock:
            if self._profile is None:
                self._profile = self._probe.finish(*call.run_ns or (0, 0))
            return self._profile

    def report(self, sink: AttachedSink, event: RequestEvent) -> None:
        with self._lock:
            if sink not in self._delivered_to:
                event = replace(event, profile=self._profile, gpu=self._gpu_for(sink))
            sink.record(event)
            self._delivered_to.add(sink)

    def _gpu_for(self, sink: AttachedSink) -> GpuActivity | None:
        if not (self.gpu and sink.on_cuda):
            return None
        if len(self.gpu.work) * SIZE_OF_GPU_WORK > sink.max_size / 2:
            return GpuActivity(problem="a run's kernels would fill half of the capture's max_size")
        return self.gpu


def _length(span_ns: tuple[int, int] | None) -> int:
    return span_ns[1] - span_ns[0] if span_ns else 0


def _writing_ns(profile: Profile | None, run_ns: tuple[int, int] | None) -> int:
    """How long the run spent writing its profile, which must not make it count as slow."""
    if profile and run_ns and (whole := _WHOLE_RUN.search(profile.data[-1024:])):
        return max(_length(run_ns) - (int(whole[1]) + int(whole[2])) * 1000, 0)
    return 0


def _shapes(values: dict[str, Value]) -> str:
    return " ".join(f"{name}={describe(value, plain=True)}" for name, value in values.items())
