"""For each operator that is known, when it keeps the rows of an input apart.

A rule is asked only after the shapes have shown that each output still has one axis of rows. That
alone exposes a sum over the rows, or a product of rows with rows. A rule covers what leaves the
shapes as they were, such as a softmax along that axis.
"""

from collections.abc import Callable
from math import prod
from typing import Any, NamedTuple, TypeAlias

from onnx import NodeProto, helper

_TO_THE_END = 2**31 - 1


class Rows(NamedTuple):
    """A tensor in which each row of the batch has its own stretch of one axis, in order."""

    axis: int
    shape: tuple[int, ...]
    """For a batch of one."""


class Use(NamedTuple):
    """One input of a node, and one of its outputs."""

    node: NodeProto
    opset: int
    position: int
    given: Rows
    made: Rows
    constants: dict[int, list[int]]
    """The node's inputs that are arguments and not data, by position."""

    def attribute(self, name: str, default: Any = None) -> Any:
        found = (helper.get_attribute_value(a) for a in self.node.attribute if a.name == name)
        return next(found, default)

    def axis(self, default: int) -> int:
        return int(self.attribute("axis", default) % len(self.given.shape))

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        """Older opsets have an attribute where newer ones have an input."""
        return self.constants.get(position, self.attribute(name, default))

    def place_in(self, axes: list[int]) -> int | None:
        places = [axis % len(self.given.shape) for axis in axes]
        return places.index(self.given.axis) if self.given.axis in places else None

    def keeps_size(self) -> bool:
        return self.given.shape[self.given.axis] == self.made.shape[self.made.axis]


Rule: TypeAlias = Callable[[Use], bool]


def _any_input(use: Use) -> bool:
    return True


def _first_input(use: Use) -> bool:
    return use.position == 0


def _leading_axis(use: Use) -> bool:
    """For an operator that takes the first axis as its batch, and needs more axes than that."""
    return use.given.axis == use.made.axis == 0 and len(use.given.shape) > 1 and use.keeps_size()


def _first_input_leading_axis(use: Use) -> bool:
    return use.position == 0 and _leading_axis(use) and not use.attribute("training_mode")


def _other_axis(default: int) -> Rule:
    return lambda use: use.given.axis != use.axis(default)


def _reshape(use: Use) -> bool:
    before = (prod(rows.shape[: rows.axis]) for rows in (use.given, use.made))
    return use.position == 0 and len(set(before)) == 1


def _softmax(use: Use) -> bool:
    return use.given.axis != use.axis(-1) if use.opset >= 13 else use.given.axis < use.axis(1)


def _slice(use: Use) -> bool:
    starts, ends = use.argument(1, "starts"), use.argument(2, "ends")
    at = use.place_in(use.argument(3, "axes", range(len(starts))))
    steps = use.argument(4, "steps", [1] * len(starts))
    return at is None or (starts[at] == 0 and ends[at] >= _TO_THE_END and steps[at] == 1)


def _pad(use: Use) -> bool:
    pads = use.argument(1, "pads")
    at = use.place_in(use.argument(3, "axes", range(len(pads) // 2)))
    return use.position == 0 and (at is None or not any(pads[at :: len(pads) // 2]))


def _gather_elements(use: Use) -> bool:
    """Its indices may be smaller than its data, and then reach only the data's first rows."""
    aligned = use.given.axis == use.made.axis and use.keeps_size()
    return aligned and use.given.axis != use.axis(0) and not use.constants


def _resize(use: Use) -> bool:
    """A scale near 1, or a crop, leaves a few rows as many but blends them."""
    if not _first_input_leading_axis(use):
        return False
    scales = use.argument(2 if use.opset >= 11 else 1, "scales")
    at = use.place_in(use.attribute("axes", range(len(use.given.shape))))
    return at is None or (
        (not scales or scales[at] == 1)
        and use.attribute("coordinate_transformation_mode") != b"tf_crop_and_resize"
        and use.attribute("keep_aspect_ratio_policy", b"stretch") == b"stretch"
    )


def _einsum(use: Use) -> bool:
    operands, _, result = use.attribute("equation").decode().replace(" ", "").partition("->")
    plain = result and "." not in operands
    return (
        bool(plain) and operands.split(",")[use.position][use.given.axis] == result[use.made.axis]
    )


def _recurrent(use: Use) -> bool:
    """The sequence, its lengths and the first states."""
    batch_axis = 0 if use.attribute("layout") or use.position == 4 else 1
    return use.position in (0, 4, 5, 6) and use.given.axis == batch_axis


_GROUPS: list[tuple[Rule, str]] = [
    (
        _any_input,
        """Abs Acos Acosh Add And Asin Asinh Atan Atanh BitShift BitwiseAnd BitwiseNot BitwiseOr
        BitwiseXor Cast CastLike Ceil Celu Cos Cosh Div Elu Equal Erf Exp Floor Gelu Greater
        GreaterOrEqual HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu Less LessOrEqual Log Max
        Mean Min Mish Mod Mul Neg Not Or PRelu Pow Reciprocal Relu Round Selu Shrink Sigmoid Sign
        Sin Sinh Softplus Softsign Sqrt Sub Sum Swish Tan Tanh ThresholdedRelu Transpose Where Xor
        MatMul Gemm MatMulInteger QLinearMatMul
        BiasGelu FastGelu QuickGelu FusedMatMul FusedGemm QGemm QLinearAdd QLinearMul
        QLinearLeakyRelu QLinearSigmoid Binarizer LabelEncoder CategoryMapper""",
    ),
    (
        _first_input,
        """ArgMax ArgMin Clip Expand OneHot QuantizeLinear DequantizeLinear MatMulNBits ReduceL1
        ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum
        ReduceSumSquare""",
    ),
    (
        _first_input_leading_axis,
        """AveragePool BatchNormalization Conv ConvInteger ConvTranspose DepthToSpace
        GlobalAveragePool GlobalLpPool GlobalMaxPool GroupNormalization InstanceNormalization LRN
        LpPool QLinearConv SpaceToDepth FusedConv QLinearAveragePool
        QLinearGlobalAveragePool ReorderInput ReorderOutput Imputer LinearClassifier LinearRegressor
        Normalizer SVMClassifier SVMRegressor Scaler TreeEnsemble TreeEnsembleClassifier
        TreeEnsembleRegressor""",
    ),
    (
        _leading_axis,
        """GridSample Attention MultiHeadAttention EmbedLayerNormalization SkipLayerNormalization
        SkipSimplifiedLayerNormalization""",
    ),
    (_reshape, "Flatten Reshape Squeeze Unsqueeze"),
    (_resize, "Resize Upsample"),
    (_softmax, "Hardmax LogSoftmax Softmax"),
    (_other_axis(0), "Concat Split"),
    (_other_axis(-1), "LpNormalization TopK"),
    (
        lambda use: use.position == 0 and use.given.axis < use.axis(-1),
        "LayerNormalization RMSNormalization SimplifiedLayerNormalization",
    ),
    (_recurrent, "GRU LSTM RNN"),
]

RULES: dict[str, Rule] = {name: rule for rule, names in _GROUPS for name in names.split()} | {
    "ArrayFeatureExtractor": lambda use: use.position == 1 or _leading_axis(use),
    "CumSum": lambda use: use.place_in(use.constants[1]) is None,
    "Dropout": lambda use: len(use.node.input) < 3,
    "Einsum": _einsum,
    "Gather": lambda use: use.position == 1 or use.given.axis != use.axis(0),
    "GatherElements": _gather_elements,
    # Its second output counts positions through the whole batch.
    "MaxPool": lambda use: _leading_axis(use) and len(use.node.output) == 1,
    "Pad": _pad,
    "Slice": _slice,
    "Tile": lambda use: use.position == 0 and use.keeps_size(),
    "Trilu": lambda use: use.given.axis < len(use.given.shape) - 2,
}

DOMAINS = {"", "ai.onnx", "ai.onnx.ml", "com.microsoft", "com.microsoft.nchwc"}

WITH_ARGUMENTS = {"CumSum", "GatherElements", "Pad", "Reshape", "Resize", "Slice", "Upsample"}
"""Their rules read `Use.constants`."""

WITH_OPERANDS = {"Div", "Equal", "Max"}
"""Given sizes, they are judged by the values of their inputs."""

SIZE_POSITIONS = {"ConstantOfShape": 0, "Expand": 1, "Reshape": 1, "Resize": 3, "Tile": 1}
"""The inputs that say how large an output is to be, which may depend on the number of rows."""
