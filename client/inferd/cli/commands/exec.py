"""`infer-ctl exec`."""

import ctypes
import os
import resource
import signal
import socket
import sys
import tempfile
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from inferd.cli import flags, output
from inferd.hook import PROGRAM, REPORT_FOLDER, installing
from inferd.transport import addresses
from inferd.units import format_duration

app = typer.Typer()

_NOT_FOUND, _NOT_RUNNABLE = 127, 126
_PR_SET_PDEATHSIG = 1
_LEFT_ALONE = {signal.SIGKILL, signal.SIGSTOP, signal.SIGTSTP}
"""So that a shell's job control sees this process stop with the program."""
_TERMINAL_STOPS = signal.SIGTTIN, signal.SIGTTOU
_GROUP_SECONDS = 0.02


@app.command(
    "exec",
    context_settings={"allow_interspersed_args": False},
    epilog=flags.examples(
        "infer-ctl exec -- gunicorn -w 8 app:app", "infer-ctl exec --report -- python index.py"
    ),
)
def execute(
    words: Annotated[
        list[str], typer.Argument(metavar="COMMAND", help="The program and its arguments.")
    ],
    report: Annotated[
        bool, typer.Option("--report", help="At the end, say where each model ran, and how long.")
    ] = False,
    name: Annotated[
        str | None,
        typer.Option(
            "--name",
            metavar="NAME",
            help="The name by which `model tune --program` knows it; by default its script's.",
        ),
    ] = None,
    address: flags.Address = None,
) -> None:
    """Run an unchanged program with its models in the daemon. A daemon starts if none runs."""
    variables = os.environ | installing.variables()
    if b"\0LC_CTYPE=" not in b"\0" + Path("/proc/self/environ").read_bytes():
        variables.pop("LC_CTYPE", None)  # Python sets it where there is no locale.
    if name:
        variables[PROGRAM] = name
    if addresses.named(address):
        variables["INFERD_ADDRESS"] = str(addresses.find(address))
    if not report:
        _become(words, variables)
    with tempfile.TemporaryDirectory(prefix="inferd-report-") as folder:
        status = _supervise(words, variables | {REPORT_FOLDER: folder})
        _print_report(Path(folder))
    _end_as(status)


def _become(words: list[str], variables: dict[str, str]) -> NoReturn:
    for number in signal.SIGPIPE, signal.SIGXFSZ:  # Python ignores these, which a program inherits.
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(words[0], words, variables)
    except (OSError, ValueError) as error:
        output.note(f"infer-ctl: cannot run {words[0]!r}: {getattr(error, 'strerror', error)}")
        os._exit(_NOT_FOUND if isinstance(error, FileNotFoundError) else _NOT_RUNNABLE)


def _supervise(words: list[str], variables: dict[str, str]) -> int:
    """Run the program as a child, pass signals on to it, and return how it ended."""
    taken = signal.valid_signals() - _LEFT_ALONE
    on_child = signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, taken)
    if not (child := _fork()):
        signal.signal(signal.SIGCHLD, on_child)
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
        _become(words, variables)
    reached_group = _witness()
    while True:
        number = (arrived := signal.sigwaitinfo(taken)).si_signo
        if number == signal.SIGCHLD:
            ended, status = os.waitpid(child, os.WNOHANG)
            if ended:
                return os.waitstatus_to_exitcode(status)
            continue
        has_it = reached_group(number) and os.getpgid(child) == os.getpgrp()
        if arrived.si_code > 0 and number in _TERMINAL_STOPS:
            signal.raise_signal(signal.SIGSTOP)
        elif arrived.si_code <= 0 and arrived.si_pid != child and not has_it:
            os.kill(child, number)


def _fork() -> int:
    """The child dies with this process."""
    if not (child := os.fork()):
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    return child


def _witness() -> Callable[[int], bool]:
    """Gives a test of whether a signal went to the whole process group, and so to the program.

    A signal does not say so itself, so a second child is asked whether it has had one too.
    """
    ours, theirs = socket.socketpair()
    if not _fork():
        ours.close()
        while asked := theirs.recv(1):
            theirs.send(bytes([bool(signal.sigtimedwait(asked, _GROUP_SECONDS))]))
        os._exit(0)
    theirs.close()

    def ask(number: int) -> bool:
        with suppress(OSError):
            ours.send(bytes([number]))
            return ours.recv(1) == b"\1"
        return False

    return ask


def _print_report(folder: Path) -> None:
    from inferd.cli.tables import table
    from inferd.hook.report import rows

    if not (found := rows(folder)):
        output.note("inferd: the program made no InferenceSession that inferd could see")
        return
    cells = (
        [
            row.model,
            row.place,
            str(row.processes),
            f"{row.calls:,}",
            format_duration(row.seconds),
            row.reason,
        ]
        for row in found
    )
    with redirect_stdout(sys.stderr):
        table(["~MODEL", "PLACE", ">PROCESSES", ">CALLS", ">TIME", "~REASON"], cells)


def _end_as(status: int) -> NoReturn:
    """Exit with the program's status, or die of its signal."""
    sys.stderr.flush()
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # The program's core is the one to keep.
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-status])
        signal.raise_signal(-status)
    sys.exit(status)
