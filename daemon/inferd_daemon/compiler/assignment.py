"""Where a model's nodes run, and whether it can run as a CUDA graph."""

import onnxruntime
from onnx import ModelProto

from inferd.analysis import walk
from inferd.errors import LoadFailed
from inferd.types import ValueSpec
from inferd_daemon.engine.binding import can_bind
from inferd_daemon.ipc.artifacts import Description, Provider

RECORD_ASSIGNMENT = "session.record_ep_graph_assignment_info"
_CPU = "CPUExecutionProvider"


def nodes_left_on_cpu(session: onnxruntime.InferenceSession, provider: Provider) -> tuple[str, ...]:
    """Each as `NAME (OPERATOR)`. A provider that takes no node at all is a failure."""
    if provider.runtime_name == _CPU:
        return ()
    parts = session.get_provider_graph_assignment_info()
    left = tuple(
        f"{node.name} ({node.op_type})".strip()
        for part in parts
        if part.ep_name == _CPU
        for node in part.get_nodes()
    )
    if left and all(part.ep_name == _CPU for part in parts):
        raise LoadFailed(
            f"provider {provider.name!r} can run none of the model's nodes, such as {left[0]}, "
            "so it would all run on the CPU"
        )
    return left


def check_flow_for_graph(model: ModelProto) -> None:
    for node in walk.every_node(model):
        if any(walk.subgraphs(node)):
            raise LoadFailed(f"a CUDA graph cannot hold control flow, such as this {node.op_type}")


def check_values_for_graph(description: Description) -> None:
    if not can_bind(description) or any(spec.has_default for spec in description.inputs):
        raise LoadFailed("a CUDA graph takes and gives only tensors of numbers, with no defaults")
    for spec in (*description.inputs, *description.outputs):
        if not _is_fixed(spec):
            raise LoadFailed(
                f"a CUDA graph needs fixed shapes, but {spec.name!r} is {spec.describe()}; "
                "fix its dimensions with `--set`"
            )


def _is_fixed(spec: ValueSpec) -> bool:
    return spec.shape is not None and all(isinstance(size, int) and size for size in spec.shape)
