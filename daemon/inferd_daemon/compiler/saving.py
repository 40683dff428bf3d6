"""Having onnxruntime optimise a model and write the result.

Where a model's nodes run, and whether it can run as a CUDA graph.
"""

from pathlib import Path

import onnxruntime
from onnx import GraphProto, ModelProto

from inferd.analysis.graph import onnx_models
from inferd.analysis.graph.onnx_models import name_nodes
from inferd.errors import LoadFailed
from inferd.types import ValueSpec
from inferd_daemon.compiler import layers, reading
from inferd_daemon.compiler.signatures import Interface
from inferd_daemon.ipc.artifacts import Description, Provider, Recipe
from inferd_daemon.ipc.tasks import Source
from inferd_daemon.runtime import loading, providers
from inferd_daemon.runtime.binding import can_bind

_PREFIX = "session.optimized_model_external_initializers_"


def save_optimized(
    source: Source, recipe: Recipe, path: Path, external_threshold: int | None, *, prepack: bool
) -> None:
    """Save the optimised graph, which is all there is for a provider that compiles nothing.

    Weights in an external file are mapped rather than read. Prepacked, they are also in the layout
    that the CPU's kernels want, so loading copies none of them. `ModelCompiler` cannot prepack.
    """
    options = loading.session_options(recipe, optimized=source.precompiled)
    options.optimized_model_filepath = str(path)
    if external_threshold is not None:
        options.add_session_config_entry(_PREFIX + "file_name", _data_file(path).name)
        options.add_session_config_entry(_PREFIX + "min_size_in_bytes", str(external_threshold))
    if prepack:
        options.add_session_config_entry(
            "session.save_external_prepacked_constant_initializers", "1"
        )
    loading.open_session(source.path, recipe, options)


def save_compiled(
    source: Source, recipe: Recipe, path: Path, external_threshold: int | None, *, embed: bool
) -> None:
    """Save a provider's own code as EPContext nodes: inside the model, or in files beside it."""
    options = loading.session_options(recipe, optimized=False)
    if not recipe.provider.library:
        for provider in providers.built_in(recipe.provider, loading.provider_options(recipe)):
            options.add_provider(*provider)
    external = external_threshold is not None
    onnxruntime.ModelCompiler(
        options,
        source.path,
        embed_compiled_data_into_model=embed,
        external_initializers_file_path=_data_file(path).name if external else None,
        external_initializers_size_threshold=external_threshold or 0,
        graph_optimization_level=loading.LEVELS[recipe.options.optimization],  # Default: none.
    ).compile_to_file(str(path))


def tidy(path: Path, interface: Interface) -> ModelProto:
    """Put right what onnxruntime saved, and give its graph."""
    model = reading.read_graph(path)
    if not reading.has_context(model):  # A provider finds its code by its nodes' names.
        name_nodes(model.graph)
        _drop_stale_inputs(model.graph, interface)
        path.write_bytes(model.SerializeToString())
    return model


def _drop_stale_inputs(graph: GraphProto, interface: Interface) -> None:
    """Before IR version 4 each weight is listed as an input, and stays so if it is merged away."""
    used = {spec.name for spec in interface.inputs} | layers.weights(graph)
    used.update(name for node in graph.node for name in layers.reads(node))
    for value in [value for value in graph.input if value.name not in used]:
        graph.input.remove(value)


def _data_file(path: Path) -> Path:
    return path.with_name(path.name + ".data")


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
    for node in onnx_models.every_node(model):
        if any(onnx_models.subgraphs(node)):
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
