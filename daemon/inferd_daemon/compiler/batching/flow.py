"""Following the rows of a batch through a graph.

Each tensor is one of three things. It is fixed: the same for any batch. Or it holds rows. Or it
holds sizes, computed from the number of rows, which may shape a tensor but never be a value in one.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import NodeProto

from inferd_daemon.compiler.batching.rules import RULES, SIZE_POSITIONS, WITH_ARGUMENTS, Rows, Use
from inferd_daemon.compiler.batching.screening import MEASURES, label
from inferd_daemon.compiler.batching.trials import Trial

_MOVES = (
    "Cast",
    "Concat",
    "Gather",
    "Identity",
    "Reshape",
    "Slice",
    "Split",
    "Squeeze",
    "Unsqueeze",
)
_FILLS = ("ConstantOfShape", "Expand", "Tile")


class Unsafe(Exception):
    """The message says why."""


class Flow:
    def __init__(self, trials: Sequence[Trial], opset: int) -> None:
        self._trials, self._opset = trials, opset
        self._rows: dict[str, Rows] = {}
        self._sizes: dict[str, bool] = {}
        """Whether each element that depends on the number of rows was seen to change with it."""

    def follow(
        self, inputs: Iterable[str], nodes: Iterable[NodeProto], outputs: Iterable[str]
    ) -> None:
        """Raises Unsafe unless each row of each output depends on that row of the inputs alone."""
        self._rows = {name: Rows(0, self._trials[0].shapes[name]) for name in inputs}
        for node in nodes:
            self._step(node)
        for name in outputs:
            rows = self._rows.get(name)
            if not rows or rows.axis != 0 or rows.shape[0] != 1:
                raise Unsafe(f"output {name!r} does not have one row for each row of the inputs")

    def _step(self, node: NodeProto) -> None:
        with_rows = [at for at, name in enumerate(node.input) if name in self._rows]
        with_sizes = [at for at, name in enumerate(node.input) if name in self._sizes]
        for name in filter(None, node.output):
            if node.op_type in MEASURES:
                if with_rows and self._changes(name).any():
                    self._sizes[name] = True
            elif with_rows or (with_sizes and self._changes_shape(name)):
                self._rows[name] = self._pass_rows(node, name, with_rows, with_sizes)
            elif with_sizes:
                self._pass_sizes(node, name, with_sizes)

    def _pass_rows(
        self, node: NodeProto, name: str, with_rows: list[int], with_sizes: list[int]
    ) -> Rows:
        only_shapes = with_sizes in ([], [SIZE_POSITIONS.get(node.op_type)])
        if not only_shapes or not (with_rows or node.op_type in _FILLS):
            raise Unsafe(f"the values of {label(node)} depend on the number of rows")
        made, rule = self._find_rows(name), RULES.get(node.op_type)
        if with_rows and not rule:
            raise Unsafe(f"it is not known whether {label(node)} keeps rows apart")
        constants = self._constants(node)
        if made is None or not all(
            rule and rule(Use(node, self._opset, at, self._rows[node.input[at]], made, constants))
            for at in with_rows
        ):
            raise Unsafe(f"{label(node)} mixes rows")
        return made

    def _pass_sizes(self, node: NodeProto, name: str, with_sizes: list[int]) -> None:
        changes = self._changes(name)
        moved = node.op_type == "Concat" or (node.op_type in _MOVES and with_sizes == [0])
        if not (moved and all(self._sizes[node.input[at]] for at in with_sizes)):
            self._sizes[name] = bool(changes.all())  # As with `rows // 8`, it may change later on.
        elif changes.any():
            self._sizes[name] = True

    def _find_rows(self, name: str) -> Rows | None:
        """The one axis that grows in step with the batch, if all the others stay as they are."""
        one = self._trials[0].shapes[name]
        for axis, size in enumerate(one):
            if size and all(
                trial.shapes[name] == (*one[:axis], size * trial.rows, *one[axis + 1 :])
                for trial in self._trials
            ):
                return Rows(axis, one)
        return None

    def _constants(self, node: NodeProto) -> dict[int, list[int]]:
        values = self._trials[0].values if node.op_type in WITH_ARGUMENTS else {}
        return {
            at: values[name].ravel().tolist()
            for at, name in enumerate(node.input)
            if name in values and name not in self._rows
        }

    def _changes_shape(self, name: str) -> bool:
        return len({trial.shapes[name] for trial in self._trials}) > 1

    def _changes(self, name: str) -> NDArray[Any]:
        """For each element, whether it differed between the trials."""
        if self._changes_shape(name):
            raise Unsafe(f"the rank of the tensor behind {name!r} depends on the number of rows")
        values = np.stack([trial.values[name] for trial in self._trials])
        return np.asarray((values != values[0]).any(axis=0))
