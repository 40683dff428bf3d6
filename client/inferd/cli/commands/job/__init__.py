"""`infer-ctl job`: calls that the daemon keeps until they have run."""

from collections import Counter
from datetime import datetime
from typing import Annotated

import typer
from rich.text import Text

from inferd.cli import flags, output
from inferd.cli.completion import model_names
from inferd.cli.output import showing_progress
from inferd.cli.tables import Cell, table
from inferd.cli.values import check_destination, print_outputs
from inferd.client.blocking import Client, connect
from inferd.client.job import Job
from inferd.errors import Error, NotFound
from inferd.transport.waiting import deadline_after, time_left
from inferd.types import JobState, Progress
from inferd.units import format_duration, format_size

app = flags.group(
    "job",
    "Submit work, go away, and fetch its results later.",
    flags.examples("infer-ctl job submit m --inputs x.npz", "infer-ctl job result ID -o y.npz"),
)
flags.add_commands(app, submit="inferd.cli.commands.job.submit")

Id = Annotated[str, typer.Argument(metavar="ID", help="The job's id.")]
Ids = Annotated[list[str] | None, typer.Argument(metavar="ID", help="The jobs' ids.")]
OfModel = Annotated[
    str | None,
    typer.Option("--model", metavar="NAME", help="This model's jobs.", autocompletion=model_names),
]
InGroup = Annotated[str | None, typer.Option("--group", metavar="LABEL", help="This group's jobs.")]
InState = Annotated[JobState | None, typer.Option("--state", help="The jobs in this state.")]
Every = Annotated[bool, typer.Option("--all", help="Every job.")]

_STYLES = {"running": "yellow", "succeeded": "green", "failed": "red", "cancelled": "dim"}


@app.command("list", epilog=flags.examples("infer-ctl job list --state failed"))
def list_(
    model: OfModel = None,
    state: InState = None,
    group: InGroup = None,
    limit: Annotated[int, typer.Option(metavar="N", min=0, help="How many; 0 is all.")] = 50,
    address: flags.Address = None,
    as_json: flags.Json = False,
) -> None:
    """List jobs, newest first."""
    with connect(address) as client:
        jobs = client.jobs(
            model=model, state=state, group=group, limit=limit + 1 if limit else None
        )
        _check_model(client, model, bool(jobs))
    shown = jobs[: limit or None]
    if as_json:
        output.json(shown)
    elif shown:
        _print_table(shown)
    if len(jobs) > len(shown):
        output.note("There are older ones; raise --limit to see them.")
    elif not jobs:
        output.note("There are no such jobs." if model or state or group else "There are no jobs.")


@app.command(epilog=flags.examples("infer-ctl job show 1042-9f3a1c"))
def show(id: Id, address: flags.Address = None, as_json: flags.Json = False) -> None:
    """Show one job."""
    with connect(address) as client:
        job = client.job(id)
    if as_json:
        return output.json(job)
    output.heading(f"Job {job.id}: {job.state}")
    return output.fields(
        {
            "error": job.error,
            "model": _model(job),
            "priority": job.priority,
            "submitted": _time(job.create_time) + (f" by {job.owner}" if job.owner else ""),
            "started": _time(job.start_time),
            "ended": _time(job.end_time),
            "group": job.group,
            "key": job.key,
            "size": format_size(job.size),
        }
    )


@app.command(epilog=flags.examples("infer-ctl job wait 1042-9f3a1c --timeout 5m"))
def wait(
    ids: Ids = None,
    model: OfModel = None,
    group: InGroup = None,
    every: Every = False,
    timeout: flags.Timeout = None,
    address: flags.Address = None,
    as_json: flags.Json = False,
) -> None:
    """Wait until jobs end. It fails unless they all succeed."""
    deadline, ended = deadline_after(timeout), list[Job]()
    with connect(address) as client, showing_progress() as progress:
        for job in (jobs := _choose(client, ids, model, group, every)):
            progress(Progress("waiting", len(ended), len(jobs), "jobs"))
            ended.append(job.wait(time_left(deadline)))
    if group and not ended:  # A misspelt group must not pass for a success.
        raise NotFound(f"there is no job in the group {group!r}")
    _report(ended, as_json, as_one=len(ids or ()) == 1)
    if failed := [job for job in ended if job.error]:
        more = f" (and {len(failed) - 1:,} more did not succeed)" if len(failed) > 1 else ""
        raise Error(f"job {failed[0].id}: {failed[0].error}{more}")


@app.command(epilog=flags.examples("infer-ctl job cancel --model minilm"))
def cancel(
    ids: Ids = None,
    model: OfModel = None,
    group: InGroup = None,
    every: Every = False,
    address: flags.Address = None,
    as_json: flags.Json = False,
) -> None:
    """Cancel jobs. One that has ended keeps its outcome."""
    with connect(address) as client, showing_progress() as progress:
        jobs = [job for job in _choose(client, ids, model, group, every) if ids or not job.done]
        for number in reversed(range(len(jobs))):  # Newest first, so that none starts.
            progress(Progress("cancelling", len(jobs) - number, len(jobs), "jobs"))
            jobs[number] = jobs[number].cancel()
    _report(jobs, as_json, as_one=len(ids or ()) == 1)


@app.command(epilog=flags.examples("infer-ctl job result 1042-9f3a1c -o outputs.npz"))
def result(
    id: Id,
    destination: flags.Destination = None,
    timeout: flags.Timeout = None,
    force: flags.Force = False,
    address: flags.Address = None,
    as_json: flags.Json = False,
) -> None:
    """Wait for a job's outputs, and show or save them."""
    check_destination(destination, force)
    with connect(address) as client:
        print_outputs(client.job(id).result(timeout), destination, as_json)


@app.command(epilog=flags.examples("infer-ctl job remove --state succeeded"))
def remove(
    ids: Ids = None,
    model: OfModel = None,
    state: InState = None,
    group: InGroup = None,
    every: Every = False,
    address: flags.Address = None,
    as_json: flags.Json = False,
) -> None:
    """Delete jobs that have ended, with their results."""
    _check_choice(ids, bool(model or state or group or every))
    with connect(address) as client:
        chosen: list[str | None] = [*ids] if ids else [None]
        count = sum(client.remove_jobs(id, model=model, state=state, group=group) for id in chosen)
        _check_model(client, model, bool(count))
    output.result({"count": count}, f"Removed {output.count(count, 'job')}", as_json)


def _check_choice(ids: list[str] | None, by_flags: bool) -> None:
    if bool(ids) == by_flags:
        raise typer.BadParameter("choose the jobs by their ids, or else by flags such as --all")


def _choose(
    client: Client, ids: list[str] | None, model: str | None, group: str | None, every: bool
) -> list[Job]:
    """Find the jobs with these ids, or else those that match the flags, oldest first."""
    _check_choice(ids, bool(model or group or every))
    if ids:
        return [*map(client.job, ids)]
    _check_model(client, model, bool(jobs := client.jobs(model=model, group=group, limit=None)))
    return jobs[::-1]


def _check_model(client: Client, model: str | None, has_jobs: bool) -> None:
    """Refuse an unknown model, unless it has jobs, as a removed model may."""
    if model and not has_jobs:
        client.model(model)


def _report(jobs: list[Job], as_json: bool, as_one: bool) -> None:
    if as_one:
        return output.result(jobs, f"Job {jobs[0].id}: {jobs[0].state}", as_json)
    counts = Counter(job.state for job in jobs)
    summary = ", ".join(f"{count:,} {state}" for state, count in counts.items())
    return output.result(jobs, summary or "There are no such jobs.", as_json)


def _print_table(jobs: list[Job]) -> None:
    def row(job: Job) -> list[Cell]:
        took = job.start_time and job.end_time and (job.end_time - job.start_time).total_seconds()
        state = Text(job.state, style=_STYLES.get(job.state, ""))
        spent = format_duration(took) if took else "-"
        return [job.id, state, _model(job), _time(job.create_time), spent, job.error]

    columns = ["ID", "STATE", "MODEL", "SUBMITTED", ">TOOK", "~ERROR"]
    columns = columns if any(job.error for job in jobs) else columns[:-1]
    table(columns, (row(job)[: len(columns)] for job in jobs))


def _model(job: Job) -> str:
    return f"{job.model}, version {job.version}" if job.version else job.model


def _time(moment: datetime | None) -> str:
    return output.local_time(moment) if moment else ""
