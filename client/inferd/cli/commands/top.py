"""`infer-ctl top`: what the daemon is doing now."""

import io
import select
import shutil
import sys
import termios
import time
import tty
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from typing import Annotated, NamedTuple

import typer
from msgspec import Struct
from msgspec.structs import replace
from rich.text import Text

from inferd.cli import flags, output, summary
from inferd.cli.tables import MODEL_STATE_STYLES, Cell, room, table
from inferd.client.blocking import Client, connect
from inferd.errors import Unavailable
from inferd.types import Device, Histogram, ModelState, SessionInfo, Status, Usage, VersionUsage
from inferd.units import format_duration, format_size

app = typer.Typer()

_COLUMNS = "MODEL STATE DEVICE >MEMORY >CALLS/S >ERR/S >P50 >P99 >QUEUE >RUN >BATCH"
_SESSION_COLUMNS = "SESSION ~CALLER DEVICE ~MODELS >STEPS >KEPT >AGE >IDLE"
_ENTER, _LEAVE = "\x1b[?1049h\x1b[?25l\x1b[?7l", "\x1b[?7h\x1b[?25h\x1b[?1049l"
"""A screen of its own, with no cursor and no wrapping."""
_FIRST_SECONDS = 0.25
_SHORTEST_NAME = 12


class Rate(Struct, frozen=True, kw_only=True):
    model: str
    version: int
    state: ModelState
    device: str
    memory: int
    calls: int
    """Since the daemon started. All that follows is for the interval."""
    calls_per_second: float
    errors_per_second: float
    p50_us: float | None
    p99_us: float | None
    queue_us: float | None
    """The mean, like the next two."""
    run_us: float | None
    batch_size: float | None


class _Frame(NamedTuple):
    status: Status
    gpus: list[Device]
    models: list[Rate]
    sessions: list[SessionInfo]


@app.command(epilog=flags.examples("infer-ctl top", "infer-ctl top --interval 10s --json"))
def top(
    interval: Annotated[
        float, typer.Option(metavar="TIME", parser=flags.duration, help="What each view covers.")
    ] = 1,
    once: Annotated[
        bool, typer.Option("--once", help="Print one view, as it does in a pipe.")
    ] = False,
    address: flags.Address = None,
    as_json: flags.Json = False,
) -> None:
    """Watch each model's calls and latency, live. Press q to leave."""
    if interval < 0.05:
        raise typer.BadParameter("give at least 50ms", param_hint="'--interval'")
    with connect(address, reconnect_timeout=0) as client:
        meter = _Meter(client)
        if not (once or as_json) and sys.stdout.isatty() and sys.stdin.isatty():
            return _refresh(meter, interval)
        time.sleep(interval)
        frame = meter.read()
    return output.json(frame._asdict()) if as_json else _print(frame)


class _Meter:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._usage, self._time = client.usage(), time.monotonic()

    def read(self) -> _Frame:
        before, since = self._usage, self._time
        self._usage, self._time = self._client.usage(), time.monotonic()
        gpus = [device for device in self._client.devices() if device.reading]
        models = rates(before, self._usage, self._time - since)
        return _Frame(self._client.status(), gpus, models, self._client.sessions())


def rates(before: Usage, after: Usage, seconds: float) -> list[Rate]:
    """What each version did between two readings of the usage, the busiest first."""
    found = _version_rates(before, after, seconds)
    return sorted(
        found, key=lambda r: (-r.calls_per_second, r.state == "cold", r.model, -r.version)
    )


def _version_rates(before: Usage, after: Usage, seconds: float) -> Iterator[Rate]:
    earlier = {(each.model, each.version): each for each in before.versions}
    for now in after.versions:
        then = earlier.get((now.model, now.version))
        if then is None or then.calls > now.calls:  # It, or the daemon, is new since then.
            then = _unused(now)
        if now.current or now.state != "cold" or now.calls > then.calls:
            latency, batches = (
                now.latency.since(then.latency),
                now.batch_size.since(then.batch_size),
            )
            yield Rate(
                model=now.model,
                version=now.version,
                state=now.state,
                device=now.device,
                memory=now.memory,
                calls=now.calls,
                calls_per_second=round((now.calls - then.calls) / seconds, 1),
                errors_per_second=round((now.errors - then.errors) / seconds, 1),
                p50_us=_microseconds(latency.percentile(50)),
                p99_us=_microseconds(latency.percentile(99)),
                queue_us=_microseconds(now.queue.since(then.queue).mean),
                run_us=_microseconds(now.run.since(then.run).mean),
                batch_size=batches.mean and round(batches.mean, 2),
            )


def _unused(like: VersionUsage) -> VersionUsage:
    empty = dict.fromkeys(["latency", "queue", "run", "batch_size"], Histogram())
    return replace(like, calls=0, errors=0, **empty)


def _microseconds(seconds: float | None) -> float | None:
    return None if seconds is None else round(seconds * 1e6, 1)


class _TerminalBuffer(io.StringIO):
    def isatty(self) -> bool:
        return True


def _refresh(meter: _Meter, interval: float) -> None:
    with _own_screen(), suppress(KeyboardInterrupt):
        pause = min(interval, _FIRST_SECONDS)
        while not (select.select([sys.stdin], [], [], pause)[0] and sys.stdin.read(1) in "qQ"):
            with redirect_stdout(page := _TerminalBuffer()):
                try:
                    _print(meter.read())
                except Unavailable as error:
                    output.line(f"Waiting: {error}")
            lines, room = page.getvalue().splitlines(), shutil.get_terminal_size().lines
            if len(lines) > room:
                lines[room - 1 :] = [f"and {len(lines) - room + 1:,} more"]
            print("\x1b[H" + "\x1b[K\n".join(lines) + "\x1b[J", end="", flush=True)
            pause = interval


@contextmanager
def _own_screen() -> Iterator[None]:
    modes = termios.tcgetattr(sys.stdin)
    tty.setcbreak(sys.stdin)
    print(_ENTER, end="", flush=True)
    try:
        yield
    finally:
        print(_LEAVE, end="", flush=True)
        termios.tcsetattr(sys.stdin, termios.TCSAFLUSH, modes)


def _print(frame: _Frame) -> None:
    about = summary.describe(frame.status)
    labels = "daemon", "problem", "warning", "memory", "sessions", "jobs", "tracing"
    shown = {label: about[label] for label in labels}
    output.fields(shown | {gpu.device: _gpu(gpu) for gpu in frame.gpus})
    output.line()
    if frame.models:
        table(_COLUMNS.split(), _fitted([_row(each) for each in frame.models]))
    else:
        output.line("There are no models.")
    if frame.sessions:
        output.line()
        largest_first = sorted(frame.sessions, key=lambda each: -each.size)
        table(_SESSION_COLUMNS.split(), map(_session, largest_first))


def _fitted(rows: list[list[Cell]]) -> list[list[Cell]]:
    """Shorten long names in the middle, so that the figures fit the terminal."""
    headings = _COLUMNS.replace(">", "").split()
    _, *figures = zip(headings, *rows, strict=True)
    width = max(room() - sum(max(map(len, each)) + 2 for each in figures), _SHORTEST_NAME)
    for row in rows:
        if len(name := str(row[0])) > width:
            row[0] = f"{name[: (width - 1) // 2]}…{name[-(width // 2) :]}"
    return rows


def _gpu(device: Device) -> str:
    assert device.reading
    reading = device.reading
    figures = [
        reading.load_percent is not None and f"{reading.load_percent}% load",
        reading.memory_used is not None and f"{format_size(reading.memory_used)} used",
        reading.temperature_celsius is not None and f"{reading.temperature_celsius} °C",
        reading.power_watts is not None and f"{reading.power_watts:.0f} W",
    ]
    return ", ".join([device.name, *(f for f in figures if f), *reading.throttling])


def _row(rate: Rate) -> list[Cell]:
    times = rate.p50_us, rate.p99_us, rate.queue_us, rate.run_us
    return [
        f"{rate.model}:{rate.version}",
        Text(rate.state, MODEL_STATE_STYLES[rate.state]),
        rate.device,
        format_size(rate.memory) if rate.memory else "-",
        f"{rate.calls_per_second:,.1f}",
        Text(f"{rate.errors_per_second:,.1f}", "red") if rate.errors_per_second else "-",
        *("-" if each is None else format_duration(each / 1e6) for each in times),
        f"{rate.batch_size:.1f}" if rate.batch_size else "-",
    ]


def _session(session: SessionInfo) -> list[Cell]:
    return [
        session.id,
        session.caller or "-",
        session.device,
        " ".join(session.models) or "-",
        f"{session.steps:,}",
        format_size(session.size),
        format_duration(session.age),
        format_duration(session.idle) if session.idle >= 1 else "-",
    ]
