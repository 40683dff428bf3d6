"""The commands of infer-ctl that work on a running daemon."""

import re
from pathlib import Path

import numpy as np
import pytest

import inferd
import small_models
from command_line import InProcess, on_terminal

TWO_BY_TWO = small_models.model("""(float[N] a, float[N] b) => (float[N] sum, float[N] same) {
    sum = Add(a, b)
    same = Identity(a)
}""")


@pytest.fixture
def ctl(daemon, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return InProcess(capsys, "--address", daemon.address)


@pytest.fixture
def load(ctl, name):
    """Serves a model's bytes under the test's name, and returns what `model load --json` says."""

    def from_bytes(content, *flags):
        Path("model.onnx").write_bytes(content)
        return ctl.json("model", "load", "model.onnx", "--name", name, *flags)

    return from_bytes


@pytest.fixture
def capture(ctl, load, client, name):
    """The id of a running capture that holds one run of a Relu."""
    load(small_models.relu())
    started = ctl.json("trace", "start", "--model", name, "--max-size", "5MB")
    try:
        assert (started["options"]["models"], started["options"]["max_size"]) == ([name], 5_000_000)
        ctl("run", name, "--random")
        yield started["id"]
    finally:
        if client.status().capture:
            client.stop_trace()


def test_status_describes_the_daemon(ctl, daemon):
    assert f"ready, inferd {inferd.__version__}, pid {daemon.process.pid}" in ctl("status").out
    assert daemon.address in ctl.json("status")["addresses"]


def test_load_prints_the_signature_and_no_progress_into_a_pipe(ctl, name):
    Path(f"{name}.onnx").write_bytes(small_models.relu())
    printed = ctl("model", "load", f"{name}.onnx")
    assert f"Loaded {name}, version 1" in printed.out
    assert "x  float32[batch,4]" in printed.out
    assert not printed.err


def test_load_shows_progress_on_a_terminal(daemon, tmp_path, name):
    path = tmp_path / "model.onnx"
    path.write_bytes(small_models.matmul(32, seed=4711))
    written = on_terminal("model", "load", path, "--name", name, "--address", daemon.address)
    assert written.index("sending") < written.index("compiling") < written.index("Loaded")


def test_a_model_keeps_its_options_and_show_prints_them(ctl, load, name):
    options = [
        "--threads 1",
        "--optimization basic",
        "--config session.intra_op.allow_spinning=0",
        "--set batch=2",
        "--warmup-shape x=2x4",
    ]
    model = load(small_models.relu(), *" ".join(options).split(), "--keep-alive", "5m")
    assert model["options"]["warmup_shapes"] == {"x": [2, 4]}
    assert model["inputs"][0]["shape"] == [2, 4]
    assert model["keep_alive"] == 300
    shown = ctl("model", "show", name).out
    assert [option for option in options if option not in shown] == []


def test_list_follows_a_model_from_load_to_removal(ctl, load, name):
    def row():
        return next(line for line in ctl("model", "list").out.splitlines() if name in line)

    load(small_models.relu(), "--pin")
    assert "warm, pinned" in row()
    assert ctl.json("model", "update", name, "--no-pin")["pinned"] is False
    ctl("run", name, "--random")
    assert re.search(r" 1  \d+ s ago$", row())
    ctl("model", "unload", name)
    assert " cold " in row()
    ctl("model", "remove", name)
    assert name not in [model["name"] for model in ctl.json("model", "list")]
    assert name in ctl("model", "show", name, status=1).err


def test_an_earlier_version_can_be_run_and_rolled_back_to(ctl, load, name):
    load(small_models.add(1))
    load(small_models.add(2))
    np.save("x.npy", np.zeros(1, np.float32))
    assert "[2]" in ctl("run", name, "--input", "x=x.npy").out
    assert "[1]\n" in ctl("run", name, "--input", "x=x.npy", "--version", 1).out
    assert "now serves version 1" in ctl("model", "rollback", name).out
    assert "1 (current)" in ctl("model", "show", name).out
    assert ctl.json("model", "rollback", name, "--to", 2)["version"] == 2


def test_run_previews_each_output(ctl, load, name):
    load(TWO_BY_TWO)
    np.savez("both.npz", a=np.arange(8, dtype=np.float32), b=np.full(8, 0.5, np.float32))
    lines = ctl("run", name, "--inputs", "both.npz").out.splitlines()
    assert lines[1] == "sum     float32[8]  [0.5, 1.5, 2.5, 3.5, 4.5, ...]"
    assert list(ctl.json("run", name, "--inputs", "both.npz", "--output", "same")) == ["same"]


def test_run_previews_scalars_strings_and_sequences(ctl, load, name):
    load(
        small_models.model("""(float x) => (float same, string[1] text, seq(float) list) {
            same = Identity(x)
            text = Constant<value = string[1] {"[red]é"}>()
            list = SequenceConstruct(x, x, x)
        }""")
    )
    np.save("x.npy", np.float32(2))
    lines = ctl("run", name, "--input", "x=x.npy").out.splitlines()[1:]
    assert [re.split("  +", line) for line in lines] == [
        ["same", "float32[]", "2"],
        ["text", "string[1]", "['[red]é']"],
        ["list", "sequence of 3", "[2, 2, ...]"],
    ]


def test_random_fills_in_what_the_files_leave_out(ctl, load, name):
    load(TWO_BY_TWO)
    np.save("a.npy", np.arange(7, dtype=np.float32))
    assert "--random" in ctl("run", name, "--input", "a=a.npy", status=1).err
    ctl("run", name, "--input", "a=a.npy", "--random", "-o", "out.npz")
    with np.load("out.npz") as saved:
        assert saved["same"].tolist() == list(range(7)) != saved["sum"].tolist()


def test_random_inputs_follow_the_seed_and_the_sizes(ctl, load, name):
    load(TWO_BY_TWO)
    first, again, other = (ctl("run", name, "--set", "N=3", "--seed", n).out for n in (1, 1, 2))
    assert first == again != other
    assert "float32[3]" in first


def test_an_unknown_input_gets_the_signature(ctl, load, name):
    load(small_models.relu())
    assert "takes x: float32[batch,4]" in ctl("run", name, "--input", "z=z.npy", status=1).err


def test_run_gives_up_at_its_timeout(ctl, load, name):
    load(small_models.counter())
    np.save("n.npy", np.int64(10**6))
    assert "timeout" in ctl("run", name, "--input", "n=n.npy", "--timeout", "50ms", status=1).err


def test_run_replaces_a_file_only_with_force(ctl, load, name):
    load(small_models.relu())
    Path("out.npz").write_text("mine")
    assert "--force" in ctl("run", name, "--random", "-o", "out.npz", status=1).err
    assert Path("out.npz").read_text() == "mine"
    ctl("run", name, "--random", "-o", "out.npz", "--force")
    with np.load("out.npz") as saved:
        assert list(saved) == ["y"]


def test_a_trace_is_stopped_listed_pulled_reported_and_removed(ctl, capture):
    assert capture in ctl("trace", "status").out
    assert capture in ctl("status").out
    assert capture in ctl("trace", "start", status=1).err
    assert f"{capture}: 1 run" in ctl("trace", "stop", "-o", "stopped.json").out
    assert ctl.json("trace", "status") is None
    assert re.search(f"{capture} +complete", ctl("trace", "list").out)
    ctl("trace", "pull", capture, "-o", "pulled.json")
    assert "--force" in ctl("trace", "pull", capture, "-o", "pulled.json", status=1).err
    reports = [
        ctl("trace", "report", each).out for each in (capture, "stopped.json", "pulled.json")
    ]
    assert len(set(reports)) == 1
    assert "Relu" in reports[0]
    ctl("trace", "remove", capture)
    assert capture not in [each["id"] for each in ctl.json("trace", "list")]


@pytest.mark.parametrize("path", ["model.onnx", "missing/trace.json", "."])
def test_stop_leaves_the_capture_running_if_it_could_not_save_it(ctl, capture, path):
    assert path in ctl("trace", "stop", "-o", path, status=1).err
    assert ctl.json("trace", "status")["id"] == capture


def test_a_failure_is_put_down_to_random_inputs_only_if_some_were(daemon, client, name):
    source = "(float[N] x, int64[2] s) => (float[A,B] y) { y = Reshape(x, s) }"
    client.load(small_models.model(source), name)
    typed = "run", name, "--random", "--input", "s=3,1000"
    assert "The values of x were random" in daemon.ctl(*typed, status=1).stderr
    assert "random" not in daemon.ctl(*typed, "--input", "x=1,nan", status=1).stderr.replace(
        name, ""
    )
