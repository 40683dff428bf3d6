"""A disk that is full, and folders and sockets that vanish under the daemon."""

import os
import shutil
import signal
import sqlite3
import subprocess
import urllib.request
from contextlib import closing
from pathlib import Path

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import inferd
import small_models
from disks import kept_full
from harness import Daemon, environment, wait_until
from inferd_daemon.serving.guard import BALANCER_HEADER
from inferd_daemon.storage.database import Schema
from inferd_daemon.systemd import Notifier

ONE = {"x": [1]}
INLINE = {"x": np.zeros(200_000, np.float32)}
"""Large, but still kept in the database."""


def is_serving(address, *, balanced=False):
    with grpc.insecure_channel(address) as channel:
        check = health_pb2_grpc.HealthStub(channel).Check
        metadata = [(BALANCER_HEADER, "1")] if balanced else []
        answer = check(health_pb2.HealthCheckRequest(), 30, metadata)
    return answer.status == health_pb2.HealthCheckResponse.SERVING


def warnings_of(daemon):
    return {disk.name: disk.warning for disk in daemon.status().disks if disk.warning}


def systemd_line(status):
    return Notifier()._status_text(status)


@pytest.mark.parametrize(("how", "inodes"), [(signal.SIGTERM, True), (signal.SIGKILL, False)])
def test_on_a_disk_that_stays_full_it_starts_serves_and_deletes(
    small_disk, start_daemon, how, inodes
):
    disk = small_disk("32m,nr_inodes=200")
    folders = {"state_dir": disk / "state", "cache_dir": disk / "cache"}
    daemon = start_daemon(**folders, env={"TMPDIR": disk}, metrics="127.0.0.1:0")
    client, profiler = daemon.connect(), daemon.status().engines[0].profiler
    client.load(small_models.add(1), "uncached")
    client.prune_cache(0)
    client.load(small_models.add(2), "kept")
    client.load(small_models.add(2), "removed")
    client.start_trace()
    capture = client.stop_trace()
    jobs = [client.submit("kept", INLINE).wait(30) for _ in range(6)]

    with kept_full(disk, inodes=inodes):
        daemon.restart(how)
        assert [client.infer(name, ONE)["y"] for name in ("uncached", "kept")] == [2, 3]
        assert jobs[0].result()["y"][0] == 2
        with pytest.raises(inferd.ResourceExhausted, match="state_dir is full"):
            client.submit("kept", ONE)
        with pytest.raises(inferd.ResourceExhausted, match="disk"):
            client.load(small_models.matmul(512), "new")

        status = daemon.status()
        assert (status.ready, status.engines[0].profiler) == (True, profiler)
        assert is_serving(daemon.tcp_address, balanced=True)
        assert warnings_of(daemon).keys() == {"state", "cache"}
        assert ("no inodes" in warnings_of(daemon)["state"]) == inodes
        assert "submits are refused" in daemon.ctl("status").stdout
        assert "submits are refused" in daemon.ctl("top", "--interval=50ms").stdout
        assert "the disk of state_dir is full" in systemd_line(status)
        both = f"{daemon.address},{daemon.tcp_address}"
        assert "ready, disk full" in daemon.ctl("status", "--address", both).stdout
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://{status.metrics_address}/metrics", timeout=30) as answer:
            assert b'inferd_disk_full{disk="state"} 1' in answer.read()

        daemon.ctl("model", "remove", "removed")
        daemon.ctl("trace", "remove", capture.id)
        for job in jobs[1:]:
            client.remove_jobs(job.id)
        assert (disk / "state/jobs.db").stat().st_size < 2 * INLINE["x"].nbytes
        daemon.restart(how)
        assert [model.name for model in client.models()] == ["kept", "uncached"]
        assert (client.traces(), [job.id for job in client.jobs()]) == ([], [jobs[0].id])
        assert client.prune_cache(0)
        client.remove("uncached")

    wait_until(lambda: not warnings_of(daemon))
    assert client.submit("kept", ONE).result(30)["y"] == 3


def test_a_trace_that_does_not_fit_says_so_and_is_written_once_there_is_room(
    small_disk, start_daemon, shared_cache
):
    disk = small_disk("32m")
    client = start_daemon(state_dir=disk / "state", cache_dir=shared_cache).connect()
    client.load(small_models.add(1), "m")
    capture = client.start_trace()
    client.infer("m", ONE)
    client.pull_trace(capture.id)
    with kept_full(disk):
        assert client.stop_trace().state == "failed"
        with pytest.raises(inferd.ResourceExhausted, match="disk is full"):
            client.pull_trace(capture.id)
    assert client.pull_trace(capture.id).header.runs == 1


def test_a_database_takes_any_number_of_deletes_on_a_disk_that_stays_full(small_disk):
    disk = small_disk("8m")
    schema = Schema("any.db", ["CREATE TABLE items (number INTEGER PRIMARY KEY, data BLOB);"])

    def add(db):
        return db.execute("INSERT INTO items (data) VALUES (zeroblob(3000))").lastrowid

    with closing(schema.open(disk)) as database:
        numbers = [database.transact(add) for _ in range(500)]
        with kept_full(disk):
            with pytest.raises(inferd.ResourceExhausted, match="is full"):
                database.transact(add)
            for number in numbers[1:]:
                database.transact(
                    lambda db, n=number: db.execute("DELETE FROM items WHERE number = ?", [n])
                )
    with closing(sqlite3.connect(disk / "any.db")) as database:
        assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        assert database.execute("SELECT number FROM items").fetchall() == [(1,)]


def test_the_reserve_brings_nothing_back_into_a_database_that_was_restored(tmp_path):
    schema, path = Schema("any.db", ["CREATE TABLE items (number);"]), tmp_path / "any.db"
    schema.open(tmp_path).close()
    backup = path.read_bytes()
    with closing(schema.open(tmp_path)) as database:
        database.transact(lambda db: db.execute("INSERT INTO items VALUES (1)"))
    path.write_bytes(backup)
    with closing(schema.open(tmp_path)) as database:
        assert database.execute("SELECT * FROM items").fetchall() == []


def test_a_migration_and_a_preload_wait_for_room(small_disk, start_daemon, shared_cache):
    state = (disk := small_disk("32m")) / "state"
    shutil.copytree(Path(__file__).parents[1] / "states/1", state)
    (disk / "new.onnx").write_bytes(small_models.matmul(64))
    config = f'[models.new]\nsource = "{disk}/new.onnx"'

    with kept_full(disk):
        daemon = start_daemon(config=config, state_dir=state, cache_dir=shared_cache)
        client = daemon.connect()
        assert client.infer("m", ONE)["y"] == 3
        assert "disk" in daemon.status().failed_models["new"]

    wait_until(lambda: not daemon.status().failed_models and len(client.models()) == 2)
    assert daemon.stop() == 0
    with closing(sqlite3.connect(state / "inferd.db")) as database:
        assert database.execute("PRAGMA user_version").fetchone() == (3,)
        assert database.execute("SELECT key FROM models").fetchall() == [("m",), ("new",)]


def test_a_first_start_on_a_full_disk_says_so_and_spoils_nothing(small_disk):
    disk = small_disk("8m")
    with closing(Daemon(state_dir=disk / "state")) as daemon:
        with kept_full(disk):
            done = subprocess.run(
                daemon.command(), env=environment(), capture_output=True, text=True, timeout=60
            )
        assert done.returncode == 1
        assert "its disk is full; free some space" in done.stderr
        assert daemon.start().status().ready


def test_without_a_part_of_its_state_it_is_not_ready_and_stores_nothing(start_daemon, shared_cache):
    daemon = start_daemon(cache_dir=shared_cache)
    client, state, aside = daemon.connect(), daemon.state_dir, daemon.folder / "aside"
    client.load(source := small_models.add(1), "m")

    def check_refusals(reason):
        with pytest.raises(inferd.FailedPrecondition, match=reason):
            client.submit("m", ONE)
        with pytest.raises(inferd.FailedPrecondition, match=reason):
            client.load(source, "other")
        wait_until(lambda: reason in "".join(daemon.status().problems))
        assert not daemon.status().ready
        assert client.infer("m", ONE)["y"] == 2

    for part in ("inferd.db", "jobs.db-wal", "blobs"):
        (state / part).rename(aside)
        check_refusals(f"{part} was deleted")
        aside.rename(state / part)
    wait_until(lambda: is_serving(daemon.tcp_address))
    assert client.submit("m", ONE).result(30)["y"] == 2

    shutil.rmtree(state)
    check_refusals(f"{state} was deleted")
    assert not is_serving(daemon.tcp_address)
    with pytest.raises(grpc.RpcError, match="was deleted"):
        is_serving(daemon.tcp_address, balanced=True)
    assert "restart the daemon" in daemon.ctl("status").stdout
    assert systemd_line(daemon.status()).startswith(f"Not ready: {state} was deleted")
    os.kill(pid := daemon.engine_pid, signal.SIGKILL)
    wait_until(lambda: daemon.engine_pid != pid)
    assert client.infer("m", ONE)["y"] == 2

    state.mkdir()
    check_refusals(f"{state} was replaced")
    assert daemon.stop() == 0
    assert not list(state.iterdir())


def test_a_lost_cache_or_scratch_folder_heals_and_a_lost_socket_is_reported(start_daemon):
    daemon = start_daemon(cache_size="1kB")
    client, address = daemon.connect("grpc"), daemon.tcp_address
    assert client.load(small_models.matmul(64), "from-source").uncompiled_reason
    client.unload("from-source")

    for folder in (daemon.cache_dir, daemon.state_dir / "traces", daemon.state_dir / "scratch"):
        shutil.rmtree(folder)
    wait_until(lambda: all((daemon.state_dir / name).exists() for name in ("scratch", "traces")))
    client.start_trace()
    client.infer("from-source", {"x": np.ones((1, 64), np.float32)})
    assert client.pull_trace(client.stop_trace().id).report().operators
    assert daemon.cache_dir.exists()
    assert client.status().ready

    daemon.socket.unlink()
    wait_until(lambda: not is_serving(address))
    assert f"{daemon.socket} was deleted" in client.status().problems[0]
    assert daemon.logs("not ready")
