"""infer-ctl in the tests' own process, which saves starting Python, and on a terminal."""

import json
import os
import pty
import subprocess
import termios
from contextlib import suppress

from harness import BIN, environment
from inferd.cli.main import main


class InProcess:
    """Calls `main`, checks its exit status, and returns what it printed as `.out` and `.err`."""

    def __init__(self, capsys, *leading):
        self._capsys, self._leading = capsys, leading

    def __call__(self, *words, status=0):
        returned = main([str(word) for word in (*self._leading, *words)])
        printed = self._capsys.readouterr()
        assert returned == status, printed.out + printed.err
        assert "unexpected" not in printed.err
        return printed

    def json(self, *words):
        return json.loads(self(*words, "--json").out)


def on_terminal(*words, columns=100):
    """Everything that a successful infer-ctl writes to a terminal of that width."""
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (40, columns))
    variables = environment(TERM="xterm-256color", COLUMNS=columns, NO_COLOR="")
    command = [BIN / "infer-ctl", *map(str, words)]
    with subprocess.Popen(
        command, stdin=theirs, stdout=theirs, stderr=theirs, env=variables
    ) as ctl:
        os.close(theirs)
        written = b""
        with suppress(OSError):  # A terminal whose other side has closed fails with EIO.
            while chunk := os.read(ours, 1 << 16):
                written += chunk
    os.close(ours)
    assert ctl.returncode == 0, written
    return written.decode()
