"""Finding the options under which a model runs fastest.

One change is tried at a time, against the best options so far. The two are timed alternately, so
that noise affects both alike.
"""

import gzip
import statistics
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from time import monotonic_ns
from typing import Any

import msgspec
from msgspec.structs import replace

from inferd.analysis.graph.structure import Graph
from inferd.errors import Error, FailedPrecondition
from inferd.types import ModelOptions, Trial, TuneReport, Tuning
from inferd.wire.frames import Request, Tensor
from inferd_daemon.compiler.batching.verdict import objection
from inferd_daemon.compiler.differences import first_difference
from inferd_daemon.devices.cpu import usable_cores
from inferd_daemon.ipc.artifacts import Artifact, tuned
from inferd_daemon.ipc.children import OnStage
from inferd_daemon.ipc.tasks import Prove, Tune
from inferd_daemon.runtime import arenas
from inferd_daemon.runtime.calls import Call, Caller
from inferd_daemon.runtime.dispatch import Dispatcher
from inferd_daemon.runtime.policy import slots_for
from inferd_daemon.runtime.runner import Runner
from inferd_daemon.runtime.scheduler import Scheduler

_POOL_CONFIG = {
    "session.intra_op.allow_spinning": "0",
    "session.dynamic_block_base": "4",
}
_FOLD_WEIGHTS = "session.disable_quant_qdq"
"""Unlike the other entries, this one changes the compiled model."""
_DEQUANTIZERS = ("DequantizeLinear", "MatMulNBits")
_LARGEST_BATCH = 256
_FEWEST_CALLS = 2
_ROUNDS, _WINS_NEEDED = 8, 7
"""Of two equally fast contenders, a given one wins this many by chance once in 28 times."""
_LEAST_GAIN = 1.03
_FEWEST_CALLERS = 8


def tune(task: Tune, on_stage: OnStage) -> TuneReport:
    on_stage("loading")
    arenas.max_run_memory = task.max_run_memory
    search = _Search(_with_proof(task))
    first = next(iter(task.inputs.values()), None)
    rows = first.shape[0] if isinstance(first, Tensor) and first.shape else 0
    changes = list(_candidates(task.artifact, search.cores, search.callers, rows))
    best, leader, trials = ModelOptions(), search.own, []
    for number, change in enumerate(changes, start=1):
        if _is_moot(best, change):
            continue
        on_stage(f"trial {number} of {len(changes)}")
        trial, leader = search.challenge(leader, _on_top(best, change))
        trials.append(trial)
        if trial.verdict == "faster":
            best = trial.options
    tuning = None
    if leader is not search.own:  # Among many trials, one may have won by luck.
        on_stage("confirming")
        speed, won = search.compare(search.own, leader)
        tuning = Tuning(task.options.goal, best, speed) if won else None
    return TuneReport(trials=tuple(trials), best=tuning, concurrency=search.callers)


class Contender:
    """A model under one set of options, called through the same scheduler as in an engine."""

    def __init__(
        self, artifact: Artifact, request: Request, payload: memoryview, callers: int, slots: int
    ) -> None:
        self._request, self._runner = request, Runner(request.model, 0, artifact)
        self._feed = self._runner.signature.feed(request.inputs, payload)
        self.names = self._runner.signature.output_names(None)
        self._dispatcher = Dispatcher(Scheduler(slots, callers), lambda _: False)
        self._callers = [Caller(str(number)) for number in range(callers)]
        self.answers: list[list[Any]] = []
        """The last answer that each caller got."""

    def alone(self) -> list[Any]:
        return self._call(self._callers[0])

    def speed(self, seconds: float) -> float:
        """Calls a second. For a lone caller, it is from the median call."""
        if self._runner.policy.wants_single_threaded:
            self._runner.open_single_threaded()
        start_ns = monotonic_ns()
        end_ns = start_ns + int(seconds * 1e9)
        with ThreadPoolExecutor(len(self._callers)) as pool:
            results = list(pool.map(lambda caller: self._repeat(caller, end_ns), self._callers))
        self.answers = [answer for _, answer in results]
        if len(results) == 1:
            return 1e9 / statistics.median(results[0][0])
        return 1e9 * sum(len(times) for times, _ in results) / (monotonic_ns() - start_ns)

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
            self._dispatcher.release(call)


class _Search:
    def __init__(self, task: Tune) -> None:
        self._task, self.cores = task, usable_cores()
        many = task.options.concurrency or max(2 * self.cores, _FEWEST_CALLERS)
        self.callers = many if task.options.goal == "throughput" else 1
        self._request = Request(task.model, task.inputs)
        self._payload = memoryview(Path(task.payload).read_bytes())
        self._round_seconds = task.options.duration / (2 * _ROUNDS + 2)
        self.own = self._open(ModelOptions())
        self._expected = self.own.alone()
        if difference := self._difference(self.own.alone()):
            raise FailedPrecondition(
                f"model {task.model!r} cannot be tuned on these inputs: its {difference} from one "
                "run to the next, which would hide any harm that an option does"
            )
        self.own.speed(self._round_seconds)

    def challenge(self, leader: Contender, options: ModelOptions) -> tuple[Trial, Contender]:
        """Try some options against the leader. Return the trial and the new leader."""
        try:
            challenger = self._open(options)
            challenger.speed(self._round_seconds)
            speed = None if self._output_change(challenger) else self.compare(leader, challenger)
            reason = self._output_change(challenger)
        except Error as error:
            reason = str(error)
        if reason or speed is None:
            return Trial(options, "rejected", reason=reason), leader
        ratio, won = speed
        trial = Trial(options, "faster" if won else "dropped", ratio)
        return trial, challenger if won else leader

    def compare(self, leader: Contender, challenger: Contender) -> tuple[float, bool]:
        """The challenger's speed relative to the leader's, and whether it is surely higher."""
        ratios, order = [], [leader, challenger]
        for _ in range(_ROUNDS):
            speeds = {each: each.speed(self._round_seconds) for each in order}
            ratios.append(speeds[challenger] / speeds[leader])
            order.reverse()
        ratio = statistics.median(ratios)
        return ratio, ratio >= _LEAST_GAIN and sum(each > 1 for each in ratios) >= _WINS_NEEDED

    def _output_change(self, contender: Contender) -> str:
        return next(filter(None, map(self._difference, contender.answers)), "")

    def _difference(self, answer: list[Any]) -> str:
        return first_difference(self._task.artifact.recipe, self.own.names, self._expected, answer)

    def _open(self, added: ModelOptions) -> Contender:
        artifact, source = self._task.artifact, self._task.source
        recipe = replace(artifact.recipe, options=tuned(artifact.recipe.options, added))
        artifact = replace(artifact, recipe=recipe)
        if _FOLD_WEIGHTS in added.config:
            artifact = replace(artifact, path=source.path, optimized=source.precompiled, seals={})
        slots = slots_for(recipe.provider.device, self.cores)
        return Contender(artifact, self._request, self._payload, self.callers, slots)


def _with_proof(task: Tune) -> Tune:
    """Prove the tuning's shapes, so that its calls are batched if the engine would batch them."""
    artifact, description = task.artifact, task.artifact.description
    given = (task.inputs.get(spec.name) for spec in description.inputs if spec.required)
    shapes = tuple(value.shape[1:] for value in given if isinstance(value, Tensor))
    if not description.batching.enabled or description.batching.any_shape:
        return task
    if objection(Prove(task.source, artifact.recipe, description, shapes)):
        return task
    proved = replace(description, proved_shapes=(shapes,))
    return replace(task, artifact=replace(artifact, description=proved))


def _candidates(
    artifact: Artifact, cores: int, callers: int, rows: int
) -> Iterator[dict[str, Any]]:
    """Fields of ModelOptions, each to be tried on top of the best so far."""
    own, on_cpu = artifact.recipe.options, artifact.recipe.provider.name == "cpu"
    if on_cpu and _FOLD_WEIGHTS not in own.config and _dequantizes(artifact):
        yield {"config": {_FOLD_WEIGHTS: "1"}}
    if on_cpu and not own.threads:
        yield from ({"threads": n} for n in _doublings(cores) if callers > 1 or n < cores)
    if callers > 1 and not own.parallel_runs and not own.cuda_graph:
        yield from ({"parallel_runs": n} for n in _doublings(min(callers, max(cores, 2))))
    if callers > 1 and artifact.description.batching.enabled and not own.max_batch:
        sizes = (calls * rows for calls in _doublings(callers))
        yield from ({"max_batch": size} for size in sizes if 0 < size <= _LARGEST_BATCH)
    if on_cpu and (own.threads or cores) > 1:
        yield from ({"config": {k: v}} for k, v in _POOL_CONFIG.items() if k not in own.config)


def _is_moot(best: ModelOptions, change: dict[str, Any]) -> bool:
    """One thread has no pool to set up, so such a change could win only by luck."""
    return best.threads == 1 and not _POOL_CONFIG.keys().isdisjoint(change.get("config", ()))


def _on_top(best: ModelOptions, change: dict[str, Any]) -> ModelOptions:
    config = best.config | change.get("config", {})
    return replace(best, **change | {"config": config})


def _doublings(limit: int) -> list[int]:
    return sorted({1 << power for power in range(limit.bit_length())} | {limit})


def _dequantizes(artifact: Artifact) -> bool:
    graph = msgspec.json.decode(gzip.decompress(artifact.graph), type=Graph)
    return any(node.op_type in _DEQUANTIZERS for each in graph.walk() for node in each.nodes)
