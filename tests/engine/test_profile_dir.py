"""INFERD_PROFILE_DIR: tracing from start-up, with a file for each model."""

from pathlib import Path

import pytest

import inferd
import small_models
from harness import wait_until
from inferd_daemon.config import loading
from processes import children, paused
from traced import assert_well_formed, model_events, spans
from traffic import X


def profiles(folder, model):
    traces = map(inferd.Trace.open, folder.glob(f"{model}-*.json"))
    return sorted(traces, key=lambda trace: trace.header.start_time)


@pytest.mark.parametrize("profiler", ["run", "session"])
def test_each_model_gets_a_new_file_on_unload_removal_and_exit(start_daemon, tmp_path, profiler):
    folder = tmp_path / "not" / "yet"
    daemon = start_daemon(env={"INFERD_PROFILE_DIR": folder}, profiler=profiler)
    client = daemon.connect()
    for name in ("twice", "removed", "unloaded"):
        client.load(small_models.relu(), name)
        client.infer(name, X)
    with pytest.raises(inferd.LoadFailed):
        client.load(b"no model", "broken")
    assert len(list((daemon.state_dir / "scratch").glob("*.spool"))) == 3
    client.unload("twice")
    (writer,) = children(daemon.process.pid, ".writing")
    with paused(writer), pytest.raises(inferd.DeadlineExceeded):
        client.unload("unloaded", timeout=0.3)  # A caller who gives up does not lose the file.
    client.remove("removed")
    wait_until(lambda: len(daemon.logs("profile written")) == 3)
    with client.trace() as capture:  # It is no obstacle to an ordinary capture.
        client.infer("twice", X)
    assert_well_formed(client.pull_trace(capture.id), ["Relu"])
    client.infer("twice", X)
    assert daemon.stop() == 0

    first, second = profiles(folder, "twice")
    assert model_events(first) == ["compile", "load", "unload"]
    assert model_events(second) == ["load"]
    assert (first.header.runs, second.header.runs) == (1, 2)
    for trace in (first, second):
        assert_well_formed(trace, ["Relu"])
        assert trace.report().models == ["twice"]
        assert "session_initialization" in [event.name for event in spans(trace, "load")]
    logged = [Path(line["path"]) for line in daemon.logs("profile written")]
    assert sorted(logged) == sorted(folder.iterdir())
    assert len(logged) == 4


@pytest.mark.slow
def test_a_model_from_before_the_setting_is_profiled_from_its_next_load(start_daemon, tmp_path):
    daemon = start_daemon(env={"INFERD_PROFILE_DIR": ""})
    client = daemon.connect()
    client.load(small_models.relu(), "relu")
    client.infer("relu", X)
    daemon.env = {"INFERD_PROFILE_DIR": tmp_path}
    daemon.restart()
    assert daemon.logs("profile written") == []
    client.infer("relu", X)
    daemon.stop()
    (trace,) = profiles(tmp_path, "relu")
    assert (model_events(trace), trace.header.runs) == (["load"], 1)


def test_a_folder_that_cannot_be_written_is_logged_and_fails_nothing(
    start_daemon, shared_cache, tmp_path
):
    (tmp_path / "file").touch()
    daemon = start_daemon(
        env={"INFERD_PROFILE_DIR": tmp_path / "file" / "profiles"}, cache_dir=shared_cache
    )
    client = daemon.connect()
    client.load(small_models.relu(), "relu")
    client.unload("relu")
    assert client.infer("relu", X)["y"].tolist() == [[0, 0, 1, 2]]
    assert daemon.stop() == 0
    assert [line["model"] for line in daemon.logs("cannot write a profile")] == ["relu", "relu"]


def test_an_empty_value_means_off(monkeypatch):
    monkeypatch.setenv("INFERD_PROFILE_DIR", "")
    assert loading.load({}, None).profile_dir is None
    assert loading.load({"profile_dir": ""}, None).profile_dir is None
