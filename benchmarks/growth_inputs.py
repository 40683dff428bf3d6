"""Models, traces and daemons' states of any size, for the benchmark of growth."""

import sqlite3
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import onnx
from msgspec import msgpack
from onnx import TensorProto, helper, numpy_helper

import inferd
from workloads import as_model

MINUTES = 1400
"""About a day, so that no row expires during the benchmark."""


def model(path: Path, layers: int, seed: int = 0) -> Path:
    """Save a U-shaped chain. Each layer is a module with a weight and two nodes that do not fuse.

    A layer of the second half reads its twin in the first, so those tensors live long.
    """
    nodes, weights = [], []
    for n in range(layers):
        weights.append(numpy_helper.from_array(np.float32([seed, n, 1, 2]), f"w{n}"))
        skipped = f"t{min(n, layers - n - 1)}"
        nodes += [
            helper.make_node("Sub", [f"t{n}", f"w{n}"], [f"s{n}"], f"/layer.{n}/Sub"),
            helper.make_node("Max", [f"s{n}", skipped], [f"t{n + 1}"], f"/layer.{n}/Max"),
        ]
    x, y = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", 4])
        for name in ("t0", f"t{layers}")
    )
    onnx.save(as_model(helper.make_graph(nodes, "u", [x], [y], weights)), path)
    return path


def trace(client: inferd.Client, path: Path, models: int, layers: int, runs: int) -> Path:
    """Record so many runs of each of so many models, and save the trace."""
    source = model(path.with_suffix(".onnx"), layers)
    names = [client.load(source, name=f"{path.stem}-{n}").name for n in range(models)]
    with client.trace() as capture:
        for _ in range(runs):
            for name in names:
                client.infer(name, {"t0": np.ones((1, 4), np.float32)})
    client.pull_trace(capture.id, path)
    return path


def settings(folder: Path, models: int) -> dict[str, Path]:
    """Write a config file with so many different models, and return a daemon's settings."""
    folder.mkdir()
    sources = (model(folder / f"m{n}.onnx", 1, seed=n) for n in range(models))
    config = folder / "inferd.toml"
    config.write_text("".join(f'[models.{each.stem}]\nsource = "{each}"\n' for each in sources))
    return {"config": config, "state_dir": folder / "state", "cache_dir": folder / "cache"}


def add_history(state_dir: Path, models: int, minutes: int) -> None:
    """Store a row for each model and minute, and an eviction an hour, as a busy daemon does."""
    now, latency = int(time.time()) // 60 * 60, msgpack.encode(dict.fromkeys(range(150, 180), 2))
    rows = [(now - 60 * back, f"m{n}") for back in range(minutes, 0, -1) for n in range(models)]
    with closing(sqlite3.connect(state_dir / "inferd.db")) as database, database:
        database.executemany(
            "INSERT INTO periods VALUES (?, ?, 1, 60, 0, ?, 60, x'')",
            [(*row, latency) for row in rows],
        )
        database.executemany(
            "INSERT INTO incidents VALUES (?, 'eviction', ?, 1, 'idle', 1)",
            [row for row in rows if row[0] % 3600 == 0],
        )
