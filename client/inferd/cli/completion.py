"""What a shell offers when Tab is pressed. typer speaks to the shell."""

import os
import re
from contextlib import suppress

import typer

from inferd.errors import Error

VARIABLE = "_INFER_CTL_COMPLETE"
_TIMEOUT_SECONDS = 0.5


def prepare() -> list[str]:
    """Make typer ready to complete, and return the words that are typed after `infer-ctl`."""
    from typer.completion import get_completion_inspect_parameters

    # This registers the shells, which typer otherwise does only along with flags of its own.
    get_completion_inspect_parameters()
    if os.environ[VARIABLE] != "complete_bash":
        return os.environ.get("_TYPER_COMPLETE_ARGS", "").split()[1:]
    words, at = os.environ["COMP_WORDS"].split("\n"), int(os.environ["COMP_CWORD"])
    # bash breaks `--address=unix:PATH` into five words, and typer would count each.
    done = re.sub(r"\n([:=])(\n|$)", r"\1", "\n".join(words[:at])).removesuffix("=").split("\n")
    os.environ["COMP_WORDS"] = "\n".join([*done, *words[at : at + 1]])
    os.environ["COMP_CWORD"] = str(len(done))
    return done[1:]


def model_names(context: typer.Context, incomplete: str) -> list[str]:
    """Complete a model's name. Offer nothing unless a daemon answers at once."""
    import asyncio

    from inferd import aio

    async def ask() -> list[str]:
        client = aio.connect(context.meta.get("address"))
        async with asyncio.timeout(_TIMEOUT_SECONDS), client:
            return [model.name for model in await client.models()]

    with suppress(Error, OSError):
        return [name for name in asyncio.run(ask()) if name.startswith(incomplete)]
    return []
