"""Showing and saving the outputs of a call or a job."""

from pathlib import Path
from typing import Any

from inferd.cli import flags, output
from inferd.cli.previews import describe, preview
from inferd.cli.tables import table
from inferd.inputs.saving import check_output_path, to_jsonable, write_outputs


def check_destination(path: Path | None, force: bool) -> None:
    if path:
        check_output_path(path)
        flags.check_destination(path, force)


def print_outputs(outputs: dict[str, Any], destination: Path | None, as_json: bool) -> None:
    if destination:
        write_outputs(outputs, destination)
        output.note(f"Saved the outputs to {destination}")
    if as_json:
        output.json(as_jsonable(outputs))
    else:
        rows = ([key, describe(value), preview(value)] for key, value in outputs.items())
        table(["~OUTPUT", "TYPE", "~VALUES"], rows)


def as_jsonable(outputs: dict[str, Any]) -> dict[str, Any]:
    return {key: to_jsonable(value) for key, value in outputs.items()}
