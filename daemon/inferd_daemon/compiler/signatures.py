"""What a model takes and gives. onnxruntime knows most of it, and the graph the rest."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple, Self

import onnxruntime
from onnx import ModelProto, NodeProto, TypeProto

from inferd.analysis.graph import onnx_models
from inferd.analysis.graph.onnx_models import shape_of
from inferd.errors import InvalidArgument, LoadFailed
from inferd.types import ModelOptions, Shape, ValueSpec, format_shape
from inferd.wire import dtypes
from inferd_daemon.compiler import layers

FREE_INITIALIZERS = 4
"""The first IR version in which an initializer need not be an input, and is a default if it is."""

_RENAMED = {
    "float": "float32",
    "double": "float64",
    "seq": "sequence",
    "float8e4m3fn": "float8_e4m3fn",
    "float8e4m3fnuz": "float8_e4m3fnuz",
    "float8e5m2": "float8_e5m2",
    "float8e5m2fnuz": "float8_e5m2fnuz",
    "float8e8m0": "float8_e8m0fnu",
    "float4e2m1": "float4_e2m1fn",
}
_KEEP_VALUES = {"Cast", "Expand", "Flatten", "Identity", "Reshape", "Slice", "Squeeze", "Unsqueeze"}
_LOOKUPS = {  # For each operator, the inputs that hold indices, and those of their tables.
    "Gather": {1: 0},
    "GatherBlockQuantized": {1: 0},
    "EmbedLayerNormalization": {0: 2, 1: 4},
}


class Declared(NamedTuple):
    """What only the source's graph says."""

    shapes: dict[str, Shape | None]
    index_limits: dict[str, int]

    @classmethod
    def of(cls, model: ModelProto) -> Self:
        values = (*model.graph.input, *model.graph.output)
        return cls({value.name: shape_of(value.type) for value in values}, _index_limits(model))

    def inputs(self, ort_session: onnxruntime.InferenceSession) -> tuple[ValueSpec, ...]:
        required = self._specs(ort_session.get_inputs(), has_default=False)
        return required + self._specs(ort_session.get_overridable_initializers(), has_default=True)

    def outputs(self, ort_session: onnxruntime.InferenceSession) -> tuple[ValueSpec, ...]:
        return self._specs(ort_session.get_outputs(), has_default=False)

    def _specs(self, arguments: Iterable[Any], *, has_default: bool) -> tuple[ValueSpec, ...]:
        return tuple(
            ValueSpec(
                argument.name,
                _type(argument),
                # onnxruntime gives an empty shape both for a scalar and for an unknown rank.
                _shape(argument.shape) or self.shapes.get(argument.name),
                has_default,
                self.index_limits.get(argument.name),
            )
            for argument in arguments
        )


class Interface(NamedTuple):
    """What a source takes and gives, and so what any compiled form of it must."""

    inputs: tuple[ValueSpec, ...]
    outputs: tuple[str, ...]

    @classmethod
    def of(cls, model: ModelProto, options: ModelOptions) -> Self:
        fixed: dict[Any, int] = options.dimensions
        weights, inputs = layers.weights(model.graph), []
        for value in model.graph.input:
            if value.name not in weights or model.ir_version >= FREE_INITIALIZERS:
                shape = shape_of(value.type)
                shape = shape and tuple(fixed.get(size, size) for size in shape)
                inputs.append(
                    ValueSpec(value.name, _type_name(value.type), shape, value.name in weights)
                )
        return cls(tuple(inputs), tuple(value.name for value in model.graph.output))

    def difference(self, ort_session: onnxruntime.InferenceSession) -> str:
        """How a compiled form, once loaded, differs from this interface. Empty if it does not."""
        found = Declared({spec.name: spec.shape for spec in self.inputs}, {}).inputs(ort_session)
        if odd := set(found) ^ set(self.inputs):
            return f"onnxruntime's compiled form changes input {min(s.name for s in odd)!r}"
        if tuple(output.name for output in ort_session.get_outputs()) != self.outputs:
            return "onnxruntime's compiled form has other outputs"
        return ""


def check_warmup_shapes(options: ModelOptions, inputs: tuple[ValueSpec, ...]) -> None:
    specs = {spec.name: spec for spec in inputs}
    for name, shape in options.warmup_shapes.items():
        declared = specs[name].shape if name in specs else None
        fits = declared is None or (
            len(declared) == len(shape)
            and all(d == n for d, n in zip(declared, shape, strict=True) if isinstance(d, int))
        )
        if name not in specs or not fits:
            takes = ", ".join(f"{spec.name}: {spec.describe()}" for spec in inputs)
            raise InvalidArgument(
                f"the warm-up shape {name}={format_shape(shape)} does not fit; "
                f"the model takes {takes}"
            )


def _shape(sizes: list[int | str | None]) -> Shape:
    return tuple(None if isinstance(size, int) and size < 0 else size for size in sizes)


def _type(argument: Any) -> str:
    if "sparse_tensor" in argument.type:
        raise LoadFailed(f"{argument.name!r} is a sparse tensor; inputs and outputs must be dense")
    bare = re.sub(r"tensor\((\w+)\)", r"\1", argument.type)
    return re.sub(r"\w+", lambda word: _RENAMED.get(word[0], word[0]), bare)


def _type_name(kind: TypeProto) -> str:
    match kind.WhichOneof("value"):
        case "sequence_type":
            return f"sequence({_type_name(kind.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({_type_name(kind.optional_type.elem_type)})"
        case "map_type":
            key = dtypes.NAMES.get(kind.map_type.key_type)
            return f"map({key},{_type_name(kind.map_type.value_type)})"
    return dtypes.NAMES.get(kind.tensor_type.elem_type, "unknown")


def _index_limits(model: ModelProto) -> dict[str, int]:
    """For each input that indexes a table, such as token ids, the rows of the smallest one."""
    nodes, shapes = list(onnx_models.nodes(model.graph.node)), dict[str, Shape | None]()
    for graph in (model.graph, *(inner for node in nodes for inner in onnx_models.subgraphs(node))):
        shapes |= {value.name: shape_of(value.type) for value in (*graph.input, *graph.value_info)}
        shapes |= {tensor.name: tuple(tensor.dims) for tensor in graph.initializer}
    origins = {value.name: value.name for value in model.graph.input}
    limits: dict[str, int] = {}
    for node in nodes:
        if not node.input or not node.output:
            continue
        if node.op_type in _KEEP_VALUES and node.input[0] in origins:
            origins[node.output[0]] = origins[node.input[0]]
        if node.op_type in ("Cast", "DequantizeLinear", "Identity"):
            shapes.setdefault(node.output[0], shapes.get(node.input[0]))
        for indices, table in _LOOKUPS.get(node.op_type, {}).items():
            if max(indices, table) < len(node.input) and node.input[indices] in origins:
                name, rows = (
                    origins[node.input[indices]],
                    _rows(node, shapes.get(node.input[table])),
                )
                if rows:
                    limits[name] = min(rows, limits.get(name, rows))
    return limits


def _rows(node: NodeProto, table: Shape | None) -> int | None:
    axis = next((a.i for a in node.attribute if a.name in ("axis", "gather_axis")), 0)
    size = table[axis] if table and -len(table) <= axis < len(table) else None
    return size if isinstance(size, int) else None
