"""Having onnxruntime optimise a model and write the result, and checking what it wrote."""

from collections.abc import Container, MutableSequence
from pathlib import Path

import onnxruntime
from onnx import GraphProto, ModelProto, ValueInfoProto

from inferd.analysis.graph.onnx_models import name_nodes, nodes, subgraphs
from inferd.errors import LoadFailed
from inferd_daemon.compiler import layers, reading
from inferd_daemon.compiler.signatures import Interface
from inferd_daemon.ipc.artifacts import Provider, Recipe
from inferd_daemon.ipc.tasks import Source
from inferd_daemon.runtime import loading, providers

_PREFIX = "session.optimized_model_external_initializers_"
RECORD_ASSIGNMENT = "session.record_ep_graph_assignment_info"
_CPU = "CPUExecutionProvider"

NOTHING_EXTERNAL = 1 << 62
"""A threshold for external data that no initializer reaches."""


def save_optimized(
    source: Source, recipe: Recipe, path: Path, external_threshold: int | None, *, prepack: bool
) -> None:
    """Save the optimised graph, which is all there is for a provider that compiles nothing.

    Weights in an external file are mapped rather than read. Prepacked, they are also in the layout
    that the CPU's kernels want, so loading copies none of them. `ModelCompiler` cannot prepack.
    """
    options = loading.ort_options(recipe, optimized=source.precompiled)
    options.optimized_model_filepath = str(path)
    if external_threshold is not None:
        options.add_session_config_entry(_PREFIX + "file_name", _data_file(path).name)
        options.add_session_config_entry(_PREFIX + "min_size_in_bytes", str(external_threshold))
    if prepack:
        options.add_session_config_entry(
            "session.save_external_prepacked_constant_initializers", "1"
        )
    loading.open_ort_session(source.path, recipe, options)


def save_compiled(
    source: Source, recipe: Recipe, path: Path, external_threshold: int | None, *, embed: bool
) -> None:
    """Save a provider's own code as EPContext nodes: inside the model, or in files beside it."""
    options = loading.ort_options(recipe, optimized=False)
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
    model = ModelProto.FromString(path.read_bytes())  # External data stays on disk.
    if not reading.has_context(model):  # A provider finds its code by its nodes' names.
        _drop_copies(model.graph)
        name_nodes(model.graph)
        _drop_stale_inputs(model.graph, interface)
        path.write_bytes(model.SerializeToString())
    return model


def _drop_copies(top: GraphProto) -> None:
    """Take out the nodes that copy to and from a GPU, which each load inserts again.

    Left in, they are placed like any other node, and the load can fail on their names or kernels.
    """
    graphs = [top, *(graph for node in nodes(top.node) for graph in subgraphs(node))]
    for graph in graphs:
        edges = {value.name for value in (*graph.input, *graph.output)} | layers.weights(graph)
        made = {name for node in graph.node for name in node.output} - edges
        host_names = {}
        for index, node in reversed(list(enumerate(graph.node))):
            if node.op_type not in ("MemcpyFromHost", "MemcpyToHost") or node.domain:
                continue
            ends = node.input[0], node.output[0]
            host, device = ends if node.op_type == "MemcpyFromHost" else reversed(ends)
            if device in made and device not in host_names:
                host_names[device] = host
                del graph.node[index]
            else:  # The source had it, between names that must both stay.
                node.op_type = "Identity"
        if host_names:
            _rename(graph, host_names)


def _rename(graph: GraphProto, names: dict[str, str]) -> None:
    def renamed(name: str) -> str:
        return renamed(names[name]) if name in names else name

    for node in nodes(graph.node):
        node.input[:], node.output[:] = map(renamed, node.input), map(renamed, node.output)
    drop_values(graph.value_info, names)


def _drop_stale_inputs(graph: GraphProto, interface: Interface) -> None:
    """Before IR version 4 each weight is listed as an input, and stays so if it is merged away."""
    used = {spec.name for spec in interface.inputs} | layers.weights(graph)
    used.update(name for node in graph.node for name in layers.reads(node))
    drop_values(graph.input, {value.name for value in graph.input} - used)


def drop_values(values: MutableSequence[ValueInfoProto], names: Container[str]) -> None:
    """Delete by position, since `remove` compares a value with every one before it."""
    for index in reversed(range(len(values))):
        if values[index].name in names:
            del values[index]


def _data_file(path: Path) -> Path:
    return path.with_name(path.name + ".data")


def nodes_left_on_cpu(
    ort_session: onnxruntime.InferenceSession, provider: Provider
) -> tuple[str, ...]:
    """The nodes that fell back to the CPU, as `NAME (OPERATOR)`. If all did, the load fails."""
    if provider.runtime_name == _CPU:
        return ()
    partitions = ort_session.get_provider_graph_assignment_info()
    left = tuple(
        f"{node.name} ({node.op_type})".strip()
        for partition in partitions
        if partition.ep_name == _CPU
        for node in partition.get_nodes()
    )
    if left and all(partition.ep_name == _CPU for partition in partitions):
        raise LoadFailed(
            f"provider {provider.name!r} can run none of the model's nodes, such as {left[0]}, "
            "so it would all run on the CPU"
        )
    return left
