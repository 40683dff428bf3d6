"""The options that are worth a trial. One that the model's owner gave is never among them."""

import gzip
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgspec
from msgspec.structs import replace

from inferd.analysis.graph.structure import Graph
from inferd.errors import Error
from inferd.types import ModelOptions
from inferd_daemon.ipc.artifacts import Artifact
from inferd_daemon.ipc.tasks import Tune
from inferd_daemon.runtime import providers

FOLD_WEIGHTS = "session.disable_quant_qdq"
"""Unlike the other entries, this one changes the compiled model."""
_POOL_CONFIG = {"session.intra_op.allow_spinning": "0", "session.dynamic_block_base": "4"}
_DEQUANTIZERS = ("DequantizeLinear", "MatMulNBits")
_LARGEST_BATCH = 256


def compilations(task: Tune) -> Iterator[tuple[ModelOptions, bool]]:
    """Other ways to compile the source as it is, each with whether it gives up precision."""
    recipe = task.artifact.recipe
    on_cpu = recipe.provider.name == "cpu"
    if on_cpu and FOLD_WEIGHTS not in recipe.options.config and _dequantizes(task.artifact):
        yield ModelOptions(config={FOLD_WEIGHTS: "1"}), False
    if task.providers is None or task.source.precompiled or recipe.options.provider_options:
        return
    with suppress(Error):  # It is not installed, or lists no device.
        if on_cpu:
            if "cpu" in providers.plugin_device_kinds(providers.find("openvino", task.providers)):
                for precision in "f32", "bf16":  # Left to itself, it takes bfloat16 where it can.
                    hint = {
                        "load_config": f'{{"CPU":{{"INFERENCE_PRECISION_HINT":"{precision}"}}}}'
                    }
                    yield (
                        ModelOptions(provider="openvino", provider_options=hint),
                        precision != "f32",
                    )
        elif recipe.provider.name == "cuda":
            providers.find("tensorrt", task.providers)
            yield ModelOptions(provider="tensorrt"), False
            half = {"trt_fp16_enable": "True"}
            yield ModelOptions(provider="tensorrt", provider_options=half), True


def settings(artifact: Artifact, cores: int, callers: int, rows: int) -> Iterator[dict[str, Any]]:
    """Fields of ModelOptions, each to be tried on top of the best so far."""
    own, description = artifact.recipe.options, artifact.description
    on_cpu = artifact.recipe.provider.name == "cpu"
    if artifact.recipe.provider.name in ("cuda", "tensorrt") and not own.cuda_graph:
        shapes = (spec.shape or [None] for spec in (*description.inputs, *description.outputs))
        if all(isinstance(size, int) for shape in shapes for size in shape):
            yield {"cuda_graph": True}
    if callers > 1 and description.batching.enabled and own.trim_padding and not own.pad_batches:
        yield {"pad_batches": True}
    if on_cpu and not own.threads:
        yield from ({"threads": n} for n in _doublings(cores) if callers > 1 or n < cores)
    if callers > 1 and not own.parallel_runs and not own.cuda_graph:
        yield from ({"parallel_runs": n} for n in _doublings(min(callers, max(cores, 2))))
    if callers > 1 and description.batching.enabled and not own.max_batch:
        sizes = (calls * rows for calls in _doublings(callers))
        yield from ({"max_batch": size} for size in sizes if 0 < size <= _LARGEST_BATCH)
    if on_cpu and (own.threads or cores) > 1:
        yield from ({"config": {k: v}} for k, v in _POOL_CONFIG.items() if k not in own.config)


def is_moot(best: ModelOptions, change: dict[str, Any]) -> bool:
    """Whether a change can do nothing on top of the best, and so could win only by luck."""
    has_no_pool = best.threads == 1 and not _POOL_CONFIG.keys().isdisjoint(change.get("config", ()))
    return has_no_pool or (best.cuda_graph and "parallel_runs" in change)


def on_top(best: ModelOptions, change: dict[str, Any]) -> ModelOptions:
    config = best.config | change.get("config", {})
    return replace(best, **change | {"config": config})


def _doublings(limit: int) -> list[int]:
    return sorted({1 << power for power in range(limit.bit_length())} | {limit})


def _dequantizes(artifact: Artifact) -> bool:
    graph = msgspec.json.decode(gzip.decompress(artifact.graph), type=Graph)
    return any(node.op_type in _DEQUANTIZERS for each in graph.walk() for node in each.nodes)
