"""Proving that a graph keeps the rows of a batch apart, by following them from node to node.

The number of rows is always an unknown, so a proof holds for any batch. The inputs' other
dimensions are unknowns too, or else the numbers of one shape. Trials give the tensors' ranks and
whatever is constant, and must bear out all that the rules conclude.
"""

from collections.abc import Iterable, Mapping, Sequence

from onnx import NodeProto

from inferd.types import Shape as DeclaredShape
from inferd.types import format_shape
from inferd_daemon.compiler.batching import arithmetic
from inferd_daemon.compiler.batching.arithmetic import MEASURES, as_sizes
from inferd_daemon.compiler.batching.rules import DOMAINS, RULES
from inferd_daemon.compiler.batching.screening import label
from inferd_daemon.compiler.batching.sizes import ROWS, Shape, Size, Step, Tensor, Unproved, require
from inferd_daemon.compiler.batching.trials import Trial


class Unsafe(Exception):
    def __init__(self, culprit: str, complaint: str) -> None:
        super().__init__(f"{culprit} {complaint}")
        self.culprit = culprit


def prove(
    inputs: Mapping[str, Shape],
    nodes: Iterable[NodeProto],
    outputs: Iterable[str],
    declared: Mapping[str, DeclaredShape],
    trials: Sequence[Trial],
    opset: int,
) -> None:
    """Raises Unsafe unless each row of each output depends on that row of the inputs alone."""
    tensors = {name: Tensor(shape) for name, shape in inputs.items()}
    for node in nodes:
        if all(name not in tensors or tensors[name].is_constant for name in node.input):
            continue
        given = {
            position: tensors.get(name) or _constant(name, trials[0])
            for position, name in enumerate(node.input)
            if name
        }
        for index, name in enumerate(node.output):
            if name:
                step = Step(node, opset, given, index, trials[0].shapes[name])
                tensors[name] = _output(step, name, trials)
                _check_declared(name, tensors[name].shape, declared.get(name))
    for name in outputs:
        if name not in tensors or tensors[name].shape[:1] != (ROWS,):
            raise Unsafe(f"output {name!r}", "does not have one row for each row of the inputs")


def _check_declared(name: str, shape: Shape, declared: DeclaredShape | None) -> None:
    """onnxruntime builds the sizes that a file declares into the graph that it runs."""
    if declared is not None and not (
        len(declared) == len(shape)
        and all(Size(a) == b for a, b in zip(declared, shape, strict=True) if isinstance(a, int))
    ):
        culprit = f"the shape {format_shape(declared)} that the file declares for {name!r}"
        raise Unsafe(culprit, "does not hold for a batch; export the model with free dimensions")


def _constant(name: str, trial: Trial) -> Tensor:
    values = as_sizes(trial.values[name]) if name in trial.values else None
    return Tensor(tuple(map(Size, trial.shapes[name])), values, is_constant=True)


def _output(step: Step, name: str, trials: Sequence[Trial]) -> Tensor:
    try:
        require(step.node.domain in DOMAINS)
        made = _computed(step, name, trials[0]) or _shaped(step, name, trials[0])
        require(all(_is_borne_out(made, name, trial) for trial in trials))
    except Unproved:
        raise Unsafe(label(step.node), "mixes rows") from None
    return made


def _computed(step: Step, name: str, trial: Trial) -> Tensor | None:
    """The output of a node that does arithmetic on sizes."""
    if name not in trial.values:
        require(step.node.op_type not in MEASURES)
    elif (values := arithmetic.evaluate(step, trial.values[name])) is not None:
        is_constant = all(size.is_known for size in values.flat)
        return Tensor(tuple(map(Size, values.shape)), values, is_constant)
    return None


def _shaped(step: Step, name: str, trial: Trial) -> Tensor:
    """The output of any other node, by its operator's rule."""
    rule = RULES.get(step.node.op_type)
    for position, tensor in step.inputs.items():
        if tensor.counts_rows and not (rule and position == rule.sizes):
            raise Unsafe(f"the values of {label(step.node)}", "depend on the number of rows")
    if not rule:
        raise Unsafe(label(step.node), "is not known to keep rows apart")
    arguments = [tensor for position, tensor in step.inputs.items() if position not in rule.data]
    require(all(each.is_constant or each.values is not None for each in arguments))
    step = step._replace(has_constant_arguments=all(each.is_constant for each in arguments))
    shape = rule.shape(step)
    growing = [size.is_per_row for size in shape if size.grows]
    uses_rows = any(tensor.has_rows or tensor.counts_rows for tensor in step.inputs.values())
    # CastLike reads only the type of its second input.
    require(growing == [True] * uses_rows or (step.node.op_type == "CastLike" and not growing))
    if name in trial.values and all(size.is_known for size in shape):
        return Tensor(shape, as_sizes(trial.values[name], Size.unknown))
    return Tensor(shape)


def _is_borne_out(tensor: Tensor, name: str, trial: Trial) -> bool:
    if tuple(size.in_trial(trial.rows) for size in tensor.shape) != trial.shapes[name]:
        return False
    return tensor.values is None or all(
        size.in_trial(trial.rows) == trial.values[name].flat[at]
        for at, size in enumerate(tensor.values.flat)
        if size.is_per_row or not size.grows
    )
