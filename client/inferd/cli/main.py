"""The entry point of infer-ctl, which finds the command and turns failures into exit statuses.

Slow imports happen inside `main`, where Ctrl-C prints no traceback.
"""

import io
import os
import sys
from collections.abc import Sequence

from inferd.errors import Error, InvalidArgument

FAILED, INTERRUPTED = 1, 130


def main(words: Sequence[str] | None = None) -> int:
    """Run infer-ctl, and return its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        _dispatch(sys.argv[1:] if words is None else words)
    except SystemExit as stop:
        return int(stop.code or 0)
    except KeyboardInterrupt:
        return INTERRUPTED
    except Error as error:
        return _fail(str(error))
    except OSError as error:
        _drop_unwritten_output()
        return FAILED if isinstance(error, BrokenPipeError) else _fail(str(error))
    except Exception as error:
        if sys.flags.dev_mode:
            raise
        return _fail(f"unexpected {error!r}; set PYTHONDEVMODE=1 to see where it came from")
    return 0


def _dispatch(words: Sequence[str]) -> None:
    if os.environ.get("_INFER_CTL_COMPLETE"):
        _complete()
        return
    address, others = _take_address(words)
    # Scripts poll `status`, and typer would add nearly half to its time.
    if others in (["status"], ["status", "--json"]):
        from inferd.cli.summary import print_status

        print_status(address, as_json="--json" in others)
    elif others[:2] != ["trace", "start"] or not _start_trace(address, others[2:]):
        from inferd.cli.commands import run_command

        run_command(words, first=others[0] if others else "")


def _complete() -> None:
    from inferd.cli import completion
    from inferd.cli.commands import run_command

    _, typed = _take_address(completion.prepare())
    run_command([], first=typed[0] if typed else "")


def _start_trace(address: str | None, words: Sequence[str]) -> bool:
    """Start a capture at once, unless its flags need typer."""
    from inferd.cli import trace_start

    if (arguments := trace_start.plain_arguments(words)) is not None:
        trace_start.start(address, **arguments)
    return arguments is not None


def _take_address(words: Sequence[str]) -> tuple[str | None, list[str]]:
    """The last `--address` and the other words. A malformed one stays, for typer to refuse."""
    from inferd.transport import addresses

    address, others, remaining = None, list[str](), iter(words)
    for word in remaining:
        if word == "--":  # The rest may be a program's own flags.
            return address, [*others, word, *remaining]
        flag, equals, value = word.partition("=")
        if flag != "--address":
            others.append(word)
            continue
        address = value if equals else next(remaining, "")
        try:
            addresses.split(address)
        except InvalidArgument:
            others.append(word)
    return address, others


def _fail(message: str) -> int:
    from inferd.cli import output

    output.note(f"infer-ctl: {message}")
    return FAILED


def _drop_unwritten_output() -> None:
    """Discard output that cannot be flushed, or Python would report the failure again at exit."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
