"""The rules that hold for all of infer-ctl, and the commands that need no running daemon."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

import msgspec
import pytest

import inferd
import small_models
from command_line import InProcess, on_terminal
from harness import BIN, Daemon, environment, infer_ctl
from inferd.analysis.trace.format import FORMAT_VERSION, Args, Event, Header, TraceFile

LONG_NAME = "/encoder" + "/layer.0/attention" * 12 + "/MatMul"
ODD_NAME = "[bold]x[/nope]:smile:\x1b[2J\n"


@pytest.fixture
def ctl(capsys, tmp_path, monkeypatch):
    """infer-ctl, with no daemon at its address."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("INFERD_ADDRESS", "unix:none.sock")
    return InProcess(capsys)


def write_trace(path, operators, **header):
    """A trace of one run, from each operator's name, type and microseconds."""
    events = [
        Event("X", node, 1, track, "op", 0, duration, Args(model="m", node=node, op_type=op_type))
        for track, (node, op_type, duration) in enumerate(operators)
    ]
    usual = {
        "format_version": FORMAT_VERSION,
        "id": "t1",
        "start_time": datetime.now(UTC),
        "host": "here",
        "runs": 1,
        "dropped_runs": 0,
        "complete": True,
        "profiler": "run",
        "versions": {},
        "device": {},
        "models": (),
    }
    path.write_bytes(msgspec.json.encode(TraceFile(events, Header(**usual | header))))
    return path


@pytest.fixture
def trace_file(tmp_path):
    operators = [(ODD_NAME, "Relu", 1000), (LONG_NAME, "MatMul", 6000), ("last", "MatMul", 3000)]
    return write_trace(tmp_path / "trace.json", operators)


def test_it_prints_its_version(ctl):
    assert ctl("--version").out == f"infer-ctl {inferd.__version__}\n"


def test_every_help_has_an_example_of_its_command(ctl):
    pending, seen = [[]], 0
    while pending:
        words = pending.pop()
        text = ctl(*words, "--help").out
        assert " ".join(["infer-ctl", *words]) in text.partition("Example:")[2]
        listed = text.partition("Commands:" if words else "Start here:")[2]
        below = re.findall(r"^  (\w+)  ", listed, re.MULTILINE)
        assert below or "--json" in text or words == ["exec"]
        pending += [[*words, word] for word in below]
        seen += 1
    assert seen >= 20


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("modle list", "Did you mean 'model'"),
        ("status --address nowhere", "unix:PATH or HOST:PORT"),
        ("model load m.onnx --set batch", "DIM=N"),
        ("model load m.onnx --set batch=-1", "whole number"),
        ("model load m.onnx --config a=1 --config a=2", "twice"),
        ("model load m.onnx --warmup-shape x=1xz", "--warmup-shape"),
        ("model load m.onnx --optimization most", "extended"),
        ("model load m.onnx --keep-alive soon", "like 250ms"),
        ("model load m.onnx --threads 99999999999", "--threads"),
        ("model update m", "nothing to change"),
        ("run m --input x", "NAME=FILE"),
        ("run m --timeout [/b]", "[/b]"),
        ("trace start --max-size big", "like 512MB"),
        ("trace pull t1", "-o"),
        ("profile m.onnx --runs 0", "--runs"),
    ],
)
def test_wrong_usage_exits_with_2_before_it_looks_for_a_daemon(ctl, words, complaint):
    printed = ctl(*words.split(), status=2)
    assert complaint in printed.err
    assert not printed.out


def test_without_a_daemon_it_says_how_to_start_one(ctl):
    printed = ctl("status", "--json", status=1)
    assert "no daemon at" in printed.err
    assert not printed.out


@pytest.mark.parametrize(
    "words",
    [
        "status --address={}",
        "--address {} model list",
        "model --address={} list",
        "model list --address {}",
    ],
)
def test_the_address_may_come_before_between_or_after_the_words(ctl, words):
    assert "other.sock" in ctl(*words.format("unix:other.sock").split(), status=1).err


def test_status_imports_no_slow_library(daemon):
    script = "import sys, inferd.cli.main as cli; cli.main(); print(*sys.modules, file=sys.stderr)"
    command = [sys.executable, "-c", script, "--address", daemon.address, "status"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "ready" in done.stdout
    unwanted = {"typer", "rich", "onnx", "onnxruntime", "ml_dtypes"}
    assert not unwanted & set(done.stderr.split())


def test_ctrl_c_during_the_imports_prints_no_traceback():
    script = """if True:
        import signal, sys

        def interrupt(event, arguments):
            if event == "import" and arguments[0] in ("grpc", "msgspec", "numpy"):
                signal.raise_signal(signal.SIGINT)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        sys.addaudithook(interrupt)
        from inferd.cli.main import main
        sys.exit(main(["status"]))
    """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (130, "")


def test_a_report_ranks_operator_types_and_nodes_by_self_time(ctl, trace_file):
    text = ctl("trace", "report", trace_file, "--top", 2).out
    assert re.search(r"^MatMul +2 +9.00 ms +4.50 ms +90.0% +█+\nRelu +1 ", text, re.MULTILINE)
    assert "Slowest nodes (2 of 3)" in text
    assert text.splitlines()[-1].startswith("last ")
    report = ctl.json("trace", "report", trace_file)
    first = {"op_type": "MatMul", "calls": 2, "self_us": 9e3, "share": 0.9}
    assert report["operators"][0].items() >= first.items()


def test_a_piped_report_is_plain_and_whole(ctl, trace_file, monkeypatch):
    monkeypatch.setenv("COLUMNS", "40")
    text = ctl("trace", "report", trace_file).out
    assert LONG_NAME in text
    assert r"[bold]x[/nope]:smile:\x1b[2J\n" in text
    assert "\x1b" not in text
    assert " \n" not in text


def test_on_a_terminal_a_report_fits_and_no_name_acts_as_an_escape(trace_file):
    written = on_terminal("trace", "report", trace_file)
    text = re.sub(r"\x1b\[[0-9;]*m", "", written)
    assert text != written
    assert "\x1b" not in text
    assert max(map(len, text.splitlines())) <= 100
    assert "60.0%" in text


def test_a_narrow_terminal_cuts_no_figure_short(trace_file):
    written = on_terminal("trace", "report", trace_file, columns=40)
    assert re.search(r"/encoder/layer.* MatMul +1  6.00 ms +6.00 ms  60.0%", written)


def test_a_report_says_what_the_trace_lacks(ctl, tmp_path):
    path = write_trace(tmp_path / "t.json", [], dropped_runs=7, complete=False, problem="it died")
    text = ctl("trace", "report", path).out
    assert "Dropped: 7 runs" in text
    assert "Incomplete: it died" in text


def test_a_missing_or_foreign_trace_file_is_named(ctl):
    assert "no trace file at gone.json" in ctl("trace", "report", "gone.json", status=1).err
    Path("notes").write_text("[]")
    assert "notes is not a trace" in ctl("trace", "report", "notes", status=1).err


def test_a_closed_pipe_ends_it_quietly(trace_file):
    reader, writer = os.pipe()
    os.close(reader)
    command = [BIN / "infer-ctl", "trace", "report", trace_file]
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (1, b"")


def test_a_full_disk_is_one_line_of_error(trace_file):
    with Path("/dev/full").open("w") as full:
        command = [BIN / "infer-ctl", "trace", "report", trace_file]
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 1
    assert re.fullmatch("infer-ctl: .*No space left on device\n", done.stderr)


def test_ctrl_c_ends_it_quietly(tmp_path):
    with socket.socket(socket.AF_UNIX) as silent:
        silent.bind(str(tmp_path / "s"))
        silent.listen()
        command = [BIN / "infer-ctl", "status", "--address", f"unix:{tmp_path}/s"]
        with subprocess.Popen(command, stderr=subprocess.PIPE) as waiting, silent.accept()[0]:
            waiting.send_signal(signal.SIGINT)
            assert (waiting.stderr.read(), waiting.wait()) == (b"", 130)


def test_profile_traces_its_runs_and_not_the_warm_up(tmp_path):
    (tmp_path / "relu.onnx").write_bytes(small_models.relu())
    words = "profile relu.onnx --runs 5 --set batch=3 --threads 1 -o kept.json --json"
    done = infer_ctl(*words.split(), cwd=tmp_path)
    report = json.loads(done.stdout)
    assert (report["runs"], report["dropped_runs"], report["findings"]) == (5, 0, [])
    assert [(row["op_type"], row["calls"]) for row in report["operators"]] == [("Relu", 5)]
    events = inferd.Trace.open(tmp_path / "kept.json").events
    assert {event.args.inputs for event in events if event.cat == "op"} == {"float32[3,4]"}
    assert done.stderr == "Saved the trace to kept.json\n"


def test_the_demo_says_that_it_is_offline_and_traces_a_model_of_its_own(tmp_path):
    done = subprocess.run(
        [sys.executable, Path(__file__).parents[2] / "examples" / "demo.py"],
        env=environment(HF_HUB_OFFLINE=1, HF_HOME=tmp_path / "hub", HF_HUB_CACHE=tmp_path / "hub"),
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    for said in ("offline", "MatMul", str(tmp_path / "demo-trace.json")):
        assert said in done.stdout
    assert inferd.Trace.open(tmp_path / "demo-trace.json").report().runs == 20


@pytest.mark.parametrize(
    ("typed", "meant"),
    [("list", "model list"), ("ps", "model list"), ("load a.onnx", "model load a.onnx")],
)
def test_a_first_word_that_other_tools_have_suggests_ours(typed, meant):
    assert f"Did you mean `infer-ctl {meant}`?" in infer_ctl(*typed.split(), status=2).stderr


def test_help_groups_the_commands_by_task_and_cuts_no_line_short():
    text = infer_ctl("--help").stdout
    assert re.search(r"Start here:\n +exec .*\n +model ", text)
    for group in "model", "trace", "job", "cache":
        text += infer_ctl(group, "--help").stdout
    assert not re.search(r"\w\.\.\.$", text, re.MULTILINE)


def test_a_load_on_a_machine_with_no_gpu_names_no_kind_of_gpu(start_daemon, shared_cache, tmp_path):
    daemon = start_daemon(device="auto", cache_dir=shared_cache)
    if len(daemon.connect().status().engines) > 1 or list(Path("/dev/dri").glob("renderD*")):
        pytest.skip("this machine has a GPU")
    (file := tmp_path / "m.onnx").write_bytes(small_models.add(1))
    printed = daemon.ctl("model", "load", file).stdout
    assert "cpu, since no GPU was found" in printed
    assert not re.search("(?i)cuda|webgpu", printed)


@pytest.mark.parametrize(
    ("words", "hint"),
    [
        ("status", "commands go to `infer-ctl`"),
        ("--http 8000 --check-config", "such as 127.0.0.1:8000"),
    ],
)
def test_the_daemons_command_answers_a_newcomers_mistakes(words, hint):
    command = [BIN / "inferd", *words.split()]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True)
    assert (done.returncode, hint in done.stderr) == (2, True)


def test_a_protobuf_that_is_too_old_is_one_line_with_its_cure(tmp_path):
    (tmp_path / "grpc_health.py").write_text(
        "from google.protobuf.runtime_version import VersionError\nraise VersionError"
    )
    with closing(Daemon()) as daemon:
        variables = environment(PYTHONPATH=str(tmp_path))
        done = subprocess.run(daemon.command(), env=variables, capture_output=True, text=True)
    assert "Traceback" not in done.stderr
    assert re.search(r"^inferd: another package .* `pip install ", done.stderr, re.MULTILINE)
