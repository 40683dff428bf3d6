import json

import numpy as np
import pytest

import inferd
import small_models
from command_line import InProcess
from inferd.analysis.trace.diff import Judge, student
from made_traces import run, saved, trace

LAYERS = {f"/layer{i}/MatMul": 1000 for i in range(4)}


def noisy(operators, runs=30, seed=0, **details):
    random = np.random.default_rng(seed)
    return [
        run({name: us * random.lognormal(0, 0.05) for name, us in operators.items()}, **details)
        for _ in range(runs)
    ]


def scaled(factor):
    return {name: us * factor for name, us in LAYERS.items()}


def compared(before, after, **options):
    (model,) = trace(before).diff(trace(after), **options).models
    return model


def changed(rows):
    return {row.name: row.verdict for row in rows if row.verdict != "same"}


@pytest.fixture
def diff(capsys, tmp_path):
    def command(before, after, *flags, status=0):
        files = saved(trace(before), tmp_path / "a.json"), saved(trace(after), tmp_path / "b.json")
        return InProcess(capsys)("trace", "diff", *files, *flags, status=status)

    return command


def test_the_module_that_got_slower_is_named_with_its_change_per_run():
    model = compared(noisy(LAYERS), noisy(LAYERS | {"/layer2/MatMul": 3000}, runs=90, seed=1))
    assert changed(model.modules) == {"/layer2": "slower"}
    assert changed(model.operators) == {"MatMul": "slower"}
    assert model.modules[0].delta_us == pytest.approx(2000, rel=0.05)
    assert model.run.fraction == pytest.approx(0.5, abs=0.05)
    assert (model.run.verdict, model.runs, model.caveats) == ("slower", (30, 90), [])


def test_modules_match_across_fusion_and_quantization():
    before = {
        "/attention/query/MatMul": 300,
        "/attention/key/MatMul": 300,
        "/attention/Softmax": 100,
        "/dense/MatMul": 900,
        "/dense/Add": 100,
    }
    after = {"/attention/Attention": 700, "/dense/MatMul_quant": 250, "/head/Gemm": 200}
    model = compared([run(before)] * 10, [run(after, model="int8")] * 10)
    assert [(row.name, row.before_us, row.after_us, row.verdict) for row in model.modules] == [
        ("/dense", 1000, 250, "faster"),
        ("/head", 0, 200, "slower"),
        ("/attention", 700, 700, "same"),
    ]
    assert (model.before, model.after) == ("m", "int8")


def test_the_interval_holds_the_true_change_nineteen_times_in_twenty():
    judge, random = Judge(rows=1, drift=0), np.random.default_rng(0)
    pairs = random.lognormal(7, 0.1, (200, 2, 30))
    intervals = [judge.compare("run", a, 1.5 * b).interval for a, b in pairs]
    assert 184 <= sum(low < 0.5 < high for low, high in intervals) < 200


def test_noise_in_many_modules_is_seldom_taken_for_change():
    many = {f"/layer{i}/MatMul": 1000 for i in range(40)}
    judge, random = Judge(rows=len(many), drift=0), np.random.default_rng(0)
    alarms = sum(
        any(judge.compare(n, *random.lognormal(7, 0.2, (2, 10))).verdict != "same" for n in many)
        for _ in range(20)
    )
    assert alarms <= 3  # Without the correction, nearly every table would have one.


def test_a_machine_whose_mood_changes_slowly_is_not_taken_for_change():
    judge, random = Judge(rows=1, drift=0), np.random.default_rng(0)

    def moody():
        return np.repeat(random.lognormal(7, 0.2, 10), 50) * random.lognormal(0, 0.01, 500)

    assert sum(judge.compare("run", moody(), moody()).verdict != "same" for _ in range(60)) <= 6


def test_a_few_stalls_neither_make_nor_hide_a_change():
    stalled = noisy(LAYERS, seed=1)
    stalled[3] = stalled[20] = run(scaled(50))
    assert compared(noisy(LAYERS), stalled).run.verdict == "same"
    assert compared(stalled, noisy(scaled(1.5))).run.verdict == "slower"


def test_a_machine_that_stalls_every_run_somewhere_is_told_from_a_slower_node():
    busy = [run(LAYERS | {f"/layer{i % 4}/MatMul": 4000}) for i in range(40)]
    model = compared([run(LAYERS)] * 40, busy)
    assert changed([model.run, *model.requests, *model.operators]) == {}
    assert "second trace's runs took 75% longer through stalls" in model.caveats[0]
    slower = [run(LAYERS | {"/layer0/MatMul": 4000})] * 40
    assert compared([run(LAYERS)] * 40, slower).run.verdict == "slower"


@pytest.mark.parametrize(
    ("chance", "freedom", "value"), [(0.05, 4, 2.776), (0.05, 18, 2.101), (0.001, 9, 4.781)]
)
def test_students_t_agrees_with_the_tables(chance, freedom, value):
    assert student(chance, freedom) == pytest.approx(value, abs=0.002)


def test_a_steady_change_within_the_drift_is_put_down_to_the_machine():
    before, after = [run(LAYERS)] * 10, [run(scaled(1.03))] * 10
    assert compared(before, after).run.verdict == "same"
    assert compared(before, after, drift=0.01).run.verdict == "slower"
    with pytest.raises(inferd.InvalidArgument, match="drift is a fraction"):
        compared(before, after, drift=-1)


def test_a_change_in_every_module_alike_points_at_the_machine():
    (caveat,) = compared([run(LAYERS)] * 10, [run(scaled(1.4))] * 10).caveats
    assert "every module moved by about +40%" in caveat


def test_traces_without_operators_compare_by_queue_and_tail():
    before = noisy(LAYERS, runs=600, profiled=False)
    after = noisy(LAYERS, runs=600, profiled=False, seed=1)
    after[::30] = [run(LAYERS, queue_us=20_000, profiled=False)] * 20
    model = compared(before, after)
    assert changed([model.run, *model.requests]) == {"latency p99": "slower"}
    assert model.modules == model.operators == []
    waiting = compared(before, noisy(LAYERS, profiled=False, queue_us=4000))
    assert changed([waiting.run, *waiting.requests]) == {"latency": "slower", "queue": "slower"}


def test_profiled_and_failed_runs_do_not_pass_for_a_change():
    plain = [run(LAYERS, profiled=False)] * 6
    others = [run(scaled(3))] * 20 + [run(scaled(9), profiled=False, error="no")] * 20
    model = compared(plain, plain + others)
    assert (model.runs, model.run.fraction) == ((6, 6), 0)


@pytest.mark.parametrize(
    ("details", "header", "said"),
    [
        ({"inputs": "x=float32[8,4]"}, {}, "most often x=float32[1,4], then x=float32[8,4]"),
        ({"profiled": False}, {}, "set against runs that were not"),
        ({}, {"device": {"name": "A GPU"}}, "devices differ: A CPU, then A GPU"),
        ({}, {"profiler": "session"}, "profilers differ"),
        ({}, {"complete": False, "problem": "a crash"}, "is incomplete: a crash"),
    ],
)
def test_what_else_differs_is_said(details, header, said):
    result = trace(noisy(LAYERS)).diff(trace(noisy(LAYERS, **details), **header))
    assert said in " ".join(result.caveats + result.models[0].caveats)


def test_models_pair_up_by_name():
    before = noisy(LAYERS, model="a") + noisy(LAYERS, model="b") + noisy(LAYERS, model="old")
    after = noisy(scaled(2), model="b") + noisy(LAYERS, model="a")
    result = trace(before).diff(trace(after))
    assert {each.after: each.run.verdict for each in result.models} == {"a": "same", "b": "slower"}
    assert [changed(each.operators) for each in result.models] == [{}, {"MatMul": "slower"}]
    assert result.caveats == ["Not compared, as only one trace has runs of it: old."]
    with pytest.raises(inferd.InvalidArgument, match="share no model"):
        trace(before).diff(trace(noisy(LAYERS)))


@pytest.mark.parametrize(("factor", "status"), [(0.5, 0), (1, 0), (1.1, 0), (1.3, 1)])
def test_the_gate_fails_only_beyond_the_limit_and_the_noise(diff, factor, status):
    after = noisy(scaled(factor), seed=1)
    printed = diff(noisy(LAYERS), after, "--fail-above", "10%", "--json", status=status)
    assert json.loads(printed.out)["models"][0]["run"]["fraction"] == pytest.approx(
        factor - 1, abs=0.03
    )
    assert ("slower by more than 10%: m by" in printed.err) == bool(status)


def test_the_tail_has_a_gate_of_its_own(diff):
    before = noisy(LAYERS, runs=600)
    after = [run(each[2], queue_us=0 if n % 25 else 90_000) for n, each in enumerate(before)]
    assert "but the latency p99 is +" in diff(before, after, "--fail-above", "10%").out
    failed = diff(before, after, "--fail-tail-above", "10%", status=1)
    assert "the tail got slower by more than 10%: m's latency p99 by" in failed.err
    diff(before, noisy(LAYERS, runs=600, seed=1), "--fail-tail-above", "10%")
    assert "needs 50 requests" in diff(before, after[:30], "--fail-tail-above", "1%", status=1).err


def test_too_few_runs_get_no_verdict_and_do_not_pass_the_gate(diff):
    before, after = noisy(LAYERS), noisy(scaled(3), runs=4)
    assert "Too few runs to tell change from noise: 30 and 4" in diff(before, after).out
    assert "cannot judge" in diff(before, after, "--fail-above", "10%", status=1).err
    assert "no run that succeeded" in diff(before, [], status=1).err


@pytest.mark.parametrize("limit", ["0.1", "-5%", "nan%", "%"])
def test_a_limit_is_a_percentage(diff, limit):
    assert "like 10%" in diff([], [], f"--fail-above={limit}", status=2).err


def test_the_table_shows_what_got_slower_even_beside_larger_gains(diff):
    after = scaled(0.1) | {"/layer3/MatMul": 1500}
    lines = diff([run(LAYERS)] * 10, [run(after)] * 10, "--top", "1").out.splitlines()
    assert "m: a run takes 55% less time" in lines
    slower = "/layer3 1.00 ms 1.50 ms +500 µs +50% +50% to +50% slower"
    assert slower in [" ".join(line.split()) for line in lines]
    assert "And 2 more; 2 of them changed beyond the noise." in lines


def test_stored_traces_compare_by_id(daemon, client, name, capsys):
    client.load(small_models.counter(), name=name)
    ids = []
    for steps in 2, 400:
        with client.trace(model=name) as capture:
            for _ in range(20):
                client.infer(name, {"n": np.array(steps)})
        ids.append(capture.id)
    ctl = InProcess(capsys, "--address", daemon.address)
    (model,) = ctl.json("trace", "diff", *ids)["models"]
    assert {row["name"]: row["verdict"] for row in model["operators"]}["Add"] == "slower"
