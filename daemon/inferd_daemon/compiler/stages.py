"""Running a graph a few nodes at a time, so that its inner tensors never all exist at once.

Loading the model with every tensor as an output would need the sum of their sizes. A stage needs
its own tensors and weights, and those tensors that later nodes still read.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import ModelProto, NodeProto, ValueInfoProto, helper

from inferd.types import ValueSpec
from inferd.wire import dtypes
from inferd_daemon.compiler import reading
from inferd_daemon.compiler.layers import reads
from inferd_daemon.compiler.signatures import FREE_INITIALIZERS, Declared
from inferd_daemon.ipc.artifacts import Recipe
from inferd_daemon.runtime import loading, small_types

_STAGE_BYTES = 256 << 20
_FIRST_NODES, _MOST_NODES = 4, 32
_REPEATED = ("Constant", "DequantizeLinear")
"""Each stage that reads such a node's output gets the node, so integer kernels can still fuse."""


class Stages:
    """Runs `nodes`, which are in order, to get the `wanted` tensors. Stages are saved at `path`."""

    def __init__(
        self,
        model: ModelProto,
        nodes: Sequence[NodeProto],
        wanted: set[str],
        recipe: Recipe,
        path: Path,
    ) -> None:
        self._model, self._wanted, self._recipe, self._path = model, wanted, recipe, path
        self._repeated = {node.output[0]: node for node in nodes if node.op_type in _REPEATED}
        self._steps = [
            node for node in nodes if node.op_type not in _REPEATED or node.output[0] in wanted
        ]
        self._weights = {tensor.name: tensor for tensor in model.graph.initializer}
        self._last_read = {
            name: index
            for index, step in enumerate(self._steps)
            for node in self._with_repeated([step])
            for name in reads(node)
            if name not in self._repeated
        }
        self._declared = {value.name: value for value in model.graph.input}
        self._sparse = {tensor.values.name: tensor for tensor in model.graph.sparse_initializer}
        # Compiled nodes and custom operators have no type inference: only the file has the types.
        self._typed = {v.name: v for v in (*model.graph.value_info, *model.graph.output)}
        self._live: dict[str, Any] = {}

    def run(self, feed: dict[str, Any], on_value: Callable[[ValueSpec, Any], None]) -> None:
        """Hand each wanted tensor to `on_value`. One of a small type comes as its bits."""
        self._live = dict(feed)
        # A provider's compiled nodes may share one context, so they stay in one stage.
        count = len(self._steps) if reading.has_context(self._model) else _FIRST_NODES
        start, largest = 0, 1
        awaited = sorted(self._last_read, key=self._last_read.__getitem__, reverse=True)
        while start < len(self._steps):
            end = self._end(start, count)
            largest = max(largest, self._run_stage(start, end, on_value))
            while awaited and self._last_read[awaited[-1]] < end:
                self._live.pop(awaited.pop(), None)
            # Sizes are known only after a run, so the past has to stand for what comes next.
            start, count = end, max(min(_STAGE_BYTES // largest, 2 * count, _MOST_NODES), 1)

    def _end(self, start: int, count: int) -> int:
        """Where a stage may end: never between an operator and the quantizer it fuses with."""
        index, end = start, min(start + count, len(self._steps))
        while index < end:
            for name in set(self._steps[index].output) - self._wanted:
                reader = self._last_read.get(name, index)
                if self._steps[reader].op_type == "QuantizeLinear":
                    end = max(end, reader + 1)
            index += 1
        return end

    def _run_stage(self, start: int, end: int, on_value: Callable[[ValueSpec, Any], None]) -> int:
        """Run a stage, and return the size of its largest tensor."""
        made = [name for node in self._steps[start:end] for name in node.output if name]
        outputs = [n for n in made if n in self._wanted or self._last_read.get(n, 0) >= end]
        if not outputs:
            return 0
        stage = self._stage(self._with_repeated(self._steps[start:end]), outputs)
        feed = {value.name: self._live[value.name] for value in stage.graph.input}
        self._path.write_bytes(stage.SerializeToString())
        # With every tensor an output nothing can fuse, and optimising would only take time.
        options = loading.ort_options(self._recipe, optimized=len(outputs) == len(made))
        options.enable_cpu_mem_arena = False  # An arena lives as long as any tensor from it.
        ort_session = loading.open_ort_session(str(self._path), self._recipe, options)
        specs = list(Declared({}, {}).outputs(ort_session))
        if any(map(small_types.is_small, specs)):
            values = small_types.run(ort_session, specs, feed, onnxruntime.RunOptions())
        else:
            values = ort_session.run(None, feed)
        for spec, argument, value in zip(specs, ort_session.get_outputs(), values, strict=True):
            self._keep(spec, argument.type, value)
            if spec.name in self._wanted:
                on_value(spec, value)
        return max(getattr(value, "nbytes", 0) for value in values)

    def _keep(self, spec: ValueSpec, runtime_type: str, value: Any) -> None:
        if spec.name not in self._last_read:
            return
        if code := dtypes.CODES.get(spec.type):
            # A provider that compiles needs the shape. Elsewhere it could only do harm, by making
            # shape inference refuse the branch of an If that this run does not take.
            shape = value.shape if self._recipe.provider.compiles else None
            self._declared[spec.name] = helper.make_tensor_value_info(spec.name, code, shape)
        else:
            text = re.sub(r"tensor\((\w+)\)", r"\1[]", runtime_type)
            kind = onnx.parser.parse_graph(f"g ({text} x) => () {{}}").input[0].type
            self._declared[spec.name] = helper.make_value_info(spec.name, kind)
        if isinstance(value, np.ndarray) and small_types.is_small(spec):
            value = small_types.to_ort(value, dtypes.CODES[spec.dtype])
        self._live[spec.name] = value

    def _with_repeated(self, steps: Iterable[NodeProto]) -> list[NodeProto]:
        nodes: dict[tuple[str, ...], NodeProto] = {}
        for step in steps:
            needed = (self._repeated[name] for name in reads(step) if name in self._repeated)
            for node in (*self._with_repeated(needed), step):
                nodes.setdefault(tuple(node.output), node)
        return list(nodes.values())

    def _stage(self, nodes: list[NodeProto], outputs: list[str]) -> ModelProto:
        source = self._model
        made = {name for node in nodes for name in node.output}
        read = dict.fromkeys(name for node in nodes for name in reads(node) if name not in made)
        for name in read:
            if name in self._declared and name not in self._weights:
                self._live.setdefault(name, None)  # For an optional input that the call left out.
        stored = [name for name in read if name not in self._live]
        stage = ModelProto(
            ir_version=max(source.ir_version, FREE_INITIALIZERS),
            opset_import=source.opset_import,
            functions=source.functions,
            metadata_props=source.metadata_props,
        )
        graph = stage.graph
        graph.name = source.graph.name
        graph.node.extend(nodes)
        graph.input.extend(self._declared[name] for name in read if name in self._live)
        graph.initializer.extend(self._weights[name] for name in stored if name in self._weights)
        graph.sparse_initializer.extend(self._sparse[n] for n in stored if n in self._sparse)
        graph.output.extend(self._typed.get(name) or ValueInfoProto(name=name) for name in outputs)
        return stage
