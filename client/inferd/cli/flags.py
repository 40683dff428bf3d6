"""Flags that many commands take, and helpers for declaring commands.

A malformed value is a usage error, and is refused before anything connects to a daemon.
"""

import functools
import importlib
import inspect
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any, TypeAlias, TypeVar

import typer
from typer.core import TyperGroup

from inferd.cli.completion import model_names
from inferd.errors import InvalidArgument
from inferd.transport import addresses
from inferd.units import parse_duration, parse_size

T = TypeVar("T")
Command: TypeAlias = Callable[..., None]


def examples(*lines: str) -> str:
    """The end of a command's help. The backspace keeps its lines from being refilled."""
    return "\n  ".join(["\b\nExample:", *lines])


def group(name: str, help: str, epilog: str) -> typer.Typer:
    """A first word that has commands under it."""

    def between_words(address: Address = None) -> None:
        pass

    return typer.Typer(
        name=name, help=help, epilog=epilog, callback=between_words, no_args_is_help=True
    )


def bundles(**builders: Callable[..., object]) -> Callable[[Command], Command]:
    """Replace parameters of a command by the flags of the functions that build their values.

    With `@bundles(options=model_options)` the command takes every flag of `model_options`, and is
    called with its result as `options`. A flag that two builders name is declared by the first.
    """
    taken = {name: inspect.signature(build).parameters for name, build in builders.items()}

    def decorate(command: Command) -> Command:
        own = inspect.signature(command).parameters
        declared: dict[str, inspect.Parameter] = {}
        for name, parameter in own.items():
            for each in taken[name].values() if name in taken else [parameter]:
                declared.setdefault(each.name, each.replace(kind=each.KEYWORD_ONLY))

        @functools.wraps(command)
        def call(**values: Any) -> None:
            built = {
                name: build(**{flag: values[flag] for flag in taken[name]})
                for name, build in builders.items()
            }
            command(**{name: (values | built)[name] for name in own})

        call.__signature__ = inspect.Signature(list(declared.values()))  # type: ignore[attr-defined]
        call.__annotations__ = {name: each.annotation for name, each in declared.items()}
        return call

    return decorate


def usage(parse: Callable[[str], T]) -> Callable[[str], T]:
    """Wrap a parser of the library so that its errors are reported as wrong usage."""

    def parser(text: str) -> T:
        try:
            return parse(text)
        except InvalidArgument as error:
            raise typer.BadParameter(str(error)) from None

    return parser


duration = usage(parse_duration)
size = usage(parse_size)


def pairs(flag: str, texts: Sequence[str] | None, parse: Callable[[str], T]) -> dict[str, T]:
    """Read the values of a repeatable flag such as `--set DIM=N`."""
    name, form = flag.split()
    found: dict[str, T] = {}
    for text in texts or ():
        key, equals, value = text.partition("=")
        try:
            if not key or not equals:
                raise InvalidArgument(f"{text!r} is not of the form {form}")
            if key in found:
                raise InvalidArgument(f"{key!r} is given twice")
            found[key] = parse(value)
        except InvalidArgument as error:
            raise typer.BadParameter(str(error), param_hint=repr(name)) from None
    return found


def dimension(text: str) -> int:
    if not re.fullmatch("[0-9]{1,18}", text):
        raise InvalidArgument(f"{text!r} is not the size of a dimension; write a whole number")
    return int(text)


def check_destination(path: Path | None, force: bool) -> None:
    """Refuse an `-o` that cannot or must not be written, before any work is done for it."""
    if path is None:
        return
    folder = path.resolve().parent
    if path.is_dir():
        raise InvalidArgument(f"{path} is a folder; name a file in it")
    if path.exists() and not path.is_file():
        return  # Such as /dev/stdout, where nothing is replaced.
    if path.exists() and not force:
        raise InvalidArgument(f"{path} exists; add --force to replace it")
    if not folder.is_dir():
        raise InvalidArgument(f"cannot write {path}: there is no folder {folder}")
    if not os.access(folder, os.W_OK | os.X_OK):
        raise InvalidArgument(f"cannot write {path}: no permission to make files in {folder}")


def _latest_address(context: typer.Context, address: str | None) -> str | None:
    """Every level of a command takes `--address`, and hands it down to the next."""
    if address is not None:
        usage(addresses.split)(address)
        context.meta["address"] = address
    return context.meta.get("address")


Address = Annotated[
    str | None,
    typer.Option(
        "--address",
        metavar="ADDRESS",
        callback=_latest_address,
        help="unix:PATH or HOST:PORT. By default INFERD_ADDRESS, then the user's socket, "
        "then the system's.",
    ),
]
Addresses = Annotated[
    str | None,
    typer.Option(
        "--address",
        metavar="ADDRESS",
        callback=_latest_address,
        help="unix:PATH or HOST:PORT, or a fleet of them with commas between. By default "
        "INFERD_ADDRESS, then the user's socket, then the system's.",
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Force = Annotated[bool, typer.Option("--force", help="Replace a file that exists.")]
ModelName = Annotated[
    str, typer.Argument(metavar="NAME", help="The model's name.", autocompletion=model_names)
]
AnyModel = Annotated[
    str | None,
    typer.Argument(metavar="NAME", help="One model; by default all.", autocompletion=model_names),
]
Source = Annotated[
    str, typer.Argument(metavar="SOURCE", help="An ONNX file, a folder or hf://OWNER/REPO[/FILE].")
]
Outputs = Annotated[
    list[str] | None,
    typer.Option("--output", metavar="NAME", help="Return only this output. Repeatable."),
]
Version = Annotated[
    int | None, typer.Option(metavar="N", min=1, help="Run this version, not the current one.")
]
Timeout = Annotated[
    float | None,
    typer.Option(metavar="TIME", parser=duration, help="Give up after this, such as 30s."),
]
Destination = Annotated[
    Path | None,
    typer.Option("-o", metavar="FILE", help="Save the outputs, in the format of the suffix."),
]


def add_commands(group: typer.Typer, **modules: str) -> None:
    """Add commands to a group lazily, so that its other commands start quickly.

    Each keyword is a command's name, and its value is the module whose `app` defines it.
    """

    class Group(TyperGroup):
        def list_commands(self, ctx: Any) -> list[str]:
            return [*super().list_commands(ctx), *modules]

        def get_command(self, ctx: Any, cmd_name: str) -> Any:
            if cmd_name in modules:
                return typer.main.get_command(importlib.import_module(modules[cmd_name]).app)
            return super().get_command(ctx, cmd_name)

    group.info.cls = Group
