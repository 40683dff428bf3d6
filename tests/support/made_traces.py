"""Traces whose times a test chooses, so that nothing depends on the machine's speed."""

from datetime import UTC, datetime

import msgspec

import inferd
from inferd.analysis.graph.structure import Graph, Node
from inferd.analysis.trace.format import Args, Event, Header, TracedModel

PROVIDER = "CPUExecutionProvider"


def run(operators, *, model="m", version=1, queue_us=0, profiled=True, **details):
    """One run. `operators` has the time of each node, by a name that ends in its type."""
    return model, version, operators, queue_us, profiled, details


def trace(runs, **header):
    """The runs one after another, in models that are chains of their nodes."""
    events, nodes, now = [], {}, 0
    for number, (model, version, operators, queue_us, profiled, details) in enumerate(runs):
        about = {"model": model, "version": version, "request_id": f"r{number}"}
        times = {name: round(us) for name, us in operators.items()}
        nodes.setdefault((model, version), {}).update(times)
        run_us = sum(times.values())
        details = {"inputs": "x=float32[1,4]"} | details
        if (size := details.pop("batch_size", 1)) > 1:
            about |= {"batch_id": f"b{number}", "batch_size": size}
        for lane in range(size):
            its = about | ({"request_id": f"r{number}.{lane}"} if lane else {})
            events += [
                _span("request", now, queue_us + run_us, lane, **its, **details),
                _span("queue", now, queue_us, lane, **its),
                _span("run", now + queue_us, run_us, lane, **its, profiled=profiled),
            ]
        now += queue_us
        for name, us in times.items():
            if profiled:
                node = {"node": name, "op_type": _type(name), "provider": PROVIDER}
                events.append(_span("op", now, us, **about, **node))
            now += us
        now += 10
    facts = {
        "format_version": 1,
        "id": "made",
        "start_time": datetime(2026, 1, 1, tzinfo=UTC),
        "host": "here",
        "runs": sum(event.cat == "request" for event in events),
        "dropped_runs": 0,
        "complete": True,
        "profiler": "run",
        "versions": {"onnxruntime": "1.32.0"},
        "device": {"name": "A CPU", "cores": 2},
        "models": [TracedModel(*key, "0" * 64, PROVIDER, _chain(n)) for key, n in nodes.items()],
    }
    whole = {"traceEvents": events, "metadata": Header(**facts | header)}
    return inferd.Trace(msgspec.json.encode(whole))


def saved(made, path):
    made.save(path)
    return path


def _span(category, start, duration, lane=0, **args):
    return Event("X", category, 1, 2 + lane, category, start, duration, Args(**args))


def _type(name):
    return name.rpartition("/")[2].partition("_")[0]


def _chain(names):
    nodes = [Node(name, _type(name), (f"t{i}",), (f"t{i + 1}",)) for i, name in enumerate(names)]
    return Graph(tuple(nodes), ("t0",), (f"t{len(nodes)}",), {}, {})
