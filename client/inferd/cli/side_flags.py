"""The flags of one side of a comparison. Use as `@bundles(options_a=side_options("a"))`."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any

from typer import Option

from inferd.cli import flags
from inferd.devices import device_name
from inferd.types import Optimization


def _changes(
    letter: str,
    device: Annotated[
        str | None,
        Option(metavar="DEVICE", parser=flags.usage(device_name), help="That side's device."),
    ] = None,
    provider: Annotated[str | None, Option(metavar="NAME", help="Its execution provider.")] = None,
    provider_option: Annotated[
        list[str] | None, Option(metavar="KEY=VALUE", help="An option of its provider. Repeatable.")
    ] = None,
    threads: Annotated[
        int | None, Option(metavar="N", min=0, max=1024, help="Its threads for one run.")
    ] = None,
    optimization: Annotated[
        Optimization | None, Option(metavar="LEVEL", help="none, basic, extended or all.")
    ] = None,
    config: Annotated[
        list[str] | None, Option(metavar="KEY=VALUE", help="A session config entry. Repeatable.")
    ] = None,
) -> dict[str, Any]:
    """The options that were given. For the others, a served model keeps its own."""
    entries = flags.pairs(f"--provider-option-{letter} KEY=VALUE", provider_option, str)
    given = {
        "device": device,
        "provider": provider,
        "provider_options": entries or None,
        "threads": threads,
        "optimization": optimization,
        "config": flags.pairs(f"--config-{letter} KEY=VALUE", config, str) or None,
    }
    return {name: value for name, value in given.items() if value is not None}


def side_options(letter: str) -> Callable[..., dict[str, Any]]:
    """`_changes` with the letter after each flag, as in `--provider-a`."""
    _, *parameters = inspect.signature(_changes).parameters.values()

    def build(**values: Any) -> dict[str, Any]:
        return _changes(letter, *(values[f"{each.name}_{letter}"] for each in parameters))

    lettered = [each.replace(name=f"{each.name}_{letter}") for each in parameters]
    build.__signature__ = inspect.Signature(lettered)  # type: ignore[attr-defined]
    return build
