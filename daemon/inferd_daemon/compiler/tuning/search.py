"""One change at a time, each against the best so far, in turns so that noise hits both alike."""

import statistics
from pathlib import Path

from msgspec.structs import replace

from inferd.errors import Error, FailedPrecondition
from inferd.types import ModelOptions, Trial, TuneReport, Tuning
from inferd.wire.frames import Request, Tensor
from inferd_daemon.compiler.batching.verdict import objection
from inferd_daemon.compiler.differences import first_difference
from inferd_daemon.compiler.tuning import candidates
from inferd_daemon.compiler.tuning.contender import Contender
from inferd_daemon.devices.cpu import usable_cores
from inferd_daemon.engine.device import slots_for
from inferd_daemon.ipc.artifacts import tuned
from inferd_daemon.ipc.tasks import Prove, Tune
from inferd_daemon.ipc.workers import OnStage

_ROUNDS, _WINS_NEEDED = 8, 7
"""Of two equals, a given one wins so many by chance once in 28 times."""
_LEAST_GAIN = 1.03
_FEWEST_CALLERS = 8


class _Search:
    def __init__(self, task: Tune) -> None:
        self._task, self.cores = task, usable_cores()
        many = task.options.concurrency or max(2 * self.cores, _FEWEST_CALLERS)
        self.callers = many if task.options.goal == "throughput" else 1
        self._request = Request(task.model, task.inputs)
        self._payload = memoryview(Path(task.payload).read_bytes())
        self._turn_seconds = task.options.duration / (2 * _ROUNDS + 2)
        self.own = self._open(ModelOptions())
        self._expected = self.own.alone()
        if difference := first_difference(self.own.names, self._expected, self.own.alone()):
            raise FailedPrecondition(
                f"model {task.model!r} cannot be tuned on these inputs: its {difference} from one "
                "run to the next, which would hide any harm that an option does"
            )
        self.own.speed(self._turn_seconds)

    def challenge(self, champion: Contender, options: ModelOptions) -> tuple[Trial, Contender]:
        """The trial, and its winner."""
        try:
            challenger = self._open(options)
            challenger.speed(self._turn_seconds)
            speed = None if self._harm(challenger) else self.duel(champion, challenger)
            reason = self._harm(challenger)
        except Error as error:
            reason = str(error)
        if reason or speed is None:
            return Trial(options, "rejected", reason=reason), champion
        ratio, won = speed
        return Trial(
            options, "faster" if won else "dropped", ratio
        ), challenger if won else champion

    def duel(self, champion: Contender, challenger: Contender) -> tuple[float, bool]:
        """The challenger's speed against the champion's, and whether it is surely higher."""
        ratios, order = [], [champion, challenger]
        for _ in range(_ROUNDS):
            speeds = {each: each.speed(self._turn_seconds) for each in order}
            ratios.append(speeds[challenger] / speeds[champion])
            order.reverse()
        ratio = statistics.median(ratios)
        return ratio, ratio >= _LEAST_GAIN and sum(each > 1 for each in ratios) >= _WINS_NEEDED

    def _harm(self, contender: Contender) -> str:
        found = (first_difference(contender.names, self._expected, a) for a in contender.answers)
        return next(filter(None, found), "")

    def _open(self, added: ModelOptions) -> Contender:
        artifact, source = self._task.artifact, self._task.source
        recipe = replace(artifact.recipe, options=tuned(artifact.recipe.options, added))
        artifact = replace(artifact, recipe=recipe)
        if candidates.FOLD_WEIGHTS in added.config:
            artifact = replace(artifact, path=source.path, optimized=source.precompiled, seals={})
        slots = slots_for(recipe.provider.device, self.cores)
        return Contender(artifact, self._request, self._payload, self.callers, slots)


def _with_proof(task: Tune) -> Tune:
    """Calls like the tuning's are batched in it, if they would be in the engine."""
    artifact, description = task.artifact, task.artifact.description
    given = (task.inputs.get(spec.name) for spec in description.inputs if spec.required)
    shapes = tuple(value.shape[1:] for value in given if isinstance(value, Tensor))
    if not description.batching.enabled or description.batching.any_shape:
        return task
    if objection(Prove(task.source, artifact.recipe, description, shapes)):
        return task
    proved = replace(description, proved_shapes=(shapes,))
    return replace(task, artifact=replace(artifact, description=proved))


def tune(task: Tune, on_stage: OnStage) -> TuneReport:
    on_stage("loading")
    search = _Search(_with_proof(task))
    first = next(iter(task.inputs.values()), None)
    rows = first.shape[0] if isinstance(first, Tensor) and first.shape else 0
    changes = list(candidates.changes(task.artifact, search.cores, search.callers, rows))
    best, champion, trials = ModelOptions(), search.own, []
    for number, change in enumerate(changes, start=1):
        if candidates.is_moot(best, change):
            continue
        on_stage(f"trial {number} of {len(changes)}")
        trial, champion = search.challenge(champion, candidates.on_top(best, change))
        trials.append(trial)
        if trial.verdict == "faster":
            best = trial.options
    tuning = None
    if champion is not search.own:  # Among many trials, one may have won by luck.
        on_stage("confirming")
        speed, won = search.duel(search.own, champion)
        tuning = Tuning(task.options.goal, best, speed) if won else None
    return TuneReport(trials=tuple(trials), best=tuning, concurrency=search.callers)
