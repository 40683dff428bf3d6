"""Reading traces in tests."""

from collections import defaultdict


def spans(trace, category):
    return [event for event in trace.events if event.cat == category]


def model_events(trace):
    return [event.name for event in spans(trace, "model")]


def contains(outer, inner):
    same_track = (outer.pid, outer.tid) == (inner.pid, inner.tid)
    return same_track and outer.ts <= inner.ts and inner.ts + inner.dur <= outer.ts + outer.dur


def assert_well_formed(trace, operators):
    """Each request holds its wait and then its run, which holds exactly these operators.

    In a batch, only one request has them.
    """
    by_request = defaultdict(lambda: defaultdict(list))
    for event in trace.events:
        if event.args.request_id:
            by_request[event.args.request_id][event.cat].append(event)
    assert len(by_request) == trace.header.runs > 0
    for parts in by_request.values():
        (request,), (queue,), (run,) = parts["request"], parts["queue"], parts["run"]
        assert contains(request, queue)
        assert contains(request, run)
        assert queue.ts + queue.dur <= run.ts
        is_first = not run.args.batch_id or bool(parts["batch"])
        assert [op.args.op_type for op in parts["op"]] == (operators if is_first else [])
        assert all(contains(run, op) for op in parts["op"])
