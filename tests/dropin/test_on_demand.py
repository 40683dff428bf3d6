"""A daemon that programs start, and daemons that go away under them."""

import os
import resource
import signal
from contextlib import closing

import pytest

import small_models
from harness import BIN, is_running, wait_until
from programs import User, ask, finish

RELU = "import onnxruntime; check(onnxruntime.InferenceSession('relu.onnx'))"
BUSY = """
import onnxruntime, threading
from pathlib import Path
sessions = [*map(onnxruntime.InferenceSession, ["own.onnx", Path("add.onnx").read_bytes()])]
def call():
    check(sessions[0])
    assert sessions[1].run(None, {"x": [1]})[0] == 2
def keep_calling():
    try:
        while True:
            call()
    finally:
        os._exit(1)
Path("own.onnx").unlink()
threading.Thread(target=keep_calling, daemon=True).start()
for line in sys.stdin:
    call()
    print(all(each.shared_name for each in sessions), flush=True)
os._exit(0)
"""
ONCE = """
import onnxruntime
check(session := onnxruntime.InferenceSession("relu.onnx"))
try:
    print(os.wait())
except ChildProcessError:
    print(session.shared_name)
"""


@pytest.fixture
def user():
    with closing(User()) as own:
        yield own


def start_busy(user):
    (user.home / "own.onnx").write_bytes(small_models.relu())
    (user.home / "add.onnx").write_bytes(small_models.add(1))
    program = user.start_python(BUSY)
    assert ask(program) == "True"
    return program


def test_racing_programs_start_one_daemon_which_is_none_of_their_children(user):
    user.env["INFERD_LOG_LEVEL"] = "info"
    ((name, err),) = set(map(finish, [user.start_python(ONCE) for _ in range(4)]))
    assert (name[:5], err) == ("relu-", "")
    assert (user.socket.parent / "inferd.log").read_text().count('"event": "ready"') == 1
    with user.connect() as client:
        (model,) = client.models()
    assert (model.name, model.state, model.calls) == (name.strip(), "warm", 4)


def test_it_leaves_once_no_program_needs_it(user):
    user.env["INFERD_IDLE_TIMEOUT"] = "1s"
    program = user.start_python(ONCE + "input(); import time; time.sleep(2); print('end')")
    ask(program)
    pid = user.daemon_pid
    assert finish(program)[1] == ""
    assert is_running(pid)
    wait_until(lambda: not is_running(pid))
    assert not user.socket.exists()


def test_no_call_fails_as_it_is_killed_or_stopped_or_makes_way_for_the_users_own(user):
    program = start_busy(user)
    for how in signal.SIGKILL, signal.SIGTERM:
        os.kill(pid := user.daemon_pid, how)
        wait_until(lambda pid=pid: user.daemon_pid not in (None, pid))
        assert ask(program) == "True"
    own = user.start(BIN / "inferd", "--log-level=error")
    wait_until(lambda: user.daemon_pid == own.pid)
    assert ask(program) == "True"
    assert finish(program) == ("", "")


def test_no_call_fails_as_a_named_daemon_restarts_even_with_none_of_its_state(start_daemon):
    daemon = start_daemon()
    with closing(User(daemon.address)) as user:
        program = start_busy(user)
        daemon.restart()
        assert ask(program) == "True"
        daemon.settings["state_dir"] = daemon.folder / "empty"
        daemon.restart(signal.SIGKILL)
        assert ask(program) == "True"
        assert finish(program) == ("", "")


def test_it_keeps_what_the_users_own_daemon_would_have_kept(user):
    own = user.start(BIN / "inferd", "--log-level=error", "--keep-versions=7")
    wait_until(lambda: user.daemon_pid)
    own.terminate()
    finish(own)
    user.python(ONCE)
    with user.connect() as client:
        for threads in range(7):
            model = client.load(small_models.relu(), "m", options={"max_batch": threads})
    assert len(model.versions) == 7


def test_one_that_cannot_start_leaves_the_model_in_process_and_says_why(user):
    (config := user.home / "config/inferd/inferd.toml").parent.mkdir(parents=True)
    config.write_text("memory_budgit = 1")
    out, err = user.python(ONCE)
    assert (out, err.count("\n")) == ("None\n", 1)
    assert "memory_budgit" in err


@pytest.mark.parametrize("limit", ["CPU", "AS", "DATA", "FSIZE"])
@pytest.mark.parametrize("is_leader", [False, True])
def test_a_program_with_a_hard_limit_starts_none(user, limit, is_leader):
    limits = f"import resource; resource.setrlimit(resource.RLIMIT_{limit}, (1 << 40, 1 << 40))"
    code = f"{'os.setsid(); ' * is_leader}{limits}; {RELU}"
    assert "start one with `inferd`" in user.python(code)[1]
    assert not user.daemon_pid


def test_it_keeps_none_of_the_soft_limits_of_the_program_that_started_it(user):
    pinned = "os.sched_setaffinity(0, [0]); resource.setrlimit(resource.RLIMIT_CPU, (60, -1))"
    assert user.python(f"import resource; {pinned}; {RELU}") == ("", "")
    assert os.sched_getaffinity(user.daemon_pid) >= os.sched_getaffinity(0)
    assert resource.prlimit(user.daemon_pid, resource.RLIMIT_CPU) == (-1, -1)
