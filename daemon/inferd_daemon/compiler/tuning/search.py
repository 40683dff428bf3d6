"""The order of the trials: exact forms, then lossy ones, then options on top of the best."""

import math
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from onnx import ModelProto

from inferd import names
from inferd.analysis.findings.tuning import attentions
from inferd.analysis.graph import onnx_models
from inferd.analysis.graph.structure import Edges
from inferd.errors import FailedPrecondition
from inferd.types import Progress, Trial, TuneReport, Tuning
from inferd_daemon.compiler import reading
from inferd_daemon.compiler.tuning import cures, forms, options
from inferd_daemon.compiler.tuning.quantizing import Quantization, Quantizer
from inferd_daemon.compiler.tuning.samples import FEWEST
from inferd_daemon.compiler.tuning.trials import Candidate, Outcome, Trials
from inferd_daemon.devices.cpu import usable_cores
from inferd_daemon.ipc.children import OnStage
from inferd_daemon.ipc.tasks import MODEL_FILE, Source, Tune
from inferd_daemon.runtime import arenas, loading

_LARGEST_FILE = 2 * 10**9
_NEAR_MISS = 30
"""A loss of up to so many times the tolerance is worth a repair."""
_SHARES_IN_FLOAT = (1 / 16, 1 / 8, 1 / 4, 1 / 2)


def tune(task: Tune, on_stage: OnStage) -> TuneReport:
    arenas.max_run_memory = task.max_run_memory
    if task.options.export and (_size(task.source) > _LARGEST_FILE or _is_ort(task.source)):
        raise FailedPrecondition("only an ONNX model of up to 2 GB can be saved as one file")
    with forms.tools_confined(Path(task.folder)):
        return _Search(task, on_stage).run()


class _Search:
    def __init__(self, task: Tune, on_stage: OnStage) -> None:
        self._task, self._on_stage, self._folder = task, on_stage, Path(task.folder)
        self._give_up = time.monotonic() + task.options.budget
        on_stage("running the untuned model")
        self._trials = Trials(task)
        self._notes: list[str] = []
        outputs = task.artifact.description.outputs
        self._is_blind = not any(each.dtype.startswith("float") for each in outputs)
        """Labels alone cannot show that other arithmetic is exact."""
        self._planned, self._has_skipped = 0, False

    def run(self) -> TuneReport:
        task, trials = self._task, self._trials
        self._planned = len(self._settings())
        for given, is_lossy in options.compilations(task):
            self._hold(Candidate(given, is_lossy=is_lossy or self._is_blind))
        if objection := self._objection_to_forms():
            self._notes.append(f"Its graph was not rewritten, since {objection}.")
        elif not self._is_late():
            self._try_forms()
        if not trials.may_judge_loss:
            self._notes.append(
                f"Lower precision was not tried: that takes {FEWEST} different real inputs, and "
                f"you gave {trials.samples.different}."
            )
        self._planned = len(trials.done) + len(changes := self._settings())
        for change in changes:
            best = trials.leader.candidate
            if not options.is_moot(best.options, change):
                changed = best._replace(options=options.on_top(best.options, change))
                self._hold(changed, like_leader=True)
        if self._has_skipped:
            self._notes.append("The time ran out before all trials were made; raise --budget.")
        return TuneReport(
            best=self._confirm(),
            trials=tuple(trials.done),
            concurrency=trials.callers,
            inputs=len(task.calls),
            memory=task.artifact.description.memory,
            notes=tuple(self._notes),
            cut_short=self._has_skipped,
        )

    def _is_late(self) -> bool:
        self._has_skipped = time.monotonic() > self._give_up
        return self._has_skipped

    def _settings(self) -> list[dict[str, object]]:
        first = next(iter(self._trials.samples.timed[0].feed.values()), None)
        rows = len(first) if isinstance(first, np.ndarray) and first.ndim else 0
        artifact = self._trials.leader.contender.artifact
        return list(options.settings(artifact, usable_cores(), self._trials.callers, rows))

    def _confirm(self) -> Tuning | None:
        """Among many trials, one may have won by luck. Leave the winner's file in the folder."""
        task, trials, tuning = self._task, self._trials, None
        winner, path = trials.leader, self._folder / MODEL_FILE
        if winner is not trials.own:
            self._on_stage("confirming")
            speed, won = trials.compare(trials.own, winner)
            given, form, *_ = winner.candidate
            tuning = Tuning(task.options.goal, given, speed, form, None, winner.accuracy)
            tuning = tuning if won else None
        if tuning and tuning.form:
            Path(winner.source.path).rename(path)
        elif task.options.export:
            model = reading.read_source(task.source, task.artifact.recipe)
            for tensor in onnx_models.tensors(model):
                if tensor.external_data:
                    _inline(tensor, Path(task.source.path).parent)
            path.write_bytes(model.SerializeToString())
        return tuning

    def _objection_to_forms(self) -> str:
        task, description = self._task, self._task.artifact.description
        reasons = {
            "programs gave it as bytes, so it is removed when they exit": not task.may_rewrite,
            "it was compiled ahead of time": description.precompiled or _is_ort(task.source),
            "a call may replace its weights": any(each.has_default for each in description.inputs),
            "it is larger than 2 GB": _size(task.source) > _LARGEST_FILE,
            "its provider compiles it": task.artifact.recipe.provider.compiles,
            "it was loaded with no optimisation": task.artifact.recipe.options.optimization
            == "none",
        }
        return next((reason for reason, holds in reasons.items() if holds), "")

    def _try_forms(self) -> None:
        task, recipe = self._task, self._task.artifact.recipe
        self._on_stage("rewriting the graph")
        simplify = partial(forms.simplified, task.source, recipe, self._folder / "simple.onnx")
        try:
            self._original = reading.read_source(task.source, recipe)
            plain = simplify(in_float=True)
            is_quantized = any(
                word in node.op_type
                for node in self._original.graph.node
                for word in ("Quantize", "Integer")
            )
            cured = cures.cured(simplify(in_float=False)) if is_quantized else ()
        except Exception as error:
            self._notes.append(
                f"Its graph cannot be rewritten: {reading.complaint(error, task.source)}"
            )
            return
        on_cpu = recipe.provider.name == "cpu"
        for name, model in cured if on_cpu else ():
            self._hold_form(name, partial(forms.copy_of, model), self._is_blind)
        bases = {"": plain}
        if fused := forms.fused(plain):
            fused = forms.finished(fused, self._original)
            trial = self._hold_form("fusions", partial(forms.copy_of, fused), is_lossy=False).trial
            if trial.verdict != "rejected":
                bases["fusions + "] = fused
        elif any(attentions(Edges(onnx_models.from_onnx(plain.graph)))):
            self._notes.append(
                "Its attention was not fused, since onnxruntime's tools do not know how this graph "
                "lays it out."
            )
        if not self._trials.may_judge_loss:
            return
        if not on_cpu:
            for prefix, model in bases.items():
                self._hold_form(f"{prefix}float16", partial(forms.in_float16, model))
            return
        feeds = [sample.feed for sample in self._trials.samples.calibration]
        quantizers = {
            prefix: Quantizer(model, feeds, recipe, self._folder / f"quantizing-{number}")
            for number, (prefix, model) in enumerate(bases.items())
        }
        ways = [(prefix, Quantization("dynamic INT8")) for prefix in quantizers]
        ways += [("", Quantization(k)) for k in ("static INT8", "8-bit weights", "4-bit weights")]
        ways = [(prefix, way) for prefix, way in ways if quantizers[prefix].applies(way)]
        self._planned += len(ways)
        missed = []
        for prefix, way in ways:
            self._planned -= 1
            missed.append((self._hold_quantized(prefix, quantizers[prefix], way), prefix, way))
        for outcome, prefix, way in sorted(missed, key=lambda each: each[0].miss):
            self._repair(prefix, quantizers[prefix], way, outcome)

    def _repair(self, prefix: str, quantizer: Quantizer, way: Quantization, best: Outcome) -> None:
        """Refine a form that misses the tolerance, then keep its most harmful nodes in float."""
        for refinement in way.refinements():
            if self._is_worth_repairing(best):
                outcome = self._hold_quantized(
                    prefix, quantizer, other := way._replace(**refinement)
                )
                if outcome.miss < best.miss:
                    way, best = other, outcome
        if not self._is_worth_repairing(best):
            return
        try:
            nodes = quantizer.by_harm(way)
        except Exception as error:
            self._notes.append(f"No node of {way} was kept in float: {loading.reason(error)}")
            return
        for count in sorted({math.ceil(share * len(nodes)) for share in _SHARES_IN_FLOAT}):
            if count < len(nodes) and self._is_worth_repairing(best):
                way = way._replace(in_float=tuple(nodes[:count]))
                best = self._hold_quantized(prefix, quantizer, way)

    def _is_worth_repairing(self, outcome: Outcome) -> bool:
        """A repair makes nothing faster."""
        is_ahead = (outcome.trial.speedup or 0) > 1.05 * self._trials.leader.speedup
        return is_ahead and 1 < outcome.miss <= _NEAR_MISS

    def _hold_quantized(self, prefix: str, quantizer: Quantizer, way: Quantization) -> Outcome:
        return self._hold_form(f"{prefix}{way}", partial(quantizer.quantize, way))

    def _hold_form(
        self, name: str, make: Callable[[], ModelProto], is_lossy: bool = True
    ) -> Outcome:
        def finish() -> ModelProto:
            return forms.finished(make(), self._original)

        return self._hold(Candidate(form=name, make=finish, is_lossy=is_lossy))

    def _hold(self, candidate: Candidate, *, like_leader: bool = False) -> Outcome:
        done = len(self._trials.done)
        if (candidate.is_lossy and not self._trials.may_judge_loss) or self._is_late():
            return Outcome(Trial(candidate.options, "rejected"), math.inf)
        self._planned += not like_leader
        stage = (
            "trying options" if like_leader or not candidate.form else f"trying {candidate.form}"
        )
        self._on_stage(Progress(stage, done, self._planned, "trials"))
        return self._trials.hold(candidate, like_leader=like_leader)


def _inline(tensor: onnx.TensorProto, folder: Path) -> None:
    """onnx's own loader refuses the hard links that a staged model is made of."""
    entries = {entry.key: entry.value for entry in tensor.external_data}
    with (folder / names.file_name(entries["location"])).open("rb") as file:
        file.seek(int(entries.get("offset", 0)))
        tensor.raw_data = file.read(int(entries.get("length", -1)))
    del tensor.external_data[:]
    tensor.data_location = onnx.TensorProto.DEFAULT


def _size(source: Source) -> int:
    path = Path(source.path)
    return sum(
        file.stat().st_size for file in (path, *map(path.parent.joinpath, source.side_files))
    )


def _is_ort(source: Source) -> bool:
    return loading.is_ort_format(source.path)
