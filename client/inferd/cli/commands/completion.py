"""`infer-ctl completion`."""

from enum import StrEnum
from typing import Annotated

import typer
from typer.completion import get_completion_script  # type: ignore[attr-defined]

from inferd.cli import completion, flags, output

app = typer.Typer()


class Shell(StrEnum):
    BASH = "bash"
    ZSH = "zsh"
    FISH = "fish"


@app.command(
    "completion",
    epilog=flags.examples(
        'eval "$(infer-ctl completion bash)"', "infer-ctl completion fish | source"
    ),
)
def print_script(
    shell: Annotated[Shell, typer.Argument(metavar="SHELL", help="bash, zsh or fish.")],
    address: flags.Address = None,
    as_json: flags.Json = False,
) -> None:
    """Print a shell's script for completion. It completes commands, flags and models."""
    script = get_completion_script(
        prog_name="infer-ctl", complete_var=completion.VARIABLE, shell=shell
    )
    if as_json:
        output.json({"script": script})
    else:
        typer.echo(script)
