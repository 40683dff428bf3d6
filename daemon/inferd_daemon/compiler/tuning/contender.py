"""A model under one set of options, called through the engine's own scheduler."""

import statistics
from concurrent.futures import ThreadPoolExecutor
from time import monotonic_ns
from typing import Any

from inferd.wire.frames import Request
from inferd_daemon.engine.call import Call, Caller
from inferd_daemon.engine.dispatch import Dispatcher
from inferd_daemon.engine.runner import Runner
from inferd_daemon.engine.scheduler import Scheduler
from inferd_daemon.ipc.artifacts import Artifact

_FEWEST_CALLS = 2


class Contender:
    def __init__(
        self, artifact: Artifact, request: Request, payload: memoryview, callers: int, slots: int
    ) -> None:
        self._request, self._runner = request, Runner(request.model, 0, artifact)
        self._feed = self._runner.signature.feed(request.inputs, payload)
        self.names = self._runner.signature.output_names(None)
        self._dispatcher = Dispatcher(Scheduler(slots, callers), lambda _: False)
        self._callers = [Caller(str(number)) for number in range(callers)]
        self.answers: list[list[Any]] = []
        """The last that each caller got."""

    def alone(self) -> list[Any]:
        return self._call(self._callers[0])

    def speed(self, seconds: float) -> float:
        """Calls a second. For a lone caller, it is from the median call."""
        if self._runner.pacing.wants_narrow and not self._runner.narrow:
            self._runner.open_narrow()
        start_ns = monotonic_ns()
        end_ns = start_ns + int(seconds * 1e9)
        with ThreadPoolExecutor(len(self._callers)) as pool:
            turns = list(pool.map(lambda caller: self._repeat(caller, end_ns), self._callers))
        self.answers = [answer for _, answer in turns]
        if len(turns) == 1:
            return 1e9 / statistics.median(turns[0][0])
        return 1e9 * sum(len(times) for times, _ in turns) / (monotonic_ns() - start_ns)

    def _repeat(self, caller: Caller, end_ns: int) -> tuple[list[int], list[Any]]:
        times: list[int] = []
        while (start_ns := monotonic_ns()) < end_ns or len(times) < _FEWEST_CALLS:
            answer = self._call(caller)
            times.append(monotonic_ns() - start_ns)
        return times, answer

    def _call(self, caller: Caller) -> list[Any]:
        call = Call(self._request, caller, self._runner, monotonic_ns())
        call.feed, call.names = self._feed, self.names
        try:
            return self._dispatcher.run(call)
        finally:
            self._dispatcher.dismiss(call)
