"""The entry point of infer-ctl: finds the command, and turns failures into exit statuses."""

import importlib
import io
import os
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from inferd.cli import flags, output
from inferd.errors import Error
from inferd.version import __version__

COMMANDS = ("status", "model", "run", "trace", "profile")
"""The modules of `inferd.cli.commands`, each named after its first word."""

FAILED, INTERRUPTED = 1, 130


def main(words: Sequence[str] | None = None) -> int:
    """Run infer-ctl, and return its exit status."""
    words = sys.argv[1:] if words is None else words
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        typer.main.get_command(_build(words)).main(words, prog_name="infer-ctl")
    except SystemExit as stop:
        return int(stop.code or 0)
    except KeyboardInterrupt:
        return INTERRUPTED
    except Error as error:
        return _fail(str(error))
    except OSError as error:
        _drop_unwritten_output()
        return _fail(str(error))
    except Exception as error:
        if sys.flags.dev_mode:
            raise
        return _fail(f"unexpected {error!r}; set PYTHONDEVMODE=1 to see where it came from")
    return 0


def _build(words: Sequence[str]) -> typer.Typer:
    """Import only the command that is asked for, so that none pays for the others' libraries."""
    app = typer.Typer(
        callback=_infer_ctl,
        epilog=flags.examples(
            "infer-ctl model load model.onnx --name m",
            "infer-ctl run m --random",
            "infer-ctl profile model.onnx",
        ),
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,  # Usage errors quote the user's words, which are not markup.
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    first = _first_word(words)
    for name in [first] if first in COMMANDS else COMMANDS:
        app.add_typer(importlib.import_module(f"inferd.cli.commands.{name}").app)
    return app


def _first_word(words: Sequence[str]) -> str:
    remaining = iter(words)
    for word in remaining:
        if word == "--address":
            next(remaining, None)
        elif not word.startswith("--address="):
            return word
    return ""


def _print_version(asked: bool) -> None:
    if asked:
        output.line(f"infer-ctl {__version__}")
        raise typer.Exit


def _infer_ctl(
    address: flags.Address = None,
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    """Load, run and trace ONNX models on an inferd daemon."""


def _fail(message: str) -> int:
    output.note(f"infer-ctl: {message}")
    return FAILED


def _drop_unwritten_output() -> None:
    """Otherwise Python tries a full disk again as it exits, and complains in its own words."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
