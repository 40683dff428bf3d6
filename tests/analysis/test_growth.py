"""The work of drawing a graph, and of reporting a trace, grows no faster than they do."""

import tracemalloc
from functools import partial

import pytest

from harness import infer_ctl
from inferd.analysis.findings import Evidence, Machine, diagnose
from inferd.analysis.graph.drawing import lay_out
from inferd.analysis.graph.modules import node_modules
from inferd.analysis.graph.scopes import Scope, with_scopes
from inferd.analysis.graph.structure import Edges, Graph, Node, TensorType
from inferd.analysis.trace.diff import Measured
from inferd.analysis.trace.format import Host, TracedModel
from inferd.analysis.trace.merging import merge
from inferd.cli.commands.trace.tables import modules
from inferd.cli.tables import table
from made_traces import PROVIDER, run, saved, trace
from work import assert_linear, steps


def graph(nodes, weights=()):
    kinds = dict.fromkeys(weights, TensorType("int8", (4, 4)))
    return Graph(tuple(nodes), ("x",), nodes[-1].outputs, kinds, {})


def node(op_type, name, *inputs, **more):
    return Node(f"{op_type}_{name}", op_type, inputs, (name,), **more)


def fan(n):
    rays = [node("Sin", f"r{i}", "x") for i in range(n)]
    return graph([*rays, node("Sum", "y", *(f"r{i}" for i in range(n)))])


def skips(n):
    return graph([node("Add", f"t{i + 1}", f"t{i}", f"t{min(i, n - i)}") for i in range(n)])


def branches(n):
    """Every branch has the same names for its tensors, as ONNX allows."""

    def body(i):
        return graph([Node(f"a{i}", "Sin", ("x",), ("h",)), Node(f"b{i}", "Cos", ("h",), ("o",))])

    return graph([node("If", f"y{i}", "x", subgraphs=(body(i),)) for i in range(n)])


def rearranged_weight(n):
    nodes = [node("DequantizeLinear", "w0", "w")]
    for i in range(n):
        nodes += [node("Transpose", f"w{i + 1}", f"w{i}"), node("MatMul", f"y{i}", "x", f"w{i}")]
    return graph(nodes, ["w"])


def trace_of(model):
    runs = [run({each.name: 5 for each in model.nodes})]
    return trace(runs, models=[TracedModel("m", 1, "0" * 64, PROVIDER, model)])


def many_models(n, runs=1):
    return trace([run({"/a/Add": 5}, model=f"m{i}") for i in range(n)] * runs)


@pytest.mark.parametrize("shape", [fan, skips, branches])
def test_a_drawing_is_no_wider_for_a_larger_graph(shape, tmp_path):
    def width(n):
        path = saved(trace_of(shape(n)), tmp_path / "trace.json")
        return max(map(len, infer_ctl("model", "graph", path).stdout.splitlines()[2:]))

    assert width(90) == width(30)


def test_long_lived_tensors_are_laid_out_in_linear_work():
    def prepare(n):
        sources = [[], *([i, min(i, n - i)] for i in range(n))]
        return lambda: list(lay_out(sources, 10))

    assert_linear(prepare, 100)


def test_a_weight_is_followed_along_a_chain_in_linear_work():
    def prepare(n):
        edges = Edges(model := rearranged_weight(n))
        evidence = Evidence("m", 1, PROVIDER, Machine(), edges, trace_of(model).report().nodes, [])
        return lambda: diagnose(evidence)[0].nodes[n]

    assert_linear(prepare, 30)


def test_subgraphs_that_share_names_get_their_modules_in_linear_work():
    assert_linear(lambda n: lambda: node_modules(branches(n)), 30)


def test_fused_readers_of_a_wide_node_get_their_scopes_in_linear_work():
    def prepare(n):
        scopes = {f"r{i}": Scope(("a",), "Sin", ()) for i in range(n)}
        scopes["wide"] = Scope(("a",), "Concat", tuple(scopes))
        scopes |= {f"y{i}": Scope(("b",), "Erf", ("wide",)) for i in range(n)}
        fused = graph([node("Gelu", f"y{i}", "wide") for i in range(n)])
        return lambda: with_scopes(fused, scopes)

    assert_linear(prepare, 30)


def test_a_row_of_a_table_takes_little_work(capsys):
    rows = [["name", "1", "text"]] * 100
    assert steps(lambda: table(["A", ">B", "~C"], rows)) < 200 * len(rows)
    assert capsys.readouterr().out.splitlines()[:2] == ["A     B  C", "name  1  text"]


def test_one_long_name_lengthens_only_its_own_line(capsys):
    table(["NODE", ">TIME"], [["n" * 5000, "1"], ["short", "2"]])
    assert capsys.readouterr().out == f"NODE   TIME\n{'n' * 5000}     1\nshort     2\n"


def test_the_modules_of_many_models_are_printed_in_linear_work():
    assert_linear(lambda n: partial(modules, many_models(n).report(), n), 25)


def test_many_slow_hosts_are_reported_in_linear_work():
    def prepare(n):
        runs = [run({"/a/Add": 100 if i % 4 else 900}, host=f"h{i}") for i in range(n)] * 5
        made = trace(runs, hosts=[Host(f"h{i}") for i in range(n)])
        return lambda: made.report().findings[n // 4 - 1]

    assert_linear(prepare, 20)


def test_many_models_are_merged_in_linear_work():
    assert_linear(lambda n: lambda: merge({"here": many_models(n)}), 50)


def bytes_for_nodes(made, model):
    """Measure a diff's work on one model, which is numpy's and so shows in its arrays."""
    side = Measured(made.header, made.iter_events())
    tracemalloc.start()
    try:
        assert side.nodes(model).times.whole().per_run.all()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_diff_reads_only_its_own_events_for_each_model():
    few, many = (bytes_for_nodes(many_models(n, runs=5), "m0") for n in (40, 400))
    assert many < 1.5 * few


def test_a_diff_of_many_versions_takes_linear_memory():
    traces = (trace([run({"/a/Add": 5}, version=i) for i in range(n)]) for n in (50, 500))
    few, many = (bytes_for_nodes(made, "m") for made in traces)
    assert many < 15 * few
