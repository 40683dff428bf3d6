"""Judging a candidate's outputs against those of the untuned model."""

import math
import pickle
from collections import Counter
from collections.abc import Container, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from inferd.analysis.comparison import output_differences
from inferd.errors import InvalidArgument
from inferd.types import Accuracy, ValueSpec
from inferd_daemon.ipc.artifacts import Recipe
from inferd_daemon.runtime.differences import first_difference


class Score(NamedTuple):
    """One output of one call."""

    sample: int
    output: str
    change: str
    """How it differs by more than rounding, if it does."""
    problem: str = ""
    """A difference that no tolerance allows."""
    cosine: float = math.nan
    error: float = math.nan
    agreeing: int = 0
    items: int = 0
    is_label: bool = False
    is_single: bool = False
    """Whether each item is one float, which has no direction."""


class Verdict(NamedTuple):
    change: str
    """The first difference that is more than rounding."""
    problem: str
    accuracy: Accuracy | None
    miss: float
    """The worst loss, as a multiple of what the tolerance allows."""
    shortfall: str
    """That loss in words."""


class Reference:
    """The untuned model's outputs. They are kept on disk, since they may be large."""

    def __init__(
        self, folder: Path, recipe: Recipe, outputs: Sequence[ValueSpec], tolerance: Accuracy
    ) -> None:
        self._folder, self._recipe, self._wanted = folder, recipe, tolerance
        self._names = [each.name for each in outputs]
        self._may_classify = any(len(each.shape or ()) in (1, 2) for each in outputs)
        self._vectors = {each.name for each in outputs if [*map(type, each.shape or ())] == [int]}
        """An output with one free dimension has a value for each item. These are one item."""
        folder.mkdir()

    def keep(self, sample: int, outputs: list[Any]) -> None:
        (self._folder / str(sample)).write_bytes(pickle.dumps(outputs))

    def check_tolerance(self, samples: Sequence[int]) -> None:
        """Refuse a tolerance that would let some output be anything."""
        if self._wanted.error is not None:
            return
        is_single = dict.fromkeys(self._names, True)
        for sample in samples:
            for name, array in zip(self._names, self._expected(sample), strict=True):
                is_single[name] &= _has_floats(array) and (
                    self._is_single(name, array)
                    or (self._wanted.cosine is None and not _has_classes(array))
                )
        if single := [name for name in self._names if is_single[name]]:
            raise InvalidArgument(
                f"output {single[0]!r} has one value for each item, which --min-cosine and "
                "--min-agreement cannot judge; say how far it may move, with --max-error"
            )

    def score(self, sample: int, outputs: list[Any]) -> list[Score]:
        found = zip(self._names, self._expected(sample), outputs, strict=True)
        return [self._score(sample, *each) for each in found]

    def judge(self, scores: Sequence[Score], unseen: Container[int]) -> Verdict:
        change = next((each.change for each in scores if each.change), "")
        if problem := next((each.problem for each in scores if each.problem), ""):
            return Verdict(change, problem, None, math.inf, problem)
        cosines = [each.cosine for each in scores if not math.isnan(each.cosine)]
        errors = [each.error for each in scores if not math.isnan(each.error)]
        parts = scores, [each for each in scores if each.sample in unseen]
        shares = [share for part in parts for share in self._agreements(part)]
        found = Accuracy(
            min(cosines, default=None), min(shares, default=None), max(errors, default=None)
        )
        wanted, misses = self._wanted, [(0.0, "")]
        relabelled = next((each.change for each in scores if each.is_label and each.change), "")
        if wanted.agreement is None and relabelled:
            misses.append((math.inf, f"its {relabelled}"))
        elif wanted.agreement is None and not self._may_classify:
            found = replace(found, agreement=None)
        if wanted.cosine is None and any(each.is_single for each in scores):
            found = replace(found, cosine=None)  # It would not say how good the form is.
        if wanted.cosine is not None and found.cosine is not None:
            words = f"its cosine is under {wanted.cosine}"
            misses.append((_over(1 - found.cosine, 1 - wanted.cosine), words))
        if wanted.agreement is not None and found.agreement is not None:
            words = f"its agreement is under {wanted.agreement}"
            misses.append((_over(1 - found.agreement, 1 - wanted.agreement), words))
        if wanted.error is not None and found.error is not None:
            words = f"its error is over {wanted.error}"
            misses.append((_over(found.error, wanted.error), words))
        return Verdict(change, "", found, *max(misses))

    def _agreements(self, scores: Sequence[Score]) -> list[float]:
        """A call with items enough for one to be wrong counts alone. Others are pooled."""
        enough = _over(1, 1 - (self._wanted.agreement or 1))
        agreeing, items = Counter[object](), Counter[object]()
        for index, score in enumerate(scores):
            key = index if score.items >= enough - 1e-6 else score.output
            agreeing[key] += score.agreeing
            items[key] += score.items
        return [agreeing[key] / count for key, count in items.items() if count]

    def _score(self, sample: int, name: str, expected: Any, found: Any) -> Score:
        change = first_difference(self._recipe, [name], [expected], [found])
        score = Score(sample, name, change)
        is_array = isinstance(expected, np.ndarray) and isinstance(found, np.ndarray)
        if is_array and expected.shape != found.shape:
            return score._replace(problem=change)
        if is_array and not _has_floats(expected):  # Labels.
            same = int(np.count_nonzero(expected == found))
            return score._replace(agreeing=same, items=expected.size, is_label=True)
        is_single = is_array and self._is_single(name, expected)
        if is_array and not is_single and _has_classes(expected):
            same = expected.argmax(-1) == found.argmax(-1)
            score = score._replace(agreeing=int(np.count_nonzero(same)), items=np.size(same))
        (difference,) = output_differences({name: expected}, {name: found})
        problem = change and difference.problem and f"output {name!r}: {difference.problem}"
        if (
            not is_array
            and self._wanted.agreement
            and self._wanted.cosine is self._wanted.error is None
        ):
            problem = problem or change  # No top class is taken of a sequence or a map.
        score = score._replace(problem=problem, error=difference.max_abs, is_single=is_single)
        return score if is_single else score._replace(cosine=difference.cosine)

    def _is_single(self, name: str, array: Any) -> bool:
        return bool(array.size < 2 if name in self._vectors else math.prod(array.shape[1:]) < 2)

    def _expected(self, sample: int) -> list[Any]:
        outputs: list[Any] = pickle.loads((self._folder / str(sample)).read_bytes())
        return outputs


def _has_floats(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind == "f"


def _has_classes(array: Any) -> bool:
    return bool(array.ndim and array.shape[-1] > 1)


def _over(loss: float, allowed: float) -> float:
    """Rounded, so that 49 of 50 meets 0.98."""
    return round(loss / allowed, 9) if allowed else math.inf if loss else 0.0
