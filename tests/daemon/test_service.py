"""What a service manager needs: notices, a reload, priorities in the log, and a check."""

import os
import signal
import socket
import subprocess
import threading
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

import pytest

import inferd
import small_models
from harness import BIN, Daemon, environment, wait_until
from inferd_daemon.config import checking, loading
from traffic import traffic


class Manager:
    """The socket that systemd would listen on."""

    def __init__(self, path):
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._socket.bind(str(path))
        self.env = {"NOTIFY_SOCKET": path, "WATCHDOG_USEC": 400_000}
        self.heard = []
        threading.Thread(target=self._listen, daemon=True).start()

    def said(self, key):
        return [fields for fields in self.heard if key in fields]

    def _listen(self):
        with suppress(OSError):
            while lines := self._socket.recv(4096).decode().splitlines():
                self.heard.append(dict(line.split("=", 1) for line in lines))

    def close(self):
        self._socket.shutdown(socket.SHUT_RD)
        self._socket.close()


@pytest.fixture
def manager(tmp_path_factory):
    with closing(Manager(tmp_path_factory.mktemp("n") / "notify")) as own:
        yield own


def reload(daemon, text):
    """Returns the line that the daemon logs at its end."""

    def endings():
        lines = daemon.logs()
        return [e for e in lines if e["event"] in ("reloaded", "the new settings are refused")]

    before = len(endings())
    daemon.settings["config"].write_text(text)
    daemon.process.send_signal(signal.SIGHUP)
    return wait_until(lambda: endings()[before:])[0]


def test_systemd_hears_of_readiness_life_reloads_and_the_stop(
    start_daemon, shared_cache, manager, tmp_path
):
    (tmp_path / "m.onnx").write_bytes(small_models.relu())
    config = f'[models.m]\nsource = "{tmp_path}/m.onnx"'
    daemon = start_daemon(config=config, env=manager.env, cache_dir=shared_cache)
    (ready,) = wait_until(lambda: manager.said("READY"))
    assert ready["STATUS"].startswith("Serving; models: 1 (1 warm)")
    assert manager.heard[0]["STATUS"].startswith("Loading models")
    beats = len(manager.said("WATCHDOG"))
    wait_until(lambda: len(manager.said("WATCHDOG")) > beats + 1)
    assert b"NOTIFY_SOCKET" not in Path(f"/proc/{daemon.engine_pid}/environ").read_bytes()

    reload(daemon, "max_queu = 1")
    assert "MONOTONIC_USEC" in wait_until(lambda: manager.said("RELOADING"))[0]
    assert "reload refused" in wait_until(lambda: manager.said("READY")[1:])[0]["STATUS"]
    reload(daemon, '[models.gone]\nsource = "absent.onnx"')
    assert wait_until(lambda: manager.said("READY")[2:])[0]["STATUS"].endswith("not loaded: gone")
    assert daemon.stop() == 0
    assert wait_until(lambda: manager.said("STOPPING"))


def test_a_reload_under_traffic_changes_models_limits_and_tokens(start_daemon, tmp_path):
    for amount in (1, 2):
        (tmp_path / f"{amount}.onnx").write_bytes(small_models.add(amount))
    (token := tmp_path / "token").write_text(old := "first-token-of-16-characters")

    def config(model, more=""):
        return f'token_file = "{token}"\n{more}\n[models.m]\nsource = "{tmp_path}/{model}.onnx"'

    client = (daemon := start_daemon(config=config(1))).connect()
    remote = inferd.connect(daemon.tcp_address, token=old)
    calls = [partial(each.infer, "m", {"x": [0]}) for each in (client, remote)]
    with traffic(*calls) as answers:
        more = 'memory_budget = "1GB"\nmax_lanes = 9\nprofiler = "session"'
        assert reload(daemon, config(2, more))["changed"] == [
            "memory_budget",
            "max_lanes",
            "models",
        ]
        wait_until(lambda: all(each[-1]["y"] == 2 for each in answers))
        assert daemon.logs("some settings take a restart")[0]["settings"] == ["profiler"]
        assert "line 2: keep_alive" in reload(daemon, config(1, "keep_alive = []"))["reason"]
    assert client.status().engines[0].memory_budget == 10**9

    client.rollback("m")
    token.write_text(new := "second-token-of-16-characters")
    reload(daemon, config(2, 'memory_budget = "1kB"'))
    with pytest.raises(inferd.Unauthenticated):  # Though its stream is open.
        calls[1]()
    with inferd.connect(daemon.tcp_address, token=new) as renewed:
        assert (renewed.model("m").version, renewed.model("m").state) == (1, "cold")
    remote.close()


def test_lines_have_priorities_only_on_the_way_to_the_journal(start_daemon):
    with closing(Daemon()) as daemon:
        (log := daemon.folder / "log").touch()
        daemon.env = {"JOURNAL_STREAM": f"{log.stat().st_dev}:{log.stat().st_ino}"}
        os.kill(daemon.start().engine_pid, signal.SIGKILL)
        wait_until(lambda: "the engine died" in log.read_text())
        lines = log.read_text().splitlines()
    assert {line[:4] for line in lines if "the engine died" in line} == {"<3>{"}
    assert {line[:4] for line in lines if '"ready"' in line} == {"<6>{"}


def test_checking_the_config_reads_the_repository_too(tmp_path):
    (tmp_path / "models/m/1").mkdir(parents=True)
    (tmp_path / "models/m/config.pbtxt").write_text('backend: "pytorch"', "utf-16")
    done = check_config(tmp_path, 'model_repository = "models"')
    assert done.returncode == 0
    assert "is a model for 'pytorch'" in done.stderr
    assert done.stdout.endswith("the daemon can start, but without 1 of the repository's models\n")


@pytest.mark.parametrize(
    ("file", "repository", "says"),
    [
        ("churn.onnx", "models", "models/m/1/model.onnx: No such file"),
        ("model.onnx", "models/m", "models/m/1 is a version; name the folder above"),
    ],
)
def test_checking_the_config_finds_a_misplaced_model(tmp_path, file, repository, says):
    (tmp_path / "models/m/1").mkdir(parents=True)
    (tmp_path / "models/m/1" / file).touch()
    assert says in check_config(tmp_path, f'model_repository = "{repository}"').stderr


def check_config(tmp_path, text):
    (tmp_path / "inferd.toml").write_text(text)
    command = [BIN / "inferd", "--config", "inferd.toml", "--check-config"]
    return subprocess.run(command, cwd=tmp_path, env=environment(), capture_output=True, text=True)


def test_checking_a_good_config_starts_nothing(tmp_path):
    done = check_config(tmp_path, 'state_dir = "state"\nlisten = "unix:inferd.sock"')
    assert (done.returncode, done.stdout) == (0, "inferd.toml: no mistake found\n")
    assert [path.name for path in tmp_path.iterdir()] == ["inferd.toml"]


def test_checking_a_bad_config_names_the_line_and_the_key(tmp_path):
    done = check_config(tmp_path, '# memory_budgit = 1\n\nmemory_budgit = "1GB"')
    assert done.returncode == 2
    assert (
        "line 3: there is no setting 'memory_budgit'; did you mean 'memory_budget'?" in done.stderr
    )


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ('[models.a]\nsource = "c.toml"\n[models."b.v2"]\nthread = 2', "line 4: .*mean 'threads'"),
        ('models.a.source = "c.toml"\nmodels.a.pin = ""', "line 2: models.a.pin: Expected"),
        ('\n[models]\na = { source = "c.toml", pim = true }', "line 3: .*mean 'pin'"),
        ('[models.a]\nsource = "c.toml"\nmax_queue = 1', "line 3: .*above the first table"),
        ('[models.a]\npin = true\nsource = "absent.onnx"', "line 3: cannot read"),
        ('\n[models."-a"]\nsource = "c.toml"', "line 2: "),
        ("\n[models.a]\npin = true", "line 2: .*missing required field `source`"),
        ('\nlisten = [\n"0.0.0.0:1"]', "line 2: cannot listen"),
        ('\ndevice = "gpu"', "line 2: 'gpu' is not a device"),
        ('\nmetrics = "0.0.0.0:1"', "line 2: .*--insecure"),
        ('\nmodel_repository = "a\\u0000"', "line 2: .*is not a path"),
        ('\nmodel_repository = "c.toml"', "line 2: .*is not a folder"),
        ('[models.a]\nsource = "c.toml"\nthreads = -1', "line 3: threads must"),
        ('[models.a]\nsource = "c.toml"\ndevice = "gpu"', "line 3: 'gpu' is not a device"),
        ('[models.a]\nsource = "c.toml"\ncustom_ops = ["z"]', "line 3: .*no library 'z'"),
        ('[models.a]\nsource = "hf://x"', "line 2: .*does not name a model"),
        ('\ntoken_file = "absent"', "line 2: cannot read"),
        ('tls_cert = "c.toml"\ntls_key = "absent"', "line 2: cannot read"),
        ('\ntls_key = "c.toml"', "line 2: TLS needs both"),
        ('[tokens.a]\nrole = "admin"\nfile = "c.toml"', "line 3: .*must hold one token"),
        ("\nmodels = 3", "line 2: models is a table"),
    ],
)
def test_each_kind_of_mistake_has_its_line(tmp_path, text, says, monkeypatch):
    monkeypatch.delenv("INFERD_DEVICE", raising=False)
    (path := tmp_path / "c.toml").write_text(text)
    with pytest.raises(inferd.InvalidArgument, match=says):
        checking.check(loading.load({}, path), path, sources=True)
