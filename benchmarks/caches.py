"""Measure how soon an evicted model answers, and whether many models keep to a memory budget.

Exits with status 1 unless every target is met.
"""

from collections.abc import Iterator
from functools import partial

import crowd
import first_answer
import inferd
from failures import WorkloadUnavailable, run
from scorecard import Figure, Section, score
from voices import SENTENCE, WORD, kokoro, piper
from workloads import minilm

CASES = [
    # The workload, its rounds, and the speed-up that it must reach.
    (minilm, 15, 3),
    (partial(piper, WORD), 9, 3),
    (partial(piper, SENTENCE), 5, None),
    (partial(kokoro, WORD), 7, 2),
    (partial(kokoro, SENTENCE), 3, None),
]


def measure(quick: bool) -> Iterator[Section]:
    with inferd.embedded() as client:
        for workload, rounds, target in CASES:
            try:
                yield first_answer.compare(client, workload(), 1 if quick else rounds, target)
            except WorkloadUnavailable as error:
                yield Section(str(error), [Figure("speed-up", None, "", outcome="unresolved")])
    if quick:
        yield crowd.measure(models=20, room=5, calls=200)
    else:
        yield crowd.measure(models=200, room=20, calls=4000)


if __name__ == "__main__":
    run(partial(score, __doc__, measure))
