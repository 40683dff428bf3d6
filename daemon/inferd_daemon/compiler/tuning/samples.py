"""The inputs of a tuning, and what each is used for."""

import hashlib
import pickle
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from inferd.errors import InvalidArgument
from inferd.inputs.random import is_mask, random_inputs
from inferd.wire import codec
from inferd.wire.frames import Request
from inferd_daemon.ipc.artifacts import Description
from inferd_daemon.ipc.tasks import Tune
from inferd_daemon.runtime.signature import Signature

FEWEST = 20
"""A lossy form is judged on no fewer different inputs."""
_MOST_TO_CALIBRATE, _CALIBRATION_SHARE = 64, 3
_FEWEST_CALLS = 2
_MASKED_PROBES = 4


class Sample(NamedTuple):
    number: int
    request: Request
    feed: dict[str, Any]

    @property
    def size_class(self) -> int:
        """Calls of one class take about as long. A mask counts by its ones, as if trimmed."""
        arrays = {n: a for n, a in self.feed.items() if isinstance(a, np.ndarray)}
        ones = sum(int(np.count_nonzero(a)) for name, a in arrays.items() if is_mask(name))
        return sum(array.nbytes for array in arrays.values()).bit_length() + 64 * ones.bit_length()


class Samples:
    def __init__(self, task: Tune) -> None:
        self._model, self._description, self._count = task.model, task.artifact.description, 0
        signature, payload = (
            Signature(task.model, self._description),
            Path(task.payload).read_bytes(),
        )
        self.timed: list[Sample] = []
        """The calls as they were given, which are the real mix."""
        for number, inputs in enumerate(task.calls, start=1):
            try:
                feed = signature.feed(inputs, memoryview(payload))
            except InvalidArgument as error:
                which = f"call {number} of {len(task.calls)}: " if len(task.calls) > 1 else ""
                raise InvalidArgument(f"{which}{error}") from None
            self.timed.append(self._sample(feed, Request(task.model, inputs)))
        self.judged = units = _distinct(self.timed)
        if len(units) < FEWEST and self._description.batching.enabled:  # Its rows stand alone.
            rows = _distinct([self._sample(row) for each in units for row in _rows(each.feed)])
            if len(rows) >= FEWEST:
                self.judged, units = [*units, *rows], rows
        self.different = 0 if task.options.random else len(units)
        """How many different real inputs there are."""
        order = np.random.default_rng(0).permutation(len(units))
        count = min(len(units) // _CALIBRATION_SHARE, _MOST_TO_CALIBRATE)
        self.calibration = [units[index] for index in order[:count]]
        self.unseen = {units[index].number for index in order[count:]}
        """The numbers of those that no form is fitted to."""
        self._by_size = defaultdict[int, list[Sample]](list)
        for index in np.random.default_rng(0).permutation(len(self.timed)):
            self._by_size[self.timed[index].size_class].append(self.timed[index])

    def round(self, number: int, calls: int) -> list[tuple[Sample, float]]:
        """About so many calls, with some of each size. Each comes with its share of the mix."""
        chosen = []
        for group in self._by_size.values():
            share = len(group) / len(self.timed)
            count = max(round(max(calls, _FEWEST_CALLS) * share), 1)
            indices = range(number * count, (number + 1) * count)
            chosen += [(group[index % len(group)], share / count) for index in indices]
        return [chosen[index] for index in np.random.default_rng(number).permutation(len(chosen))]

    def probes(self) -> list[Sample]:
        """Inputs unlike the given ones, for a rewritten graph that claims to be exact.

        Fused attention could assume, say, that padding comes last.
        """
        first, generator = self.timed[0].feed, np.random.default_rng(0)
        feeds = [_made_up(self._description, first)]
        for _ in range(_MASKED_PROBES):
            for name, array in first.items():
                if is_mask(name) and isinstance(array, np.ndarray) and array.ndim:
                    mask = np.asarray(generator.integers(2, size=array.shape))
                    mask[..., -1:] = 1
                    feeds.append(first | {name: mask.astype(array.dtype)})
        return [self._sample(feed) for feed in feeds]

    def _sample(self, feed: dict[str, Any], request: Request | None = None) -> Sample:
        if request is None:
            payload = codec.Payload()
            request = Request(self._model, {n: codec.encode(v, payload) for n, v in feed.items()})
        self._count += 1
        return Sample(self._count, request, feed)


def _distinct(samples: Sequence[Sample]) -> list[Sample]:
    def content(sample: Sample) -> object:
        try:
            return hashlib.sha256(pickle.dumps(sample.feed, 4)).digest()
        except TypeError:  # A type that numpy lacks.
            return None, repr(sample.request.inputs)

    return list({content(sample): sample for sample in samples}.values())


def _rows(feed: dict[str, Any]) -> list[dict[str, Any]]:
    counts = {np.shape(value)[:1] for value in feed.values()}
    (count,) = counts.pop() if len(counts) == 1 and () not in counts else (0,)
    return [{name: array[row : row + 1] for name, array in feed.items()} for row in range(count)]


def _made_up(description: Description, like: dict[str, Any]) -> dict[str, Any]:
    shapes = {name: value.shape for name, value in like.items() if isinstance(value, np.ndarray)}
    return random_inputs(description.inputs, shapes=shapes, seed=1)
