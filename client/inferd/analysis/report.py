"""Where the time in a trace went."""

from collections import defaultdict
from collections.abc import Iterator

from msgspec import Struct

from inferd.analysis.format import Event, TraceFile


class OperatorTime(Struct, frozen=True):
    op_type: str
    calls: int
    self_us: float
    share: float


class NodeTime(Struct, frozen=True):
    model: str
    node: str
    op_type: str
    calls: int
    self_us: float
    share: float


class Report(Struct, frozen=True, kw_only=True):
    """Self time leaves out the operators inside an operator, so shares add up to one."""

    id: str
    models: list[str]
    runs: int
    dropped_runs: int
    complete: bool
    problem: str
    queue_us: float
    run_us: float
    operators: list[OperatorTime]
    nodes: list[NodeTime]
    findings: list[object]


def build_report(trace: TraceFile) -> Report:
    by_node: dict[tuple[str, str, str], list[float]] = defaultdict(list)
    by_type: dict[str, list[float]] = defaultdict(list)
    for event, self_us in _self_times(trace.events):
        by_node[event.args.model, event.args.node, event.args.op_type].append(self_us)
        by_type[event.args.op_type].append(self_us)
    total = sum(map(sum, by_type.values())) or 1.0
    operators = [OperatorTime(op, len(us), sum(us), sum(us) / total) for op, us in by_type.items()]
    nodes = [NodeTime(*key, len(us), sum(us), sum(us) / total) for key, us in by_node.items()]
    header = trace.header
    return Report(
        id=header.id,
        models=sorted({model.name for model in header.models}),
        runs=header.runs,
        dropped_runs=header.dropped_runs,
        complete=header.complete,
        problem=header.problem,
        queue_us=sum(event.dur or 0 for event in trace.events if event.cat == "queue"),
        run_us=sum(event.dur or 0 for event in trace.events if event.cat == "run"),
        operators=sorted(operators, key=lambda row: -row.self_us),
        nodes=sorted(nodes, key=lambda row: -row.self_us),
        findings=[],
    )


def _self_times(events: list[Event]) -> Iterator[tuple[Event, float]]:
    """Each operator with its duration, less that of the operators inside it."""
    operators = [event for event in events if event.cat == "op"]
    operators.sort(key=lambda event: (event.pid, event.tid, event.ts, -(event.dur or 0)))
    own = [event.dur or 0.0 for event in operators]
    enclosing: list[int] = []
    for index, event in enumerate(operators):
        while enclosing and not _contains(operators[enclosing[-1]], event):
            enclosing.pop()
        if enclosing:
            own[enclosing[-1]] -= event.dur or 0
        enclosing.append(index)
    return zip(operators, own, strict=True)


def _contains(outer: Event, inner: Event) -> bool:
    same_track = (outer.pid, outer.tid) == (inner.pid, inner.tid)
    return same_track and (inner.ts or 0) < (outer.ts or 0) + (outer.dur or 0)
