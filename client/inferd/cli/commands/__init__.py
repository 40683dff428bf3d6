"""The commands: a module for each first word, named after it, whose `app` declares its flags."""

import importlib
from collections.abc import Sequence
from typing import Annotated

import typer

from inferd.cli import flags, output
from inferd.version import __version__

FIRST_WORDS = (
    "exec",
    "status",
    "top",
    "devices",
    "doctor",
    "model",
    "run",
    "bench",
    "job",
    "trace",
    "explain",
    "history",
    "profile",
    "compile",
    "cache",
    "completion",
)


def run_command(words: Sequence[str], first: str) -> None:
    """Import only the module of the first word, so that no command pays for another's libraries."""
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
    for name in [first] if first in FIRST_WORDS else FIRST_WORDS:
        app.add_typer(importlib.import_module(f"{__name__}.{name}").app)
    typer.main.get_command(app).main(words, prog_name="infer-ctl")


def _print_version(asked: bool) -> None:
    if asked:
        output.line(f"infer-ctl {__version__}")
        raise typer.Exit


Version = Annotated[
    bool,
    typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version."),
]


def _infer_ctl(address: flags.Address = None, version: Version = False) -> None:
    """Load, run and trace ONNX models on an inferd daemon."""
