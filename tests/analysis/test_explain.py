"""`explain`, on written histories. test_staged_incidents.py has the real slowdowns."""

import itertools
import re

import numpy as np
import pytest
from msgspec import msgpack
from msgspec.structs import replace

import small_models
from harness import infer_ctl
from inferd.analysis.history.explanation import explain
from inferd.analysis.history.stretches import Stretch
from inferd_daemon.engine.history.contention import Contention, Runs
from inferd_daemon.history.store import _by_the_minute
from made_history import START, Writer, calls

WEEK = 7 * 86400
LONG = calls(40, 512, 90_000, "indexer.py (search, indexer.service)")
OPERATORS = {"MatMul": 2500, "NonZero": 300, "Add": 200}
GPU = {"gpu_seconds": 5, "gpu_busy": 4}
STARVED = {"waiting": 9, "other_cpu": 7, "processes": {"gcc (ci)": 6, "sshd (root)": 0.1}}

CASES = {
    "larger_inputs": (
        [LONG],
        {},
        r"indexer.service\) began sending the shape \[1,512\], where \[1,16\] is",
    ),
    "more_traffic": (
        [calls(1600, caller="batch.py", queue=40_000)],
        {},
        "320 calls a second.*batch.py",
    ),
    "busy_neighbour": (
        [calls(150, behind=("resnet", 25_000))],
        {},
        "the model resnet held the cores",
    ),
    "new_version": ([calls(200, us=9000)], {"version": 2}, "version 2 took .* version 1"),
    "cold_loads": ([calls(60, load=45_000)], {}, "to load"),
    "cpu_starved": ([calls(150, us=12_000)], STARVED, r"The busiest was gcc \(ci\)"),
    "gpu_throttled": ([calls(us=6500)], GPU | {"gpu_throttled": {"power cap": 5}}, "by power cap"),
    "gpu_shared": ([calls(us=6500)], GPU | {"gpu_processes": {"train.py": 5}}, "train.py"),
    "slower_operator": ([calls(us=9000)], {"operators": OPERATORS | {"NonZero": 6300}}, "NonZero"),
    "tracing": ([calls(us=7000, traced=1)], {}, "100% of these calls"),
    "unknown": ([calls(us=9000)], {}, "nothing that the history keeps"),
}


def incidents(writer, since=WEEK):
    return explain({"": writer.history()}, since).incidents


def kinds(writer):
    return [[cause.kind for cause in each.causes] for each in incidents(writer)]


@pytest.mark.parametrize("kind", CASES)
def test_twenty_seconds_of_trouble_after_thirty_of_calm_are_explained(kind):
    groups, facts, words = CASES[kind]
    writer = Writer().add(6, operators=OPERATORS).add(4, *groups, **facts).add(3)

    (found,) = incidents(writer)

    assert (found.start_time.timestamp(), found.end_time.timestamp()) == (START + 30, START + 50)
    assert found.p99_us > 1.5 * found.usual_p99_us
    assert (found.causes[0].kind, found.ongoing) == (kind, False)
    assert found.causes[0].share > 0.8
    assert re.search(words, found.causes[0].message)
    for command in re.findall("`infer-ctl (.*?)`", found.causes[0].advice):
        infer_ctl(*command.split(), "--help")


def test_causes_are_ranked_by_their_time():
    both = LONG | {"behind": ("resnet", 90_000)}
    (found,) = incidents(Writer(noise=0).add(6).add(4, both))
    assert [each.kind for each in found.causes] == ["larger_inputs", "busy_neighbour"]
    assert sum(each.added_us for each in found.causes) == pytest.approx(177_000, rel=0.05)
    assert found.ongoing


def test_a_few_long_inputs_among_many_are_found_in_the_tail():
    assert kinds(Writer().add(8).add(4, calls(), calls(12, 64, 25_000))) == [["larger_inputs"]]


def test_a_queue_is_blamed_on_what_slowed_the_runs_if_the_traffic_is_the_same():
    slow = calls(us=9000, queue=60_000)
    assert kinds(Writer().add(6).add(4, slow, version=2)) == [["new_version"]]


def test_more_callers_of_a_saturated_model_are_more_traffic_at_the_same_rate():
    crowded = calls(1100, us=8000, queue=90_000)
    assert kinds(Writer().add(6, calls(1100)).add(4, crowded)) == [["more_traffic"]]


def test_a_steady_neighbour_is_not_blamed_for_new_traffic():
    calm, crowded = calls(behind=("b", 3000)), calls(800, queue=45_000, behind=("b", 48_000))
    assert kinds(Writer().add(6, calm).add(4, crowded)) == [["more_traffic"]]


def test_a_swap_that_changed_nothing_is_not_blamed_for_what_came_later():
    writer = Writer().add(6).add(4, version=2).add(4, calls(us=9000), version=2)
    assert kinds(writer) == [["unknown"]]


def test_one_restart_is_an_incident_and_one_cold_load_is_not():
    waited = calls(1, load=900_000)
    writer = Writer().add(6).add(1, calls(), waited).add(6)
    writer.note("restart", "the cpu engine was killed", "").add(1, calls(), waited).add(2)
    (found,) = incidents(writer)
    assert found.causes[0].kind == "engine_restart"
    assert "the cpu engine was killed, once" in found.causes[0].message
    assert re.match(r"the slowest call took \d+ ms", found.describe())


def test_the_backlog_after_a_restart_is_not_more_traffic():
    writer = Writer().add(6).note("restart", "the cpu engine was killed", "")
    writer.add(1, calls(480), calls(2, load=400_000), calls(18, queue=90_000)).add(2)
    assert kinds(writer) == [["engine_restart"]]


def test_one_restart_is_not_blamed_for_many_loads():
    writer = Writer().add(6).note("restart", "the cpu engine was killed", "")
    for _ in range(12):
        writer.note("unload").add(1, calls(60, load=45_000))
    assert kinds(writer) == [["cold_loads"]]


def test_a_neighbour_that_starves_too_is_not_blamed():
    calm, starved = calls(us=1000, behind=("b", 150)), calls(us=2000, behind=("b", 3000))
    assert kinds(Writer().add(6, calm).add(4, starved, **STARVED))[0][0] == "cpu_starved"


def test_twenty_seconds_of_trouble_outlast_the_merging_into_minutes():
    writer = Writer(noise=0.05).add(124).add(4, calls(us=6000), version=2).add(16)
    minutes = itertools.groupby(writer.steps, lambda step: step.start // 60 * 60)
    writer.steps = [each for start, own in minutes for each in _by_the_minute(start, list(own))]
    assert len(writer.steps) == 11 + 12
    assert kinds(writer) == [["new_version"]]


def test_a_step_of_late_calls_is_slow():
    writer = Writer().add(6).add(4, LONG)
    for number, step in enumerate(writer.steps[6:], 6):
        detail = replace(step.detail, late=step.latencies).encode()
        none = {"encoded_latencies": msgpack.encode({}), "errors": step.calls}
        writer.steps[number] = replace(step, encoded_detail=detail, **none)
    (found,) = incidents(writer)
    assert (found.causes[0].kind, found.errors) == ("larger_inputs", found.calls)


def test_a_late_call_counts_though_its_error_fell_in_another_step():
    writer = Writer().add(1, LONG)
    (step,) = writer.steps
    detail = replace(step.detail, late=step.latencies).encode()
    apart = replace(step, calls=0, encoded_latencies=msgpack.encode({}), encoded_detail=detail)
    assert Stretch([apart]).p99_us == Stretch([step]).p99_us > 0


@pytest.mark.parametrize(
    "groups",
    [[calls(200)], [calls(2)], [calls(100), calls(3, 512, 90_000)]],
    ids=["many", "few", "mixed"],
)
def test_hours_of_steady_traffic_on_a_noisy_machine_have_no_incident(groups):
    assert incidents(Writer(noise=0.25).add(1000, *groups)) == []


def test_rare_long_inputs_that_happen_to_follow_each_other_are_no_incident():
    writer = Writer()
    for is_long in np.random.default_rng(0).random(600) < 0.2:
        writer.add(1, LONG | {"count": 1} if is_long else calls(1))
    assert incidents(writer) == []


def test_since_hides_earlier_incidents_but_not_what_is_usual():
    writer = Writer().add(6).add(4, LONG).add(10).add(4, LONG)
    assert [len(incidents(writer, since)) for since in (15, 100)] == [1, 2]


def test_what_lasts_for_hours_becomes_the_usual():
    (found,) = incidents(Writer().add(10, seconds=60).add(500, LONG, seconds=60))
    assert (found.end_time - found.start_time).total_seconds() == 6 * 3600


def test_the_steps_of_an_old_release_show_the_incident_and_no_cause():
    writer = Writer().add(6, seconds=60).add(3, LONG, seconds=60)
    writer.steps = [replace(each, encoded_detail=b"") for each in writer.steps]
    (found,) = incidents(writer)
    assert "only the latencies" in found.causes[0].message


@pytest.mark.parametrize(("demand", "lost", "to_other"), [(1, 20, 30), (0.5, 0, 10)])
def test_a_call_loses_to_another_model_only_what_the_cores_could_not_give(demand, lost, to_other):
    """It waits 10 behind the other's run, and then runs beside it for 40 of its 60."""
    own, other = (Runs(*np.array([[a], [b], [demand]], float)) for a, b in [(20, 80), (0, 60)])
    found = Contention({"m": own, "other": other}).split("m", np.array([10.0]), own)
    assert (found[0], found[1]["other"]) == (lost, to_other)


def test_the_command_covers_a_fleet_and_says_which_daemon_failed(daemon, client, name, tmp_path):
    client.load(small_models.add(1), name)
    client.infer(name, {"x": [1]})
    assert f"{name}: too short a history" in daemon.ctl("explain", name).stdout
    assert daemon.ctl_json("explain", name)["incidents"] == []

    fleet = f"{daemon.address},{daemon.tcp_address},unix:{tmp_path}/none"
    done = infer_ctl("explain", name, "--html", tmp_path / "a.html", address=fleet, status=1)

    assert f"{name} on {daemon.tcp_address}: too short" in done.stdout
    assert "1 of 3 daemons failed" in done.stderr
    assert daemon.tcp_address in (tmp_path / "a.html").read_text()
