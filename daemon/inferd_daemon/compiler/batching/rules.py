"""For each operator that is known, the shape of its output, if it keeps rows apart.

A rule gives the axis of rows its size in the output, and raises `Unproved` if values could cross
that axis. It may assume that the batch's run succeeds, since the calls of one that fails run again
singly. The caller checks that the rows come out on exactly one axis.
"""

from collections.abc import Callable, Container
from typing import NamedTuple

from inferd_daemon.compiler.batching.sizes import (
    MINUS_ONE,
    ONE,
    ZERO,
    Shape,
    Size,
    Step,
    product,
    require,
    rows_axis,
)

_TO_THE_END = 2**31 - 1
_EVERY_INPUT = range(2**31)


class Rule(NamedTuple):
    shape: Callable[[Step], Shape]
    data: Container[int] = (0,)
    """The inputs that may hold rows. The others are arguments or weights."""
    sizes: int | None = None
    """The argument that says how large the output is, and so may count the rows."""


def _without_rows(*sizes: Size) -> None:
    require(not any(size.grows for size in sizes))


# Operators that work on each element, or along some axes.


def _unchanged(step: Step) -> Shape:
    return step.shape


def _elementwise(step: Step) -> Shape:
    return step.broadcast([tensor.shape for tensor in step.inputs.values()])


def _softmax(step: Step) -> Shape:
    axis = step.axis(-1 if step.opset >= 13 else 1)
    _without_rows(*step.shape[axis : axis + 1 if step.opset >= 13 else None])
    return step.shape


def _along_axis(step: Step) -> Shape:
    axis = step.axes(1)[0] if step.node.op_type == "CumSum" else step.axis(-1)
    _without_rows(step.shape[axis])
    return step.shape


def _layer_normalization(step: Step) -> Shape:
    outer, inner = step.shape[: step.axis(-1)], step.shape[step.axis(-1) :]
    _without_rows(*inner)
    return outer + ((ONE,) * len(inner) if step.output else inner)


def _triangle(step: Step) -> Shape:
    _without_rows(*step.shape[-2:])
    return step.shape


def _reduce(step: Step) -> Shape:
    axes = [step.axis(0)] if step.node.op_type.startswith("Arg") else step.axes(1)
    if not axes and not step.attribute("noop_with_empty_axes"):
        axes = list(range(len(step.shape)))
    _without_rows(*(step.shape[axis] for axis in axes))
    if step.attribute("keepdims", 1):
        return tuple(ONE if axis in axes else size for axis, size in enumerate(step.shape))
    return tuple(size for axis, size in enumerate(step.shape) if axis not in axes)


# Products.


def _matmul(step: Step) -> Shape:
    a, b = step.shape, step.inputs[3 if step.node.op_type == "QLinearMatMul" else 1].shape
    require(not any(step.attribute(f"trans{name}") for name in ("A", "B", "BatchA", "BatchB")))
    _without_rows(a[-1], b[-2:][0])
    return step.broadcast([a[:-2], b[:-2]]) + a[-2:-1] + (b[-1:] if len(b) > 1 else ())


def _gemm(step: Step) -> Shape:
    second, third = (3, 6) if step.node.op_type == "QGemm" else (1, 2)
    a = step.shape[:: -1 if step.attribute("transA") else 1]
    b = step.inputs[second].shape[:: -1 if step.attribute("transB") else 1]
    _without_rows(a[1], b[0])
    return step.broadcast([(a[0], b[1]), step.inputs[third].shape if third in step.inputs else ()])


def _einsum(step: Step) -> Shape:
    operands, _, result = step.attribute("equation").decode().replace(" ", "").partition("->")
    require(result and "." not in operands)
    by_letter: dict[str, list[Size]] = {}
    for letters, tensor in zip(operands.split(","), step.inputs.values(), strict=True):
        for letter, size in zip(letters, tensor.shape, strict=True):
            by_letter.setdefault(letter, []).append(size)
    for summed in by_letter.keys() - set(result):
        _without_rows(*by_letter[summed])
    return tuple(step.merged(axis, by_letter[letter]) for axis, letter in enumerate(result))


# Operators that take the first axis as their batch.


def _per_item(step: Step) -> Shape:
    """Each input is a constant, or has the batch on its first axis and more axes after that."""
    batched = [each for at, each in step.inputs.items() if at == 0 or not each.is_constant]
    require(all(len(each.shape) > 1 for each in batched) and not step.attribute("training_mode"))
    require(len(batched) == 1 or all(each.has_rows for each in batched))
    inner = [size for each in batched for size in each.shape[1:]]
    _without_rows(*inner)
    return step.shape[0], *(step.derived(axis, inner) for axis in range(1, len(step.seen)))


def _per_item_unchanged(step: Step) -> Shape:
    _per_item(step)
    return step.shape


def _attention(step: Step) -> Shape:
    """ONNX's takes keys and values where onnxruntime's own takes weights."""
    require(step.node.domain != "com.microsoft" or step.inputs[1].is_constant)
    return _per_item(step)


def _convolution(step: Step) -> Shape:
    """Or a pool. Their channels do not depend on the size of the image."""
    require(not step.attribute("channels_last") and not step.output)  # MaxPool's indices span rows.
    batch, _, *image = _per_item(step)
    is_global = "Global" in step.node.op_type
    return batch, step.derived(1, step.shape[1:2]), *(ONE if is_global else size for size in image)


def _recurrent(step: Step) -> Shape:
    """Its data are the sequence, its lengths and the first states."""
    batch_axis = 0 if step.attribute("layout") else 1
    for position, tensor in step.inputs.items():
        require(tensor.is_constant or rows_axis(tensor.shape) == (position != 4) * batch_axis)
    batch, length = step.shape[batch_axis], step.shape[1 - batch_axis]
    directions = Size(2 if step.attribute("direction") == b"bidirectional" else 1)
    hidden = Size(step.seen[-1])
    if step.output:
        return (directions, batch, hidden) if batch_axis else (batch, directions, hidden)
    return (
        (length, directions, batch, hidden) if batch_axis else (batch, length, directions, hidden)
    )


# Operators that move elements.


def _in_the_same_order(step: Step, made: Shape) -> Shape:
    """Rows stay whole in a new shape if the axes before theirs have as many elements as before."""
    old, new = rows_axis(step.shape), rows_axis(made)
    require((old is None) == (new is None))
    require(old is None or product(step.shape[:old]) == product(made[:new]))
    return made


def _reshape(step: Step) -> Shape:
    made = step.sizes(1, "shape")
    for axis, size in enumerate(made):
        given = step.shape[axis : axis + 1]
        if size == ZERO and not step.attribute("allowzero"):
            made[axis] = step.shape[axis]
        elif not size.is_known and size.least < 1 and (size,) != given:
            made[axis] = step.derived(axis, [size, *given])  # At some size it may be 0 or -1.
    if MINUS_ONE in made:
        axis = made.index(MINUS_ONE)
        total, rest = product(step.shape), product(made[:axis] + made[axis + 1 :])
        # Rows that leave a remainder alone may fit together, and would then share its parts.
        require(total.over(rest) or total.grows == rest.grows)
        made[axis] = total.over(rest) or Size.unknown(step.seen[axis], min(total.least, 1))
    return _in_the_same_order(step, tuple(made))


def _flatten(step: Step) -> Shape:
    axis = step.attribute("axis", 1)
    return _in_the_same_order(step, (product(step.shape[:axis]), product(step.shape[axis:])))


def _squeeze(step: Step) -> Shape:
    if not (axes := step.axes(1)):
        require(all(size.is_known for size in step.shape))
        return tuple(size for size in step.shape if size != ONE)
    return tuple(size for axis, size in enumerate(step.shape) if axis not in axes)


def _unsqueeze(step: Step) -> Shape:
    rank, given = len(step.seen), iter(step.shape)
    added = [axis % rank for axis in step.numbers(1, "axes")]
    return tuple(ONE if axis in added else next(given) for axis in range(rank))


def _transpose(step: Step) -> Shape:
    order = step.attribute("perm", reversed(range(len(step.shape))))
    return tuple(step.shape[axis] for axis in order)


def _concat(step: Step) -> Shape:
    shapes, made = [tensor.shape for tensor in step.inputs.values()], []
    for axis, sizes in enumerate(zip(*shapes, strict=True)):
        if axis == step.axis(0):
            made.append(step.derived(axis, sizes, sum(max(size.least, 0) for size in sizes)))
        elif len(set(sizes)) == 1:
            made.append(sizes[0])
        elif all(product(shape).least > 0 for shape in shapes):  # An empty input need not match.
            require(len({size.grows for size in sizes}) == 1)
            made.append(min(sizes, key=lambda size: len(size.unknowns)))
        else:
            made.append(step.derived(axis, sizes))
    return tuple(made)


def _slice(step: Step) -> Shape:
    starts, ends = step.sizes(1, "starts"), step.sizes(2, "ends")
    strides, made = step.numbers(4, "steps", [1] * len(starts)), list(step.shape)
    for axis, start, end, stride in zip(
        step.axes(3, range(len(starts))), starts, ends, strides, strict=True
    ):
        is_prefix = start == ZERO and stride == 1
        if not (is_prefix and end.least >= _TO_THE_END):
            is_filled = is_prefix and min(end.least, made[axis].least) > 0
            made[axis] = step.derived(axis, [made[axis]], least=is_filled)
    return tuple(made)


def _pad(step: Step) -> Shape:
    pads = step.sizes(1, "pads")
    half = len(pads) // 2
    axes = enumerate(step.axes(3, range(half)))
    return step.resized(axis for at, axis in axes if pads[at::half] != [ZERO, ZERO])


def _tile(step: Step) -> Shape:
    pairs = list(zip(step.shape, step.sizes(1), strict=True))
    require(all(repeats == ONE for size, repeats in pairs if size.grows))
    return tuple(size * repeats for size, repeats in pairs)


def _resize(step: Step) -> Shape:
    """The first axis must keep its length. Even then, some modes read the next row."""
    require(not step.attribute("coordinate_transformation_mode", b"").startswith(b"tf_"))
    require(step.attribute("keep_aspect_ratio_policy", b"stretch") == b"stretch")
    require(step.attribute("mode", b"nearest") == b"nearest" or len(step.shape) > 3)
    _without_rows(*step.shape[1:])
    axes = [axis % len(step.shape) for axis in step.attribute("axes", range(len(step.shape)))]
    if scales := step.sizes(2 if step.opset >= 11 else 1, "scales"):
        return step.resized(axis for axis, scale in zip(axes, scales, strict=True) if scale != ONE)
    sizes = dict(zip(axes, step.sizes(3), strict=True))
    made = tuple(sizes.get(axis, size) for axis, size in enumerate(step.shape))
    require(made[0] == step.shape[0] or not (made[0].grows or step.shape[0].grows))
    _without_rows(*made[1:])
    return made


def _gather(step: Step) -> Shape:
    _without_rows(step.shape[axis := step.axis(0)])
    return step.shape[:axis] + step.inputs[1].shape + step.shape[axis + 1 :]


def _gather_elements(step: Step) -> Shape:
    """Its indices may be smaller than its data, and then reach only the data's first rows."""
    made = step.inputs[1].shape
    _without_rows(step.shape[step.axis(0)])
    require(all(a == b for a, b in zip(step.shape, made, strict=True) if a.grows or b.grows))
    return made


def _feature_extractor(step: Step) -> Shape:
    _without_rows(step.shape[-1], *(indices := step.inputs[1].shape)[1:])
    return *(step.shape[:-1] or (ONE,)), product(indices)


def _one_hot(step: Step) -> Shape:
    axis = step.attribute("axis", -1) % len(step.seen)
    return *step.shape[:axis], step.derived(axis, []), *step.shape[axis:]


def _range(step: Step) -> Shape:
    (start,), (limit,), (delta,) = (step.sizes(position) for position in range(3))
    counts_up = (start, delta) == (ZERO, ONE) and limit.least >= 0
    return (limit if counts_up else step.derived(0, []),)


_GROUPS: list[tuple[Rule, str]] = [
    (
        Rule(_elementwise, _EVERY_INPUT),
        """Abs Acos Acosh Add And Asin Asinh Atan Atanh BitShift BitwiseAnd BitwiseNot BitwiseOr
        BitwiseXor Cast Ceil Celu Cos Cosh Div Elu Equal Erf Exp Floor Gelu Greater GreaterOrEqual
        HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu Less LessOrEqual Log Max Mean Min Mish
        Mod Mul Neg Not Or PRelu Pow Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin Sinh
        Softplus Softsign Sqrt Sub Sum Swish Tan Tanh ThresholdedRelu Where Xor
        BiasGelu FastGelu QuickGelu QLinearAdd QLinearMul QLinearLeakyRelu QLinearSigmoid
        Binarizer LabelEncoder CategoryMapper""",
    ),
    (Rule(_unchanged), "Clip Dropout QuantizeLinear DequantizeLinear"),
    (Rule(_softmax), "Hardmax LogSoftmax Softmax"),
    (Rule(_along_axis), "CumSum LpNormalization"),
    (
        Rule(_layer_normalization),
        "LayerNormalization RMSNormalization SimplifiedLayerNormalization",
    ),
    (
        Rule(_reduce),
        """ArgMax ArgMin ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean
        ReduceMin ReduceProd ReduceSum ReduceSumSquare""",
    ),
    (Rule(_matmul, (0, 1)), "MatMul MatMulInteger FusedMatMul"),
    (Rule(_gemm, (0, 1, 2)), "Gemm FusedGemm"),
    (
        Rule(_per_item),
        """DepthToSpace SpaceToDepth ReorderInput ReorderOutput Imputer LinearClassifier
        LinearRegressor Normalizer SVMClassifier SVMRegressor Scaler TreeEnsemble
        TreeEnsembleClassifier TreeEnsembleRegressor""",
    ),
    (
        Rule(_per_item, (0, 1)),
        "GridSample SkipLayerNormalization SkipSimplifiedLayerNormalization",
    ),
    (
        Rule(_per_item_unchanged),
        "BatchNormalization GroupNormalization InstanceNormalization LRN",
    ),
    (
        Rule(_convolution),
        """AveragePool Conv ConvInteger ConvTranspose GlobalAveragePool GlobalLpPool GlobalMaxPool
        LpPool MaxPool QLinearConv FusedConv QLinearAveragePool QLinearGlobalAveragePool""",
    ),
    (Rule(_recurrent, (0, 4, 5, 6)), "GRU LSTM RNN"),
    (Rule(_resize, sizes=3), "Resize Upsample"),
]

RULES: dict[str, Rule] = {name: rule for rule, names in _GROUPS for name in names.split()} | {
    "ArrayFeatureExtractor": Rule(_feature_extractor, (0, 1)),
    "Attention": Rule(_attention, range(7)),
    "CastLike": Rule(_unchanged, (0, 1)),
    "Concat": Rule(_concat, _EVERY_INPUT),
    "ConstantOfShape": Rule(lambda step: tuple(step.sizes(0)), (), sizes=0),
    "Einsum": Rule(_einsum, _EVERY_INPUT),
    "EmbedLayerNormalization": Rule(_per_item, (0, 1, 7, 8)),
    "Expand": Rule(lambda step: step.broadcast([step.shape, tuple(step.sizes(1))]), sizes=1),
    "Flatten": Rule(_flatten),
    "Gather": Rule(_gather, (0, 1)),
    "GatherElements": Rule(_gather_elements, (0, 1)),
    "MatMulNBits": Rule(lambda step: step.resized([len(step.shape) - 1])),
    "MultiHeadAttention": Rule(_per_item, (0, 1, 2, 4, 5, 6, 7)),
    "OneHot": Rule(_one_hot),
    "Pad": Rule(_pad),
    "QGemm": Rule(_gemm, (0, 3, 6)),
    "QLinearMatMul": Rule(_matmul, (0, 3)),
    "Range": Rule(_range, ()),
    "Reshape": Rule(_reshape, sizes=1),
    "Slice": Rule(_slice),
    "Split": Rule(lambda step: step.resized([step.axis(0)])),
    "Squeeze": Rule(_squeeze),
    "Tile": Rule(_tile, sizes=1),
    "TopK": Rule(lambda step: step.resized([step.axis(-1)])),
    "Transpose": Rule(_transpose),
    "Trilu": Rule(_triangle),
    "Unsqueeze": Rule(_unsqueeze),
}

DOMAINS = {"", "ai.onnx", "ai.onnx.ml", "com.microsoft", "com.microsoft.nchwc"}

WITH_ARGUMENTS = {
    *("CumSum", "Expand", "Pad", "Range", "Reshape", "Resize", "Slice", "Squeeze", "Tile"),
    *("Unsqueeze", "Upsample", *(name for name in RULES if name.startswith("Reduce"))),
}
"""Their rules read the values of constant inputs."""
