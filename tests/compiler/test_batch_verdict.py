"""Graphs that mix rows only where no probe looks, and the harmless forms that they resemble."""

import numpy as np
import onnx
import pytest
from onnx import helper

from small_models import in_process, model

WEIGHTS = {
    **{name: np.array([n]) for n, name in enumerate(["zero", "one", "two", "three", "four"])},
    "rest": np.array([-1]),
    "threshold": np.float32(1000),
    "stretched": np.float32([1.2, 1]),
    "wider": np.float32([1, 2]),
}


def graph(nodes):
    """`n` is the number of rows. `big` is zero for any input that a probe makes up."""
    text = f"""(float[N,4] x) => (float[N,?] y) {{
        all = Shape(x)  n = Shape<end = 1>(x)  over = Sub(x, threshold)  big = Relu(over)  {nodes}
    }}"""
    return model(text, {name: value for name, value in WEIGHTS.items() if name in text})


def grouped(nodes):
    """A softmax within each of `g` groups."""
    return graph(f"""{nodes}  s = Concat<axis = 0>(g, rest)
        r = Reshape(x, s)  m = Softmax(r)  y = Reshape(m, all)""")


def with_function(name):
    proto = onnx.load_from_string(graph(f"y = com.microsoft.{name}(big)"))
    body = [helper.make_node("Softmax", ["a"], ["m"], axis=0)]
    body.append(helper.make_node("Mul", ["a", "m"], ["b"]))
    opsets = [helper.make_opsetid("", 21)]
    proto.functions.append(helper.make_function("com.microsoft", name, ["a"], ["b"], body, opsets))
    return proto.SerializeToString()


MIXING = {
    "at most four groups": grouped("g = Min(n, four)"),
    "fewer groups from eight rows on": grouped(
        "e = Add(four, four)  d = Div(n, e)  f = Mul(d, four)  g = Sub(n, f)"
    ),
    "one group at eight rows": grouped(
        "e = Add(four, four)  q = Equal(n, e)  g = Where(q, one, n)"
    ),
    "gathers from the first rows": graph(
        """s = Concat<axis = 0>(rest, two)  r = Reshape(big, s)  t = Concat<axis = 0>(n, two)
        i = ConstantOfShape<value = int64[1] {0}>(t)  y = GatherElements<axis = 1>(r, i)"""
    ),
    "resizes the rows a little": graph(
        's = Resize<mode = "linear">(big, , stretched)  y = Identity(s)'
    ),
    "a function named as an operator": with_function("Relu"),
}
APART = {
    "an exporter's expand": grouped("q = Equal(n, rest)  g = Where(q, one, n)"),
    "exact arithmetic": grouped("p = ReduceProd(all)  d = Div(p, two)  g = Max(d, one)"),
    "resizes each row": graph("y = Resize(x, , wider)"),
    "gathers within rows": graph("i = ArgMax<axis = 1>(x)  y = GatherElements<axis = 1>(x, i)"),
}


@pytest.mark.parametrize("kind", [*MIXING, *APART])
def test_the_verdict_holds_for_larger_batches_and_values_than_a_probes(client, kind):
    source = (MIXING | APART)[kind]
    x = 2000 + np.random.default_rng(0).standard_normal((8, 4), np.float32)
    alone = np.concatenate([in_process(source, {"x": row[None]})["y"] for row in x])
    together = in_process(source, {"x": x})["y"][:8]
    assert np.allclose(alone, together, atol=1e-3, rtol=0) == (kind in APART)

    batching = client.load(source, "verdict").batching
    assert batching.enabled == (kind in APART), batching.reason
    assert "made-up rows" not in batching.reason


def shaped(nodes, **weights):
    """`n` and `t` are the sizes of `x`, and `k` is 0 up to a `t` of 16, where a load tries it."""
    text = f"""(float[N,T] x) => (float[N,?] y) {{
        n = Shape<end = 1>(x)  t = Shape<start = 1>(x)  k = Div(t, seventeen)  more = Add(k, one)
        {nodes}  flat = Concat<axis = 0>(n, rest)  y = Reshape(z, flat)
    }}"""
    weights |= WEIGHTS | {"seventeen": [17], "end": [2**62]}
    return model(text, {name: value for name, value in weights.items() if name in text})


AT_SOME_SIZES = {
    "tiles the rows": shaped("r = Concat<axis = 0>(more, one)  z = Tile(x, r)"),
    "pads and cuts the rows": shaped(
        "p = Concat<axis = 0>(zero, zero, k, zero)  w = Pad(x, p)  z = Slice(w, k, end, zero)"
    ),
    "reduces another axis": shaped("a = Sub(one, k)  s = ReduceSum(x, a)  z = Add(x, s)"),
    "adds a ramp as long as the batch": shaped(
        """stop = Squeeze(more)  r = Range(start, stop, step)  f = Cast<to = 1>(r)
        c = Unsqueeze(f, one)  z = Add(x, c)""",
        start=0,
        step=1,
    ),
    "groups by four": shaped("s = Concat<axis = 0>(rest, four)  r = Reshape(x, s)  z = Softmax(r)"),
}
AT_ALL_SIZES = {
    "pads each row": shaped("p = Concat<axis = 0>(zero, k, zero, t)  z = Pad(x, p)"),
    "tiles each row": shaped("r = Concat<axis = 0>(one, more)  z = Tile(x, r)"),
    "folds rows and length": shaped("s = Concat<axis = 0>(rest, one)  z = Reshape(x, s)"),
    "pools": shaped(
        "u = Unsqueeze(x, one)  z = MaxPool<kernel_shape = [3], strides = [2], ceil_mode = 1>(u)"
    ),
}


@pytest.mark.parametrize("kind", [*AT_SOME_SIZES, *AT_ALL_SIZES])
def test_the_verdict_is_for_any_shape_only_if_no_size_can_mix_rows(client, kind):
    batching = client.load((AT_SOME_SIZES | AT_ALL_SIZES)[kind], "verdict").batching
    assert (batching.enabled, batching.any_shape) == (True, kind in AT_ALL_SIZES), batching.reason


@pytest.mark.parametrize(("declared", "enabled"), [("1,16", False), ("N,16", True)])
def test_a_stale_declared_shape_holds_the_verdict_back(client, declared, enabled):
    """onnxruntime folds `Shape(h)` to what is declared, and then groups any length by 16."""
    nodes = """h = Relu(x)  s = Shape(h)  w = Gather(s, one)  flat = Concat<axis = 0>(rest, w)
        r = Reshape(h, flat)  c = Softmax(r)  all = Shape(x)  y = Reshape(c, all)"""
    text = f"(float[N,T] x) => (float[N,T] y) <float[{declared}] h> {{ {nodes} }}"
    batching = client.load(model(text, {"one": [1], "rest": [-1]}), "verdict").batching
    assert (batching.enabled, batching.any_shape) == (enabled, False)
    assert "that the file declares for 'h'" in batching.reason


def test_a_table_of_embeddings_that_comes_from_the_callers_mixes_them(client):
    text = """(int32[N,2] ids, float[N,4] table) => (float[N,2,4] y) {
        first = Mul(ids, zero)
        y, mask = com.microsoft.EmbedLayerNormalization(first, , table, places, , gain, bias)
    }"""
    ones = np.ones(4, np.float32)
    weights = {"zero": np.int32(0), "places": np.stack([ones] * 2), "gain": ones, "bias": ones}
    reason = client.load(model(text, weights), "verdict").batching.reason
    assert reason == "EmbedLayerNormalization node 'y' mixes rows"


def test_random_numbers_inside_a_function_rule_batching_out(client):
    proto = onnx.load_from_string(graph("r = com.microsoft.Noise()  y = Add(x, r)"))
    body = [helper.make_node("RandomUniform", [], ["r"], shape=[4])]
    opsets = [helper.make_opsetid("", 21)]
    proto.functions.append(helper.make_function("com.microsoft", "Noise", [], ["r"], body, opsets))
    assert (
        "draws random numbers" in client.load(proto.SerializeToString(), "verdict").batching.reason
    )
