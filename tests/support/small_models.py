"""Small ONNX models, written in ONNX's text syntax and returned as bytes."""

import itertools

import numpy as np
import onnx
from onnx import numpy_helper


def model(text, weights=None, *, opset=21, ir_version=10):
    """`text` is a graph, such as `(float[N] x) => (float[N] y) { y = Relu(x) }`."""
    imports = f'"" : {opset}, "ai.onnx.ml" : 3, "com.microsoft" : 1'
    proto = onnx.parser.parse_model(
        f"<ir_version: {ir_version}, opset_import: [{imports}]> graph {text}"
    )
    for name, array in (weights or {}).items():
        proto.graph.initializer.append(numpy_helper.from_array(np.asarray(array), name))
    return proto.SerializeToString()


def relu():
    return model("(float[batch,4] x) => (float[batch,4] y) { y = Relu(x) }")


def add(amount):
    return model("(float[N] x) => (float[N] y) { y = Add(x, k) }", {"k": np.float32(amount)})


def matmul(size, seed=0):
    """A model with `4 * size**2` bytes of weights."""
    weights = np.random.default_rng(seed).standard_normal((size, size), dtype=np.float32)
    return model(
        f"(float[batch,{size}] x) => (float[batch,{size}] y) {{ y = MatMul(x, w) }}", {"w": weights}
    )


def shifts(steps=24, size=256):
    """Rolls each row by `steps` places, exactly, in as many products that each use every thread."""
    names = ["x", *(f"h{n}" for n in range(steps - 1)), "y"]
    nodes = " ".join(f"{made} = MatMul({given}, w)" for given, made in itertools.pairwise(names))
    return model(
        f"(float[batch,{size}] x) => (float[batch,{size}] y) {{ {nodes} }}",
        {"w": np.roll(np.eye(size, dtype=np.float32), 1, axis=1)},
    )


def encoder(extra="", pooled="ReduceSum<keepdims = 0>(kept, one)"):
    """Embeds `ids` with their positions, and pools those that `mask` keeps."""
    signature = "(int64[batch,length] ids, int64[batch,length] mask)"
    signature += " => (float[batch,length,8] h, float[batch,8] y)"
    table = np.random.default_rng(0).standard_normal((300, 8), np.float32)
    return model(
        f"""{signature} {{
        shape = Shape(ids)  length = Gather(shape, step)  places = Range(start, length, step)
        words = Gather(table, ids)  at = Gather(table, places)  h = Add(words, at)
        floats = Cast<to = 1>(mask)  weights = Unsqueeze(floats, two)  kept = Mul(h, weights)
        {extra}  y = {pooled}
    }}""",
        {"table": table, "start": 0, "step": 1, "one": [1], "two": [2]},
    )


def padded(*lengths, whole=32, seed=0):
    """Inputs for `encoder`, with a row of each length."""
    mask = 1 * (np.arange(whole) < np.c_[list(lengths)])
    return {"ids": np.random.default_rng(seed).integers(1, 300, mask.shape) * mask, "mask": mask}


def counter():
    """Counts to `n` in a Loop, so a caller chooses how long it runs: a few microseconds a step."""
    return model("""(int64 n) => (float total) {
        zero = Constant<value = float {0}>()
        total = Loop(n, , zero) <body = g (int64 i, bool go, float sum) => (bool on, float more) {
            on = Identity(go)
            one = Constant<value = float {1}>()
            more = Add(sum, one)
        }>
    }""")


def hungry():
    """Its input `n` sets how many floats each of its two inner tensors has. It answers 2."""
    return model("""(int64[1] n) => (float[1] y) {
        ones = ConstantOfShape<value = float[1] {1}>(n)  twos = Add(ones, ones)  y = ReduceMax(twos)
    }""")


QUANTIZED = np.random.default_rng(0).integers(-9, 9, (4096, 1024), np.int8)


def dequantizing():
    """Gives a row of `QUANTIZED`. Tuning folds that, so it gets far faster, and far larger."""
    text = "(int64[1] x) => (float[1,1024] y) { w = DequantizeLinear(q, scale)  y = Gather(w, x) }"
    return model(text, {"q": QUANTIZED, "scale": np.float32(1)})


def divide():
    """Given `FATAL`, it kills the process that runs it, with SIGFPE."""
    return model("(int32[N] a, int32[N] b) => (int32[N] y) { y = Div(a, b) }")


FATAL = {"a": np.array([-(2**31)], np.int32), "b": np.array([-1], np.int32)}

FRAMES = model(
    """(float[n,t] x, float[n,64] s) => (float[n,u] y) {
        t = Shape<start = 1>(x)  n = Shape<end = 1>(x)  back = Neg(t)  missing = Mod(back, w)
        pads = Concat<axis = 0>(zero, zero, zero, missing)  padded = Pad(x, pads)
        framed = Reshape(padded, rows)  length = Add(t, missing)  count = Div(length, w)
        repeats = Concat<axis = 0>(count, one)  tiled = Tile(s, repeats)  sum = Add(framed, tiled)
        shape = Concat<axis = 0>(n, rest)  y = Reshape(sum, shape)
    }""",
    {"zero": [0], "one": [1], "w": [64], "rows": [-1, 64], "rest": [-1]},
)
"""Adds `s` to each frame of 64. With more than one frame, a batch would add another caller's."""

TWO_EQUAL_WEIGHTS = model(
    "(float[N,4] x, float[4] a, float[4] b) => (float[N,4] y) { h = Add(x, a)  y = Mul(h, b) }",
    dict.fromkeys("ab", np.float32([1, 2, 3, 4])),
    opset=8,
    ir_version=3,
)
"""In IR version 3, where weights are listed as inputs. onnxruntime merges these two."""


def open_session(source):
    import onnxruntime

    return onnxruntime.InferenceSession(source, providers=["CPUExecutionProvider"])


def in_process(source, feed):
    """What onnxruntime itself answers."""
    session = open_session(source)
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(names, feed), strict=True))
