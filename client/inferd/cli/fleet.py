"""Commands on several addresses. The daemons are asked in parallel, and each may fail alone."""

from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path
from threading import Thread
from typing import Any, Generic, TypeVar

from msgspec import Struct
from rich.text import Text

from inferd import sources
from inferd.analysis.trace.file import Trace
from inferd.analysis.trace.merging import merge
from inferd.cli import captures, output
from inferd.cli.tables import Cell, table
from inferd.client.blocking import Client, connect
from inferd.errors import Error
from inferd.names import new_trace_id
from inferd.types import Model, Status
from inferd.units import format_size

T = TypeVar("T")

_STATUS_SECONDS = 10.0


class Answer(Struct, Generic[T]):
    address: str
    result: T | None = None
    error: str = ""


def status(addresses: Sequence[str], as_json: bool) -> None:
    served: dict[str, dict[str, str]] = {}

    def look(client: Client) -> Status:
        models = client.models(timeout=_STATUS_SECONDS)
        served[client.address] = {model.name: model.digest for model in models}
        return client.status(timeout=_STATUS_SECONDS)

    answers = _ask(addresses, look)
    columns = "STATE HOST VERSION >UP ~DEVICES >MODELS >MEMORY >SESSIONS >JOBS TRACING"
    _show(answers, columns, _status_row, as_json)
    for each in answers:
        if daemon := each.result:
            for remark in filter(None, [*daemon.problems, *(d.warning for d in daemon.disks)]):
                output.note(f"{each.address}: {remark}")
    _compare_models({address: served[address] for address in addresses if address in served})
    _check(answers)


def load(addresses: Sequence[str], source: str, as_json: bool, **arguments: Any) -> None:
    # Downloaded and hashed once, unless it may be that no daemon needs it.
    found = source if arguments["if_absent"] else sources.resolve(source)
    answers = _ask(addresses, lambda client: client.load(found, **arguments))
    _show(answers, "~MODEL >VERSION DEVICE COMPILED", _model_row, as_json)
    _check(answers)


def start_trace(addresses: Sequence[str], as_json: bool, **options: Any) -> None:
    id = new_trace_id()
    answers = _ask(addresses, lambda client: client.start_trace(id=id, **options))
    _show(answers, "TRACE STATE ~MODELS", lambda c: [c.id, c.state, captures.scope(c)], as_json)
    _check(answers)


def stop_trace(
    addresses: Sequence[str], id: str | None, destination: Path | None, as_json: bool
) -> None:
    answers = _ask(addresses, lambda client: captures.stop(client, id))
    _show(answers, "TRACE STATE ~RUNS", lambda c: [c.id, c.state, captures.runs(c)], as_json)
    if destination and (ids := {each.address: each.result.id for each in answers if each.result}):
        pulled = _ask(list(ids), lambda client: client.pull_trace(ids[client.address]))
        by_address = {each.address: each for each in pulled}
        _save([by_address.get(each.address, each) for each in answers], destination)
    else:
        _check(answers)


def pull_trace(addresses: Sequence[str], id: str, destination: Path) -> None:
    _save(_ask(addresses, lambda client: client.pull_trace(id)), destination)


def open_trace(addresses: Sequence[str], id: str) -> Trace:
    """Merge the daemons' traces. The result's header names the hosts that are missing."""
    return _merged(_ask(addresses, lambda client: client.pull_trace(id)))


def gather(
    addresses: Sequence[str], work: Callable[[Client], T], show: Callable[[dict[str, T]], None]
) -> None:
    """Show the results of the daemons that answered, by address, and then fail if any did not."""
    answers = _ask(addresses, work)
    if results := {each.address: each.result for each in answers if each.result is not None}:
        show(results)
    _check(answers)


def _ask(addresses: Sequence[str], work: Callable[[Client], T]) -> list[Answer[T]]:
    """Run `work` on each daemon in parallel, on threads that Ctrl-C does not wait for."""

    def ask(address: str, answer: Future[Answer[T]]) -> None:
        try:
            with connect(address) as client:
                answer.set_result(Answer(address, work(client)))
        except Error as error:
            answer.set_result(Answer(address, error=str(error)))
        except Exception as error:
            answer.set_exception(error)

    answers = {address: Future[Answer[T]]() for address in addresses}
    for pair in answers.items():
        Thread(target=ask, args=pair, daemon=True).start()
    return [answer.result() for answer in answers.values()]


def _show(
    answers: Sequence[Answer[T]], columns: str, row: Callable[[T], list[Cell]], as_json: bool
) -> None:
    if as_json:
        return output.json(answers)
    failed: list[Cell] = [Text("failed", "red"), *[""] * (len(columns.split()) - 1)]
    rows = ([each.address, *(row(each.result) if each.result else failed)] for each in answers)
    return table(["ADDRESS", *columns.split()], rows)


def _check(answers: Sequence[Answer[Any]]) -> None:
    if failures := [each for each in answers if each.error]:
        for each in failures:
            output.note(
                each.error if each.address in each.error else f"{each.address}: {each.error}"
            )
        raise Error(f"{len(failures)} of {len(answers)} daemons failed")


def _merged(answers: Sequence[Answer[Any]]) -> Trace:
    if all(each.error for each in answers):
        _check(answers)
    return merge({each.address: each.error or each.result or "" for each in answers})


def _save(answers: Sequence[Answer[Any]], destination: Path) -> None:
    trace = _merged(answers)
    with captures.saving(trace.header.id):
        trace.save(destination)
    output.note(f"Saved the trace to {destination}")
    _check(answers)
    if trace.header.problem:
        output.note(f"It is incomplete: {trace.header.problem}")


def _compare_models(served: dict[str, dict[str, str]]) -> None:
    """Warn where the daemons' models differ: behind a balancer, answers would vary at random."""
    for name in sorted({name for models in served.values() for name in models}):
        usual, _ = Counter(each[name] for each in served.values() if name in each).most_common(1)[0]
        if lacking := [address for address, models in served.items() if name not in models]:
            output.note(f"Model {name} is missing on {', '.join(lacking)}")
        if odd := [address for address, each in served.items() if each.get(name, usual) != usual]:
            output.note(f"Model {name} has other content on {', '.join(odd)}")


def _status_row(daemon: Status) -> list[Cell]:
    state = "a model failed" if daemon.failed_models else "ready" if daemon.ready else "not ready"
    if daemon.problems:
        state = "not ready"
    elif any(disk.warning for disk in daemon.disks):
        state += ", disk full"
    return [
        Text(state, "green" if state == "ready" else "yellow"),
        daemon.host,
        daemon.version,
        output.since(daemon.start_time),
        ", ".join(engine.device for engine in daemon.engines),
        f"{daemon.models:,}",
        format_size(sum(engine.memory_used for engine in daemon.engines)),
        f"{sum(engine.sessions for engine in daemon.engines):,}",
        f"{daemon.jobs.queued + daemon.jobs.running:,}",
        "on" if daemon.capture else "off",
    ]


def _model_row(model: Model) -> list[Cell]:
    return [model.name, str(model.version), model.device, "before" if model.cache_hit else "now"]
