"""Who held the device while a call waited or ran.

Each run asks for a share of the device: its threads over the cores, or all of a GPU. While the runs
together ask for more than there is, each is taken to get its proportion, and to slow by as much.
"""

from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.float64]

_ROUNDING = 1e-6


class Runs(NamedTuple):
    """The calls of a batch each stand for a part of its run's demand."""

    start: Floats
    end: Floats
    demand: Floats

    @classmethod
    def joined(cls, parts: "list[Runs]") -> "Runs":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def ending_after(self, moment: float) -> "Runs":
        kept = self.end > moment
        return Runs(self.start[kept], self.end[kept], self.demand[kept])


class Contention:
    def __init__(self, runs: Mapping[str, Runs]) -> None:
        """`runs` are by model, and include those that are still going on."""
        self._times = times = np.unique(
            np.concatenate([edges for each in runs.values() for edges in each[:2]])
        )

        def demand(of: Runs) -> Floats:
            rise, fall = (np.bincount(times.searchsorted(e), of.demand, times.size) for e in of[:2])
            return np.cumsum(rise - fall)[:-1].clip(0)

        def integral(rate: Floats) -> Floats:
            return np.concatenate([[0], np.cumsum(rate * np.diff(times))])

        demands = {model: demand(each) for model, each in runs.items()}
        whole = np.sum([*demands.values()], axis=0)
        is_busy, is_crowded = whole > _ROUNDING, whole > 1 + _ROUNDING
        self._lost = integral(1 - 1 / whole.clip(1))
        shares = {model: each / whole.clip(_ROUNDING) for model, each in demands.items()}
        self._held = {model: integral(each * is_busy) for model, each in shares.items()}
        self._taken = {model: integral(each * is_crowded) for model, each in shares.items()}

    def split(self, model: str, queued: Floats, runs: Runs) -> tuple[Floats, dict[str, Floats]]:
        """For some calls: the time that their runs lost, and the time that went to other models."""

        def between(start: Floats, end: Floats, integral: Floats) -> Floats:
            return np.interp(end, self._times, integral) - np.interp(start, self._times, integral)

        lost = between(runs.start, runs.end, self._lost)
        others = self._held.keys() - {model}
        taken = {other: between(runs.start, runs.end, self._taken[other]) for other in others}
        scale = (lost / np.maximum(sum(taken.values()), _ROUNDING)).clip(0, 1)
        return lost, {
            other: between(queued, runs.start, self._held[other]) + taken[other] * scale
            for other in others
        }
