"""`explain` on a real daemon that is made slow, in each way alone and in pairs."""

import re

import numpy as np
import pytest

import incidents

pytestmark = pytest.mark.staged

ALONE = [
    *("larger_inputs", "more_traffic", "busy_neighbour", "new_version", "cold_loads"),
    *("cpu_starved", "engine_restart", "slower_operator", "tracing", "unknown"),
]
PAIRS = [
    *(("larger_inputs", other) for other in ALONE[1:6]),
    *(("more_traffic", other) for other in ("busy_neighbour", "new_version", "slower_operator")),
    *(("busy_neighbour", other) for other in ("new_version", "cold_loads", "cpu_starved")),
    ("new_version", "cpu_starved"),
    ("new_version", "engine_restart"),
]


@pytest.fixture
def stage(start_daemon, shared_cache):
    def start(**settings):
        return incidents.Stage(
            start_daemon(cache_dir=shared_cache, **incidents.SETTINGS | settings)
        )

    return start


def causes(found):
    """Those of the longest incident. A machine's own noise may add short ones."""
    return max(found, key=lambda each: each.end_time - each.start_time).causes


@pytest.mark.parametrize("kind", ALONE)
def test_a_cause_alone_comes_first(stage, kind):
    staged = stage(operator_sample=0 if kind == "unknown" else 100)
    if kind == "cpu_starved":  # A run that is shorter than a time slice is hardly ever interrupted.
        staged.feed["x"] = np.ones((600, 256), np.float32)
    first = causes(staged.play(kind))[0]
    assert first.kind == kind
    named = {
        "busy_neighbour": "the model bulk",
        "cpu_starved": "hog.py",
        "slower_operator": "Tile|ReduceMax",
    }
    assert re.search(named.get(kind, ""), first.message)


@pytest.mark.parametrize("pair", PAIRS, ids="+".join)
def test_two_causes_come_before_any_other(stage, pair):
    found = stage(operator_sample=100).play(*pair)
    assert {each.kind for each in causes(found)[:2]} == set(pair)


def test_a_throttled_gpu_is_named(stage, gpus):
    """The fake GPU cannot slow a run, so the inputs' values do, where no operator is sampled."""
    staged = stage(env=gpus.env, operator_sample=0)

    def throttled():
        for board in range(2):
            gpus.set(board, reasons=0x20)
        return staged.unknown()

    staged.throttled = throttled
    first = causes(staged.play("throttled"))[0]
    assert (first.kind, "by temperature" in first.message) == ("gpu_throttled", True)


def test_steady_traffic_has_no_incident(stage):
    assert stage(history_step=1).play(calm=15, trouble=0) == []
