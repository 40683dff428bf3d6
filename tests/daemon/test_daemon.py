"""A daemon's life: where it listens, what it says, and how it starts and stops."""

import json
import os
import pty
import shutil
import signal
import socket
import sqlite3
import stat
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

import inferd
import inferd_daemon
import small_models
from harness import Daemon, environment, infer_ctl, is_running, wait_until
from inferd.transport import http2
from inferd.transport.addresses import UnixAddress
from inferd.v1 import models_pb2, models_pb2_grpc
from inferd_daemon.serving import sockets
from inferd_daemon.storage.database import Schema
from inferd_daemon.storage.held import HeldPaths
from processes import children, cpu_seconds, paused

SERVING = health_pb2.HealthCheckResponse.SERVING
NOT_SERVING = health_pb2.HealthCheckResponse.NOT_SERVING


@pytest.fixture
def unstarted():
    with closing(Daemon()) as daemon:
        yield daemon


def refusal(daemon, status=1, **settings):
    """What a daemon says as it declines to start."""
    daemon.settings |= settings
    done = subprocess.run(
        daemon.command(), env=environment(), capture_output=True, text=True, timeout=60
    )
    assert done.returncode == status, done.stderr
    assert "Traceback" not in done.stderr
    return done.stderr.splitlines()[-1]


def sockets_in(folder):
    return sorted(path for path in folder.rglob("*") if path.is_socket())


def test_only_owner_and_group_may_open_the_sockets(daemon):
    modes = [stat.S_IMODE(path.stat().st_mode) for path in sockets_in(daemon.folder)]
    assert modes == [0o660, 0o660]


def test_the_state_folder_is_private(daemon):
    assert stat.S_IMODE(daemon.state_dir.stat().st_mode) == 0o700


def test_the_same_daemon_answers_on_loopback_tcp(daemon):
    assert daemon.tcp_address.startswith("127.0.0.1:")
    assert daemon.connect("grpc").status().pid == daemon.process.pid


def test_a_port_in_use_is_refused_and_nothing_is_left_behind(unstarted):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        said = refusal(unstarted, listen=[unstarted.address, address])
    assert said.startswith(f"inferd: cannot listen on {address}")
    assert sockets_in(unstarted.folder) == []


def test_health_is_serving_for_the_daemon_and_each_service(daemon):
    with grpc.insecure_channel(daemon.address) as channel:
        check = health_pb2_grpc.HealthStub(channel).Check
        for service in ("", "inferd.v1.InferenceService"):
            assert check(health_pb2.HealthCheckRequest(service=service)).status == SERVING


def test_health_follows_the_engine_and_a_watcher_does_not_hold_up_a_stop(start_daemon):
    daemon = start_daemon(drain_timeout="1h")
    with grpc.insecure_channel(daemon.address) as channel:
        watch = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest(), 60)
        assert next(watch).status == SERVING
        os.kill(daemon.engine_pid, signal.SIGKILL)
        assert [next(watch).status, next(watch).status] == [NOT_SERVING, SERVING]
        assert daemon.stop() == 0
        assert next(watch).status == NOT_SERVING


def test_reflection_describes_every_service(daemon):
    with grpc.insecure_channel(daemon.address) as channel:
        database = ProtoReflectionDescriptorDatabase(channel)
        services = set(database.get_services())
        assert {"inferd.v1.InferenceService", "grpc.health.v1.Health"} <= services
        for service in services:
            file = database.FindFileContainingSymbol(service)
            assert service in [f"{file.package}.{each.name}" for each in file.service]


def test_a_log_line_carries_the_request_id_that_the_caller_gave(daemon):
    with grpc.insecure_channel(daemon.address) as channel, pytest.raises(grpc.RpcError):
        models_pb2_grpc.ModelServiceStub(channel).GetModel(
            models_pb2.GetModelRequest(name="absent"), metadata=[("x-request-id", "order-17")]
        )
    (line,) = [each for each in daemon.logs() if each.get("request_id") == "order-17"]
    assert (line["event"], line["method"], line["level"]) == ("call failed", "GetModel", "info")


def test_each_call_gets_a_request_id_of_its_own(daemon, client, name):
    for amount in (1, 2):
        client.load(small_models.add(amount), name)
    ids = {line["request_id"] for line in daemon.logs("model loaded") if line["model"] == name}
    assert len(ids) == 2


def test_logs_are_for_people_on_a_terminal(unstarted):
    screen, terminal = pty.openpty()
    with subprocess.Popen(unstarted.command(), env=environment(), stderr=terminal) as process:
        os.close(terminal)
        shown = b""
        try:
            while b"addresses" not in shown:
                shown += os.read(screen, 4096)
        finally:
            process.send_signal(signal.SIGINT)
            os.close(screen)  # A terminal that has gone must not spoil the stop.
    assert process.returncode == 0
    assert b"engine started" in shown
    assert b'"event"' not in shown


@pytest.mark.parametrize("path", ["lane", "grpc"])
def test_sigterm_finishes_running_work_and_leaves_nothing(start_daemon, path):
    daemon = start_daemon()
    client, engine, steps = daemon.connect(path), daemon.engine_pid, 300_000
    client.load(small_models.counter(), "counter")
    client.infer("counter", {"n": np.array(1)})
    idle = cpu_seconds(engine)
    with ThreadPoolExecutor() as pool:
        call = pool.submit(client.infer, "counter", {"n": np.array(steps)})
        wait_until(lambda: cpu_seconds(engine) > idle + 0.03)
        with paused(engine):
            offspring = children(daemon.process.pid)
            daemon.process.terminate()
            wait_until(lambda: daemon.logs("stopping"))
            daemon.process.terminate()  # A second one changes nothing.
            assert not call.done()
        assert call.result()["total"] == steps
    assert daemon.process.wait(60) == 0
    assert sockets_in(daemon.folder) == []
    assert not any(map(is_running, offspring))
    lines = [json.loads(line) for line in (daemon.folder / "log").read_text().splitlines()]
    assert {line["level"] for line in lines} == {"info"}
    assert lines[-1]["event"] == "stopped"


@pytest.mark.slow
@pytest.mark.parametrize("drain_timeout", ["100ms", "1h"], ids=["timeout", "Ctrl-C"])
def test_a_stop_can_give_up_on_work_that_never_ends(start_daemon, drain_timeout):
    daemon = start_daemon(drain_timeout=drain_timeout)
    engine = daemon.engine_pid
    with (
        inferd.connect(daemon.address, reconnect_timeout=0) as local,
        inferd.connect(daemon.tcp_address, reconnect_timeout=0) as remote,
        ThreadPoolExecutor() as pool,
    ):
        local.load(small_models.counter(), "counter")
        idle = cpu_seconds(engine)
        endless = {"n": np.array(2**60)}
        calls = [pool.submit(each.infer, "counter", endless) for each in (local, remote)]
        wait_until(lambda: cpu_seconds(engine) > idle + 0.2)
        daemon.process.terminate()
        wait_until(lambda: daemon.logs("stopping"))
        try:
            if drain_timeout == "1h":
                daemon.process.send_signal(signal.SIGINT)
            assert daemon.process.wait(20) == 0
        finally:
            daemon.process.kill()
        assert all(isinstance(call.exception(), inferd.Error) for call in calls)
    assert not is_running(engine)


def test_a_second_daemon_on_the_same_state_folder_is_refused(daemon, unstarted):
    work_in_progress = daemon.state_dir / "scratch" / "work-in-progress"
    work_in_progress.touch()
    said = refusal(unstarted, state_dir=daemon.state_dir)
    assert f"another daemon (pid {daemon.process.pid}) is using {daemon.state_dir}" in said
    work_in_progress.unlink()
    assert daemon.status().ready


def test_a_second_daemon_on_the_same_socket_is_refused(daemon, unstarted):
    before = [path.stat().st_ino for path in sockets_in(daemon.folder)]
    assert f"listening on {daemon.socket} already" in refusal(unstarted, listen=daemon.address)
    assert [path.stat().st_ino for path in sockets_in(daemon.folder)] == before
    assert daemon.status().pid == daemon.process.pid


def test_a_stale_socket_is_replaced(unstarted):
    with socket.socket(socket.AF_UNIX) as stale:
        stale.bind(str(unstarted.socket))
    assert unstarted.start().status().ready


def test_a_start_waits_for_the_last_daemons_engine_to_finish_dying(unstarted):
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as dying:
        dying.bind(f"{unstarted.socket}.cpu")
        dying.listen()
        threading.Timer(0.2, dying.close).start()
        with sockets.lane_listener([UnixAddress(unstarted.socket)], HeldPaths(), "cpu") as listener:
            assert listener.getsockname() == f"{unstarted.socket}.cpu"


def test_a_regular_file_is_not_replaced_by_the_socket(unstarted):
    unstarted.socket.write_text("precious")
    assert f"{unstarted.socket} exists and is not a socket" in refusal(unstarted)
    assert unstarted.socket.read_text() == "precious"


def test_with_no_flags_it_uses_the_xdg_folders_and_clients_find_it(unstarted):
    home = unstarted.folder
    xdg = {f"XDG_{kind}": home / kind for kind in ("RUNTIME_DIR", "STATE_HOME", "CACHE_HOME")}
    (home / "relu.onnx").write_bytes(small_models.relu())
    unstarted.env, unstarted.settings = xdg, {}
    unstarted.start()
    assert (home / "RUNTIME_DIR/inferd/inferd.sock").is_socket()
    infer_ctl("model", "load", home / "relu.onnx", env=xdg)
    assert (home / "STATE_HOME/inferd/inferd.db").is_file()
    assert any((home / "CACHE_HOME/inferd").rglob("*.onnx"))


def test_a_database_from_a_newer_inferd_is_refused_untouched(unstarted):
    unstarted.state_dir.mkdir()
    path = unstarted.state_dir / "inferd.db"
    with closing(sqlite3.connect(path)) as database:
        database.execute("PRAGMA user_version = 999")
    before = path.read_bytes()
    assert "has format 999" in (said := refusal(unstarted))
    assert "upgrade inferd" in said
    assert path.read_bytes() == before


def test_a_state_folder_that_cannot_be_made_is_explained(unstarted):
    unstarted.state_dir.write_text("a file")
    said = refusal(unstarted)
    assert f"cannot use {unstarted.state_dir}" in said
    assert "--state-dir" in said


def test_a_wrong_flag_is_a_usage_error(unstarted):
    assert "--memory-budget: 'lots' is not a size" in refusal(unstarted, 2, memory_budget="lots")


def test_a_call_to_a_daemon_that_falls_silent_ends_with_no_timeout_of_its_own(
    start_daemon, monkeypatch
):
    monkeypatch.setattr(http2, "QUIET_SECONDS", 0.2)
    monkeypatch.setattr(http2, "PING_SECONDS", 0.2)
    daemon = start_daemon()
    client = inferd.connect(daemon.tcp_address, reconnect_timeout=0)
    with client, paused(daemon.process.pid), pytest.raises(inferd.Unavailable):
        client.models()


def test_an_sqlite_that_is_too_old_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr("sqlite3.sqlite_version_info", (3, 34, 1))
    with pytest.raises(inferd.FailedPrecondition, match=r"needs SQLite 3\.35"):
        Schema("any.db", []).open(tmp_path)


def test_an_upgrade_under_a_running_daemon_is_named_once_it_needs_a_new_child(
    start_daemon, tmp_path
):
    package = shutil.copytree(Path(inferd_daemon.__file__).parent, tmp_path / "inferd_daemon")
    daemon = start_daemon(env={"PYTHONPATH": tmp_path})
    daemon.connect().load(small_models.add(1), "m")
    with (package / "ipc/commands.py").open("a") as file:
        file.write("# A newer release.\n")
    os.kill(daemon.engine_pid, signal.SIGKILL)
    wait_until(lambda: "was upgraded" in daemon.ctl("status").stdout)
    with pytest.raises(inferd.Unavailable, match="restart the daemon"):
        inferd.connect(daemon.address, reconnect_timeout=0).infer("m", {"x": [1]})
    assert daemon.restart().connect().infer("m", {"x": [1]})["y"] == 2


def test_serving_local_calls_loads_no_large_library_into_the_daemon(start_daemon):
    daemon = start_daemon(history_step="100ms")
    with daemon.connect() as client:
        client.load(small_models.relu(), name="relu")
        client.infer("relu", {"x": np.ones((1, 4), np.float32)})
        wait_until(lambda: client.history().periods)
    mapped = Path(f"/proc/{daemon.status().pid}/maps").read_text()
    assert "/grpc/" in mapped
    assert not [name for name in ("numpy", "onnxruntime", "tokenizers") if f"/{name}/" in mapped]
