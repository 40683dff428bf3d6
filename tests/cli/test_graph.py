import importlib.util
import os
import re
import shutil
import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import small_models
from command_line import InProcess, on_terminal
from inferd.analysis.graph.drawing import lay_out
from made_traces import run, saved, trace

RESIDUAL = """(float[batch,8] x) => (float[batch,8] y) {
    ["/block/MatMul"] h = MatMul(x, w)
    ["/block/Sin"] s = Sin(h)
    ["/Sub"] y = Sub(s, x)
}"""


@pytest.fixture
def ctl(daemon, capsys):
    return InProcess(capsys, "--address", daemon.address)


@pytest.fixture
def residual(tmp_path):
    path = tmp_path / "residual.onnx"
    path.write_bytes(small_models.model(RESIDUAL, {"w": np.ones((8, 8), np.float32)}))
    return path


def drawn(sources, lanes=10):
    return [row.drawing for row in lay_out(sources, lanes)]


def recorded(client, name, source, feed):
    client.load(source, name=name)
    with client.trace(model=name) as capture:
        client.infer(name, feed)
    return capture.id


def test_branches_fork_cross_and_join():
    assert drawn([[], [0], [0], [1, 2], [0, 3]]) == ["●", "├─●", "├─│─●", "│ ●─╯", "●─╯"]


def test_the_lane_that_waits_longest_is_cut_and_its_reader_told():
    rows = list(lay_out([[], [], [], [1, 2], [0, 3]], 3))
    assert [row.drawing for row in rows] == ["●", "│ ●", "╵ │ ●", "  ●─╯", "  ●"]
    assert rows[-1].undrawn == (0,)


@given(st.lists(st.lists(st.integers(0, 99), max_size=4), max_size=40), st.integers(2, 8))
def test_following_the_lines_gives_back_every_edge(picks, lanes):
    sources = [[pick % row for pick in each if row] for row, each in enumerate(picks)]
    carried = {}
    for number, row in enumerate(lay_out(sources, lanes)):
        marks = row.drawing[::2]
        assert len(marks) <= lanes
        joined = {carried[at] for at, mark in enumerate(marks) if mark in "├┤┼╰╯┴"}
        own = marks.index("●")
        joined |= {carried[own]} if own in carried else set()
        assert joined | set(row.undrawn) == set(sources[number])
        carried[own] = number
        carried = {at: carried[at] for at, mark in enumerate(row.below[::2]) if mark == "│"}
    assert not carried


def test_a_file_is_run_to_learn_its_shapes_and_costs(ctl, residual):
    printed = ctl("model", "graph", residual, "--set", "batch=5").out
    assert "3 nodes, 64 parameters, 320 multiply-adds" in printed
    rows = [" ".join(line.split()) for line in printed.splitlines()[-5:]]
    assert [re.sub(r" [\d.]+ .?s [\d.]+%$", " TIMED", row) for row in rows] == [
        "● input x f32[5,8]",
        "├─● MatMul /block/MatMul f32[5,8] 320 TIMED",
        "│ ● Sin /block/Sin f32[5,8] TIMED",
        "●─╯ Sub /Sub f32[5,8] TIMED",
        "● output y f32[5,8]",
    ]
    assert "\x1b" not in printed


@pytest.mark.slow
def test_a_model_that_cannot_run_shows_its_declared_shapes(ctl, tmp_path):
    text = """(float[2,8] x, float[N] z) => (float[2,4] y, float[7,11] odd) {
        y = MatMul(x, w)
        odd = Reshape(z, shape)
    }"""
    weights = {"w": np.ones((8, 4), np.float32), "shape": np.array([7, 11])}
    (path := tmp_path / "odd.onnx").write_bytes(small_models.model(text, weights))
    printed = ctl("model", "graph", path)
    assert "did not run on random inputs" in printed.err
    assert "64 multiply-adds" in printed.out
    assert "f32[N]" in printed.out
    assert "TIME" not in printed.out


def test_a_served_model_is_drawn_while_a_capture_runs(ctl, client, name, residual):
    client.load(residual, name=name)
    with client.trace(model=name):
        graph = ctl.json("model", "graph", name, "--set", "batch=3")
    product = graph["nodes"][0]
    assert product["inputs"] == [
        {"name": "x", "type": "float32[3,8]"},
        {"name": "w", "type": "float32[8,8]"},
    ]
    assert (graph["model"], product["macs"], product["module"]) == (name, 192, "/block")
    assert "keeps its options" in ctl("model", "graph", name, "--threads", "1", status=2).err


@pytest.mark.slow
def test_a_file_is_found_in_a_trace_by_its_content(ctl, client, name, residual):
    id = recorded(client, name, residual, {"x": np.ones((7, 8), np.float32)})
    graph = ctl.json("model", "graph", residual, "--trace", id)
    assert (graph["model"], graph["outputs"][0]["type"]) == (name, "float32[7,8]")
    assert f"its models: {name}" in ctl("model", "graph", "other", "--trace", id, status=1).err


def test_a_graph_wider_than_its_lanes_names_the_edges_that_it_cannot_draw(ctl, client, name):
    branches = " ".join(f'["b{i}"] t{i} = Elu<alpha = {i}.5>(x)' for i in range(14))
    total = ", ".join(f"t{i}" for i in range(14))
    wide = small_models.model(f"(float[2] x) => (float[2] y) {{ {branches} y = Sum({total}) }}")
    client.load(wide, name=name)
    printed = ctl("model", "graph", name).out
    (joined,) = re.findall(r"(\S+) +Sum ", printed)
    assert len(re.findall("[●┴╯╰]", joined)) + len(re.findall(r"← reads +b\d+", printed)) == 14


def test_a_subgraph_is_indented_and_counted_for_every_turn(ctl, client, name):
    id = recorded(client, name, small_models.counter(), {"n": np.array(6)})
    assert re.search(r"┊ .*●.* Add", ctl("model", "graph", name, "--trace", id).out)
    (loop,) = ctl.json("model", "graph", name, "--trace", id)["nodes"]
    assert {node["op_type"]: node["calls"] for node in loop["subgraphs"][0]["nodes"]}["Add"] == 6


def test_times_are_those_of_a_typical_run(ctl, tmp_path):
    usual = {"/a/Conv": 300, "/b/Relu": 100}
    path = saved(trace([run(usual)] * 4 + [run(usual | {"/b/Relu": 9000})]), tmp_path / "t.json")
    nodes = ctl.json("model", "graph", path)["nodes"]
    assert [(node["self_us"], node["share"]) for node in nodes] == [(300, 0.75), (100, 0.25)]


def test_a_trace_of_several_models_needs_a_name(ctl, tmp_path):
    runs = [run({"/Conv": 5}, model="a"), run({"/Relu": 5}, model="b")]
    path = saved(trace(runs), tmp_path / "t.json")
    assert "model graph NAME --trace" in ctl("model", "graph", path, status=1).err
    assert "Relu" in ctl("model", "graph", "b", "--trace", path).out


def test_a_terminal_gets_colour_and_no_long_lines(tmp_path):
    nodes = {f"/{'very/' * 30}layer.{i}/\x1b[2Jdense/MatMul": 10**i for i in range(4)}
    written = on_terminal("model", "graph", saved(trace([run(nodes)]), tmp_path / "t.json"))
    assert "\x1b[31m" in written
    assert "\x1b[2J" not in written
    lines = re.sub(r"\x1b\[[\d;]*m", "", written).splitlines()
    assert max(map(len, lines)) <= 100
    assert "layer.3" in lines[-2]


def test_graphviz_draws_awkward_names_as_they_are(ctl, tmp_path):
    if not shutil.which("dot") and not os.environ.get("CI"):
        pytest.skip("needs Graphviz")
    names = ['/a"]; b -> c [x="/Add', "/back\\N\\/Add", "/<b>&amp;é/Add"]
    path = saved(trace([run(dict.fromkeys(names, 5))]), tmp_path / "t.json")
    dot = ctl("model", "graph", path, "--dot").out
    svg = subprocess.run(["dot", "-Tsvg"], input=dot, text=True, capture_output=True, check=True)
    elements = list(ElementTree.fromstring(svg.stdout).iter())
    assert set(names) <= {element.text for element in elements}
    kinds = [element.get("class") for element in elements]
    assert (kinds.count("node"), kinds.count("edge"), svg.stderr) == (5, 4, "")


def test_the_other_model_commands_do_not_import_it():
    group = "inferd.cli.commands.model"
    assert importlib.util.find_spec(f"{group}.graph")
    code = f"import sys, {group}; sys.exit('{group}.graph' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
