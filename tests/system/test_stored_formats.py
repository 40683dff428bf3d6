"""The state folders of earlier releases must open, and those of later ones must be left alone."""

import shutil
import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

import inferd
import small_models
from harness import Daemon, environment

STATES = Path(__file__).parents[1] / "states"
KEEP_ALL = {"job_retention": 0, "trace_retention": 0, "history_retention": "11000d"}
"""The folders get older by the day."""


@pytest.fixture
def unstarted(request, shared_cache):
    with closing(Daemon(cache_dir=shared_cache, **KEEP_ALL)) as daemon:
        shutil.copytree(STATES / getattr(request, "param", "1"), daemon.state_dir)
        yield daemon


@pytest.mark.parametrize("unstarted", ["1", "2", "3"], indirect=True)
def test_a_state_folder_of_each_format_opens_whole(unstarted):
    client = unstarted.start().connect()

    cold = client.model("m", version=1)
    assert (cold.state, cold.graph_name, cold.batching.any_shape) == ("cold", "graph", True)
    model = client.model("m")
    assert (model.version, model.options.threads, model.pinned, model.keep_alive) == (2, 1, 1, 600)
    assert [client.infer("m", {"x": [0]}, version=n)["y"] for n in (1, 2)] == [1, 2]

    (capture,) = client.traces()
    report = client.pull_trace(capture.id).report()
    assert (report.runs, report.operators[0].op_type) == (3, "Add")

    history = client.history("m")
    then = [each for each in history.periods if each.start_time <= capture.end_time]
    assert sum(period.calls for period in then) >= 3
    assert client.explain("m", since="11000d").models[0].calls >= 3
    assert "swap" in [each.kind for each in history.incidents]

    jobs = {job.key: job for job in client.jobs()}
    assert list(jobs) == ["queued", "cancelled", "failed", "large", "small"]
    assert (jobs["queued"].priority, jobs["queued"].result(30)["y"]) == ("high", 7)
    assert (jobs["small"].group, jobs["small"].result()["y"]) == ("g", 2)
    assert np.array_equal(jobs["large"].result()["y"], np.arange(1100) + 2)
    with pytest.raises(inferd.InvalidArgument, match="has no input 'z'"):
        jobs["failed"].result()
    with pytest.raises(inferd.Cancelled):
        jobs["cancelled"].result()
    assert client.submit("m", {"x": [1]}, key="small", version=1).id == jobs["small"].id
    assert client.submit("m", {"x": [1]}).id.startswith("6-")


def test_a_rollback_that_was_stored_in_format_1_stands(unstarted, tmp_path, optional):
    triton = optional("tritonclient.grpc")
    with closing(sqlite3.connect(unstarted.state_dir / "inferd.db")) as database, database:
        for name in ("table", "folder", "edited"):
            database.execute(
                "INSERT INTO models SELECT :name, "
                "json_set(record, '$.name', :name, '$.current', 1) FROM models WHERE key = 'm'",
                {"name": name},
            )
        query = "SELECT json_extract(record, '$.versions[1].files[0].digest') FROM models"
        (digest,) = database.execute(query).fetchone()
    (second := tmp_path / "repository/folder/2").mkdir(parents=True)
    shutil.copy(STATES / "1/blobs" / digest, second / "model.onnx")
    (second.parent / "config.pbtxt").write_text(
        'parameters { key: "intra_op_thread_count" value { string_value: "1" } }'
    )
    (tmp_path / "edited.onnx").write_bytes(small_models.add(3))
    (config := tmp_path / "inferd.toml").write_text(
        'model_repository = "repository"\n[models.edited]\nsource = "edited.onnx"\n'
        f'[models.table]\nsource = "{second}/model.onnx"\nthreads = 1'
    )
    unstarted.settings["config"] = config

    client = unstarted.start().connect()

    answers = [client.infer(name, {"x": [0]})["y"] for name in ("table", "folder", "edited")]
    assert answers == [1, 1, 3]
    with triton.InferenceServerClient(unstarted.address) as peer:
        assert "intra_op_thread_count" in peer.get_model_config("folder", "2").config.parameters


def test_a_queued_job_runs_although_the_store_was_made_smaller_than_its_inputs(unstarted):
    with closing(sqlite3.connect(unstarted.state_dir / "jobs.db")) as database, database:
        database.execute("UPDATE jobs SET size = 2000000 WHERE state = 'queued'")
    unstarted.settings["job_store_size"] = "1MB"
    client = unstarted.start().connect()
    client.remove_jobs()
    assert [job.result(20)["y"] for job in client.jobs()] == [7]


def test_a_newer_store_of_jobs_is_refused_and_no_file_is_touched(unstarted):
    def contents():
        files = filter(Path.is_file, unstarted.state_dir.rglob("*"))
        return {path: path.read_bytes() for path in files if path.name != "lock"}

    with closing(sqlite3.connect(unstarted.state_dir / "jobs.db")) as database:
        database.execute("PRAGMA user_version = 999")
    (unstarted.state_dir / "jobs" / "unknown").touch()
    before = contents()
    done = subprocess.run(unstarted.command(), env=environment(), capture_output=True, text=True)
    assert done.returncode == 1
    assert "jobs.db has format 999" in done.stderr
    assert contents() == before
