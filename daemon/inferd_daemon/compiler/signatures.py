"""What a model takes and gives. onnxruntime knows most of it, and the graph the rest."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple, Self

import onnxruntime
from onnx import ModelProto, NodeProto

from inferd.analysis.onnx_graph import shape_of
from inferd.errors import InvalidArgument, LoadFailed
from inferd.types import ModelOptions, Shape, ValueSpec, format_shape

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

    def inputs(self, session: onnxruntime.InferenceSession) -> tuple[ValueSpec, ...]:
        required = self._specs(session.get_inputs(), has_default=False)
        return required + self._specs(session.get_overridable_initializers(), has_default=True)

    def outputs(self, session: onnxruntime.InferenceSession) -> tuple[ValueSpec, ...]:
        return self._specs(session.get_outputs(), has_default=False)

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


def _index_limits(model: ModelProto) -> dict[str, int]:
    """For each input that indexes a table, such as token ids, the rows of the smallest one."""
    graph = model.graph
    shapes = {value.name: shape_of(value.type) for value in (*graph.input, *graph.value_info)}
    shapes |= {tensor.name: tuple(tensor.dims) for tensor in graph.initializer}
    origins = {value.name: value.name for value in graph.input}
    limits: dict[str, int] = {}
    for node in graph.node:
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
