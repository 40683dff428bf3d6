"""The options that are worth a trial."""

import gzip
from collections.abc import Iterator
from typing import Any

import msgspec

from inferd.analysis.graph import Graph
from inferd.types import ModelOptions
from inferd_daemon.ipc.artifacts import Artifact

_POOL_CONFIG = {
    "session.intra_op.allow_spinning": "0",
    "session.dynamic_block_base": "4",
}
FOLD_WEIGHTS = "session.disable_quant_qdq"
"""Unlike the others, it changes the compiled model."""
_DEQUANTIZERS = ("DequantizeLinear", "MatMulNBits")
_LARGEST_BATCH = 256


def changes(artifact: Artifact, cores: int, callers: int, rows: int) -> Iterator[dict[str, Any]]:
    """Fields of ModelOptions, each to be tried on top of the best so far."""
    own, on_cpu = artifact.recipe.options, artifact.recipe.provider.name == "cpu"
    if on_cpu and FOLD_WEIGHTS not in own.config and _dequantizes(artifact):
        yield {"config": {FOLD_WEIGHTS: "1"}}
    if on_cpu and not own.threads:
        yield from ({"threads": n} for n in _doublings(cores) if callers > 1 or n < cores)
    if callers > 1 and not own.parallel_runs and not own.cuda_graph:
        yield from ({"parallel_runs": n} for n in _doublings(min(callers, max(cores, 2))))
    if callers > 1 and artifact.description.batching.enabled and not own.max_batch:
        sizes = (calls * rows for calls in _doublings(callers))
        yield from ({"max_batch": size} for size in sizes if 0 < size <= _LARGEST_BATCH)
    if on_cpu and (own.threads or cores) > 1:
        yield from ({"config": {k: v}} for k, v in _POOL_CONFIG.items() if k not in own.config)


def is_moot(best: ModelOptions, change: dict[str, Any]) -> bool:
    """One thread has no pool to set up, so such a change could win only by luck."""
    return best.threads == 1 and not _POOL_CONFIG.keys().isdisjoint(change.get("config", ()))


def on_top(best: ModelOptions, change: dict[str, Any]) -> ModelOptions:
    config = best.config | change.get("config", {})
    return msgspec.structs.replace(best, **change | {"config": config})


def _doublings(limit: int) -> list[int]:
    return sorted({1 << power for power in range(limit.bit_length())} | {limit})


def _dequantizes(artifact: Artifact) -> bool:
    graph = msgspec.json.decode(gzip.decompress(artifact.graph), type=Graph)
    return any(node.op_type in _DEQUANTIZERS for each in graph.walk() for node in each.nodes)
