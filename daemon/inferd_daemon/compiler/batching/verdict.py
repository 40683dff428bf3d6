"""The last word on batching: the graph must show that it is safe, and a probe must agree."""

from pathlib import Path
from typing import Any

from numpy.typing import NDArray
from onnxruntime import InferenceSession

from inferd.inputs.dimensions import Dimensions
from inferd.inputs.random import random_inputs
from inferd.types import Batching
from inferd_daemon.compiler import layers, reading
from inferd_daemon.compiler.batching.flow import Flow, Unsafe
from inferd_daemon.compiler.batching.rules import RULES
from inferd_daemon.compiler.batching.screening import MEASURES
from inferd_daemon.compiler.batching.trials import run_trials
from inferd_daemon.compiler.differences import first_difference
from inferd_daemon.engine import runtime
from inferd_daemon.ipc.tasks import Probe

_ROWS = 3


def judge(task: Probe) -> Batching:
    try:
        feed = _made_up_rows(task)
        flow = _follow_rows(task, feed)
        options = runtime.session_options(task.recipe, optimized=task.optimized)
        session = runtime.open_session(task.path, task.recipe, options)
        _compare(task, session, feed)
        if flow.infers_rows:
            _try_other_sizes(task, session)
    except Unsafe as objection:
        return Batching(False, str(objection))
    except Exception as error:
        complaint = reading.complaint(error, task.source)[:200]
        return Batching(
            False, f"it fails on made-up rows, which warm-up shapes may put right: {complaint}"
        )
    return Batching(True, "the graph keeps rows apart, and a probe agrees")


def _made_up_rows(task: Probe, more: int = 0) -> dict[str, NDArray[Any]]:
    """No free dimension is 0 or 1, which would hide what a reshape does."""
    specs = task.description.inputs
    usual, shapes = Dimensions(specs, {}, task.recipe.options.warmup_shapes), {}
    for spec in specs:
        if spec.required and spec.shape:
            pairs = zip(spec.shape[1:], usual.shape(spec)[1:], strict=True)
            others = (n if declared == n else max(n, 2) + more for declared, n in pairs)
            shapes[spec.name] = (_ROWS, *others)
    feed = random_inputs(specs, shapes=shapes)
    for array in feed.values():
        if array.dtype.kind == "f":
            array[-1:] *= 8  # So that anything taken over the whole batch shows in the others.
    return feed


def _follow_rows(task: Probe, feed: dict[str, NDArray[Any]]) -> Flow:
    model = reading.read_graph(path := Path(task.source.path))
    if hidden := {each.name for each in model.functions} & {*RULES, *MEASURES}:
        raise Unsafe(f"it has a function of its own named {min(hidden)}, like a known operator")
    nodes, outputs = layers.in_order(model.graph), [value.name for value in model.graph.output]
    opset = next((each.version for each in model.opset_import if each.domain in ("", "ai.onnx")), 0)
    flow = Flow(run_trials(model, nodes, path.parent, task.recipe, feed), opset)
    flow.follow(feed, nodes, outputs)
    return flow


def _compare(task: Probe, session: InferenceSession, feed: dict[str, NDArray[Any]]) -> None:
    """On the compiled model and its own device, whose kernels the graph says nothing about."""
    names = [spec.name for spec in task.description.outputs]
    together = session.run(names, feed)
    for row in range(_ROWS):
        alone = session.run(names, {name: array[row : row + 1] for name, array in feed.items()})
        if difference := first_difference(names, alone, [each[row : row + 1] for each in together]):
            raise Unsafe(f"in a probe's batch, {difference}")


def _try_other_sizes(task: Probe, session: InferenceSession) -> None:
    """Rows that do not fit a reshape alone may fit it together, and would then share its parts."""
    try:
        session.run(None, {name: rows[:1] for name, rows in _made_up_rows(task, more=1).items()})
    except Exception as error:
        if "running Reshape node" in str(error):
            raise Unsafe("a Reshape to -1 rows would join rows of some sizes") from None
