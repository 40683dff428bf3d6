"""Whatever a client creates for itself ends with that client."""

import asyncio
import os
import signal
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

import inferd
from harness import Daemon, environment, is_running, wait_until
from processes import children
from small_models import FATAL, add, divide

PRELUDE = """
import os, sys, inferd
def stay(*_):
    print("there", flush=True)
    sys.stdin.read()
"""


@pytest.fixture(scope="module")
def daemon():
    """Its few descriptors allow few leases. Each test leaves it empty."""
    with closing(Daemon(descriptors=256, max_crashes=2)) as own:
        yield own.start()


@pytest.fixture(autouse=True)
def nothing_stays(daemon):
    yield
    wait_until(lambda: not leftovers(daemon))


def leftovers(daemon):
    with daemon.connect() as client:
        usage = client.usage()
        return [
            *client.models(),
            *client.cache_entries(),
            *usage.versions,
            *(each for each in usage.events if each.subject and each.kind != "rpc_error"),
            *filter(None, [client.status().capture]),
            *daemon.state_dir.glob("blobs/*"),
            *daemon.state_dir.glob("leases/*"),
            *daemon.state_dir.glob("scratch/tmp*"),
        ]


@contextmanager
def program(code, **variables):
    """Yields a process once it has called `stay`. Its children stay until the block ends."""
    command, pipes = [sys.executable, "-c", PRELUDE + code], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipes, stdout=pipes, env=environment(**variables)) as run:
        assert run.stdout.readline() == b"there\n"
        yield run


@pytest.mark.parametrize("address", ["address", "tcp_address"])
def test_a_killed_program_leaves_no_model_or_capture_though_its_child_lives(
    daemon, client, address
):
    code = f"""
def fork_and_stay(progress):
    if progress.stage == "timing":
        stay() if os.fork() else (sys.stdin.read(), os._exit(0))
with inferd.connect() as client, client.trace():
    client.compare({add(1)}, {add(1)}, progress=fork_and_stay)
"""
    with program(code, INFERD_ADDRESS=getattr(daemon, address)) as process:
        assert [model.temporary for model in client.models()] == [True, True]
        capture = client.status().capture
        process.kill()
        wait_until(lambda: not leftovers(daemon))
    assert client.stop_trace(capture.id).runs == 2


@pytest.mark.parametrize("stage", ["sending", "loading"])
def test_a_load_that_is_given_up_leaves_nothing(daemon, client, stage):
    def interrupt(progress):
        if progress.stage == stage:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        client.load(add(1), "m", temporary=True, progress=interrupt)
    wait_until(lambda: not leftovers(daemon))


def test_a_model_stays_until_its_last_holder_closes(daemon, client):
    async def hold():
        async with inferd.aio.connect(daemon.address) as last:
            with daemon.connect() as first:
                first.load(add(1), "m", temporary=True)
                await last.load(add(1), "m", temporary=True)
                with pytest.raises(inferd.FailedPrecondition, match="other files or options"):
                    await last.load(add(2), "m", temporary=True)
            wait_until(lambda: len(list(daemon.state_dir.glob("leases/*"))) == 1)
            assert (await last.infer("m", {"x": [1]}))["y"] == 2

    asyncio.run(hold())
    wait_until(lambda: not client.models())


def test_a_lease_neither_replaces_nor_removes_a_stored_model(daemon, client):
    with daemon.connect() as holder:
        holder.load(add(1), "m", temporary=True)
        with pytest.raises(inferd.FailedPrecondition, match="another client's temporary model"):
            client.load(add(1), "m", if_absent=True, options={"threads": 1})
        assert not client.load(add(1), "m", if_absent=True).temporary
        with pytest.raises(inferd.FailedPrecondition, match="is stored"):
            holder.load(add(1), "m", temporary=True)
        assert not holder.load(add(2), "m", temporary=True, if_absent=True).temporary
    wait_until(lambda: not list(daemon.state_dir.glob("leases/*")))
    assert client.infer("m", {"x": [1]})["y"] == 2
    client.remove("m")


def test_a_removed_model_does_not_pass_on_its_holders(daemon, client):
    client.load(add(1), "m", temporary=True)
    with daemon.connect() as last:
        last.remove("m")
        last.load(add(1), "m", temporary=True)
    wait_until(lambda: not client.models())


def test_a_program_that_keeps_crashing_the_engine_with_a_temporary_model_is_refused(daemon, client):
    for name in "first", "second":
        with daemon.connect() as own:
            own.load(divide(), name, temporary=True)
            with pytest.raises(inferd.EngineCrashed):
                own.infer(name, FATAL)
        wait_until(lambda: not client.models())
    with pytest.raises(inferd.LoadFailed, match="killed the engine 2 times"):
        client.load(divide(), "third", temporary=True)


def test_only_a_temporary_capture_ends_with_its_client(daemon, client):
    async def start(**options):
        async with inferd.aio.connect(daemon.address) as own:
            return await own.start_trace(**options)

    asyncio.run(start(temporary=True))
    wait_until(lambda: not client.status().capture)
    with daemon.connect() as earlier:
        client.stop_trace(earlier.start_trace(temporary=True).id)
        lasting = asyncio.run(start())
    assert client.status().capture.id == lasting.id == client.stop_trace().id


def test_leases_are_limited_and_leave_room_for_calls(client):
    client.load(add(1), "m", temporary=True)
    for _ in range(64):  # Each takes the place of the last.
        client.load(add(1), "m", temporary=True)
    with pytest.raises(inferd.ResourceExhausted, match="open files"):
        [client.load(add(1), f"m{number}", temporary=True) for number in range(64)]
    assert client.infer("m", {"x": [1]})["y"] == 2
    client.close()


def test_the_kernel_probes_an_idle_holder_over_tcp(daemon):
    with daemon.connect("grpc") as holder:
        holder.load(add(1), "m", temporary=True)
        port = f":{int(daemon.tcp_address.rpartition(':')[2]):04X}"

        def timers():
            tables = "".join(path.read_text() for path in Path("/proc/net").glob("tcp*"))
            rows = map(str.split, tables.splitlines())
            return {row[5][:2] for row in rows if row[1].endswith(port) and row[3] == "01"}

        wait_until(lambda: timers() == {"02"})  # The keep-alive timer, on each open connection.


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM])
def test_a_temporary_model_does_not_outlive_its_daemon(daemon, client, how):
    client.load(add(1), "m", temporary=True)
    client.update("m", pin=True)
    daemon.settings["drain_timeout"] = "1h"  # A stop that waited for the lease would not end.
    daemon.stop(how)
    with closing(sqlite3.connect(daemon.state_dir / "inferd.db")) as database:
        assert not database.execute("SELECT * FROM models").fetchall()
    assert bool(list(daemon.state_dir.glob("blobs/*"))) == (how == signal.SIGKILL)
    assert not leftovers(daemon.start())


def test_a_private_daemon_ends_with_its_program_and_deletes_abandoned_folders():
    code = """
with inferd.embedded():
    stay() if os.fork() else (sys.stdin.read(), os._exit(0))
"""
    with tempfile.TemporaryDirectory() as folder:
        with program(code, TMPDIR=folder) as process:
            (first,) = children(process.pid, "inferd_daemon")
            os.killpg(first, signal.SIGKILL)
            process.kill()
        (abandoned,) = Path(folder).iterdir()
        wait_until(lambda: not is_running(first))
        with program(code, TMPDIR=folder) as process:
            assert not abandoned.exists()
            (second,) = children(process.pid, "inferd_daemon")
            process.kill()
            wait_until(lambda: not is_running(second))
            assert not list(Path(folder).iterdir())
