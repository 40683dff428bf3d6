"""What the provider that ran a node means for reading its time."""

from collections.abc import Container

CPU = "CPUExecutionProvider"

_ASYNCHRONOUS = {"cuda", "tensorrt", "nvtensorrtrtx", "webgpu"}


def short_name(provider: str) -> str:
    return provider.removesuffix("ExecutionProvider")


def only_launches(provider: str) -> bool:
    """Whether a node's time ends once its kernel is queued on the device."""
    return short_name(provider).lower() in _ASYNCHRONOUS


def is_fused(op_type: str, provider: str, in_graph: Container[str]) -> bool:
    """Whether an event is a whole subgraph: a provider makes up the type of such a node."""
    made_up = op_type not in in_graph and any(map(str.isdigit, op_type))
    return op_type == "EPContext" or (provider not in (CPU, "") and made_up)
