"""Joining CUPTI's activity to requests and nodes, on records whose times the test chooses."""

import csv
import gzip
import io
import json
import random

import msgspec
import pytest

import inferd
import made_traces
from harness import infer_ctl
from inferd.analysis.graph.structure import Graph
from inferd.analysis.trace.merging import merge
from inferd_daemon.ipc.records import (
    Batch,
    GpuActivity,
    GpuWork,
    ModelInfo,
    Profile,
    ProfileEvent,
    RequestEvent,
)
from inferd_daemon.traces.spool import SpoolWriter, WriteTrace
from inferd_daemon.traces.writing import write
from traced import contains, spans

CUDA, CPU = "CUDAExecutionProvider", "CPUExecutionProvider"
THREAD, START_US = 41, 1000


def ns(us):
    return round((START_US + us) * 1000)


def work(launched_us, *, us=2.5, after_us=8, stream=14, thread=THREAD, size=None):
    """A kernel or a copy, whose launch takes 4 µs. Times count from the start of the run."""
    start = launched_us + after_us
    launch = thread, ns(launched_us), ns(launched_us + 4)
    return GpuWork(0, stream, ns(start), ns(start + us), launch, size)


def profile(nodes, origin_us=0):
    """onnxruntime's file, for nodes that are a name, a start, a duration and maybe a provider."""
    events = [
        {
            "cat": "Node",
            "name": f"{name}_kernel_time",
            "tid": THREAD,
            "ts": origin_us + ts,
            "dur": dur,
            "args": {
                "op_name": name.partition("_")[0],
                "provider": provider[0] if provider else CUDA,
            },
        }
        for name, ts, dur, *provider in sorted(nodes, key=lambda node: node[1] + node[2])
    ]
    whole = {"cat": "Session", "name": "model_run", "tid": THREAD, "ts": origin_us}
    whole["dur"] = max(node[1] + node[2] for node in nodes) + 5
    return Profile(ns(-origin_us), json.dumps([*events, whole]).encode())


def request(nodes, activity, *, run_us=500, **fields):
    usual = {
        "request_id": "r",
        "thread": THREAD,
        "arrival_ns": ns(-20),
        "profile": profile(nodes) if nodes else None,
        "gpu": GpuActivity(names=["kernel"], work=activity) if activity else None,
    }
    return RequestEvent(
        model="m",
        version=1,
        caller="",
        queue_ns=(ns(-5), ns(-4)),
        run_ns=(ns(0), ns(run_us)),
        answer_ns=ns(run_us + 10),
        inputs="",
        outputs="",
        **usual | fields,
    )


@pytest.fixture
def written(tmp_path):
    def written(*records, profiler="run", max_size=1 << 24):
        (folder := tmp_path / "spool" / "cuda:0").mkdir(parents=True)
        spool = SpoolWriter(folder, max_size)
        graph = gzip.compress(msgspec.json.encode(Graph((), (), (), {}, {})))
        spool.append(ModelInfo(model="m", version=1, digest="0", provider=CUDA, graph=graph))
        for record in records:
            spool.append(record)
        spool.close()
        header, path = made_traces.trace([], profiler=profiler).header, tmp_path / "trace.json"
        write(WriteTrace(str(folder.parent), 0, header, str(path)), lambda *_: None)
        return inferd.Trace.open(path)

    return written


def nodes_of(trace, category="kernel"):
    return [event.args.node for event in spans(trace, category)]


def chain(count, *, kernel_us=2.5):
    """Nodes of 15 µs with one launch each, and their kernels."""
    nodes = [(f"{('Add', 'MatMul')[n % 2]}_{n}", 20 * n, 15) for n in range(count)]
    return nodes, [work(ts + 5, us=kernel_us) for _, ts, _ in nodes]


@pytest.mark.parametrize("delay_us", [0, 37, 412, 2900])
@pytest.mark.parametrize("profiler", ["run", "session"])
def test_a_kernel_finds_its_node_however_late_the_profile_began(written, delay_us, profiler):
    chance, now = random.Random(delay_us), 0
    nodes, activity, expected = [], [], []
    for number in range(300):
        kernels = chance.choice([0, 1, 1, 1, 2])
        before, after = chance.uniform(2, 9), chance.uniform(1, 4)
        nodes.append((f"Add_{number}", int(now), int(length := before + 6 * kernels + after)))
        activity += [work(delay_us + now + before + 6 * n) for n in range(kernels)]
        expected += [f"Add_{number}"] * kernels
        now += length + chance.uniform(3, 8)
    records = [request(nodes, activity, run_us=int(now) + 3000)]
    if profiler == "session":
        whole = profile(nodes, origin_us=700)
        first = msgspec.structs.replace(records[0], profile=Profile(whole.origin_ns, b""))
        records = [first, ProfileEvent(model="m", version=1, profile=whole)]
    trace = written(*records, profiler=profiler)
    assert nodes_of(trace) == expected
    assert abs(spans(trace, "op")[0].ts - START_US - delay_us) <= 3
    assert all(contains(spans(trace, "run")[0], op) for op in spans(trace, "op"))


def test_two_launches_that_would_fit_in_one_node_go_to_a_node_each(written):
    nodes = [("MatMul_0", 0, 60), ("Relu_1", 65, 12)]
    assert nodes_of(written(request(nodes, [work(150), work(170)]))) == ["MatMul_0", "Relu_1"]


def test_a_kernel_belongs_to_the_innermost_node_at_its_launch_and_not_at_its_start(written):
    nodes = [("Loop_0", 0, 100), ("Add_1", 10, 8), ("Mul_2", 30, 8), ("Neg_3", 110, 8)]
    kernels = [work(at, after_us=100) for at in (12, 32, 112)]
    trace = written(request(nodes, [*kernels, work(60, size=8)], run_us=300))
    assert nodes_of(trace) == ["Add_1", "Mul_2", "Neg_3"]
    assert nodes_of(trace, "memcpy") == ["Loop_0"]


def test_work_from_outside_the_nodes_has_only_its_request(written):
    unknown = msgspec.structs.replace(work(107), launch=None)
    activity = [work(5, size=64), work(105), work(106, thread=99), unknown, work(400, size=32)]
    trace = written(request([("Add_0", 10, 15)], activity))
    assert (nodes_of(trace), nodes_of(trace, "memcpy")) == (["Add_0", "", ""], ["", ""])
    assert {e.args.request_id for e in spans(trace, "kernel") + spans(trace, "memcpy")} == {"r"}
    report = trace.report()
    assert (report.operators[0].gpu_us, report.gpu.kernel_us, report.gpu.copy_us) == (2.5, 7.5, 5)


def test_a_batchs_kernels_appear_once_under_its_first_request(written):
    batch = Batch("b", 2, THREAD)
    later = request(*chain(2), batch=batch, request_id="later", thread=50)
    first = request([], [], batch=batch, request_id="first", thread=51, arrival_ns=ns(-30))
    kernels = spans(written(later, first), "kernel")
    assert [(each.args.request_id, each.args.batch_id, each.args.node) for each in kernels] == [
        ("first", "b", "Add_0"),
        ("first", "b", "MatMul_1"),
    ]


def test_kernels_that_overlap_in_a_stream_keep_their_times_but_not_their_overlap(written):
    trace = written(request([], [work(0, us=10), work(5, us=10), work(5, us=10, stream=15)]))
    first, second, elsewhere = spans(trace, "kernel")
    assert (first.ts + first.dur, second.dur, second.args.gpu_ns) == (second.ts, 5, 10_000)
    assert (elsewhere.dur, first.tid == second.tid != elsewhere.tid) == (10, True)


def test_kernels_count_towards_the_size_of_a_capture(written):
    calls = [request([], chain(100)[1], request_id=f"r{n}") for n in range(50)]
    trace = written(*calls, max_size=500_000)
    assert trace.path.stat().st_size < 500_000
    assert len(spans(trace, "kernel")) == 100 * trace.header.runs > 0


def test_the_report_has_gpu_time_beside_launch_time_in_each_form(written):
    nodes, activity = chain(4)
    trace = written(request([*nodes, ("Reshape_4", 80, 3)], activity, run_us=90))
    expected = {"Add": (30, 5), "MatMul": (30, 5), "Reshape": (3, 0)}
    assert {row.op_type: (row.self_us, row.gpu_us) for row in trace.report().operators} == expected
    assert merge({"a": trace, "b": trace}).report().operators[0].gpu_us == 10
    table = infer_ctl("trace", "report", trace.path, "--by", "operator", "--csv").stdout
    assert [row["gpu_us"] for row in csv.DictReader(io.StringIO(table))] == ["5.0", "5.0", "0.0"]
    for flags in ([], ["--by", "operator"], ["--by", "node"]):
        assert "GPU TIME" in infer_ctl("trace", "report", trace.path, *flags).stdout
    assert "GPU time" in trace.to_html()


def test_many_short_kernels_on_an_idle_gpu_are_bound_by_launches(written):
    (finding,) = written(request(*chain(20), run_us=400, usual_ns=200_000)).report().findings
    assert (finding.kind, finding.at_stake_us) == ("launch_bound", 150)
    assert "idle for 75%" in finding.message
    assert "--cuda-graph" in finding.advice


@pytest.mark.parametrize(
    "record",
    [
        pytest.param(request(*chain(20, kernel_us=18), run_us=400), id="busy"),
        pytest.param(request(*chain(20), run_us=400, usual_ns=60_000), id="only when profiled"),
        pytest.param(request(*chain(3), run_us=400), id="few kernels"),
        pytest.param(request([], chain(20)[1]), id="a graph already"),
        pytest.param(
            request([*chain(20)[0], ("Conv_20", 400, 900, CPU)], chain(20)[1], run_us=1305),
            id="waits for the CPU's nodes",
        ),
    ],
)
def test_other_runs_are_not_bound_by_launches(written, record):
    assert "launch_bound" not in [finding.kind for finding in written(record).report().findings]
