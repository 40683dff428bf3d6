"""What a node costs, from the shapes that it ran on."""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from math import prod

from msgspec import Struct

from inferd.analysis.graph import Node, TensorType
from inferd.analysis.multiply_adds import Sizes, multiply_adds

_TENSOR = re.compile(r"(\w+)\[([\d,]*)\]", re.ASCII)
_BITS = re.compile(r"\d+")
_NOT_LEARNED = {"int64", "bool", "string"}
"""Weights of these types hold shapes, indices, masks and vocabularies."""
_MOVES_NOTHING = {"Flatten", "Identity", "Reshape", "Shape", "Size", "Squeeze", "Unsqueeze"}
_CONTROL_FLOW = {"If", "Loop", "Scan"}
_READS_A_PART = {"Gather", "GatherBlockQuantized", "GatherElements", "GatherND", "Slice"}


class Cost(Struct, frozen=True):
    macs: int = 0
    """The multiply-adds of matrix products and convolutions. Elementwise work is not counted."""
    parameters: int = 0
    bytes_moved: int = 0
    """The least that it must read and write, as if each tensor were touched once."""


@lru_cache(maxsize=1 << 14)
def parse_tensors(text: str) -> tuple[TensorType, ...]:
    """Read an event's `float32[1,16] int64[2]`."""
    return tuple(
        TensorType(dtype, tuple(int(size[:19]) for size in sizes.split(",") if size))
        for dtype, sizes in _TENSOR.findall(text)
    )


def node_cost(
    node: Node,
    weights: Mapping[str, TensorType],
    inputs: Sequence[TensorType],
    outputs: Sequence[TensorType],
) -> Cost:
    """The cost of one call. `inputs` may lack weights, and `Edges.weights` has those of a graph.

    A tensor whose shape is not all numbers counts as nothing.
    """
    aligned = align_inputs(node, weights, inputs)
    if node.op_type in _MOVES_NOTHING or node.op_type in _CONTROL_FLOW:
        moved = 0
    elif node.op_type in _READS_A_PART:
        moved = _bytes(aligned[1:2]) + 2 * _bytes(outputs)
    else:
        moved = _bytes(aligned) + _bytes(outputs)
    macs = multiply_adds(node, [*map(_sizes, aligned)], [*map(_sizes, outputs)])
    return Cost(macs, parameters([node], weights), moved)


def align_inputs(
    node: Node, weights: Mapping[str, TensorType], recorded: Sequence[TensorType]
) -> list[TensorType | None]:
    """The type of each of a node's inputs, and None for one that is left out.

    A profile skips those that are left out, and the weights that the kernel has prepacked.
    """
    pending = list(reversed(recorded))
    recorded_weights = len(recorded) - sum(bool(n) and n not in weights for n in node.inputs)
    aligned: list[TensorType | None] = []
    for name in node.inputs:
        if weight := weights.get(name):
            if recorded_weights > 0 and pending and pending[-1].shape == weight.shape:
                recorded_weights -= 1
                pending.pop()
            aligned.append(weight)
        else:
            aligned.append(pending.pop() if name and pending else None)
    return aligned


def parameters(nodes: Iterable[Node], weights: Mapping[str, TensorType]) -> int:
    """The numbers in the weights that some nodes read. A shared weight counts once."""
    counts = {}
    for node in nodes:
        for index, name in enumerate(node.inputs):
            if (weight := weights.get(name)) and weight.dtype not in _NOT_LEARNED:
                bits = node.attributes.get("bits", 4)
                packed = node.op_type == "MatMulNBits" and index == 1 and bits in (2, 4)
                counts[name] = _elements(weight) * ((4 if bits == 2 else 2) if packed else 1)
    return sum(counts.values())


def _sizes(tensor: TensorType | None) -> Sizes | None:
    if tensor is None or tensor.shape is None:
        return None
    sizes = tuple(size for size in tensor.shape if isinstance(size, int))
    return sizes if len(sizes) == len(tensor.shape) else None


def _elements(tensor: TensorType) -> int:
    sizes = _sizes(tensor)
    return 0 if sizes is None else prod(sizes)


def _bytes(tensors: Iterable[TensorType | None]) -> int:
    return sum(_elements(each) * _bits(each.dtype) for each in tensors if each) // 8


@lru_cache
def _bits(dtype: str) -> int:
    """The first number in a type's name is its width, as in `uint4` and `float8_e4m3fn`."""
    return int(width[0]) if (width := _BITS.search(dtype)) else 8
