"""A node's multiply-adds, parameters and bytes moved, from the shapes that it ran on."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache, partial
from math import prod
from typing import TypeAlias

from msgspec import Struct

from inferd.analysis.graph.structure import Node, TensorType

Sizes: TypeAlias = tuple[int, ...]

_MATMULS = (
    "MatMul FusedMatMul FusedMatMulActivation TransposeMatMul Gemm FusedGemm GemmFastGelu "
    "GemmFloat8 QGemm MatMulInteger MatMulInteger16 MatMulIntegerToFloat DynamicQuantizeMatMul "
    "QLinearMatMul MatMulNBits MatMulBnb4 MatMulFpQ4"
)
_CONVS = "Conv FusedConv NhwcConv NhwcFusedConv ConvInteger DeformConv"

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


def multiply_adds(
    node: Node, inputs: Sequence[Sizes | None], outputs: Sequence[Sizes | None]
) -> int:
    """Count those of a matrix product or convolution. Give 0 for other nodes or unknown shapes."""
    if node.op_type not in _RULES:
        return 0
    try:
        return _RULES[node.op_type](_Call(node, inputs, outputs))
    except (LookupError, ValueError, ZeroDivisionError):
        return 0


class _Call:
    def __init__(
        self, node: Node, inputs: Sequence[Sizes | None], outputs: Sequence[Sizes | None]
    ) -> None:
        self.attributes = node.attributes
        self.x = {index: sizes for index, sizes in enumerate(inputs) if sizes is not None}
        self.y = {index: sizes for index, sizes in enumerate(outputs) if sizes is not None}

    def number(self, attribute: str) -> int:
        value = self.attributes.get(attribute)
        return value if isinstance(value, int) else 0


def _matmul(call: _Call) -> int:
    a = call.x[0]
    if call.number("transBatchA"):
        a = (*a[1:-1], a[0], a[-1])
    return prod(call.y[0]) * a[-2 if call.number("transA") and len(a) > 1 else -1]


def _conv(call: _Call, weights: int = 1) -> int:
    """Whatever the layout, each output takes one filter, and the filters come first."""
    output, filters = call.y[0], call.x[weights]
    return prod(output) * prod(filters[1:]) if len(filters) == len(output) else 0


def _conv_transpose(call: _Call) -> int:
    return prod(call.x[0]) * prod(call.x[1][1:])


def _recurrent(call: _Call) -> int:
    """Each step of each sequence takes all of the input weights and the recurrent weights."""
    return prod(call.x[0][:2]) * (prod(call.x[1]) + prod(call.x[2]))


def _einsum(call: _Call) -> int:
    terms = str(call.attributes["equation"]).replace(" ", "").partition("->")[0].split(",")
    sizes: dict[str, int] = {}
    for index, term in enumerate(terms):
        shape, (head, _, tail) = call.x[index], term.partition("...")
        end = len(shape) - len(tail)
        found = [*zip(head + tail, shape[: len(head)] + shape[end:], strict=True)]
        for letter, size in (*found, ("...", prod(shape[len(head) : end]))):
            sizes[letter] = max(size, sizes.get(letter, 0))
    return prod(sizes.values()) if len(terms) > 1 else 0


def _attention(call: _Call) -> int:
    """Two operators have this name: ONNX's takes Q, K and V, and onnxruntime's projects them."""
    if len(call.x[1]) == 2:
        return _projecting_attention(call)
    return _attend(call, call.x[1][-2] + _past(call, 4))


def _projecting_attention(call: _Call, past: int = 4) -> int:
    (batch, tokens, _), weights = call.x[0], call.x[1]
    # The columns are those of Q, K and V. Q is as wide as K, and V as the output.
    values = call.y[0][-1]
    width = (weights[1] - values) // 2 + values
    return batch * tokens * (prod(weights) + (tokens + _past(call, past)) * width)


def _multi_head_attention(call: _Call) -> int:
    if 1 not in call.x:  # Q, K and V are packed into one tensor.
        return 2 * prod(call.y[0]) * call.x[0][1]
    key = call.x[1]
    return _attend(call, key[2 if len(key) == 4 else 1] + _past(call, 6))


def _group_query_attention(call: _Call) -> int:
    """The cache that it hands back holds every key, and is an upper bound if it is shared."""
    return 2 * prod(call.y[0]) * call.y.get(1, call.x[0])[-2]


def _attend(call: _Call, keys: int) -> int:
    """Each number of the query meets each key, and each number of the output each value."""
    return (prod(call.x[0]) + prod(call.y[0])) * keys


def _past(call: _Call, index: int) -> int:
    return call.x[index][-2] if index in call.x else 0


_RULES: dict[str, Callable[[_Call], int]] = {
    **dict.fromkeys(_MATMULS.split(), _matmul),
    **dict.fromkeys(_CONVS.split(), _conv),
    **dict.fromkeys(("RNN", "GRU", "LSTM", "DynamicQuantizeLSTM"), _recurrent),
    "QLinearConv": partial(_conv, weights=3),
    "ConvTranspose": _conv_transpose,
    "ConvTransposeWithDynamicPads": _conv_transpose,
    "Einsum": _einsum,
    "Attention": _attention,
    "QAttention": partial(_projecting_attention, past=8),
    "MultiHeadAttention": _multi_head_attention,
    "GroupQueryAttention": _group_query_attention,
}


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
