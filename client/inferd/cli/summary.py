"""What `status` prints. Scripts poll it, so this module imports neither typer nor rich."""

from inferd.cli import captures, output
from inferd.client.blocking import connect
from inferd.transport.addresses import fleet
from inferd.types import Engine, JobTotals, Status
from inferd.units import format_size


def print_status(address: str | None, as_json: bool) -> None:
    if several := fleet(address):
        from inferd.cli.fleet import status

        status(several, as_json)
        return
    with connect(address) as client:
        daemon = client.status()
    if as_json:
        output.json(daemon)
    else:
        output.fields(describe(daemon))


def describe(daemon: Status) -> dict[str, str | list[str]]:
    state = "ready" if daemon.ready else "not ready"
    uptime = output.since(daemon.start_time)
    return {
        "daemon": f"{state}, inferd {daemon.version}, pid {daemon.pid}, up {uptime}",
        "problem": list(daemon.problems),
        "warning": [disk.warning for disk in daemon.disks if disk.warning],
        "balancer": f"this is one of its daemons, on {daemon.host}" if daemon.balanced else "",
        "address": list(daemon.addresses),
        "http": daemon.http_url,
        "metrics": daemon.metrics_address and f"http://{daemon.metrics_address}/metrics",
        "engine": [_engine(engine) for engine in daemon.engines],
        "memory": [_memory(engine) for engine in daemon.engines],
        "models": f"{daemon.models:,} ({daemon.warm_models:,} warm)",
        "not loaded": [f"{name}: {why}" for name, why in daemon.failed_models.items()],
        "sessions": _sessions(daemon.engines),
        "jobs": _jobs(daemon.jobs),
        "tracing": captures.recordings(daemon) or "off",
    }


def _sessions(engines: tuple[Engine, ...]) -> str | list[str]:
    return [
        f"{each.sessions:,} on {each.device}, keeping {format_size(each.session_size)} "
        f"of {format_size(each.total_session_size)}"
        for each in engines
        if each.sessions
    ] or "none"


def _jobs(jobs: JobTotals) -> str:
    counts = f"{jobs.queued:,} queued, {jobs.running:,} running, {jobs.ended:,} ended"
    blocked = "; none starts until some are removed" if jobs.size > jobs.max_size else ""
    return f"{counts}, in {format_size(jobs.size)} of {format_size(jobs.max_size)}{blocked}"


def _engine(engine: Engine) -> str:
    process = f"pid {engine.pid}" if engine.pid else "idle" if engine.idle else "restarting"
    restarts = output.count(engine.restarts, "restart")
    runtime = f"onnxruntime {engine.runtime_version}, {engine.profiler} profiler"
    return f"{engine.device}, {runtime}, {process}, {restarts}" + (
        f": {engine.problem}" if engine.problem else ""
    )


def _memory(engine: Engine) -> str:
    used, budget = format_size(engine.memory_used), format_size(engine.memory_budget)
    return f"{used} of {budget} on {engine.device}"
