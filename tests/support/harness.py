"""Real daemons for tests, each with folders, a socket and a port of its own."""

import io
import json
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import redirect_stderr, redirect_stdout, suppress
from pathlib import Path

import inferd
from inferd.cli.main import main

BIN = Path(sys.executable).parent
_STREAMS = threading.Lock()  # All threads have the same sys.stdout and sys.stderr.


def wait_until(condition, timeout=30):
    """Return the condition's first true value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return value


def free_port():
    """For a server that must come back on the same one. It is below those that the kernel picks."""
    while True:
        port = random.SystemRandom().randrange(10_000, 32_000)
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def find(folder, pattern):
    """As `rglob`, which fails if a folder vanishes while it looks."""
    found = (Path(at, name) for at, *kinds in os.walk(folder) for names in kinds for name in names)
    return [path for path in found if path.match(pattern)]


def memory_of(pid):
    """The bytes of a process that are in RAM."""
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def environment(**variables):
    """This process's environment, without any setting of the person who runs the tests."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith("INFERD_")}
    kept["INFERD_DEVICE"] = "cpu"  # Whatever GPUs the machine has.
    return kept | {name: str(value) for name, value in variables.items()}


def infer_ctl(*words, address=None, status=0, cwd=None, env=None):
    """Run the command, check its exit status, and return it as a finished process.

    It gets a process of its own only if `cwd` or `env` is given. An empty `env` is enough.
    """
    words = [str(word) for word in words]
    if cwd is None and env is None:
        done = _in_this_process(["--address", address, *words] if address else words)
    else:
        variables = {"INFERD_ADDRESS": address} if address else {}
        done = subprocess.run(
            [BIN / "infer-ctl", *words],
            env=environment(**variables, **(env or {})),
            cwd=cwd,
            capture_output=True,
            text=True,
        )
    assert done.returncode == status, done.stdout + done.stderr
    assert "Traceback" not in done.stderr
    return done


def _in_this_process(words):
    out, err = (io.TextIOWrapper(io.BytesIO(), "utf-8", "backslashreplace") for _ in range(2))
    with _STREAMS, redirect_stdout(out), redirect_stderr(err):
        status = main(words)
    printed = (stream.detach().getvalue().decode() for stream in (out, err))
    return subprocess.CompletedProcess(words, status, *printed)


class Daemon:
    """An `inferd` process. Keywords are its settings, and `config` is the text of its TOML file."""

    def __init__(self, config=None, env=None, cores=None, descriptors=None, **settings):
        self.folder = Path(tempfile.mkdtemp(prefix="inferd-test-"))  # Short, for the socket's sake.
        self.socket = self.folder / "inferd.sock"
        self.address = f"unix:{self.socket}"
        self.state_dir = self.folder / "state"
        self.cache_dir = settings.get("cache_dir", self.folder / "cache")
        self.env, self.cores, self.descriptors = env or {}, cores, descriptors
        self.settings = {
            "listen": [self.address, "127.0.0.1:0"],
            "state_dir": self.state_dir,
            "cache_dir": self.cache_dir,
            "anonymous_admin": True,  # So that a test can do all by TCP that it does by the socket.
        } | settings
        if config is not None:
            self.settings["config"] = self.folder / "inferd.toml"
            self.settings["config"].write_text(config)
        self.process = None
        self._clients = []

    def command(self):
        allowed = ",".join(map(str, sorted(os.sched_getaffinity(0))[: self.cores]))
        flags = [
            f"--{name.replace('_', '-')}={item}"
            for name, value in self.settings.items()
            for item in (value if isinstance(value, list) else [value])
        ]
        pinned = ["taskset", "-c", allowed] if self.cores else []
        limited = ["prlimit", f"--nofile={self.descriptors}"] if self.descriptors else []
        return [*pinned, *limited, BIN / "inferd", *flags]

    def start(self):
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with theirs, (self.folder / "log").open("a") as log:
            self.process = subprocess.Popen(
                [*self.command(), f"--lifeline={theirs.fileno()}"],
                env=environment(**self.env),
                stderr=log,
                pass_fds=[theirs.fileno()],
            )
        self._lifeline = ours  # So that the daemon stops even if the tests are killed.
        said = ours.recv(1 << 16).decode()
        assert said.startswith("ready"), said + (self.folder / "log").read_text()
        return self

    def stop(self, how=signal.SIGTERM):
        """Signal the daemon, and return its exit status."""
        self.process.send_signal(how)
        try:
            return self.process.wait(60)
        finally:
            self.process.kill()
            self._lifeline.close()

    def restart(self, how=signal.SIGTERM):
        self.stop(how)
        return self.start()

    def close(self):
        for client in self._clients:
            client.close()
        if self.process:
            self.stop()
        shutil.rmtree(self.folder)

    def connect(self, path="lane"):
        """A client whose calls go by "lane" or by "grpc". It is closed with the daemon."""
        self._clients.append(inferd.connect(self.address if path == "lane" else self.tcp_address))
        return self._clients[-1]

    @property
    def tcp_address(self):
        return next(each for each in self.status().addresses if not each.startswith("unix:"))

    @property
    def http_url(self):
        return self.status().http_url

    @property
    def engine_pid(self):
        return wait_until(lambda: self.status().engines[0].pid)

    def status(self):
        with inferd.connect(self.address, reconnect_timeout=0) as client:
            return client.status()

    def logs(self, event=None):
        """What the daemon and its children have logged, or only the lines of one event."""
        lines = (self.folder / "log").read_text().split("\n")[:-1]
        entries = [json.loads(line) for line in lines if line.startswith("{")]
        return [entry for entry in entries if event in (None, entry["event"])]

    def ctl(self, *words, **options):
        return infer_ctl(*words, address=self.address, **options)

    def ctl_json(self, *words, **options):
        return json.loads(self.ctl(*words, "--json", **options).stdout)
