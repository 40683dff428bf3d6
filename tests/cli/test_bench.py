"""`infer-ctl bench`."""

import pytest

import small_models
from command_line import InProcess

QUICK = ("--duration", "300ms", "--warmup", "100ms")


@pytest.fixture
def ctl(daemon, capsys):
    return InProcess(capsys, "--address", daemon.address)


def test_each_row_has_consistent_figures_that_leave_out_the_warm_up(ctl, client, name):
    client.load(small_models.relu(), name)
    report = ctl.json("bench", name, "-c", 1, "-c", 3, "--set", "batch=5", *QUICK)
    assert report["inputs"] == {"x": "float32[5,4]"}
    assert [row["concurrency"] for row in report["results"]] == [1, 3]
    for row in report["results"]:
        assert row["min_us"] <= row["p50_us"] <= row["p90_us"] <= row["p99_us"] <= row["max_us"]
        assert row["throughput"] == pytest.approx(row["calls"] / 0.3, abs=0.01)
    assert 0 < sum(row["calls"] for row in report["results"]) < client.model(name).calls - 4


def test_the_table_names_the_inputs_and_the_percentiles(ctl, client, name):
    client.load(small_models.relu(), name)
    printed = ctl("bench", name, *QUICK).out
    assert "x float32[1,4]" in printed
    assert printed.splitlines()[-2].split()[-4:] == ["P50", "P90", "P99", "MAX"]


def test_a_failing_call_or_too_short_a_time_is_an_error(ctl, client, name, tmp_path):
    client.load(small_models.divide(), name)
    (inputs := tmp_path / "zero.json").write_text('{"a": [1, 2], "b": [1, 2, 3]}')
    assert "failed" in ctl("bench", name, "--inputs", inputs, status=1).err
    client.load(small_models.relu(), name)
    assert "longer --duration" in ctl("bench", name, "--duration", 0, "--warmup", 0, status=1).err
