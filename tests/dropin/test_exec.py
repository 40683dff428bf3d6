"""`infer-ctl exec` and `inferd.install()` change where models run, and nothing else."""

import os
import re
import signal
import sys
import urllib.request
import venv
from contextlib import closing, suppress

import pytest

import small_models
from harness import BIN, free_port, is_running, wait_until
from programs import PRELUDE, User, ask, finish

EXEC = BIN / "infer-ctl", "exec"
SHARED = """
import onnxruntime
check(session := onnxruntime.InferenceSession("relu.onnx"))
print(bool(getattr(session, "shared_name", None)), flush=True)
"""


@pytest.fixture
def user(daemon):
    with closing(User(daemon.address)) as own:
        yield own


@pytest.mark.parametrize("flags", [[], ["--report"]], ids=["plain", "report"])
def test_the_status_signals_streams_and_arguments_are_the_programs(user, flags):
    script = 'read line; echo "$line $*"; echo wrong >&2; yes | head -1 >/dev/null; exit 7'
    process = user.start(*EXEC, *flags, "--", "sh", "-c", script, "sh", "--address", "-h", "--")
    out, err = process.communicate("in\n")
    assert (process.returncode, out, err.split("\n")[0]) == (7, "in --address -h --\n", "wrong")
    assert "pipe" not in err

    script = "trap 'echo caught' USR1; read a; echo $$; while :; do sleep 0.01; done"
    for fatal in signal.SIGTERM, signal.SIGKILL:
        pid = int(ask(process := user.start(*EXEC, *flags, "sh", "-c", script)))
        process.send_signal(signal.SIGUSR1)
        assert process.stdout.readline() == "caught\n"
        process.send_signal(fatal)
        finish(process, -fatal)
        wait_until(lambda pid=pid: not is_running(pid))
    assert "cannot run 'no-such'" in finish(user.start(*EXEC, *flags, "no-such"), 127)[1]


def test_with_a_report_each_signal_arrives_once(user):
    code = """import signal
taken = [signal.SIGTERM, signal.SIGTTIN, signal.SIGUSR1]
signal.pthread_sigmask(signal.SIG_BLOCK, taken)
while print(input(), flush=True) is None:
    print(signal.sigwait(taken).name, signal.sigtimedwait(taken, 0.3), flush=True)"""
    process = user.start(*EXEC, "--report", sys.executable, "-c", code, start_new_session=True)
    for send, number in (
        (os.kill, signal.SIGTTIN),
        (os.killpg, signal.SIGTERM),
        (os.kill, signal.SIGTERM),
    ):
        ask(process, "ready")
        send(process.pid, number)
        assert process.stdout.readline() == f"{number.name} None\n"


def test_nothing_is_imported_before_onnxruntime_and_another_sitecustomize_still_runs(user):
    (user.home / "own").mkdir()
    (user.home / "own/sitecustomize.py").write_text("MINE = True")
    user.env["PYTHONPATH"] = str(user.home / "own")
    code = "import sys; print(sys.path, sorted(sys.modules), sys.modules['sitecustomize'].MINE)"
    plain = finish(user.start(sys.executable, "-c", code))
    assert finish(user.start(*EXEC, "--", *EXEC, "--", sys.executable, "-c", code)) == plain
    assert user.python(SHARED) == ("True\n", "")


@pytest.mark.parametrize("first", ["", "import onnxruntime", "from inferd import InferenceSession"])
def test_install_reaches_this_process_and_its_children_in_any_order_of_imports(user, first):
    (user.home / "child.py").write_text(f"{PRELUDE}\n{first}\n{SHARED}")
    code = f"""{first}
import inferd, subprocess, sys
inferd.install()
assert ("onnxruntime" in sys.modules) == {bool(first)}
exec(open("child.py").read())
subprocess.run([sys.executable, "child.py"], check=True)
"""
    assert finish(user.start(sys.executable, "-c", code)) == ("True\nTrue\n", "")


def test_a_daemon_that_the_program_starts_has_onnxruntimes_own_class(user):
    code = """
    import inferd
    with inferd.embedded() as client:
        client.load("relu.onnx")
        assert client.infer("relu", X)["y"].tolist() == [[0, 0, 1, 2]]
    """
    assert "made no InferenceSession" in user.python(code, "--report")[1]


def test_a_python_without_the_client_runs_as_before_and_says_so(user):
    venv.create(user.home / "other", symlinks=True)
    (user.home / "onnxruntime").mkdir()
    (user.home / "onnxruntime/__init__.py").write_text("InferenceSession = 'its own'")
    code = "import onnxruntime; print(onnxruntime.InferenceSession)"
    out, err = finish(user.start(*EXEC, "--", user.home / "other/bin/python", "-c", code))
    assert (out, err.count("\n")) == ("its own\n", 1)
    assert "cannot import inferd's client" in err


def test_with_the_client_alone_it_runs_and_says_what_it_lacks(user):
    code = """
    sys.modules["onnxruntime"] = sys.modules["inferd_daemon"] = None
    import inferd, pickle
    check(session := pickle.loads(pickle.dumps(inferd.InferenceSession("relu.onnx"))))
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", inferd.OrtValue.ortvalue_from_numpy(X["x"]))
    binding.bind_output("y")
    session.run_with_iobinding(binding)
    assert binding.get_outputs()[0].numpy().tolist() == [[0, 0, 1, 2]]
    for name in "INFERD_ADDRESS", "INFERD_EXEC_PYTHON", "PATH":
        del os.environ[name]
    try:
        inferd.InferenceSession("relu.onnx")
    except inferd.FailedPrecondition as error:
        print(error)
    """
    out, _ = user.python(code)
    assert "only inferd's client is installed" in out
    assert "install onnxruntime" in out


def test_a_seed_for_the_whole_process_keeps_its_sequence(user):
    source = small_models.model("(float[N,4] x) => (float[N,4] y) { y = RandomNormalLike(x) }")
    (user.home / "random.onnx").write_bytes(source)
    code = f"""{PRELUDE}
import onnxruntime
onnxruntime.set_seed(5)
print(onnxruntime.InferenceSession("random.onnx").run(None, X))
"""
    out, err = user.python(code)
    assert out == finish(user.start(sys.executable, "-c", code))[0]
    assert "has set a seed" in err


def test_a_named_daemon_that_is_absent_is_not_started(user):
    user.env["INFERD_ADDRESS"] = f"unix:{user.home}/none.sock"
    out, err = user.python(SHARED)
    assert (out, user.daemon_pid) == ("False\n", None)
    assert "runs in process: no daemon at" in err


def test_the_report_sums_up_all_processes_even_those_that_are_killed(user):
    code = """
    import onnxruntime as ort
    shared = ort.InferenceSession("relu.onnx")
    check(ort.InferenceSession("relu.onnx", disabled_optimizers=["ConstantFolding"]))
    for _ in range(2):
        if not os.fork():
            check(shared), check(shared)
            os.kill(os.getpid(), 9)
        os.wait()
    """
    out, err = user.python(code, "--report")
    assert not out
    assert re.search(r"relu\.onnx +\S+-[0-9a-f]{12} on cpu +3 +4 +[\d.]+ [mµ]?s", err)
    assert re.search(r"relu\.onnx +in process +1 +1 .* it is given disabled_optimizers", err)


@pytest.mark.parametrize("flags", [[], ["--preload"]], ids=["workers load", "preload"])
def test_gunicorns_workers_share_one_model_that_can_be_traced(user, client, optional, flags):
    optional("gunicorn")
    (user.home / "add.onnx").write_bytes(small_models.add(70 + len(flags)))
    (user.home / "app.py").write_text("""
import onnxruntime
session = onnxruntime.InferenceSession("add.onnx")
def app(environ, respond):
    respond("200 OK", [])
    return [f"{session.shared_name} {session.run(None, {'x': [1]})[0][0]:.0f}".encode()]
""")
    address, opener = (
        f"127.0.0.1:{free_port()}",
        urllib.request.build_opener(urllib.request.ProxyHandler({})),
    )
    server = user.start(*EXEC, "--", BIN / "gunicorn", "-w2", "-b", address, *flags, "app:app")

    def get():
        with suppress(OSError), opener.open(f"http://{address}", timeout=30) as answer:
            return answer.read().decode()

    name, _ = wait_until(get).split()
    with client.trace(name) as capture:
        assert {get() for _ in range(10)} == {f"{name} {71 + len(flags)}"}
    assert client.pull_trace(capture.id).report().runs == 10
    server.terminate()
    finish(server)


def test_the_providers_are_honoured_on_a_daemon_with_a_gpu(start_daemon, software_vulkan):
    daemon = start_daemon(env=software_vulkan, device=["webgpu", "cpu"])
    code = """
    import inferd, onnxruntime as ort
    for providers in None, ["CPUExecutionProvider"], ["WebGpuExecutionProvider"]:
        check(session := ort.InferenceSession("relu.onnx", providers=providers))
        print(inferd.connect().model(session.shared_name).device, session.get_providers()[0])
    """
    with closing(User(daemon.address)) as user:
        out, _ = user.python(code)
    assert out.splitlines() == [*["cpu CPUExecutionProvider"] * 2, "webgpu WebGpuExecutionProvider"]
