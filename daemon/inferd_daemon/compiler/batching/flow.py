"""Following the rows of a batch through a graph.

Each tensor is one of three things. It is fixed: the same for any batch. Or it holds rows. Or it
holds sizes, computed from the number of rows, which may shape a tensor but never be a value in one.
"""

from collections.abc import Iterable, Sequence

from onnx import NodeProto

from inferd_daemon.compiler.batching import sizes
from inferd_daemon.compiler.batching.rules import RULES, SIZE_POSITIONS, WITH_ARGUMENTS, Rows, Use
from inferd_daemon.compiler.batching.screening import MEASURES, label
from inferd_daemon.compiler.batching.trials import Trial

_FILLS = ("ConstantOfShape", "Expand", "Tile")


class Unsafe(Exception):
    """The message says why."""


class Flow:
    def __init__(self, trials: Sequence[Trial], opset: int) -> None:
        self._trials, self._opset = trials, opset
        self._rows: dict[str, Rows] = {}
        self._sizes: set[str] = set()
        self.infers_rows = False
        """Whether a Reshape works out the number of rows from the size of the whole batch."""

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
                if with_rows and self._changes(name):
                    self._sizes.add(name)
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
        if node.op_type == "Reshape" and 1 in constants:
            self.infers_rows |= constants[1][made.axis] == -1
        return made

    def _pass_sizes(self, node: NodeProto, name: str, with_sizes: list[int]) -> None:
        if not sizes.is_steady(node, with_sizes, name, self._trials):
            raise Unsafe(f"{label(node)} could give another kind of shape for a larger batch")
        if self._changes(name):
            self._sizes.add(name)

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

    def _changes(self, name: str) -> bool:
        if self._changes_shape(name):
            raise Unsafe(f"the rank of the tensor behind {name!r} depends on the number of rows")
        return bool(sizes.changes(sizes.series(self._trials, name)).any())
