"""Holding trials: each candidate is compiled, judged, and timed against the best so far.

The two are timed alternately on the same calls, so that noise affects both alike.
"""

import itertools
import shutil
import statistics
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace
from onnx import ModelProto

from inferd.errors import Error, FailedPrecondition, InvalidArgument, LoadFailed
from inferd.types import Accuracy, ModelOptions, Trial, ValueSpec
from inferd_daemon.compiler.batching.verdict import judge, objection
from inferd_daemon.compiler.build import build
from inferd_daemon.compiler.saving import NOTHING_EXTERNAL
from inferd_daemon.compiler.tuning.accuracy import Reference, Verdict
from inferd_daemon.compiler.tuning.contender import Contender
from inferd_daemon.compiler.tuning.samples import FEWEST, Sample, Samples
from inferd_daemon.devices.cpu import usable_cores
from inferd_daemon.ipc.artifacts import Artifact, Seal, stamp, tuned
from inferd_daemon.ipc.tasks import MODEL_FILE, Build, Probe, Prove, Source, Tune
from inferd_daemon.runtime import loading, providers

_ROUNDS = 8
_MOST_LOSSES = {_ROUNDS: 1, 2 * _ROUNDS: 3, 3 * _ROUNDS: 6}
"""By the rounds so far. A contender that is no faster does so well about once in 20 times."""
_LEAST_GAIN = 1.03
_FEWEST_CALLERS = 8
_MOST_PROOFS = 8
_MOST_CALLS = 100_000


class Candidate(NamedTuple):
    options: ModelOptions = ModelOptions()
    form: str = ""
    make: Callable[[], ModelProto] | None = None
    """Gives the form's graph. With none, the source is compiled."""
    is_lossy: bool = False
    """Whether it gives up precision, however little of that the inputs show."""


class Entry(NamedTuple):
    """A candidate that is ready to run."""

    candidate: Candidate
    contender: Contender
    source: Source
    folder: Path | None = None
    speedup: float = 1.0
    accuracy: Accuracy | None = None


class Outcome(NamedTuple):
    trial: Trial
    miss: float
    """As in `Verdict`. A trial that could not be judged misses infinitely."""


class Trials:
    def __init__(self, task: Tune) -> None:
        self._task, self._numbers = task, itertools.count()
        many = task.options.concurrency or max(2 * usable_cores(), _FEWEST_CALLERS)
        self.callers = many if task.options.goal == "throughput" else 1
        self.samples = samples = Samples(task)
        self.may_judge_loss = samples.different >= FEWEST
        if task.options.allows_loss and not self.may_judge_loss:
            raise InvalidArgument(
                f"a tolerance is judged on at least {FEWEST} different real inputs, and you gave "
                f"{samples.different}; record some with `infer-ctl trace start --keep-inputs`"
            )
        own = self._contender(task.artifact, task.source)
        self.own = self.leader = Entry(Candidate(), own, task.source)
        folder, recipe = Path(task.folder, "outputs"), task.artifact.recipe
        self._reference = Reference(
            folder, recipe, task.artifact.description.outputs, task.options.tolerance
        )
        own.answer(samples.judged, self._reference.keep, together=False)
        if change := self._judge(own, samples.judged[:_ROUNDS]).change:
            raise FailedPrecondition(
                f"model {task.model!r} cannot be tuned on these inputs: its {change} from one "
                "run to the next, which would hide any harm that a trial does"
            )
        if task.options.allows_loss:
            self._reference.check_tolerance([each.number for each in samples.judged])
        self.done: list[Trial] = []

    def hold(self, candidate: Candidate, *, like_leader: bool = False) -> Outcome:
        """With `like_leader`, the leader's compiled model is opened under other options."""
        trial, miss = Trial(candidate.options, "rejected", form=candidate.form), np.inf
        folder = None if like_leader else Path(self._task.folder, str(next(self._numbers)))
        try:
            entry = self._compile(candidate, folder) if folder else self._reopen(candidate)
            trial = replace(trial, memory=entry.contender.artifact.description.memory)
            trial, miss = self._race(entry, trial)
        except Exception as error:  # onnxruntime's tools raise whatever they meet.
            reason = str(error) if isinstance(error, Error) else loading.reason(error)
            trial = replace(trial, reason=reason.replace(f"{self._task.folder}/", "")[:300])
        if folder and folder != self.leader.folder:
            shutil.rmtree(folder, ignore_errors=True)
        self.done.append(trial)
        return Outcome(trial, miss)

    def compare(self, leader: Entry, challenger: Entry) -> tuple[float, bool]:
        """The challenger's speed relative to the leader's, and whether it is surely higher."""
        order, seconds = [leader, challenger], self._task.options.duration / (2 * _ROUNDS + 2)
        least = 2 * self.callers
        rate = min(each.contender.speed(self.samples.round(0, least)) for each in order)
        calls, ratios = min(max(int(rate * seconds), least), _MOST_CALLS), list[float]()
        while True:
            mix = self.samples.round(len(ratios), calls)
            first, second = (each.contender.speed(mix) for each in order)
            ratios.append(second / first if order[0] is leader else first / second)
            order.reverse()
            if (allowed := _MOST_LOSSES.get(len(ratios))) is not None:
                ratio, losses = statistics.median(ratios), sum(each <= 1 for each in ratios)
                if ratio < _LEAST_GAIN or losses <= allowed or len(ratios) == max(_MOST_LOSSES):
                    return ratio, ratio >= _LEAST_GAIN and losses <= allowed

    def _race(self, entry: Entry, trial: Trial) -> tuple[Trial, float]:
        is_rewrite = entry.candidate.make and not entry.candidate.is_lossy
        samples = [*self.samples.judged, *(self._made_up if is_rewrite else ())]
        change = (verdict := self._judge(entry.contender, samples)).change
        if change and entry.contender.keeps_padding_unlike(self.own.contender):
            return replace(trial, reason="it cannot be combined with --trim-padding"), np.inf
        is_lossy, reason = bool(change) or entry.candidate.is_lossy, ""
        if is_lossy:
            if verdict.problem or not self.may_judge_loss:
                return replace(trial, reason=verdict.problem or change), np.inf
            trial = replace(trial, accuracy=verdict.accuracy)
            if not self._task.options.allows_loss:
                reason = "it needs a tolerance"
            elif verdict.miss > 1:
                reason = verdict.shortfall
        ratio, won = self.compare(self.leader, entry)
        speedup = ratio * self.leader.speedup
        trial = replace(trial, speed=ratio, speedup=speedup, reason=reason)
        if not reason:
            trial = replace(trial, verdict="faster" if won else "dropped")
            if won:
                self.leader = entry._replace(speedup=speedup, accuracy=trial.accuracy)
        return trial, verdict.miss if is_lossy else 0

    def _judge(self, contender: Contender, samples: Sequence[Sample]) -> Verdict:
        """Alone, and for throughput also in the batches that the callers would make."""
        scores = contender.answer(samples, self._reference.score, together=False)
        if self.callers > 1:
            repeated = [*samples] * -(-4 * self.callers // max(len(samples), 1))
            scores += contender.answer(repeated, self._reference.score, together=True)
        return self._reference.judge([*itertools.chain(*scores)], self.samples.unseen)

    @cached_property
    def _made_up(self) -> list[Sample]:
        probes = []
        for probe in self.samples.probes():
            with suppress(Error):  # The model need not like them, nor give one answer.
                self.own.contender.answer([probe], self._reference.keep, together=False)
                if not self._judge(self.own.contender, [probe]).change:
                    probes.append(probe)
        return probes

    def _reopen(self, candidate: Candidate) -> Entry:
        artifact = self.leader.contender.artifact
        options = tuned(self._task.artifact.recipe.options, candidate.options)
        artifact = replace(artifact, recipe=replace(artifact.recipe, options=options))
        contender = Contender(self._task.model, artifact, self.callers)
        return self.leader._replace(candidate=candidate, contender=contender)

    def _compile(self, candidate: Candidate, folder: Path) -> Entry:
        """As the daemon will if it wins, so that it is batched only if it would be then."""
        task, own = self._task, self._task.artifact
        source, recipe = task.source, own.recipe
        (compiled := folder / "compiled").mkdir(parents=True)
        if candidate.make:
            (path := folder / MODEL_FILE).write_bytes(candidate.make().SerializeToString())
            source = Source(str(path), "this form", (), precompiled=False)
        options = tuned(recipe.options, candidate.options)
        if name := candidate.options.provider:
            provider = replace(
                providers.find(name, task.providers or {}), device=recipe.provider.device
            )
            recipe, options = replace(recipe, provider=provider), replace(options, provider=name)
        recipe = replace(recipe, options=options)
        built = build(Build(source, recipe, str(compiled), NOTHING_EXTERNAL), lambda _: None)
        description, is_saved = built.description, MODEL_FILE in built.checksums
        if [*map(_outline, description.inputs)] != [*map(_outline, own.description.inputs)]:
            raise LoadFailed("it takes other inputs")
        file, is_optimized = str(compiled / MODEL_FILE) if is_saved else source.path, is_saved
        is_optimized |= source.precompiled
        if not description.batching.reason:
            description = judge(Probe(source, recipe, description, file, is_optimized))
        stamps = {str(compiled / n): (c, stamp(compiled / n)) for n, c in built.checksums.items()}
        artifact = replace(
            own,
            path=file,
            optimized=is_optimized,
            recipe=recipe,
            description=description,
            graph=built.graph,
            seals={path: Seal(checksum, at) for path, (checksum, at) in stamps.items() if at},
        )
        return Entry(candidate, self._contender(artifact, source), source, folder)

    def _contender(self, artifact: Artifact, source: Source) -> Contender:
        """Prove the commonest shapes first, so that calls are batched as an engine would."""
        description = artifact.description
        if self.callers > 1 and description.batching.enabled and not description.batching.any_shape:
            names = [spec.name for spec in description.inputs if spec.required]
            seen = Counter(
                tuple(np.shape(s.feed[n])[1:] for n in names) for s in self.samples.timed
            )
            proved = tuple(
                shapes
                for shapes, _ in seen.most_common(_MOST_PROOFS)
                if not objection(Prove(source, artifact.recipe, description, shapes))
            )
            artifact = replace(artifact, description=replace(description, proved_shapes=proved))
        return Contender(self._task.model, artifact, self.callers)


def _outline(spec: ValueSpec) -> object:
    return spec.name, spec.type, spec.shape
