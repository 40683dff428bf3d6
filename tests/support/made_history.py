"""Histories that are written out step by step, with the noise of a shared machine."""

import math
from collections import Counter

import numpy as np
from msgspec import msgpack

from inferd.analysis.history.record import Calls, Detail, Readings, Step
from inferd.analysis.history.stretches import StoredHistory, moment
from inferd.types import Incident

START = 1_800_000_000


def calls(count=500, tokens=16, us=3000, caller="web.py (www)", *, queue=0, load=0, **more):
    """`us` is a call's own run. `behind` adds a wait for another model, as (its name, µs)."""
    return dict(count=count, tokens=tokens, us=us, caller=caller, queue=queue, load=load, **more)


class Writer:
    def __init__(self, seed=0, noise=0.1, model="m"):
        self._random, self._noise, self._model = np.random.default_rng(seed), noise, model
        self.steps, self.events, self.time = [], [], START

    def add(self, steps, *groups, version=1, seconds=5, operators=None, **readings):
        usual = {"seconds": seconds, "cores": 2 * seconds, "engine_cpu": 3, "other_cpu": 0.5}
        for _ in range(steps):
            pace = math.exp(self._random.normal(0, self._noise))
            made = [self._group(pace, **each) for each in groups or [calls()]]
            times = np.concatenate([each[0] for each in made])
            latencies = Counter((np.log2(times + 1) * 16).astype(int).tolist())
            parts = [each[1] for each in made]
            parts.append(
                Detail((), (), 1 if operators else 0, operators or {}, Readings(**usual | readings))
            )
            row = self.time, seconds, self._model, version, times.size, 0
            self.steps.append(
                Step(*row, msgpack.encode(dict(latencies)), Detail.merged(parts).encode())
            )
            self.time += seconds
        return self

    def note(self, kind, detail="", model="m"):
        self.events.append(Incident(moment(self.time), kind, model, 1, detail, 1))
        return self

    def history(self):
        return StoredHistory(moment(self.time), self.steps, self.events)

    def _group(self, pace, count, tokens, us, caller, queue, load, behind=("", 0), traced=0):
        runs = us * pace * np.exp(self._random.normal(0, 0.1, count))
        stalls = self._random.random(count) < self._noise / 10
        runs += stalls * self._random.exponential(4000, count)
        waits, (other, other_us) = queue + behind[1], behind

        def summed(own):
            n, run = own.size, int(own.sum())
            figures = (
                n * tokens * 8,
                n,
                n * traced,
                0,
                run + n * (waits + load),
                0,
                n * load,
                n * waits,
            )
            neighbours = {other: n * other_us} if other else {}
            return Calls(caller, f"ids=int64[1,{tokens}]", n, 0, *figures, run, run, neighbours)

        slowest = [summed(each) for each in np.sort(runs)[-5:, None]]
        return runs + waits + load, Detail([summed(runs)], slowest)
