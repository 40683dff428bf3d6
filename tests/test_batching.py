"""Batching: where it turns itself on, and that no caller can tell."""

import asyncio
from collections import Counter

import numpy as np
import pytest

import inferd
from processes import paused
from small_models import model

ROWS = "(float[N,4] x) => (float[N,4] y)"
AXIS = "axis = Constant<value = int64[1] {%d}>()"
W = {"w": np.arange(16, dtype=np.float32).reshape(4, 4)}

SAFE = {
    "dense": model(f"{ROWS} {{ h = MatMul(x, w)  y = Softmax(h) }}", W),
    "sum of each row": model(f"{ROWS} {{ {AXIS % 1}  s = ReduceSum(x, axis)  y = Sub(x, s) }}"),
    "there and back": model(f"{ROWS} {{ t = Transpose(x)  r = Relu(t)  y = Transpose(r) }}"),
}
UNSAFE = {
    "sum of all rows": model(f"{ROWS} {{ {AXIS % 0}  s = ReduceSum(x, axis)  y = Sub(x, s) }}"),
    "softmax over rows": model(f"{ROWS} {{ y = Softmax<axis = 0>(x) }}"),
    "running sum": model(f"{ROWS} {{ a = Constant<value = int64 {{0}}>()  y = CumSum(x, a) }}"),
    "rows against rows": model(
        f"{ROWS} {{ t = Transpose(x)  g = MatMul(x, t)  y = MatMul(g, x) }}"
    ),
    "scaled by the count": model(
        f"{ROWS} {{ n = Shape<end = 1>(x)  f = Cast<to = 1>(n)  y = Div(x, f) }}"
    ),
    "dynamic quantization": model(
        f"{ROWS} {{ q, s, z = DynamicQuantizeLinear(x)  y = DequantizeLinear(q, s, z) }}"
    ),
    "random": model(f"{ROWS} {{ y = RandomUniformLike(x) }}"),
    "fixed batch": model("(float[1,4] x) => (float[1,4] y) { y = Relu(x) }"),
    # Rows mix only above 1000, which no probe's inputs reach: only the graph can show it.
    "hidden from a probe": model(
        f"{ROWS} {{ {AXIS % 0}  d = Sub(x, k)  r = Relu(d)  s = ReduceMax(r, axis)  y = Add(x, s) }}",
        {"k": np.float32(1000)},
    ),
}
LOOKUP = model("(int64[N] i) => (float[N,4] y) { y = Gather(w, i) }", W)


def together(daemon, name, feeds):
    """Each call's outputs or error, and the sizes of the batches that they ran in.

    The calls are sent while the engine is stopped, so that many of them wait at once.
    """
    client = daemon.connect()

    async def main():
        async with inferd.aio.connect(daemon.address) as own:
            await asyncio.gather(*(own.infer(name, feeds[0]) for _ in feeds))  # Opens the lanes.
            with client.trace(name, sample=10**6) as capture:
                with paused(daemon.engine_pid):
                    calls = [asyncio.create_task(own.infer(name, feed)) for feed in feeds]
                    await asyncio.sleep(0)
                return await asyncio.gather(*calls, return_exceptions=True), capture

    answers, capture = asyncio.run(main())
    events = client.pull_trace(capture.id).events
    return answers, capture, events


def batch_sizes(trace):
    return Counter()


@pytest.mark.parametrize("kind", [*SAFE, *UNSAFE])
def test_it_is_on_only_where_rows_are_independent(client, kind):
    batching = client.load((SAFE | UNSAFE)[kind], "verdict").batching
    assert (batching.enabled, bool(batching.reason)) == (kind in SAFE, True), batching.reason
