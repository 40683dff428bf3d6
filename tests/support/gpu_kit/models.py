"""Models of the usual kinds with random weights, and how to judge a GPU's answers to them.

They are in opset 17, for which every provider has kernels. Each layer keeps its values near 1, so
that rounding errors do not grow from one to the next.
"""

from typing import Any

import numpy as np

import small_models

Tensors = dict[str, np.ndarray]

WORDS, HEAD = 1000, 32
CACHE_WIDTH = 256
CACHE = [f"{kind}{layer}" for layer in range(2) for kind in "kv"]
CARRY = {"present_*": "past_*"}
EMPTY = {f"past_{each}": np.zeros((0, CACHE_WIDTH), np.float32) for each in CACHE}
TOLERANCE = 0.02
"""Of the largest value. CUDA multiplies in TF32 by default, which keeps 10 bits of each factor."""


class _Weights(dict[str, Any]):
    def add(self, *shape: int, fan_in: float = 0) -> str:
        values = np.random.default_rng(len(self)).standard_normal(shape, np.float32)
        self[name := f"w{len(self)}"] = values / np.float32((fan_in or shape[0]) ** 0.5)
        return name


def build(text: str, weights: dict[str, Any] | None = None) -> bytes:
    return small_models.model(text, weights, opset=17, ir_version=8)


def convolutional(side: int = 32, width: int = 16, stages: int = 2) -> bytes:
    """A residual network. Each stage halves the image and doubles the channels."""
    w, body, channels = _Weights(), "h0 = Identity(image)", 3

    def conv(source: str, given: int, made: int, stride: int) -> str:
        kernel, bias = w.add(made, given, 3, 3, fan_in=4.5 * given), w.add(made)
        return f"Conv<pads=[1,1,1,1], strides=[{stride},{stride}]>({source}, {kernel}, {bias})"

    for n in range(stages):
        wider = width << n
        body += f"""
            a{n} = {conv(f"h{n}", channels, wider, 2)}  b{n} = Relu(a{n})
            c{n} = {conv(f"b{n}", wider, wider, 1)}  d{n} = Relu(c{n})
            e{n} = {conv(f"d{n}", wider, wider, 1)}
            f{n} = Add(e{n}, b{n})  h{n + 1} = Relu(f{n})"""
        channels = wider
    body += f"""
        pooled = GlobalAveragePool(h{stages})  flat = Flatten(pooled)
        y = MatMul(flat, {w.add(channels, 100)})"""
    return build(f"(float[batch,3,{side},{side}] image) => (float[batch,100] y) {{ {body} }}", w)


def images(batch: int = 1, seed: int = 0, side: int = 32) -> Tensors:
    """Each has a tint of its own, since noise alone would pool to the same answer."""
    random = np.random.default_rng(seed)
    tints = random.standard_normal((batch, 3, 1, 1), np.float32)
    return {"image": tints + random.standard_normal((batch, 3, side, side), np.float32)}


def encoder(width: int = 64, layers: int = 2) -> bytes:
    """A transformer's encoder."""
    w = _Weights(
        heads=np.array([0, 0, width // HEAD, HEAD]),
        joined=np.array([0, 0, width]),
        scale=np.float32(HEAD**-0.5),
        gain=np.ones(width, np.float32),
    )
    body = f"h0 = Gather({w.add(WORDS, width, fan_in=1)}, tokens)"
    for n in range(layers):
        result = "y" if n == layers - 1 else f"h{n + 1}"
        for each, order in (("q", "0,2,1,3"), ("k", "0,2,3,1"), ("v", "0,2,1,3")):
            body += f"""
                {each}a{n} = MatMul(h{n}, {w.add(width, width)})
                {each}b{n} = Reshape({each}a{n}, heads)
                {each}{n} = Transpose<perm=[{order}]>({each}b{n})"""
        body += f"""
            s{n} = MatMul(q{n}, k{n})  t{n} = Mul(s{n}, scale)  p{n} = Softmax(t{n})
            a{n} = MatMul(p{n}, v{n})  b{n} = Transpose<perm=[0,2,1,3]>(a{n})
            c{n} = Reshape(b{n}, joined)  d{n} = MatMul(c{n}, {w.add(width, width)})
            e{n} = Add(d{n}, h{n})  f{n} = LayerNormalization(e{n}, gain, {w.add(width)})
            g{n} = MatMul(f{n}, {w.add(width, 4 * width)})  i{n} = Relu(g{n})
            j{n} = MatMul(i{n}, {w.add(4 * width, width)})  l{n} = Add(j{n}, f{n})
            {result} = LayerNormalization(l{n}, gain, {w.add(width)})"""
    return build(f"(int64[batch,length] tokens) => (float[batch,length,{width}] y) {{ {body} }}", w)


def sentences(batch: int = 1, seed: int = 0, length: int = 16) -> Tensors:
    return {"tokens": np.random.default_rng(seed).integers(WORDS, size=(batch, length))}


def decoder() -> bytes:
    """Its cache grows by 4 kB with each token."""
    width = CACHE_WIDTH
    w = _Weights(scale=np.float32(width**-0.5))
    body = f"h0 = Gather({w.add(WORDS, width, fan_in=1)}, token)"
    for n in range(2):
        body += "".join(f" {each}{n} = MatMul(h{n}, {w.add(width, width)})" for each in "qkv")
        body += f"""
            present_k{n} = Concat<axis=0>(past_k{n}, k{n})
            present_v{n} = Concat<axis=0>(past_v{n}, v{n})
            t{n} = Transpose(present_k{n})  s{n} = MatMul(q{n}, t{n})  u{n} = Mul(s{n}, scale)
            p{n} = Softmax(u{n})  a{n} = MatMul(p{n}, present_v{n})  h{n + 1} = Add(a{n}, h{n})"""
    body += f" y = MatMul(h2, {w.add(width, WORDS)})"
    past = "".join(f", float[before,{width}] past_{each}" for each in CACHE)
    present = "".join(f", float[after,{width}] present_{each}" for each in CACHE)
    return build(f"(int64[1] token{past}) => (float[1,{WORDS}] y{present}) {{ {body} }}", w)


def quantized(width: int = 256) -> bytes:
    """Two layers in the QDQ form, in symmetric int8, which is the kind that TensorRT takes.

    The weights have 7 bits, since a CPU without VNNI can overflow on more.
    """
    w = _Weights(step=np.float32(1 / 32), fine=np.float32(width**-0.5 / 36), zero=np.int8(0))
    body = "h0 = Identity(x)"
    for n, result in enumerate(["h1", "y"]):
        w[f"w{n}"] = np.random.default_rng(n).integers(-63, 64, (width, width), np.int8)
        body += f"""
            q{n} = QuantizeLinear(h{n}, step, zero)  d{n} = DequantizeLinear(q{n}, step, zero)
            v{n} = DequantizeLinear(w{n}, fine, zero)  m{n} = MatMul(d{n}, v{n})
            {result} = Relu(m{n})"""
    return build(f"(float[batch,{width}] x) => (float[batch,{width}] y) {{ {body} }}", w)


def rows(batch: int = 1, seed: int = 0, width: int = 256) -> Tensors:
    return {"x": np.random.default_rng(seed).standard_normal((batch, width), np.float32)}


def on_cpu(model: bytes) -> Any:
    """A function that gives the CPU's outputs, for the graph exactly as it is written."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return lambda feed: dict(zip(names, session.run(names, feed), strict=True))


def assert_close(found: np.ndarray, expected: np.ndarray) -> None:
    limit = TOLERANCE * np.abs(expected).max()
    np.testing.assert_allclose(found, expected, rtol=0, atol=limit, strict=True)
