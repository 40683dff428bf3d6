"""The blocking client: its two paths, threads, timeouts, restarts and private daemons."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import textwrap
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np
import pytest

import inferd
from harness import environment, is_running, wait_until
from inferd.transport import addresses
from inferd.transport.pool import POOL_SIZE
from small_models import add, counter

FOREVER = {"n": 2**62}


@pytest.fixture(scope="module", autouse=True)
def models(daemon):
    with daemon.connect() as client:
        client.load(add(1), "plus-one")
        client.load(counter(), "counter")


def plus_one(client, number, size=1, **options):
    y = client.infer("plus-one", {"x": np.full(size, number, np.float32)}, **options)["y"]
    return y.tolist() == [number + 1] * size


def open_lanes():
    """The shared memory of each lane that this process holds."""
    paths = Path("/proc/self/fd").iterdir()
    return {path.stat().st_ino for path in paths if "inferd-lane" in os.path.realpath(path)}


def python(script, *arguments, **options):
    command = [sys.executable, "-c", textwrap.dedent(script), *map(str, arguments)]
    return subprocess.Popen(
        command, env=environment(), stdout=subprocess.PIPE, text=True, **options
    )


def test_a_local_call_does_not_pass_through_the_daemon(daemon, client):
    assert plus_one(client, 0)
    daemon.process.send_signal(signal.SIGSTOP)
    try:
        assert plus_one(client, 1, size=100_000, timeout=30)
    finally:
        daemon.process.send_signal(signal.SIGCONT)


def test_more_threads_than_lanes_each_get_their_own_answers(either_client):
    before, threads = open_lanes(), POOL_SIZE + 16
    start = threading.Barrier(threads)

    def work(thread):
        start.wait()
        return all(plus_one(either_client, thread * 10 + n, size=1 + n * 500) for n in range(6))

    with ThreadPoolExecutor(threads) as pool:
        assert all(pool.map(work, range(threads)))
    assert len(open_lanes() - before) <= POOL_SIZE
    either_client.close()
    assert open_lanes() <= before


def test_a_timeout_stops_the_run_and_leaves_the_client_working(either_client):
    stopped = either_client.model("counter").errors
    either_client.infer("counter", {"n": 1})
    with pytest.raises(inferd.DeadlineExceeded, match="the timeout passed"):
        either_client.infer("counter", FOREVER, timeout=0.5)
    wait_until(lambda: either_client.model("counter").errors == stopped + 1)
    assert either_client.infer("counter", {"n": 3})["total"] == 3


def test_a_call_that_times_out_never_gives_its_answer_to_the_next(client):
    for number in range(20):
        try:
            assert plus_one(client, -number, timeout=number * 1e-5)
        except inferd.DeadlineExceeded:
            assert plus_one(client, number)


def test_clients_outlast_a_restart_and_give_up_on_a_daemon_that_stays_away(start_daemon):
    daemon = start_daemon()
    daemon.settings["listen"] = [daemon.address, daemon.tcp_address]
    clients = daemon.connect("lane"), daemon.connect("grpc")
    clients[0].load(add(1), "plus-one")
    with inferd.connect(daemon.address, reconnect_timeout=0.2) as impatient:
        assert all(plus_one(client, 1) for client in (*clients, impatient))
        engine = daemon.engine_pid
        daemon.stop(signal.SIGKILL)
        wait_until(lambda: not is_running(engine))
        with pytest.raises(inferd.Unavailable, match=f"no daemon at {daemon.socket}"):
            plus_one(impatient, 2)
        with pytest.raises(inferd.Unavailable):
            clients[1].models(timeout=0.2)
        with ThreadPoolExecutor() as pool:
            waiting = [pool.submit(plus_one, client, 3, timeout=60) for client in clients]
            daemon.start()
            assert all(call.result() for call in waiting)
        assert plus_one(impatient, 4, timeout=60)


def test_with_no_lanes_to_be_had_calls_go_by_grpc(start_daemon):
    client, before = start_daemon(max_lanes=0).connect(), open_lanes()
    client.load(add(1), "plus-one")
    assert all(plus_one(client, number, size=5000) for number in range(3))
    assert open_lanes() <= before


def test_connecting_to_nothing_says_how_to_start_a_daemon(tmp_path):
    with pytest.raises(inferd.Unavailable, match=r"no daemon at .*none; start one with `inferd"):
        inferd.connect(f"unix:{tmp_path}/none")
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        where = f"127.0.0.1:{unused.getsockname()[1]}"
        with pytest.raises(inferd.Unavailable, match=f"`inferd --listen {where}`"):
            inferd.connect(where)


def test_a_closed_client_says_so(either_client):
    assert plus_one(either_client, 0)
    either_client.close()
    for call in (either_client.status, lambda: plus_one(either_client, 0)):
        with pytest.raises(inferd.FailedPrecondition, match="this client is closed"):
            call()


def test_closing_a_client_ends_the_calls_of_other_threads(either_client):
    either_client.infer("counter", {"n": 1})
    with ThreadPoolExecutor() as pool:
        call = pool.submit(either_client.infer, "counter", FOREVER, timeout=10)
        time.sleep(0.2)  # Nothing shows that a run has begun. If it has not, the error is the same.
        either_client.close()
        with pytest.raises(inferd.FailedPrecondition, match="this client is closed"):
            call.result()


def test_calls_by_grpc_start_no_thread_and_outlast_failures(daemon):
    client, before = daemon.connect("grpc"), set(threading.enumerate())
    assert plus_one(client, 1, size=1 << 20)
    assert set(threading.enumerate()) <= before
    with pytest.raises(inferd.DeadlineExceeded):
        client.infer("counter", FOREVER, timeout=0.05)
    with pytest.raises(inferd.NotFound):
        client.infer("absent", {"x": np.ones(1 << 22)})
    assert plus_one(client, 2)


def test_the_address_is_the_given_one_then_the_variable_then_the_users_then_the_systems(
    monkeypatch,
):
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
        user, system = Path(folder, "inferd", "inferd.sock"), Path(folder, "system.sock")
        monkeypatch.setattr(addresses, "SYSTEM_SOCKET", system)
        monkeypatch.setenv("XDG_RUNTIME_DIR", folder)
        monkeypatch.setenv("INFERD_ADDRESS", "127.0.0.1:2")
        system.touch()
        user.parent.mkdir()
        listener.bind(str(user))
        listener.listen()
        assert str(addresses.find("127.0.0.1:1")) == "127.0.0.1:1"
        assert str(addresses.find(None)) == "127.0.0.1:2"
        monkeypatch.setenv("INFERD_ADDRESS", "")
        assert addresses.find(None).path == user
        listener.close()  # Which leaves a stale socket.
        assert addresses.find(None).path == system


@pytest.mark.parametrize(
    ("text", "meaning"),
    [
        ("unix:/a/b.sock", "unix:/a/b.sock"),
        ("unix:///a/b.sock", "unix:/a/b.sock"),
        ("/a/b.sock", "unix:/a/b.sock"),
        ("localhost:7070", "localhost:7070"),
        ("[::1]:7070", "[::1]:7070"),
    ],
)
def test_addresses_are_read_as_people_write_them(text, meaning):
    assert str(addresses.parse(text)) == meaning


@pytest.mark.parametrize(
    "text",
    ["localhost", ":1", "h:65536", "http://h:1", "unix:", "::1", "[]:1", "/a\0", 7070, "/a" * 60],
    ids=lambda text: ascii(text)[:20],
)
def test_what_is_no_address_is_refused(text):
    with pytest.raises(inferd.InvalidArgument):
        addresses.parse(text)


def test_a_private_daemon_serves_its_block_and_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with inferd.embedded(max_request_size="1MB", cache_dir=None) as client:
        client.load(add(1), "plus-one")
        assert plus_one(client, 1)
        with pytest.raises(inferd.ResourceExhausted):
            plus_one(client, 1, size=10**6)
        status = client.status()
    assert not is_running(status.pid)
    assert not is_running(status.engines[0].pid)
    assert not addresses.parse(client.address).path.parent.exists()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("settings", "says"),
    [({"memory_budget": "lots"}, "'lots' is not a size"), ({"colour": "red"}, "--colour")],
)
def test_a_private_daemon_that_cannot_start_says_why(settings, says):
    with pytest.raises(inferd.Unavailable, match=says), inferd.embedded(**settings):
        pass


def test_a_private_daemon_stops_when_its_parent_is_killed():
    script = """
        import sys, tempfile, inferd

        tempfile.tempdir = sys.argv[1]
        with inferd.embedded() as client:
            status = client.status()
            print(status.pid, status.engines[0].pid, flush=True)
            sys.stdin.read()
    """
    with (
        tempfile.TemporaryDirectory() as folder,
        python(script, folder, stdin=subprocess.PIPE) as parent,
    ):
        daemon, engine = map(int, parent.stdout.readline().split())
        parent.kill()
        wait_until(lambda: not is_running(daemon) and not is_running(engine))
        assert not list(Path(folder).iterdir())


def test_every_export_is_the_object_of_its_name():
    exports = {name: getattr(inferd, name) for name in inferd.__all__ if name != "__version__"}
    assert {"Batching", "Comparison", "Intermediates"} <= exports.keys() <= set(dir(inferd))
    assert [each.__name__.removeprefix("inferd.") for each in exports.values()] == list(exports)


def test_importing_and_calling_import_nothing_heavy(daemon):
    script = """
        import sys, inferd

        with inferd.connect(sys.argv[1]) as client:
            client.infer("plus-one", {"x": [1]})
        print(*sys.modules)
    """
    with python(script, daemon.address) as process:
        modules = set(process.communicate()[0].split())
    assert "inferd" in modules
    assert not modules & {"onnxruntime", "onnx", "ml_dtypes", "inferd_daemon", "rich", "typer"}


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_the_client_installs_and_works_alone(daemon, tmp_path):
    def run(*command):
        return subprocess.check_output(command, cwd=tmp_path, env=environment(), text=True)

    run(sys.executable, "-m", "venv", "alone")
    run("alone/bin/pip", "install", "--quiet", Path(__file__).parents[2] / "client")
    (tmp_path / "alone.onnx").write_bytes(add(2))
    run("alone/bin/infer-ctl", "model", "load", "alone.onnx", "--address", daemon.address)
    script = """
        import importlib.resources, importlib.util, sys, inferd

        assert not importlib.util.find_spec("onnxruntime")
        assert (importlib.resources.files("inferd") / "py.typed").is_file()
        print(inferd.connect(sys.argv[1]).infer("alone", {"x": [1]})["y"])
        try:
            inferd.embedded().__enter__()
        except inferd.FailedPrecondition as error:
            print(error)
    """
    answer, advice = run(
        "alone/bin/python", "-c", textwrap.dedent(script), daemon.address
    ).splitlines()
    assert answer == "[3.]"
    assert "only its client is installed" in advice


def test_a_server_that_lacks_a_call_is_said_to_need_an_upgrade():
    server = grpc.server(ThreadPoolExecutor(1))
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    with pytest.raises(inferd.FailedPrecondition, match="if it is an older inferd, upgrade it"):
        inferd.connect(f"127.0.0.1:{port}")
    server.stop(0).wait()
