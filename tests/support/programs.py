"""Programs that use onnxruntime, run under `infer-ctl exec` by a user with separate folders."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import textwrap
from contextlib import suppress
from pathlib import Path

import inferd
import small_models
from harness import BIN, environment, is_running, wait_until

PRELUDE = """
import os, sys, numpy as np
X = {"x": np.array([[-1, 0, 1, 2]], np.float32)}
def check(session):
    assert session.run(None, X)[0].tolist() == [[0, 0, 1, 2]]
"""


class User:
    """With no `address`, their programs start a daemon, which `close` stops."""

    def __init__(self, address=None, **variables):
        self.home = Path(tempfile.mkdtemp(prefix="inferd-test-"))
        self.socket, self.state = self.home / "run/inferd/inferd.sock", self.home / "state/inferd"
        kinds = ("STATE", "CACHE", "CONFIG")
        folders = {f"XDG_{kind}_HOME": self.home / kind.lower() for kind in kinds}
        named = {"INFERD_ADDRESS": address} if address else {"INFERD_IDLE_TIMEOUT": "1m"}
        self.env = environment(XDG_RUNTIME_DIR=self.home / "run", **folders | named | variables)
        (self.home / "relu.onnx").write_bytes(small_models.relu())
        self._started = []

    def start(self, *words, **options):
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        options = {"env": self.env, "cwd": self.home, "text": True} | pipes | options
        self._started.append(subprocess.Popen(words, **options))
        return self._started[-1]

    def start_python(self, code, *flags, python=sys.executable):
        (script := self.home / f"program{len(self._started)}.py").write_text(
            PRELUDE + textwrap.dedent(code)
        )
        return self.start(BIN / "infer-ctl", "exec", *flags, "--", python, script)

    def python(self, code, *flags, **options):
        """Run a program that must succeed, and return what it printed on each stream."""
        return finish(self.start_python(code, *flags, **options))

    def connect(self):
        return inferd.connect(f"unix:{self.socket}", reconnect_timeout=0)

    @property
    def daemon_pid(self):
        with suppress(inferd.Unavailable), self.connect() as client:
            return client.status().pid

    def close(self):
        for process in self._started:
            process.kill()
            process.communicate()
        if pid := self.daemon_pid:
            os.kill(pid, signal.SIGTERM)
            wait_until(lambda: not is_running(pid))
        shutil.rmtree(self.home)


def finish(process, status=0):
    out, err = process.communicate(timeout=100)
    assert process.returncode == status, out + err
    return out, err


def ask(process, line=""):
    """Send a program a line, and return the one that it answers with."""
    process.stdin.write(line + "\n")
    process.stdin.flush()
    answer = process.stdout.readline()
    assert answer, process.stderr.read()
    return answer.strip()
