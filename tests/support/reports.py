"""Traces to report on: recorded from a model, or written out event by event."""

from datetime import UTC, datetime

import msgspec
import numpy as np

import inferd
from inferd.analysis.graph.structure import Graph
from inferd.analysis.trace.format import FORMAT_VERSION, Args, Event, Header, TracedModel, TraceFile

MINILM = "hf://Xenova/all-MiniLM-L6-v2/onnx/"
CPU = "CPUExecutionProvider"


def minilm_feed(tokens):
    names = "input_ids", "attention_mask", "token_type_ids"
    return dict.fromkeys(names, np.ones((1, tokens), np.int64))


def record(client, source, name, feed, runs=3, options=None):
    """On one thread, or on a busy machine the first node's time is that of waking the others."""
    client.load(source, name, options={"threads": 1} | (options or {}))
    with client.trace(name) as capture:
        for _ in range(runs):
            client.infer(name, feed)
    client.remove(name)
    return client.pull_trace(capture.id)


def op(node, op_type, us, provider=CPU, **args):
    return us, Args(node=node, op_type=op_type, provider=provider, **args)


def request(number, ops=(), *, queue=0, run=None, model="m", version=1, error="", **measuring):
    """The events of a request whose operators follow one another. It takes 10 µs to answer."""
    about = {"model": model, "version": version, "request_id": f"r{number}"}
    start, run = number * 1_000_000, run or sum(us for us, _ in ops)
    details = Args(**about, caller="app (7)", inputs="x=float32[1]", error=error)
    running = Args(**about, profiled=bool(ops), **measuring)
    events = [
        Event("X", model, 1, 2, "request", start, queue + run + 10, details),
        Event("X", "queue", 1, 2, "queue", start, queue, Args(**about)),
        Event("X", "run", 1, 2, "run", start := start + queue, run, running),
    ]
    for us, args in ops:
        named = msgspec.structs.replace(args, **about)
        events.append(Event("X", args.op_type, 1, 2, "op", start, us, named))
        start += us
    return events


def written(*requests, provider=CPU, nodes=(), weights=None, **header):
    """A trace whose header describes version 1 of the model `m`."""
    graph = Graph(tuple(nodes), (), (), weights or {}, {})
    usual = {
        "format_version": FORMAT_VERSION,
        "id": "t1",
        "start_time": datetime.now(UTC),
        "host": "here",
        "runs": len(requests),
        "dropped_runs": 0,
        "complete": True,
        "profiler": "run",
        "versions": {},
        "device": {"architecture": "x86_64", "cores": 2},
        "models": (TracedModel("m", 1, "digest", provider, graph),),
    }
    events = [event for each in requests for event in each]
    return inferd.Trace(msgspec.json.encode(TraceFile(events, Header(**usual | header))))
