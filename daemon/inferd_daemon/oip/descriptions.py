"""Models and their use, in the protocol's terms."""

from collections.abc import Iterable, Iterator
from typing import Any

from inferd.types import Model, ValueSpec
from inferd.usage import Histogram, VersionUsage
from inferd_daemon.ipc.limits import USUAL_MAX_BATCH
from inferd_daemon.oip import protocol_pb2 as pb
from inferd_daemon.oip.tensors import DATATYPES

PLATFORM, BACKEND = "onnxruntime_onnx", "onnxruntime"


def metadata(model: Model) -> pb.ModelMetadataResponse:
    def describe(specs: Iterable[ValueSpec]) -> list[dict[str, Any]]:
        return [
            {"name": spec.name, "datatype": DATATYPES[spec.type], "shape": _shape(spec)}
            for spec in _carried(specs)
        ]

    return pb.ModelMetadataResponse(
        name=model.name,
        versions=[str(each.version) for each in model.versions],
        platform=PLATFORM,
        inputs=describe(spec for spec in model.inputs if spec.required),
        outputs=describe(model.outputs),
    )


def config(model: Model) -> pb.ModelConfig:
    """Clients take `max_batch_size` to mean that every tensor has rows, however they are run."""
    inputs, outputs = list(_carried(model.inputs)), list(_carried(model.outputs))
    has_rows = all(spec.shape and _shape(spec)[0] < 0 for spec in (*inputs, *outputs))
    has_rows &= model.batching.enabled or bool(model.options.max_batch)

    def describe(spec: ValueSpec) -> dict[str, Any]:
        data_type = "TYPE_" + DATATYPES[spec.type].replace("BYTES", "STRING")
        return {"name": spec.name, "data_type": data_type, "dims": _shape(spec)[has_rows:]}

    return pb.ModelConfig(
        name=model.name,
        platform=PLATFORM,
        backend=BACKEND,
        max_batch_size=(model.options.max_batch or USUAL_MAX_BATCH) if has_rows else 0,
        input=[describe(spec) | {"optional": not spec.required} for spec in inputs],
        output=map(describe, outputs),
        instance_group=[{"kind": "KIND_CPU" if model.device == "cpu" else "KIND_GPU"}],
        dynamic_batching={} if has_rows and model.batching.enabled else None,
    )


def statistics(usage: VersionUsage, model: Model) -> pb.ModelStatistics:
    def duration(spread: Histogram) -> dict[str, int]:
        return {"count": spread.count, "ns": round(spread.total * 1e9)}

    unmeasured = {"count": usage.run.count}
    return pb.ModelStatistics(
        name=usage.model,
        version=str(usage.version),
        last_inference=round(model.last_use_time.timestamp() * 1e3) if model.last_use_time else 0,
        inference_count=usage.calls - usage.errors,
        execution_count=usage.batch_size.count,
        inference_stats={
            "success": duration(usage.latency),
            "fail": {"count": usage.errors},
            "queue": duration(usage.queue),
            "compute_input": unmeasured,
            "compute_infer": duration(usage.run),
            "compute_output": unmeasured,
        },
    )


def _carried(specs: Iterable[ValueSpec]) -> Iterator[ValueSpec]:
    return (spec for spec in specs if spec.type in DATATYPES)


def _shape(spec: ValueSpec) -> list[int]:
    return [-1] if spec.shape is None else [n if isinstance(n, int) else -1 for n in spec.shape]
