"""Where the time of sessions went: by model, by step, and between the steps."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import pairwise
from statistics import median

from inferd.analysis.columns import Call, Version
from inferd.analysis.report import SessionModelTime, Sessions, StepTime, timed
from inferd.analysis.timings import percentiles


def summarise(calls: Iterable[Call]) -> Sessions | None:
    by_id = defaultdict[str, list[Call]](list)
    for call in sorted(calls, key=lambda call: call.start_us):
        if call.session_id and call.latency_us is not None:
            by_id[call.session_id].append(call)
    if not (sessions := list(by_id.values())):
        return None
    pauses = [sum(_pause(*pair) for pair in pairwise(steps)) for steps in sessions]
    durations = [sum(map(_time, steps)) + us for steps, us in zip(sessions, pauses, strict=True)]
    whole_us = sum(durations)

    by_model = defaultdict[Version, dict[str, list[int]]](lambda: defaultdict(list))
    by_step = defaultdict[tuple[int, str, int], list[int]](list)
    for steps in sessions:
        for call in steps:
            by_model[call.model, call.version][call.session_id].append(_time(call))
            by_step[call.step, call.model, call.version].append(_time(call))
    models = [_model(key, list(times.values()), whole_us) for key, times in by_model.items()]
    return Sessions(
        count=len(sessions),
        partial=sum(len(steps) < steps[-1].step for steps in sessions),
        duration=percentiles(durations),
        between_us=sum(pauses),
        models=sorted(models, key=lambda row: -row.self_us),
        steps=[
            StepTime(*key, **timed(percentiles(times), whole_us))
            for key, times in sorted(by_step.items())
        ],
    )


def _time(call: Call) -> int:
    """Writing a profile takes as long as a small step, and would flatter the large ones."""
    return max((call.latency_us or 0) - call.writing_us, 0)


def _pause(before: Call, after: Call) -> int:
    """Where steps are missing, what happened is not known."""
    pause = after.start_us - before.start_us - (before.latency_us or 0)
    return max(pause, 0) if after.step == before.step + 1 else 0


def _model(key: Version, sessions: Sequence[list[int]], whole_us: int) -> SessionModelTime:
    return SessionModelTime(
        *key,
        first_us=median(times[0] for times in sessions),
        last_us=median(times[-1] for times in sessions),
        **timed(percentiles([us for times in sessions for us in times]), whole_us),
    )
