"""Random graphs at random sizes: calls that may be joined get what they would get alone.

INFERD_PROPERTY_SECONDS makes it go on to further seeds for so long.
"""

import itertools
import os
import time
from collections import Counter

import numpy as np

import random_graphs
from inferd.types import ModelOptions
from inferd_daemon.compiler.batching.verdict import judge, objection
from inferd_daemon.compiler.build import build
from inferd_daemon.ipc.artifacts import Recipe
from inferd_daemon.ipc.tasks import Build, Probe, Prove, Source
from inferd_daemon.runtime import providers

SEEDS = 150
OPTIONS = ModelOptions(threads=1, warmup_shapes={"x": (1, *random_graphs.USUAL)})


def verdict(path):
    """As at a load. Returns whether calls of a shape may be joined, and on what grounds."""
    source, recipe = Source(str(path), "g", (), False), Recipe(OPTIONS, providers.find("cpu", {}))
    described = build(Build(source, recipe, "", 0), lambda stage: None).description
    described = judge(Probe(source, recipe, described, str(path), False))

    def grounds(shape):
        if not described.batching.enabled:
            return None
        if described.batching.any_shape:
            return "any shape"
        return None if objection(Prove(source, recipe, described, (shape,))) else "this shape"

    return grounds


def joined_and_alone(session, calls):
    """None if the engine would not use the batch's answer, but run its calls singly."""
    try:
        (joined,) = session.run(None, {"x": np.concatenate(calls)})
    except Exception:
        return None
    parts = np.split(joined, np.cumsum([len(call) for call in calls])[:-1])
    return [(part, answer(session, call)) for part, call in zip(parts, calls, strict=True)]


def answer(session, call):
    try:
        return session.run(None, {"x": call})[0]
    except Exception:
        return np.array("a failure")


def test_calls_that_may_be_joined_get_their_own_answers(tmp_path):
    end, seen = time.monotonic() + float(os.environ.get("INFERD_PROPERTY_SECONDS", 0)), Counter()
    seeds = itertools.takewhile(lambda n: n < SEEDS or time.monotonic() < end, itertools.count())
    for seed in seeds:
        (path := tmp_path / "model.onnx").write_bytes(source := random_graphs.graph(seed))
        grounds, session = verdict(path), random_graphs.open_session(source)
        random = np.random.default_rng(seed)
        for length in (*random.integers(1, 70, 3), *random.choice([1, 2, 8, 24, 32, 48, 64], 2)):
            shape, rows = (int(random.integers(1, 5)), int(length)), random.integers(1, 3, 6)
            # Whole numbers add up exactly, in any order.
            calls = [random.integers(-99, 99, (n, *shape)).astype(np.float32) for n in rows]
            pairs = joined_and_alone(session, calls[: random.integers(2, 7)]) or []
            is_mixed = any(a.shape != b.shape or not np.allclose(a, b, atol=0.01) for a, b in pairs)
            why = grounds(shape)
            assert not (why and is_mixed), f"seed {seed} mixes rows of {shape}"
            seen[why or ("mixed" if is_mixed else "refused")] += 1
    print(f"{seed + 1} graphs: {dict(seen)}")
    assert min(seen[kind] for kind in ("any shape", "this shape", "mixed")) > SEEDS // 5, seen
