"""Seeing the daemon run: Prometheus metrics and `infer-ctl top`."""

import os
import pty
import re
import signal
import subprocess
import termios
import urllib.error
import urllib.request
from contextlib import closing, suppress
from functools import partial

import pytest
from prometheus_client.parser import text_string_to_metric_families

import inferd
import small_models
from command_line import InProcess, on_terminal
from fake_gpus import NOT_SUPPORTED, FakeGpus
from harness import BIN, Daemon, environment, wait_until
from traffic import traffic

X = {"x": [[1, 2, 3, 4]]}


@pytest.fixture(scope="module")
def daemon():
    with closing(Daemon(metrics="127.0.0.1:0")) as own:
        yield own.start()


def get(daemon, path):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://{daemon.status().metrics_address}{path}", timeout=30) as answer:
        return answer.read().decode()


def scrape(daemon):
    """Each sample by its name, without the prefix, and the values of its labels."""
    families = text_string_to_metric_families(get(daemon, "/metrics"))
    return {
        (sample.name.removeprefix("inferd_"), *sample.labels.values()): sample.value
        for family in families
        for sample in family.samples
    }


def test_the_metrics_port_has_no_other_path(daemon):
    for path in ("/healthz", "/", "/metrics/more", "/favicon.ico"):
        with pytest.raises(urllib.error.HTTPError, match="404") as refusal:
            get(daemon, path)
        refusal.value.close()
    assert "inferd_ready 1" in get(daemon, "/metrics?from=test")


def test_calls_by_lane_grpc_and_job_are_counted_and_outlive_the_engine(daemon, client):
    client.load(small_models.relu(), "m")
    for each in (client, client, daemon.connect("grpc")):
        each.infer("m", X)
    client.submit("m", X).result(30)
    for name in ("m", "absent"):
        with suppress(inferd.Error):
            client.infer(name, {})
    wait_until(lambda: scrape(daemon)["run_seconds_count", "m", "1"] == 4)
    os.kill(daemon.engine_pid, signal.SIGKILL)
    wait_until(lambda: scrape(daemon)["model_loads_total", "m"] == 2)

    found = scrape(daemon)
    expected = {
        ("requests_total", "m", "1"): 5,
        ("request_errors_total", "m", "1"): 1,
        ("request_seconds_count", "m", "1"): 4,
        ("queue_seconds_bucket", "67.108864", "m", "1"): 4,
        ("batch_size_bucket", "1.0", "m", "1"): 4,
        ("batch_size_sum", "m", "1"): 4,
        ("cache_misses_total", "m"): 1,
        ("engine_restarts_total", "cpu"): 1,
        ("jobs", "ended"): 1,
        ("jobs_ended_total", "succeeded"): 1,
        ("rpc_errors_total", "NOT_FOUND"): 1,
        ("ready",): 1,
    }
    assert {key: found.get(key) for key in expected} == expected
    assert 0 < found["run_seconds_sum", "m", "1"] < found["request_seconds_sum", "m", "1"]


def test_a_latency_lies_in_its_bucket_and_evictions_and_cache_hits_count(daemon, client):
    for name in ("first", "second"):
        client.load(small_models.counter(), name, keep_alive="100ms")
    client.infer("second", {"n": 1000})
    wait_until(lambda: ("model_evictions_total", "first") in scrape(daemon))
    found = scrape(daemon)
    assert found["cache_hits_total", "second"] == 1
    for name in ("request_seconds", "run_seconds"):
        took = found[f"{name}_sum", "second", "1"]
        buckets = {
            float(key[1]): count
            for key, count in found.items()
            if key[0] == f"{name}_bucket" and "second" in key
        }
        assert all(n == (took < le) for le, n in buckets.items() if abs(took - le) > 2e-6)


def test_a_gpu_has_the_figures_that_nvml_gives_for_it(fake_driver, tmp_path, capsys):
    gpus = FakeGpus(fake_driver, tmp_path)
    gpus.set(1, load=75, free=3 << 30, reasons=0x4, nvmlDeviceGetPowerUsage=NOT_SUPPORTED)
    with closing(Daemon(env=gpus.env, metrics="127.0.0.1:0")) as own:
        found = scrape(own.start())
        shown = InProcess(capsys, "--address", own.address)("top", "--interval", "50ms").out
    expected = {
        ("gpu_load_percent", "cuda:0"): 75,
        ("gpu_memory_free_bytes", "cuda:0"): 3 << 30,
        ("gpu_memory_used_bytes", "cuda:0"): 13 << 30,
        ("gpu_temperature_celsius", "cuda:0"): 51,
        ("gpu_throttled", "cuda:0"): 1,
        ("gpu_power_watts", "cuda:0"): None,
        ("gpu_throttled", "cuda:1"): 0,
        ("gpu_power_watts", "cuda:1"): 70,
        ("gpu_throttled", "cpu"): None,
    }
    assert {key: found.get(key) for key in expected} == expected
    assert re.search(r"cuda:0 +Board 1, 75% load, .* used, 51 °C, power cap\n", shown)


def test_a_port_that_is_taken_stops_the_start(daemon):
    with closing(Daemon(metrics=daemon.status().metrics_address)) as second:
        with pytest.raises(AssertionError, match="cannot serve metrics"):
            second.start()
        assert second.process.wait(30) == 1


def test_top_shows_the_busiest_first_and_rates_only_for_its_interval(daemon, client, capsys):
    for name in ("busy", "a-quiet-one"):
        client.load(small_models.relu(), name)
    client.infer("a-quiet-one", X)
    with traffic(partial(client.infer, "busy", X)):
        view = InProcess(capsys, "--address", daemon.address).json("top", "--interval", "300ms")
    models = {row["model"]: row for row in view["models"]}
    assert next(iter(models)) == "busy"
    assert 0 < models["busy"]["p50_us"] <= models["busy"]["p99_us"]
    assert models["busy"]["batch_size"] == 1
    quiet = models["a-quiet-one"]
    assert (quiet["calls"], quiet["calls_per_second"], quiet["p50_us"]) == (1, 0, None)


def test_top_shortens_a_long_name_to_keep_its_figures_on_the_screen(daemon, client):
    client.load(small_models.relu(), name := "ranker-" + "x" * 50 + "-end")
    with traffic(partial(client.infer, name, X)):
        drawn = on_terminal("top", "--once", "--interval", "200ms", "--address", daemon.address)
    lines = re.sub(r"\x1b\[[\d;]*m", "", drawn).splitlines()
    assert max(map(len, lines)) == 100
    assert any(re.match(r"ranker\S*…\S*end:1 +warm", line) for line in lines)


def test_top_redraws_on_a_terminal_until_q_and_then_puts_it_back(daemon):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 100))
    modes, drawn = termios.tcgetattr(theirs), b""
    command = [BIN / "infer-ctl", "top", "--interval", "50ms", "--address", daemon.address]
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, env=environment()) as top:
        while drawn.count(b"tracing") < 3:
            drawn += os.read(ours, 1 << 16)
        os.write(ours, b"q")
        while not drawn.endswith(b"\x1b[?1049l"):
            drawn += os.read(ours, 1 << 16)
    assert (top.returncode, termios.tcgetattr(theirs)) == (0, modes)
    for end in (ours, theirs):
        os.close(end)
