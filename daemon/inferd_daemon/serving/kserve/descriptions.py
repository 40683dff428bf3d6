"""Models and their use, in the protocol's terms."""

from collections.abc import Iterable
from typing import Any

from msgspec.structs import replace

from inferd.types import Histogram, Model, ValueSpec, VersionUsage
from inferd_daemon.ipc.limits import USUAL_MAX_BATCH
from inferd_daemon.repository.config import (
    BACKEND,
    CONFIG_TYPES,
    DATATYPES,
    FREE,
    PLATFORM,
    TensorConfig,
    TritonConfig,
    declared_dims,
)
from inferd_daemon.repository.model_config_pb2 import ModelConfig, ModelParameter
from inferd_daemon.serving.kserve import protocol_pb2 as pb


def max_batch_size(model: Model, given: TritonConfig) -> int:
    """The max_batch_size to report. Above 0, it tells clients that each tensor has a batch axis."""
    if given.has_shapes:
        return given.max_batch_size
    specs = (spec for spec in (*model.inputs, *model.outputs) if spec.type in DATATYPES)
    if not all(spec.shape and declared_dims(spec)[0] == FREE for spec in specs):
        return 0
    return model.options.max_batch or (USUAL_MAX_BATCH if model.batching.enabled else 0)


def metadata(model: Model, given: TritonConfig) -> pb.ModelMetadataResponse:
    whole = _completed(model, given)

    def describe(name: str, tensor: TensorConfig) -> dict[str, Any]:
        shape = whole.with_batch(tensor.dims or ())
        return {"name": name, "datatype": DATATYPES[tensor.type], "shape": shape}

    return pb.ModelMetadataResponse(
        name=model.name,
        versions=[str(each.version) for each in model.versions],
        platform=PLATFORM,
        inputs=[
            describe(name, tensor)
            for name, tensor in whole.inputs.items()
            if name in given.inputs or not tensor.optional
        ],
        outputs=[describe(*each) for each in whole.outputs.items()],
    )


def config(model: Model, given: TritonConfig) -> ModelConfig:
    whole = _completed(model, given)

    def describe(name: str, tensor: TensorConfig) -> dict[str, Any]:
        return {
            "name": name,
            "data_type": CONFIG_TYPES[tensor.type],
            "dims": tensor.dims,
            "reshape": None if tensor.reshape is None else {"shape": tensor.reshape},
        }

    return ModelConfig(
        name=model.name,
        platform=PLATFORM,
        backend=BACKEND,
        max_batch_size=whole.max_batch_size,
        input=[
            describe(name, tensor) | {"optional": tensor.optional, "format": tensor.format}
            for name, tensor in whole.inputs.items()
        ],
        output=[
            describe(name, tensor) | {"label_filename": tensor.label_filename}
            for name, tensor in whole.outputs.items()
        ],
        instance_group=[{"kind": "KIND_CPU" if model.device == "cpu" else "KIND_GPU"}],
        dynamic_batching={} if whole.max_batch_size and model.batching.enabled else None,
        parameters={
            key: ModelParameter(string_value=value) for key, value in whole.parameters.items()
        },
    )


def statistics(usage: VersionUsage, model: Model) -> pb.ModelStatistics:
    def duration(histogram: Histogram) -> dict[str, int]:
        return {"count": histogram.count, "ns": round(histogram.total * 1e9)}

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


def _completed(model: Model, given: TritonConfig) -> TritonConfig:
    """The config, completed from the model. If it lists outputs, no others are added."""
    batch_size = max_batch_size(model, given)

    def complete(
        listed: dict[str, TensorConfig], specs: Iterable[ValueSpec]
    ) -> dict[str, TensorConfig]:
        tensors = dict(listed)
        for spec in specs:
            tensor = listed.get(spec.name) or TensorConfig(optional=not spec.required)
            if tensor.dims is None:
                tensor = replace(tensor, dims=declared_dims(spec)[1 if batch_size else 0 :])
            tensors[spec.name] = replace(tensor, type=spec.type)
        return {name: tensor for name, tensor in tensors.items() if tensor.type in DATATYPES}

    outputs = [spec for spec in model.outputs if not given.outputs or spec.name in given.outputs]
    return replace(
        given,
        max_batch_size=batch_size,
        inputs=complete(given.inputs, model.inputs),
        outputs=complete(given.outputs, outputs),
    )
