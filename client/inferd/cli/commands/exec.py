"""`infer-ctl exec`."""

import ctypes
import os
import resource
import signal
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from inferd.cli import flags, output
from inferd.hook import PROGRAM, REPORT_FOLDER, installing, program_name
from inferd.transport import addresses
from inferd.units import format_duration

app = typer.Typer()

_NOT_FOUND, _NOT_RUNNABLE = 127, 126
_PR_SET_PDEATHSIG = 1
_LEFT_ALONE = {signal.SIGKILL, signal.SIGSTOP, signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU}
"""So that a shell's job control sees this process stop with the program."""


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
            "--name", metavar="NAME", help="Its name for `--program`; by default its script's."
        ),
    ] = None,
    address: flags.Address = None,
) -> None:
    """Run a program with its onnxruntime models in the daemon, which is started if need be."""
    variables = os.environ | installing.variables()
    variables[PROGRAM] = name or os.environ.get(PROGRAM) or program_name(words)
    if address or os.environ.get("INFERD_ADDRESS"):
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
    if not (child := os.fork()):
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        signal.signal(signal.SIGCHLD, on_child)
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
        _become(words, variables)
    while True:
        arrived = signal.sigwaitinfo(taken)
        if arrived.si_signo == signal.SIGCHLD:
            ended, status = os.waitpid(child, os.WNOHANG)
            if ended:
                return os.waitstatus_to_exitcode(status)
        elif arrived.si_code <= 0 and arrived.si_pid != child:  # A terminal's reach it anyway.
            os.kill(child, arrived.si_signo)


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
