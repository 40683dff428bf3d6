"""The commands: a module for each first word, named after it, whose `app` declares its flags."""

import importlib
import shlex
from collections.abc import Sequence
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from inferd.cli import flags, output
from inferd.version import __version__

_TASKS = {
    "Start here": ("exec", "model", "run", "status"),
    "Find out why a model is slow": ("trace", "explain", "top", "history", "profile", "bench"),
    "Work ahead of time, or in the background": ("job", "compile", "cache"),
    "Set up": ("doctor", "devices", "completion"),
}
FIRST_WORDS = tuple(name for names in _TASKS.values() for name in names)

_MEANT = {
    "model list": "list ls ps models",
    "model load": "load pull add",
    "model show": "show inspect info describe",
    "model unload": "unload",
    "model remove": "remove rm delete",
    "model update": "update pin",
    "model rollback": "rollback",
    "model tune": "tune optimize optimise quantize",
    "model graph": "graph",
    "model compare": "compare",
    "trace start": "start record capture",
    "trace stop": "stop",
    "trace report": "report",
    "trace diff": "diff",
    "job submit": "submit",
    "run": "infer predict",
    "--help": "help",
    "--version": "version",
}
"""Commands, each with the first words that people try for it."""


class _FirstWords(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        for task, names in _TASKS.items():
            with formatter.section(task):
                formatter.write_dl(
                    [(f"{name:10}", self.commands[name].get_short_help_str(80)) for name in names]
                )

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        for command, words in _MEANT.items():
            if args[0] in words.split() and not ctx.resilient_parsing:
                meant = shlex.join(["infer-ctl", *command.split(), *args[1:]])
                ctx.fail(f"No such command {args[0]!r}. Did you mean `{meant}`?")
        return super().resolve_command(ctx, args)


def run_command(words: Sequence[str], first: str) -> None:
    """Import only the module of the first word, so that no command pays for another's libraries."""
    app = typer.Typer(
        cls=_FirstWords,
        callback=_infer_ctl,
        epilog=flags.examples(
            "infer-ctl exec -- python app.py",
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
