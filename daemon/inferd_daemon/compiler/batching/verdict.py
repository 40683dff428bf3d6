"""The last word on batching: the graph must show that it is safe, and a probe must agree."""

from pathlib import Path
from typing import Any

from msgspec.structs import replace
from numpy.typing import NDArray

from inferd.analysis.graph.onnx_models import shape_of
from inferd.inputs.dimensions import Dimensions
from inferd.inputs.random import random_inputs
from inferd.types import Batching, ValueSpec
from inferd_daemon.compiler import layers, reading
from inferd_daemon.compiler.batching import flow
from inferd_daemon.compiler.batching.arithmetic import MEASURES
from inferd_daemon.compiler.batching.flow import Unsafe
from inferd_daemon.compiler.batching.rules import RULES
from inferd_daemon.compiler.batching.sizes import ROWS, Shape, Size
from inferd_daemon.compiler.batching.trials import run_trials
from inferd_daemon.ipc.artifacts import Description, RowShapes
from inferd_daemon.ipc.tasks import Probe, Prove
from inferd_daemon.runtime import loading
from inferd_daemon.runtime.differences import first_difference

_ROWS = 3


def judge(task: Probe) -> Description:
    """The description with its verdict: for all shapes if possible, or else for the usual one."""
    usual = _usual_shapes(task)
    try:
        graph = _Graph(task, usual)
        graph.prove(any_shape=False)
        _compare(task, graph.feed)
    except Exception as error:
        return replace(task.description, batching=Batching(False, _objection(task, error)))
    try:
        graph.prove(any_shape=True)
    except Unsafe as doubt:
        reason = f"for each shape once it is proved, since {doubt.culprit} may mix rows at some"
        batching = Batching(True, reason)
    else:
        batching = Batching(True, "the graph keeps rows apart, and a probe agrees", any_shape=True)
    return replace(task.description, batching=batching, proved_shapes=(usual,))


def objection(task: Prove) -> str:
    """Why calls of these shapes may not be joined. Empty if they may."""
    try:
        _Graph(task, task.shapes).prove(any_shape=False)
    except Exception as error:
        return _objection(task, error)
    return ""


class _Graph:
    """A model's source, tried on made-up rows of some shapes."""

    def __init__(self, task: Probe | Prove, shapes: RowShapes) -> None:
        model = reading.read_source(task.source, task.recipe)
        if hidden := {each.name for each in model.functions} & {*RULES, *MEASURES}:
            raise Unsafe(f"its own function {min(hidden)}", "has the name of a known operator")
        self._inputs = [spec for spec in task.description.inputs if spec.required]
        self.feed = _made_up_rows(self._inputs, shapes)
        self._nodes = layers.in_order(model.graph)
        self._outputs = [value.name for value in model.graph.output]
        typed = (*model.graph.value_info, *model.graph.output)
        self._declared = {v.name: shape for v in typed if (shape := shape_of(v.type)) is not None}
        opsets = (each.version for each in model.opset_import if each.domain in ("", "ai.onnx"))
        self._opset = next(opsets, 0)
        folder = Path(task.source.path).parent
        self._trials = run_trials(model, self._nodes, folder, task.recipe, self.feed)

    def prove(self, *, any_shape: bool) -> None:
        """With `any_shape`, for free dimensions of every size from 1."""
        inputs = {spec.name: self._shape(spec, any_shape) for spec in self._inputs}
        flow.prove(inputs, self._nodes, self._outputs, self._declared, self._trials, self._opset)

    def _shape(self, spec: ValueSpec, any_shape: bool) -> Shape:
        pairs = list(zip(spec.shape or (), self.feed[spec.name].shape, strict=True))[1:]
        return ROWS, *(
            Size.unknown(size, least=1) if any_shape and declared != size else Size(size)
            for declared, size in pairs
        )


def _usual_shapes(task: Probe) -> RowShapes:
    """No free dimension is 0 or 1, which would hide what a reshape does."""
    specs = task.description.inputs
    usual = Dimensions(specs, {}, task.recipe.options.warmup_shapes)
    return tuple(
        tuple(
            size if declared == size else max(size, 2)
            for declared, size in zip(spec.shape[1:], usual.shape(spec)[1:], strict=True)
        )
        for spec in specs
        if spec.required and spec.shape
    )


def _made_up_rows(specs: list[ValueSpec], shapes: RowShapes) -> dict[str, NDArray[Any]]:
    whole = {spec.name: (_ROWS, *shape) for spec, shape in zip(specs, shapes, strict=True)}
    feed = random_inputs(specs, shapes=whole)
    for array in feed.values():
        if array.dtype.kind == "f":
            array[-1:] *= 8  # So that anything taken over the whole batch shows in the others.
    return feed


def _compare(task: Probe, feed: dict[str, NDArray[Any]]) -> None:
    """On the compiled model and its own device, whose kernels the graph says nothing about."""
    options = loading.ort_options(task.recipe, optimized=task.optimized)
    session = loading.open_ort_session(task.path, task.recipe, options)
    names = [spec.name for spec in task.description.outputs]
    together = session.run(names, feed)
    for row in range(_ROWS):
        alone = session.run(names, {name: array[row : row + 1] for name, array in feed.items()})
        joined = [each[row : row + 1] for each in together]
        if difference := first_difference(task.recipe, names, alone, joined):
            raise Unsafe("in a probe's batch,", difference)


def _objection(task: Probe | Prove, error: Exception) -> str:
    if isinstance(error, Unsafe):
        return str(error)
    complaint = reading.complaint(error, task.source)[:200]
    return f"it fails on made-up rows, which warm-up shapes may put right: {complaint}"
