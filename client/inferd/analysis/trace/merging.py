"""Making one trace of a fleet's, with a group of tracks for each host."""

import io
from collections import defaultdict
from collections.abc import Iterator, Mapping
from datetime import datetime, timedelta
from itertools import count

import msgspec
from msgspec.structs import replace

from inferd.analysis.trace.columns import Version
from inferd.analysis.trace.file import Trace
from inferd.analysis.trace.format import Event, Header, Host, TracedModel

_PIDS_APART = 100_000
"""The numbers of a process's tracks follow its own."""


def merge(by_address: Mapping[str, Trace | str]) -> Trace:
    """Merge the trace of each address. A string says why a host has none; at least one must."""
    traces = {address: part for address, part in by_address.items() if isinstance(part, Trace)}
    headers = [trace.header for trace in traces.values()]
    start, pids = min(header.start_time for header in headers), count(1, _PIDS_APART)
    newest = max(headers, key=lambda header: header.start_time)
    models: dict[bytes, TracedModel] = {}
    hosts, file, encode = [], io.BytesIO(), msgspec.json.Encoder().encode
    file.write(b'{"traceEvents":[')
    separator = b"\n"
    for address, part in by_address.items():
        if isinstance(part, str):
            hosts.append(Host(address, problem=part))
            continue
        numbers = _renumber(part.header, models)
        hosts.append(_host(address, part.header, numbers, newest.id))
        for event in _shifted_events(part, address, start, pids, numbers):
            file.write(separator + encode(event))
            separator = b",\n"
    problems = [f"{host.address}: {host.problem}" for host in hosts if host.problem]
    header = replace(
        headers[0],
        id=newest.id,
        start_time=start,
        host=f"{len(hosts)} hosts",
        runs=sum(header.runs for header in headers),
        dropped_runs=sum(header.dropped_runs for header in headers),
        complete=not problems,
        problem="; ".join(problems),
        models=tuple(models.values()),
        hosts=tuple(hosts),
    )
    file.write(b'\n],"metadata":' + encode(header) + b"}\n")
    return Trace(file.getvalue())


def _renumber(header: Header, models: dict[bytes, TracedModel]) -> dict[Version, int]:
    """Each daemon counts versions by itself. Here, one number means one optimised graph."""
    numbers, versions = {}, defaultdict[str, set[int]](set)
    for model in models.values():
        versions[model.name].add(model.version)
    for model in header.models:
        content = msgspec.json.encode(replace(model, version=0, device=""), order="deterministic")
        if content not in models:
            taken = versions[model.name]
            number = max(taken) + 1 if model.version in taken else model.version
            models[content] = replace(model, version=number)
            taken.add(number)
        numbers[model.name, model.version] = models[content].version
    return numbers


def _host(address: str, header: Header, numbers: Mapping[Version, int], id: str) -> Host:
    devices = [facts.get("name", "") for facts in header.accelerators.values() or [header.device]]
    changed = {f"{n}:{new}": f"{n}:{own}" for (n, own), new in numbers.items() if new != own}
    problem = header.problem or ("" if header.complete else "it was still being recorded")
    if header.id != id:
        problem = f"its part is from an earlier capture, {header.id}"
    return Host(address, header.host, ", ".join(dict.fromkeys(devices)), problem, changed)


def _shifted_events(
    trace: Trace, address: str, start: datetime, pids: Iterator[int], numbers: Mapping[Version, int]
) -> Iterator[Event]:
    """Hosts share no monotonic clock, so they line up only as well as their wall clocks agree."""
    later_us = (trace.header.start_time - start) // timedelta(microseconds=1)
    shifts: dict[int, int] = {}
    for event in trace.iter_events():
        if event.pid not in shifts:
            shifts[event.pid] = next(pids) - event.pid
        args, shift = event.args, shifts[event.pid]
        event.pid, event.tid = event.pid + shift, event.tid and event.tid + shift
        args.version = numbers.get((args.model, args.version), args.version)
        if event.ts is not None:
            event.ts += later_us
        if event.cat == "request":
            args.host = address
        elif event.name == "process_name":
            args.name = f"{address} {args.name}"
        yield event
