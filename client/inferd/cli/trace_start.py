"""`trace start` without typer and rich, whose imports would hold up the capture."""

from collections.abc import Callable, Sequence
from typing import Any

from inferd.cli import captures, output
from inferd.client.blocking import connect
from inferd.errors import InvalidArgument
from inferd.transport.addresses import fleet
from inferd.units import parse_duration, parse_size

MAX_COUNT = 2**32 - 1
"""The limit of `--runs` and `--sample`."""

_SWITCHES = {"--json": "as_json", "--keep-inputs": "keep_inputs"}


def start(address: str | None, as_json: bool = False, **options: Any) -> None:
    if several := fleet(address):
        from inferd.cli.fleet import start_trace

        start_trace(several, as_json, **options)
        return
    with connect(address) as client:
        capture = client.start_trace(**options)
    output.result(capture, f"Recording trace {capture.id} of {captures.scope(capture)}", as_json)


def plain_arguments(words: Sequence[str]) -> dict[str, Any] | None:
    """The arguments of `start`, or None if typer is needed to read the words or to refuse them."""
    found: dict[str, Any] = {}
    remaining = iter(words)
    try:
        for flag in remaining:
            if flag in _SWITCHES:
                found[_SWITCHES[flag]] = True
            elif flag == "--model":
                found.setdefault("model", []).append(next(remaining))
            else:
                found[flag[2:].replace("-", "_")] = _PARSERS[flag](next(remaining))
    except (KeyError, StopIteration, ValueError, InvalidArgument):
        return None
    return found


def _positive(text: str) -> int:
    if not 1 <= (number := int(text)) <= MAX_COUNT:
        raise ValueError(text)
    return number


_PARSERS: dict[str, Callable[[str], object]] = {
    "--duration": parse_duration,
    "--runs": _positive,
    "--sample": _positive,
    "--slower-than": parse_duration,
    "--max-size": parse_size,
}
