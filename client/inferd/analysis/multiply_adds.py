"""The multiply-adds of each operator that does matrix products or convolutions."""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import TypeAlias

from inferd.analysis.graph import Node

Sizes: TypeAlias = tuple[int, ...]


def multiply_adds(
    node: Node, inputs: Sequence[Sizes | None], outputs: Sequence[Sizes | None]
) -> int:
    """Zero for any other operator, and where the shapes are unknown or do not fit it."""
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


_MATMULS = (
    "MatMul FusedMatMul FusedMatMulActivation TransposeMatMul Gemm FusedGemm GemmFastGelu "
    "GemmFloat8 QGemm MatMulInteger MatMulInteger16 MatMulIntegerToFloat DynamicQuantizeMatMul "
    "QLinearMatMul MatMulNBits MatMulBnb4 MatMulFpQ4"
)
_CONVS = "Conv FusedConv NhwcConv NhwcFusedConv ConvInteger DeformConv"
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
