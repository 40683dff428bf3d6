"""Running a graph on batches of a few sizes, to learn the shape of each tensor in it.

Shape inference gives up on what exporters write, where shapes are computed by the graph itself.
"""

from collections.abc import Iterator, Sequence
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import onnxruntime
from numpy.typing import NDArray
from onnx import ModelProto, NodeProto, ValueInfoProto, helper

from inferd_daemon.compiler.batching import arithmetic
from inferd_daemon.compiler.batching.rules import WITH_ARGUMENTS
from inferd_daemon.compiler.batching.screening import dependents
from inferd_daemon.ipc.artifacts import Recipe
from inferd_daemon.runtime import loading

_PREFIX = "inferd shape of "
_MOST_VALUES = 64
"""A larger tensor is no shape or argument."""


class Trial(NamedTuple):
    rows: int
    shapes: dict[str, tuple[int, ...]]
    """Of every tensor that depends on the inputs in any way, and of those used to compute them."""
    values: dict[str, NDArray[Any]]
    """Of the small ones among them that hold no data and may go into a shape."""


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
    followed = [node for node in nodes if not varying.isdisjoint(node.input)]
    weights = {tensor.name: tuple(tensor.dims) for tensor in graph.initializer}
    used = {name for node in followed for name in (*node.input, *node.output) if name}
    wanted = {name for node in followed for name in _with_values(node, data) if name}
    read = sorted(name for name in wanted - data if prod(weights.get(name, ())) <= _MOST_VALUES)
    measured = sorted(used - weights.keys() - set(read) | feed.keys())
    graph.node.extend(helper.make_node("Shape", [name], [_PREFIX + name]) for name in measured)
    # With what the exporter wrote there, onnxruntime would reuse buffers for a batch of one.
    del graph.output[:], graph.value_info[:]
    graph.output.extend(ValueInfoProto(name=n) for n in [*(_PREFIX + m for m in measured), *read])

    session, trials = _open(model, folder, recipe), []
    for rows in range(1, len(next(iter(feed.values()))) + 1):
        results = session.run(None, {name: array[:rows] for name, array in feed.items()})
        values = dict(zip(read, results[len(measured) :], strict=True))
        shapes = {name: tuple(size.tolist()) for name, size in zip(measured, results, strict=False)}
        shapes |= weights | {name: value.shape for name, value in values.items()}
        trials.append(Trial(rows, shapes, {n: v for n, v in values.items() if _is_few_numbers(v)}))
    return trials


def _with_values(node: NodeProto, data: set[str]) -> Iterator[str]:
    """The tensors of a node whose values a proof reads, unless they hold data."""
    yield from node.output
    is_arithmetic = node.op_type in arithmetic.OPERATORS and data.isdisjoint(node.output)
    if is_arithmetic or node.op_type in WITH_ARGUMENTS:
        yield from node.input


def _is_few_numbers(value: NDArray[Any]) -> bool:
    return value.size <= _MOST_VALUES and value.dtype.kind in "biuf"


def _open(model: ModelProto, folder: Path, recipe: Recipe) -> onnxruntime.InferenceSession:
    """On the CPU, and as written."""
    recipe = loading.on_cpu(recipe)
    options = loading.ort_options(recipe, optimized=True)
    # This order takes each shape at once, so that no tensor is kept for it.
    options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
    options.add_session_config_entry("session.disable_prepacking", "1")
    options.add_session_config_entry(
        "session.model_external_initializers_file_folder_path", str(folder)
    )
    return loading.open_ort_session(model.SerializeToString(), recipe, options)
