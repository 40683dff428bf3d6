"""Running a graph on batches of a few sizes, to learn the shape of each tensor in it.

Shape inference gives up on what exporters write, where shapes are computed by the graph itself.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import onnxruntime
from msgspec.structs import replace
from numpy.typing import NDArray
from onnx import ModelProto, NodeProto, ValueInfoProto, helper

from inferd_daemon.compiler.batching.rules import WITH_ARGUMENTS, WITH_OPERANDS
from inferd_daemon.compiler.batching.screening import dependents
from inferd_daemon.engine import providers, runtime
from inferd_daemon.ipc.artifacts import Recipe

_PREFIX = "inferd shape of "


class Trial(NamedTuple):
    rows: int
    shapes: dict[str, tuple[int, ...]]
    """Of every tensor that depends on the inputs in any way."""
    values: dict[str, NDArray[Any]]
    """Of those that depend on their shapes alone, and of the arguments that rules need."""


def run_trials(
    model: ModelProto,
    nodes: Sequence[NodeProto],
    folder: Path,
    recipe: Recipe,
    feed: dict[str, NDArray[Any]],
) -> list[Trial]:
    """One for the first row of the feed, one for two rows, and so on. This changes the model."""
    graph = model.graph
    data = dependents(graph, nodes, through_sizes=False)
    varying = dependents(graph, nodes, through_sizes=True)
    arguments = {
        name
        for node in nodes
        if node.op_type in (WITH_OPERANDS if data.isdisjoint(node.output) else WITH_ARGUMENTS)
        if not varying.isdisjoint(node.input)
        for name in filter(None, node.input)
    }
    measured, read = sorted(data), sorted((varying | arguments) - data)
    graph.node.extend(helper.make_node("Shape", [name], [_PREFIX + name]) for name in measured)
    # With what the exporter wrote there, onnxruntime would reuse buffers for a batch of one.
    del graph.output[:], graph.value_info[:]
    graph.output.extend(ValueInfoProto(name=n) for n in [*(_PREFIX + m for m in measured), *read])

    session, trials = _open(model, folder, recipe), []
    for rows in range(1, len(next(iter(feed.values()))) + 1):
        results = session.run(None, {name: array[:rows] for name, array in feed.items()})
        values = dict(zip(read, results[len(measured) :], strict=True))
        shapes = {name: tuple(size.tolist()) for name, size in zip(measured, results, strict=False)}
        trials.append(Trial(rows, shapes | {name: v.shape for name, v in values.items()}, values))
    return trials


def _open(model: ModelProto, folder: Path, recipe: Recipe) -> onnxruntime.InferenceSession:
    """On the CPU, and as written."""
    wanted = replace(recipe.options, config={}, provider_options={})
    recipe = replace(recipe, options=wanted, provider=providers.find("cpu", {}))
    options = runtime.session_options(recipe, optimized=True)
    # This order takes each shape at once, so that no tensor is kept for it.
    options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
    options.add_session_config_entry("session.disable_prepacking", "1")
    options.add_session_config_entry(
        "session.model_external_initializers_file_folder_path", str(folder)
    )
    return runtime.open_session(model.SerializeToString(), recipe, options)
