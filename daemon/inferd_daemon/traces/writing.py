"""Turning spools into a trace file, in a worker process so that no call waits for the GIL."""

import gzip
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import msgspec

from inferd.analysis.graph.structure import Graph
from inferd.analysis.trace.format import Event, TracedModel
from inferd.files import replacing
from inferd_daemon.ipc.children import OnStage, work
from inferd_daemon.ipc.records import CounterEvent, ModelEvent, ProfileEvent, RequestEvent
from inferd_daemon.storage import disk
from inferd_daemon.traces.spool import SpoolReader, Tally, WriteTrace, Written
from inferd_daemon.traces.timeline import Timeline

_PIDS_APART = 1_000_000


def write(task: WriteTrace, on_stage: OnStage) -> Written:
    runs = dropped = lost_profiles = 0
    folders = sorted(Path(task.folder).glob("*/"))
    models: dict[tuple[str, int, str], TracedModel] = {}
    path, encode = Path(task.path), msgspec.json.Encoder().encode
    with replacing(path) as partial:
        with partial.open("wb", buffering=1 << 20) as file:
            file.write(b'{"traceEvents":[')
            separator = b"\n"
            for index, folder in enumerate(folders):
                with closing(SpoolReader(folder)) as spool:
                    pid, profiler = index * _PIDS_APART + 1, task.header.profiler
                    timeline = Timeline(pid, task.origin_ns, profiler, _batches(spool))
                    for events in _events(spool, timeline, f"inferd engine ({folder.name})"):
                        if events:
                            file.write(separator + b",\n".join(map(encode, events)))
                            separator = b",\n"
                    models |= _models(spool, folder.name)
                runs, dropped = runs + timeline.runs, dropped + spool.dropped_runs
                lost_profiles += timeline.lost_profiles
            problem = task.header.problem or _problem(folders, lost_profiles)
            header = msgspec.structs.replace(
                task.header,
                runs=runs,
                dropped_runs=dropped,
                complete=not problem,
                problem=problem,
                models=tuple(models.values()),
            )
            file.write(b'\n],"metadata":' + encode(header) + b"}\n")
        disk.sync(partial)
    return Written(Tally(runs, dropped, path.stat().st_size), problem)


def _problem(folders: list[Path], lost_profiles: int) -> str:
    if not folders:
        return "no engine was running, or its records were deleted from the daemon's state_dir"
    if lost_profiles:
        return (
            f"the operators of {lost_profiles} of its runs were larger than its max_size, "
            "or could not be written"
        )
    return ""


def _batches(spool: SpoolReader) -> Counter[str]:
    requests = (record for record in spool.records() if isinstance(record, RequestEvent))
    return Counter(request.batch.id for request in requests if request.batch)


def _events(spool: SpoolReader, timeline: Timeline, name: str) -> Iterator[list[Event]]:
    yield [timeline.process(name)]
    has_profiles = False
    for record in spool.records():
        match record:
            case RequestEvent():
                yield list(timeline.request(record))
            case ModelEvent():
                yield list(timeline.model(record))
            case CounterEvent():
                yield list(timeline.counter(record))
            case ProfileEvent():
                has_profiles = True
    for record in spool.records() if has_profiles else ():
        if isinstance(record, ProfileEvent):
            yield list(timeline.profile(record))
    yield list(timeline.unmatched())


def _models(spool: SpoolReader, device: str) -> dict[tuple[str, int, str], TracedModel]:
    return {
        (info.model, info.version, info.digest): TracedModel(
            info.model,
            info.version,
            info.digest,
            info.provider,
            msgspec.json.decode(gzip.decompress(info.graph), type=Graph),
            device,
            info.tuning,
        )
        for info in spool.models()
    }


if __name__ == "__main__":
    work("writer", WriteTrace, write)
