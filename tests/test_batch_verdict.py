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


@pytest.mark.parametrize("group", [1, 2])
def test_calls_that_fail_alone_cannot_succeed_by_sharing_a_reshape(client, group):
    nodes = "all = Shape(x)  r = Reshape(x, s)  m = Softmax(r)  y = Reshape(m, all)"
    source = model(f"(float[N,S] x) => (float[N,S] y) {{ {nodes} }}", {"s": [-1, group]})
    options = {"warmup_shapes": {"x": (1, 4)}}
    batching = client.load(source, "verdict", options=options).batching
    assert (batching.enabled, "-1 rows" in batching.reason) == (group == 1, group == 2)
