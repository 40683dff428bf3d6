"""Commands of a group that are imported only when asked for, so that the others start fast."""

import importlib
from typing import Any

import typer
from typer.core import TyperGroup


def add_commands(group: typer.Typer, **modules: str) -> None:
    """Give a group the one command of each module's `app`, under the name of its keyword."""

    class Group(TyperGroup):
        def list_commands(self, ctx: Any) -> list[str]:
            return [*super().list_commands(ctx), *modules]

        def get_command(self, ctx: Any, cmd_name: str) -> Any:
            if cmd_name in modules:
                return typer.main.get_command(importlib.import_module(modules[cmd_name]).app)
            return super().get_command(ctx, cmd_name)

    group.info.cls = Group
