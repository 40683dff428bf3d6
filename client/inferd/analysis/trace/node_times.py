"""Each node's time in each run, for a diff.

Only the pairs that ran are stored. A table of all would grow with the square of a model's
versions, since each version brings both nodes and runs.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from inferd.analysis.trace.columns import groups
from inferd.analysis.trace.timings import Integers


class Part(NamedTuple):
    """The self time of some nodes together."""

    per_run: NDArray[np.float64]
    medians_us: float
    """The sum of each node's median over the runs."""


class NodeTimes:
    def __init__(self, node: Integers, run: Integers, us: Integers, batch_sizes: Integers) -> None:
        """The first three have an entry for each event, and the last has one for each run.

        Nodes and runs are numbered from 0. A run's times are divided among its requests.
        """
        self._runs = batch_sizes.size
        pairs, pair = np.unique(node * self._runs + run, return_inverse=True)
        nodes, self._run = np.divmod(pairs, self._runs)
        self._us = np.bincount(pair, us) / batch_sizes[self._run]
        self._pairs = list(groups(nodes))
        self._medians = np.array([self._median(self._us[each]) for each in self._pairs])

    def whole(self) -> Part:
        return self._part(list(range(len(self._pairs))))

    def by(self, parts: Iterable[str]) -> dict[str, Part]:
        """Add up the times of each part, given the part of each node."""
        members = defaultdict[str, list[int]](list)
        for node, part in enumerate(parts):
            members[part].append(node)
        return {part: self._part(nodes) for part, nodes in members.items()}

    def _part(self, nodes: list[int]) -> Part:
        pairs = np.concatenate([self._pairs[node] for node in nodes])
        per_run = np.bincount(self._run[pairs], self._us[pairs], self._runs)
        return Part(per_run.astype(np.float64), float(self._medians[nodes].sum()))

    def _median(self, times_us: NDArray[np.float64]) -> float:
        """A node takes no time in the runs that lack it."""
        if (lacking := self._runs - times_us.size) > times_us.size:
            return 0.0
        return float(np.median(np.concatenate([np.zeros(lacking), times_us])))
