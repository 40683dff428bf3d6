"""The report of a trace: its figures, its tables, and files that are no trace."""

import csv
import io
import re
import subprocess
import sys

import msgspec
import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

import inferd
import made_traces
import small_models
from command_line import InProcess, on_terminal
from harness import BIN, infer_ctl
from inferd.analysis.graph.modules import module_of, node_modules
from inferd.analysis.graph.structure import Graph, Node
from inferd.analysis.trace.format import Event
from inferd.analysis.trace.timings import percentiles, self_times
from reports import op, record, request, written

LAYER = "/encoder/layer.10/intermediate/dense"
SHAPES = {"inputs": "float32[100,100] float32[100,100]", "outputs": "float32[100,100]"}


@pytest.fixture
def ctl(capsys):
    return InProcess(capsys)


@pytest.fixture
def trace(tmp_path):
    """Five runs, in which a MatMul takes from 100 to 500 µs."""

    def run(number):
        ops = [
            op(f"{LAYER}/MatMul_quant", "DynamicQuantizeMatMul", 100 * number, **SHAPES),
            op(f"{LAYER}/Add", "Add", 30),
            op("/pooler/Add", "Add", 70),
        ]
        measuring = {"usual_us": 100 * number + 90, "writing_us": 40, "peak_bytes": 1000 * number}
        return request(number, ops, queue=number, run=100 * number + 150, **measuring)

    trace = written(*map(run, range(1, 6)))
    trace.save(tmp_path / "trace.json")
    return trace


@given(st.lists(st.integers(0, 10**7), min_size=1))
def test_percentiles_agree_with_numpy(times):
    found = msgspec.structs.astuple(percentiles(times))
    expected = len(times), sum(times), *np.percentile(times, [0, 10, 50, 90, 99, 100])
    assert found == pytest.approx(expected, abs=0.01)


@given(st.permutations(range(6)))
def test_self_time_leaves_out_what_is_inside_on_the_same_track(order):
    spans = [(1, 0, 100, 30), (1, 0, 60, 40), (1, 10, 20, 20), (1, 60, 10, 10), (1, 100, 5, 5)]
    spans.append((2, 20, 50, 50))
    events = [Event("X", "", 1, spans[i][0], "op", *spans[i][1:3]) for i in order]
    assert [own for _, own in self_times(events)] == [spans[i][3] for i in order]


def test_the_self_times_of_a_loop_and_its_body_add_up_to_the_loop(client, name):
    trace = record(client, small_models.counter(), name, {"n": np.array(7)})
    report = trace.report()
    assert {row.op_type: row.calls for row in report.operators}["Add"] == 21
    loops = [event.dur for event in trace.events if event.args.op_type == "Loop"]
    assert report.operators_us == sum(loops)


@pytest.mark.parametrize(
    ("node", "module"),
    [
        ("/a/b/MatMul", "/a/b"),
        ("/a/b/MatMul_quant_scales_mul", "/a/b"),
        ("/a/b/MatMul/MatMulAddFusion", "/a/b"),
        ("/a/b/Mul/LayerNormFusion/_token_3", "/a/b"),
        ("/a/b/MatMul/MatMulScaleFusion//MatmulTransposeFusion/", "/a/b"),
        ("/a/b/Relu_output_0_nchwc", "/a/b"),
        ("/a/b/Add_output_0_DequantizeLinear/duplicated_token_2", "/a/b"),
        ("/FeatureFusion/Conv_token_1", "/FeatureFusion"),
        ("net/dense/BiasAdd;net/dense/MatMul", "net/dense"),
        ("/Add", "/"),
        ("Slice_5/GatherSliceToSplitFusion", ""),
        ("", ""),
    ],
)
def test_a_module_outlasts_fusion_and_renaming(node, module):
    assert module_of(node) == module


def test_a_node_with_no_telling_name_takes_the_module_of_its_output_or_neighbour():
    nodes = (
        Node("x_QuantizeLinear", "QuantizeLinear", ("x",), ("q",)),
        Node("/a/MatMul", "MatMul", ("q",), ("h",)),
        Node("Gelu", "Gelu", ("h",), ("/b/Mul_output_0",)),
        Node("Add_7", "Add", ("x",), ("y",)),
    )
    assert list(node_modules(Graph(nodes, (), (), {}, {})).values()) == ["/a", "/a", "/b", ""]


def test_time_is_split_by_operator_node_and_module(trace):
    report = trace.report()
    by_type = [(row.op_type, row.calls, row.self_us, row.share) for row in report.operators]
    assert by_type == [("DynamicQuantizeMatMul", 5, 1500, 0.75), ("Add", 10, 500, 0.25)]
    node = report.nodes[0]
    spread = node.min_us, node.p10_us, node.p50_us, node.p90_us, node.p99_us, node.max_us
    assert spread == (100, 140, 300, 460, 496, 500)
    assert (node.macs, node.bytes_moved, node.gflops) == (10**6, 120_000, 6.667)
    by_module = [(row.module, row.nodes, row.calls, row.p50_us) for row in report.modules]
    assert by_module == [(LAYER, 2, 10, 330), ("/pooler", 1, 5, 70)]


def test_it_says_what_is_outside_operators_and_what_measuring_added(trace):
    report = trace.report()
    assert (report.operators_us, report.outside_operators_us) == (2000, 5 * 10)
    assert (report.overhead.added_us, report.overhead.writing_us) == (60, 40)
    assert (report.latency.p50_us, report.queue.max_us, report.peak_bytes) == (463, 5, 5000)
    assert report.latencies_us == [261, 362, 463, 564, 665]


def test_unprofiled_and_failed_requests_count_where_they_should(ctl, tmp_path):
    trace = written(
        request(0, run=1000),
        request(1, [op("a", "Relu", 1100)], run=1300),
        request(2, run=9000, queue=5),
        request(3, run=1000),
        request(4, run=1, error="the shapes do not fit"),
    )
    report = trace.report()
    assert (report.runs, report.profiled_runs, report.failed_runs) == (5, 1, 1)
    assert (report.latency.count, report.latency.min_us) == (4, 1010)
    assert (report.outside_operators_us, report.overhead.added_us) == (200, 300)
    trace.save(tmp_path / "t.json")
    text = ctl("trace", "report", trace.path).out
    assert "Operators were timed in 1 of the runs" in text
    assert re.search(r"INPUTS\nr2 +9.0\d ms +5 µs +app \(7\) +x=float32\[1\]\n", text)
    assert "failed: the shapes do not fit" in text


def test_requests_that_share_an_id_stay_apart():
    report = written(*[request(0, run=us) for us in (100, 200)]).report()
    assert (report.latency.count, report.run.total_us) == (2, 300)


def test_models_and_versions_stay_apart(ctl, tmp_path):
    versions = [("m", 1, 100), ("m", 2, 300), ("other", 1, 200)]
    trace = written(
        *(
            request(number, [op("/a/Add", "Add", us)], model=model, version=version)
            for number, (model, version, us) in enumerate(versions)
        )
    )
    report = trace.report()
    for rows in (report.nodes, report.modules):
        assert sorted((row.model, row.version, row.self_us) for row in rows) == versions
    assert [each.latency.max_us for each in report.versions] == [110, 310, 210]
    trace.save(tmp_path / "t.json")
    assert "m v2: /a/Add" in ctl("trace", "report", trace.path).out


@pytest.mark.parametrize(
    ("by", "row"),
    [
        ("operator", r"Add +10 +500 µs +25.0% +30 +30 +50 +70 +70 +70\n"),
        ("module", r"/pooler +5 +350 µs +17.5% +70 "),
        ("node", r"MatMul_quant +DynamicQuantizeMatMul +1 M +- +120.0 kB +6.7\n"),
    ],
)
def test_one_table_comes_with_its_percentiles(ctl, trace, by, row):
    assert re.search(row, ctl("trace", "report", trace.path, "--by", by).out)


def test_a_report_with_findings_fits_in_100_columns(tmp_path):
    ops = [op(f"{LAYER}/{'MatMul' * 5}_{n}", "DynamicQuantizeMatMul", 900) for n in range(5)]
    trace = written(request(0, ops, queue=9000), provider="CUDAExecutionProvider")
    trace.save(tmp_path / "t.json")
    text = re.sub(r"\x1b\[[0-9;]*m", "", on_terminal("trace", "report", trace.path))
    assert max(map(len, text.splitlines())) <= 100
    assert "Finding: cpu_fallback, 4.50 ms at stake (100% of operator time)" in text
    assert re.search(rf"\n{LAYER}/\w+… +DynamicQuantizeMatMul", text)


def test_names_stay_text_in_a_spreadsheet(ctl, tmp_path):
    guarded = ["=1+1", "+1", "-1", "@SUM(A1)", " =1", "007", "1e5", ".5", "TRUE", "mar1", "'a"]
    plain = ["/a/Add", 'a,"b"', "decoder.0", "_x", "é"]
    names = [*guarded, *plain, "\t=1\n"]
    written(request(0, [op(name, "Add", 5) for name in names])).save(tmp_path / "t.json")
    text = ctl("trace", "report", tmp_path / "t.json", "--csv").out
    rows = list(csv.DictReader(io.StringIO(text)))
    assert [row["node"] for row in rows] == [*(f"'{n}" for n in guarded), *plain, r"'\t=1\n"]
    assert {float(row["self_us"]) for row in rows} == {5}


def test_csv_and_json_exclude_each_other(ctl, trace):
    assert "exclude" in ctl("trace", "report", trace.path, "--csv", "--json", status=2).err


def test_a_dataframe_has_a_row_for_each_node_or_module(optional, trace):
    optional("pandas")
    assert trace.to_dataframe().groupby("op_type").self_us.sum()["Add"] == 500
    assert list(trace.to_dataframe("module").module) == [LAYER, "/pooler"]
    assert "self_us" in written().to_dataframe().columns
    with pytest.raises(inferd.InvalidArgument, match="operator, node, module"):
        trace.to_dataframe("layer")


def test_without_pandas_a_dataframe_says_how_to_get_it(trace, monkeypatch):
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(inferd.FailedPrecondition, match="pip install pandas"):
        trace.to_dataframe()


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: b'{"traceEvents": [], "metadata": {"clock": "other"}}',
        lambda data: data.replace(b'"dur":30', b'"dur":"30"'),
        lambda data: data.replace(b'"dur":30', b'"dur":' + b"9" * 19),
        lambda data: data.replace(b"pooler", b"\xff"),
        lambda data: data.replace(b'"cores":2', b'"cores":[]'),
        lambda data: b'{"traceEvents":' + b"[" * 100_000,
    ],
    ids=["empty", "cut", "foreign", "a type", "a number", "not UTF-8", "the device", "deep"],
)
def test_a_damaged_or_foreign_file_is_one_line_of_error(ctl, trace, damage):
    trace.path.write_bytes(damage(trace.path.read_bytes()))
    error = ctl("trace", "report", trace.path, status=1).err
    assert re.fullmatch(r".*trace.json is not a trace that inferd wrote.*\n", error)


def test_a_trace_of_a_newer_format_asks_for_an_upgrade():
    with pytest.raises(inferd.InvalidArgument, match="upgrade inferd"):
        written(format_version=99).report()


@pytest.mark.slow
def test_a_million_events_are_reported_in_under_a_gigabyte(tmp_path):
    ops = [op(f"{LAYER}/MatMul_{index}", "MatMul", 9, **SHAPES) for index in range(997)]
    head, _, tail = written(runs=1000)._data.partition(b"[]")
    with (tmp_path / "big.json").open("wb") as file:
        for number in range(1000):
            file.write(b"," if number else head + b"[")
            file.write(msgspec.json.encode(request(number, ops))[1:-1])
        file.write(b"]" + tail)
    script = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    command = [sys.executable, "-c", script, BIN / "infer-ctl", "trace", "report", file.name]
    text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert re.search(r"\nMatMul +997,000 ", text)
    assert int(text.split()[-1]) * 1024 < 10**9


def test_modules_come_from_pytorchs_scopes_and_add_up_to_a_depth(client, name, tmp_path, capsys):
    graph = """(float[1,8,4,4] x) => (float[1,8,4,4] y) {
        conv = Conv(x, w) relu_1 = Relu(conv) y = Sin(relu_1) }"""
    proto = onnx.load_from_string(
        small_models.model(graph, {"w": np.ones((8, 8, 1, 1), np.float32)})
    )
    paths = ["a.0", "a.0.conv"], ["a.0", "a.0.act"], ["a.1"]
    for node, path in zip(proto.graph.node, paths, strict=True):
        scopes = ["", "net", *(f"net.{each}" for each in path), node.output[0]]
        node.metadata_props.add(key="pkg.torch.onnx.name_scopes", value=str(scopes))
    client.load(proto.SerializeToString(), name)
    _, trace = client.profile(name, {"x": np.ones((1, 8, 4, 4)).tolist()})
    modules = {row.op_type.removeprefix("Fused"): row.module for row in trace.report().nodes}
    assert (modules["Conv"], modules["Sin"]) == ("/net/a.0", "/net/a.1")
    trace.save(path := tmp_path / "trace.json")
    (whole,) = InProcess(capsys).json("trace", "report", path, "--depth", 1)["modules"]
    assert (whole["module"], whole["share"]) == ("/net", 1)
    assert trace.report().slowest[0].inputs == "x=float32[1,8,4,4]"


def test_a_report_goes_by_caller_or_by_shape_and_narrows_to_a_model(tmp_path):
    run = made_traces.run
    short = run({"/a/Add": 100}, caller="web.py (1)", inputs="x=float32[1,16]")
    long = run({"/a/Add": 600}, caller="=indexer (2)", inputs="x=float32[1,512]", queue_us=100)
    other = run({"/b/Relu": 9000}, model="other", caller="web.py (1)")
    path = made_traces.saved(made_traces.trace([short] * 3 + [long, other]), tmp_path / "t.json")

    report = inferd.Trace.open(path).of_model("m").report()

    assert (report.runs, report.models, len(report.operators)) == (4, ["m"], 1)
    assert [(each.caller, each.calls, each.share, each.queue_us) for each in report.callers] == [
        ("=indexer (2)", 1, 0.7, 100),
        ("web.py (1)", 3, 0.3, 0),
    ]
    printed = infer_ctl("trace", "report", path, "--model", "m", "--by", "shape").stdout
    assert "x=float32[1,512] m 1 70.0% 700 µs" in " ".join(printed.split())
    assert "'=indexer (2)" in infer_ctl("trace", "report", path, "--by", "caller", "--csv").stdout
    wrong = infer_ctl("trace", "report", path, "--model", "n", status=1)
    assert "has no model 'n'; it has m, other" in wrong.stderr
