"""A model in one form and under one set of options, called through an engine's scheduler."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from time import monotonic_ns
from typing import Any, TypeVar

from inferd_daemon.compiler.tuning.samples import Sample
from inferd_daemon.devices.cpu import usable_cores
from inferd_daemon.ipc.artifacts import Artifact
from inferd_daemon.runtime.calls import Call, Caller
from inferd_daemon.runtime.dispatch import Dispatcher
from inferd_daemon.runtime.policy import slots_for
from inferd_daemon.runtime.runner import Runner
from inferd_daemon.runtime.scheduler import Scheduler

T = TypeVar("T")


class Contender:
    def __init__(self, name: str, artifact: Artifact, callers: int) -> None:
        self.artifact, self._runner = artifact, Runner(name, 0, artifact)
        self.names = self._runner.signature.output_names(None)
        slots = slots_for(artifact.recipe.provider.device, usable_cores())
        self._dispatcher = Dispatcher(Scheduler(slots, callers), lambda _: False)
        self._callers = [Caller(str(number)) for number in range(callers)]

    def answer(
        self, samples: Sequence[Sample], use: Callable[[int, list[Any]], T], *, together: bool
    ) -> list[T]:
        """Hand each sample's number and outputs to `use`. `together`, calls may be batched."""
        count = len(self._callers) if together else 1
        return self._each(samples, lambda by, it: use(it.number, self._call(by, it)), count)

    def speed(self, mix: Sequence[tuple[Sample, float]]) -> float:
        """Calls a second. For a lone caller, each sample counts with its share of the mix."""
        start_ns = monotonic_ns()
        times = self._each([sample for sample, _ in mix], self._time, len(self._callers))
        if len(self._callers) > 1:
            return 1e9 * len(mix) / (monotonic_ns() - start_ns)
        repeats = defaultdict[int, list[int]](list)
        for (sample, _), elapsed_ns in zip(mix, times, strict=True):
            repeats[sample.number].append(elapsed_ns)
        usual = {number: statistics.median(each) for number, each in repeats.items()}
        return 1e9 / sum(share * usual[sample.number] for sample, share in mix)

    def keeps_padding_unlike(self, other: "Contender") -> bool:
        """Whether it had to run a call whole for which the other gave zeros at the padding."""
        own, others = self._runner.trimmer, other._runner.trimmer
        if not (own and others):
            return False
        proofs = (others.proofs.get(cut) for cut, proof in own.proofs.items() if not proof)
        return any(proof and any(proof.axes) for proof in proofs)

    def _each(
        self, samples: Sequence[Sample], work: Callable[[Caller, Sample], T], callers: int
    ) -> list[T]:
        if self._runner.policy.wants_single_threaded:
            self._runner.open_single_threaded()
        pending, results = enumerate(samples), dict[int, T]()

        def take(caller: Caller) -> None:
            for index, sample in pending:
                results[index] = work(caller, sample)

        with ThreadPoolExecutor(callers) as pool:
            list(pool.map(take, self._callers[:callers]))
        return [results[index] for index in range(len(samples))]

    def _time(self, caller: Caller, sample: Sample) -> int:
        start_ns = monotonic_ns()
        self._call(caller, sample)
        return monotonic_ns() - start_ns

    def _call(self, caller: Caller, sample: Sample) -> list[Any]:
        call = Call(sample.request, caller, self._runner, monotonic_ns())
        call.feed, call.names = sample.feed, self.names
        try:
            return self._dispatcher.run(call)
        finally:
            self._dispatcher.release(call)
