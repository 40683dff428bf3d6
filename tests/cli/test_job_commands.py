"""`infer-ctl job`."""

import os
from contextlib import closing

import numpy as np
import pytest

import inferd
import small_models
from command_line import InProcess, on_terminal
from harness import Daemon


@pytest.fixture(scope="module")
def daemon(shared_cache):
    with closing(Daemon(job_store_size="200kB", cache_dir=shared_cache)) as own:
        client = own.start().connect()
        client.load(small_models.add(1), "m")
        client.load(small_models.counter(), "counter")
        yield own


@pytest.fixture
def ctl(daemon, client, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    client.remove_jobs()
    return InProcess(capsys, "--address", daemon.address, "job")


def make_folder(count, size=2):
    os.makedirs("in/deep")  # noqa: PTH103
    for n in range(count):
        np.save(f"in/{'deep/' * (n % 2)}{n}.npy", np.full(size, n, np.float32))


def saved(n):
    return np.load(f"out/{'deep/' * (n % 2)}{n}.npz")["y"][0]


def test_one_job_from_its_submit_to_its_removal(ctl, tmp_path):
    (tmp_path / "x.json").write_text("[1, 2]")
    id = ctl("submit", "m", "--input", "x=x.json", "--key", "k").out.strip()
    assert ctl.json("submit", "m", "--input", "x=x.json", "--key", "k")["id"] == id
    assert ctl("wait", id).out == f"Job {id}: succeeded\n"
    assert ctl.json("result", id, "-o", "y.npy") == {"y": [2, 3]}
    assert "add --force" in ctl("result", id, "-o", "y.npy", status=1).err
    assert "m, version 1" in ctl("show", id).out
    assert ctl("list").out.splitlines()[1].split()[:2] == [id, "succeeded"]
    assert ctl("remove", id).out == "Removed 1 job\n"
    assert "there is no job" in ctl("show", id, status=1).err


def test_waiting_fails_for_a_job_that_did_not_succeed(ctl, client):
    ids = [client.submit("counter", {"n": 2**62}, group="g").id for _ in range(3)]
    assert "timeout" in ctl("wait", ids[0], "--timeout", "50ms", status=1).err
    assert ctl("cancel", "--group", "g").out == "3 cancelled\n"
    assert "and 2 more" in ctl("wait", "--all", status=1).err
    assert "no job in the group" in ctl("wait", "--group", "typo", status=1).err
    assert "older ones" in ctl("list", "--limit", 2).err
    assert "by their ids" in ctl("remove", status=2).err


def test_a_folder_goes_on_where_it_stopped(ctl, client, monkeypatch):
    make_folder(6)
    real, calls = inferd.Client.submit, []

    def interrupted(*args, **kwargs):
        if len(calls) == 4:
            raise KeyboardInterrupt
        calls.append(job := real(*args, **kwargs))
        return job

    with monkeypatch.context() as patch:
        patch.setattr(inferd.Client, "submit", interrupted)
        assert "goes on from here" in ctl("submit", "m", "in", status=130).err
    assert ctl("submit", "m", "in").out == "6 files: 4 submitted earlier, 2 submitted\n"
    assert len(client.jobs()) == 6
    assert ctl("submit", "m", "in", "-o", "out").out == "6 files: 6 saved\n"
    assert [saved(n) for n in range(6)] == [1, 2, 3, 4, 5, 6]
    assert ctl("submit", "m", "--inputs", "in", "-o", "out").out == "6 files: 6 saved earlier\n"
    assert client.jobs() == []


def test_a_bad_file_fails_alone_and_an_edited_one_needs_force(ctl, tmp_path):
    make_folder(2)
    (tmp_path / "in/bad.json").write_text("{")
    (tmp_path / "in/README.md").touch()
    printed = ctl("submit", "m", "in", "-o", "out", status=1)
    assert "bad.json" in printed.err
    assert "Leaving out 1 file" in printed.err
    assert [saved(0), saved(1)] == [1, 2]
    (tmp_path / "in/bad.json").unlink()
    np.save("in/0.npy", np.float32([7]))
    os.utime("out/0.npz", (0, 0))
    assert "older than its input" in ctl("submit", "m", "in", "-o", "out", status=1).err
    ctl("submit", "m", "in", "-o", "out", "--force")
    assert saved(0) == 8


def test_a_folder_larger_than_the_store_goes_through_when_it_is_saved(ctl, daemon):
    make_folder(12, size=10_000)
    assert "job_store_size" in ctl("submit", "m", "in", status=1).err
    drawn = on_terminal("--address", daemon.address, "job", "submit", "m", "in", "-o", "out")
    assert " jobs" in drawn
    assert [saved(n) for n in range(12)] == list(range(1, 13))


def test_a_file_that_no_store_could_hold_fails_alone(ctl):
    make_folder(2)
    np.save("in/0-huge.npy", np.zeros(100_000, np.float32))
    assert "0-huge.npy: the job takes" in ctl("submit", "m", "in", "-o", "out", status=1).err
    assert [saved(0), saved(1)] == [1, 2]


def test_a_file_that_is_edited_while_its_job_runs_gets_no_stale_output(ctl, monkeypatch):
    make_folder(1)
    real = inferd.Client.submit

    def edit_meanwhile(*args, **kwargs):
        np.save("in/0.npy", np.float32([7]))
        return real(*args, **kwargs)

    with monkeypatch.context() as patch:
        patch.setattr(inferd.Client, "submit", edit_meanwhile)
        assert "changed while" in ctl("submit", "m", "in", "-o", "out", status=1).err
    ctl("submit", "m", "in", "-o", "out")
    assert saved(0) == 8


def test_names_need_not_be_utf8(ctl, tmp_path):
    (folder := tmp_path / os.fsdecode(b"caf\xe9")).mkdir()
    (folder / f"{folder.name}.json").write_text("[1]")
    assert ctl.json("submit", "m", folder, "-o", "out")["files"][0]["state"] == "saved"
    assert np.load(f"out/{folder.name}.npz")["y"] == 2


def test_a_folder_that_cannot_be_worked_through_is_refused_at_once(ctl, tmp_path):
    assert "no file or folder" in ctl("submit", "m", "in", status=1).err
    make_folder(0)
    assert "has no file that ends in" in ctl("submit", "m", "in", status=1).err
    for name in ("a.json", "a.csv"):
        (tmp_path / "in" / name).write_text("1")
    assert "same output file" in ctl("submit", "m", "in", "-o", "out", status=1).err
    assert "is a file" in ctl("submit", "m", "in", "-o", "in/a.csv", status=1).err
    assert "choose another -o" in ctl("submit", "m", "in", "-o", "in", status=1).err


def test_mistakes_are_refused_before_any_job_is_made(ctl, client, tmp_path):
    source = "(float[N] x) => (seq(float[N]) y) { y = SequenceConstruct(x) }"
    client.load(small_models.model(source), "listy")
    (folder := tmp_path / "in").mkdir()
    (folder / "a.json").write_text("[1]")
    for path, destination in (folder, "out"), (folder / "a.json", "out.npz"):
        assert (
            ".json holds"
            in ctl("submit", "listy", path, "-o", tmp_path / destination, status=1).err
        )
    assert not client.jobs(model="listy")
    for command in "wait", "cancel", "list", "remove":
        assert "there is no model 'typo'" in ctl(command, "--model", "typo", status=1).err
    assert ctl.json("submit", "listy", "--input", "x=1,2.5", "--wait") == {"y": [[1, 2.5]]}
