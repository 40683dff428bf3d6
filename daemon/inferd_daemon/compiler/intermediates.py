"""Running a model once to look at its inner tensors."""

import mmap
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import msgspec
import numpy as np
import onnxruntime
from onnx import GraphProto, ModelProto, NodeProto, helper

from inferd.analysis.graph.onnx_models import name_nodes
from inferd.analysis.intermediates import Fate, InnerTensor, Kind, NonFinite, Selection, Survey
from inferd.errors import Error, ResourceExhausted, RunFailed
from inferd.types import ValueSpec
from inferd.wire import codec, dtypes
from inferd.wire.frames import Tensor, Value
from inferd.wire.sizes import align, inline_size
from inferd_daemon.compiler import layers, reading
from inferd_daemon.compiler.layers import Layer, reads
from inferd_daemon.compiler.signatures import Interface
from inferd_daemon.compiler.stages import Stages
from inferd_daemon.ipc.artifacts import Description
from inferd_daemon.ipc.children import OnStage
from inferd_daemon.ipc.tasks import Inspect
from inferd_daemon.runtime.signature import Signature

_SUFFIX = "_quantized"
_OUTPUT_SCALE = {  # Which input is the scale of the output. The zero point follows it.
    "QLinearConcat": 0,
    "QuantizeLinear": 1,
    "QLinearAveragePool": 3,
    "QLinearGlobalAveragePool": 3,
    "QLinearLeakyRelu": 3,
    "QLinearSigmoid": 3,
    "QLinearSoftmax": 3,
    "QLinearAdd": 6,
    "QLinearConv": 6,
    "QLinearMatMul": 6,
    "QLinearMul": 6,
    "QGemm": 7,
    "QLinearWhere": 7,
}
_KEEP_SCALE = {"Gather", "MaxPool", "Pad", "Reshape", "Resize", "Squeeze", "Transpose", "Unsqueeze"}
_NON_FINITE_TESTS: dict[Kind, Any] = {
    "NaN": np.isnan,
    "+Inf": lambda array: array == np.inf,
    "-Inf": lambda array: array == -np.inf,
}


def survey(task: Inspect, on_stage: OnStage) -> Survey:
    """Write the chosen tensors to the task's `saved` file, and describe them all."""
    model = reading.read_source(task.source, task.recipe)
    graph = model.graph
    if not reading.has_context(model):  # A provider finds its code by its nodes' names.
        name_nodes(graph)
    nodes = layers.in_order(graph)
    found = layers.inner_tensors(graph, nodes)
    if task.selection.as_float:
        nodes, found = _as_float(graph, nodes, found)
    chosen = layers.choose(found, task.selection, graph)
    payload = _mapped(Path(task.payload))
    # From the graph alone, since the whole model is never loaded here.
    inputs = Interface.of(model, task.recipe.options).inputs
    signature = Signature(task.model, Description(inputs=inputs, outputs=(), memory=0))
    feed = signature.feed(task.inputs, payload)
    on_stage("running")
    stage_path = _stage_path(task, model)
    stages = Stages(model, nodes, {layer.tensor for layer in found}, task.recipe, stage_path)
    with Path(task.saved).open("wb") as file:
        collector = _Collector(found, chosen, task.selection, file)
        try:
            stages.run(feed, collector.add)
        except (Error, OSError, MemoryError):
            raise
        except Exception as error:
            raise _failure(task, error) from None
    given = (
        each
        for name, value in feed.items()
        for each in _non_finite(name, _readable(value, task.inputs[name], payload))
    )
    return Survey(*collector.in_order(), tuple(given))


class _Collector:
    """Notes each tensor as it is made, and saves the chosen ones that still fit the limit."""

    def __init__(
        self, found: Sequence[Layer], chosen: set[str], selection: Selection, file: IO[bytes]
    ) -> None:
        self._layers = {layer.tensor: layer for layer in found}
        self._names = {name: each.name for each in found for name in (each.name, each.tensor)}
        self._chosen, self._as_float, self._room = chosen, selection.as_float, selection.limit
        self._file = file
        self._noted: dict[str, tuple[InnerTensor, list[NonFinite]]] = {}

    def add(self, spec: ValueSpec, value: Any) -> None:
        name, node, _ = self._layers[spec.name]
        kind, shape, size, offset = spec.type, (), 0, 0
        chosen = name in self._chosen and ("float" in spec.type or not self._as_float)
        fate: Fate = "not_a_tensor" if chosen else "not_chosen"
        if isinstance(value, np.ndarray):
            value = value.view(dtypes.named(spec.dtype))  # Small types come as their bits.
            kind, shape, size = spec.dtype, value.shape, value.nbytes
            if chosen:
                fate, size, offset = self._save(value)
        inputs = tuple(self._names[read] for read in layers.reads(node) if read in self._names)
        tensor = InnerTensor(
            name=name,
            node=node.name,
            op_type=node.op_type,
            inputs=inputs,
            type=kind,
            shape=shape,
            size=size,
            fate=fate,
            offset=offset,
        )
        self._noted[spec.name] = tensor, list(_non_finite(name, value, node.name, node.op_type))

    def in_order(self) -> tuple[tuple[InnerTensor, ...], tuple[NonFinite, ...]]:
        """The tensors, and the first that is non-finite in each way."""
        noted = [self._noted[name] for name in self._layers]
        firsts: dict[Kind, NonFinite] = {}
        for each in (each for _, kinds in noted for each in kinds):
            firsts.setdefault(each.kind, each)
        return tuple(tensor for tensor, _ in noted), tuple(firsts.values())

    def _save(self, array: Any) -> tuple[Fate, int, int]:
        encoded = codec.encode(array, payload := codec.Payload())
        assert isinstance(encoded, Tensor)
        size = payload.size or inline_size(encoded)
        if size > self._room:
            return "over_limit", size, 0
        self._room -= size
        self._file.write(bytes(align(self._file.tell()) - self._file.tell()))
        offset = self._file.tell()
        self._file.writelines([encoded.data] if isinstance(encoded.data, bytes) else [])
        self._file.writelines(payload.chunks())
        return "saved", size, offset


def _non_finite(name: str, value: Any, node: str = "", op_type: str = "") -> Iterator[NonFinite]:
    items = value if isinstance(value, list) else [value]
    arrays = [each for each in items if isinstance(each, np.ndarray) and "float" in each.dtype.name]
    if all(np.isfinite(array).all() for array in arrays):
        return
    for kind, test in _NON_FINITE_TESTS.items():
        if count := sum(int(np.count_nonzero(test(array))) for array in arrays):
            yield NonFinite(kind, name, count, sum(a.size for a in arrays), node, op_type)


def _readable(fed: Any, sent: Value, payload: memoryview) -> Any:
    """An input as numpy can read it, which those of the small types are not once they are fed."""
    return codec.decode(sent, payload) if isinstance(fed, onnxruntime.OrtValue) else fed


def _mapped(path: Path) -> memoryview:
    if not path.stat().st_size:
        return memoryview(b"")
    with path.open("rb") as file:
        return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))


def _stage_path(task: Inspect, model: ModelProto) -> Path:
    """A path for the stages that has the model's side files beside it."""
    source, folder = Path(task.source.path), Path(task.folder)
    folder.mkdir()
    for name in task.source.side_files:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).hardlink_to(source.parent / name)
    reading.unlink_nested_data(model, folder)
    return folder / source.name


def _failure(task: Inspect, error: Exception) -> Error:
    staged = msgspec.structs.replace(
        task.source, path=f"{task.folder}/{Path(task.source.path).name}"
    )
    reason = reading.complaint(error, staged).strip()
    if "Failed to allocate" in reason or "bad_alloc" in reason:
        return ResourceExhausted(f"model {task.model!r} ran out of memory: {reason}")
    return RunFailed(f"model {task.model!r} failed: {reason}")


def _as_float(
    graph: GraphProto, nodes: Sequence[NodeProto], layers: Sequence[Layer]
) -> tuple[list[NodeProto], list[Layer]]:
    """Show a quantized graph's inner tensors as floats, under the names of the float graph.

    Return the nodes, with any DequantizeLinear that they lack, and the layers that they give.
    Dynamic quantization keeps the names, so only the two static forms need this.
    """
    copies = _dequantized_copies(graph, nodes, {layer.name for layer in layers})
    added = _missing_dequantizers(graph, nodes)
    restored = set(copies.values())
    outputs = {value.name for value in graph.output}
    seen = []
    for name, node, _ in layers:
        if copy := copies.get(name):
            # The quantizer renames a tensor that was an output, and gives its name to the copy.
            seen.append(Layer(copy if copy in outputs else name, node, copy))
        elif name in added:
            seen.append(Layer(added[name].output[0], node, added[name].output[0]))
        elif name not in restored:
            seen.append(Layer(name, node, name))
    extended = []
    for node in nodes:
        extended += [node, *(added[name] for name in node.output if name in added)]
    return extended, seen


def _dequantized_copies(
    graph: GraphProto, nodes: Sequence[NodeProto], inner: set[str]
) -> dict[str, str]:
    """For each tensor that is only ever quantized, the DequantizeLinear output that restores it.

    The copy has the rounding in it, and any Relu that the quantizer folded into the range.
    """
    readers = defaultdict(list)
    for node in nodes:
        for name in reads(node):
            readers[name].append(node)
    candidates = inner - {value.name for value in graph.output}
    copies = {}
    for node in nodes:
        if node.op_type == "DequantizeLinear":
            continue
        for name in candidates.intersection(node.output):
            if all(r.op_type == "QuantizeLinear" and r.input[0] == name for r in readers[name]):
                after = (later for first in readers[name] for later in readers[first.output[0]])
                if found := next((r for r in after if r.op_type == "DequantizeLinear"), None):
                    copies[name] = found.output[0]
    return copies


def _missing_dequantizers(graph: GraphProto, nodes: Sequence[NodeProto]) -> dict[str, NodeProto]:
    """For each `x_quantized` that passes between integer operators, a node that makes `x` of it."""
    taken = {value.name for value in graph.input} | {tensor.name for tensor in graph.initializer}
    taken.update(name for node in nodes for name in node.output)
    scales: dict[str, list[str]] = {}
    added = {}
    for node in nodes:
        if (index := _OUTPUT_SCALE.get(node.op_type)) is not None:
            scale = node.input[index : index + 2]
        elif node.op_type in _KEEP_SCALE and node.input:
            scale = scales.get(node.input[0], [])
        else:
            continue
        if scale and node.output:
            scales[name := node.output[0]] = scale
            if (plain := name.removesuffix(_SUFFIX)) not in taken:
                added[name] = helper.make_node("DequantizeLinear", [name, *scale], [plain])
    return added
