"""A model's optimised graph, with the shapes, costs and times that a trace has for it."""

from collections.abc import Iterator, Mapping, Sequence

from msgspec import Struct

from inferd.analysis.graph.cost import align_inputs, node_cost, parameters, parse_tensors
from inferd.analysis.graph.modules import node_modules
from inferd.analysis.graph.structure import Edges, Graph, Node, TensorType
from inferd.analysis.trace.format import TracedModel
from inferd.analysis.trace.report import NodeTime, Report
from inferd.types import format_shape

_UNKNOWN = TensorType("", None)


class Value(Struct, frozen=True):
    name: str
    type: str
    """Such as `float32[1,16]` or `int64[batch,?]`, and empty if it is not known."""


class NodeView(Struct, frozen=True, kw_only=True):
    name: str
    op_type: str
    module: str
    provider: str
    """Empty for a node that did not run."""
    inputs: list[Value]
    outputs: list[Value]
    parameters: int
    macs: int
    """Multiply-adds. These and the calls are those of a mean run."""
    calls: float
    self_us: float | None
    """Its time in a run, going by its median call: one interruption would swamp a mean."""
    share: float | None
    heat: float
    """Its time over that of the slowest node."""
    subgraphs: list["GraphView"]

    def reads(self) -> list[str]:
        """Its inputs, and the tensors that its subgraphs use without being given them."""
        names = [value.name for value in self.inputs]
        for graph in self.subgraphs:
            made = (value for node in graph.nodes for value in node.outputs)
            own = {value.name for value in (*graph.inputs, *made)}
            used = [name for node in graph.nodes for name in node.reads()]
            used += [value.name for value in graph.outputs]
            names += [name for name in used if name not in own]
        return names


class GraphView(Struct, frozen=True):
    inputs: list[Value]
    outputs: list[Value]
    nodes: list[NodeView]
    """Each comes after those that it reads from."""

    def walk(self) -> Iterator[NodeView]:
        """Every node, those of subgraphs included."""
        for node in self.nodes:
            yield node
            for graph in node.subgraphs:
                yield from graph.walk()


class ModelGraph(GraphView, frozen=True, kw_only=True):
    model: str
    version: int
    provider: str
    runs: int
    """The profiled runs behind its figures. With none, shapes are those that the model declares."""
    parameters: int
    macs: int
    notes: list[str]


def view_graph(model: TracedModel, report: Report) -> ModelGraph:
    """`model` is in the header of the trace that `report` is of."""
    key = model.name, model.version
    runs = sum(each.profiled_runs for each in report.versions if (each.model, each.version) == key)
    timed = {row.node: row for row in report.nodes if (row.model, row.version) == key}
    edges = Edges(model.graph)
    graph = _Viewer(model.graph, edges, timed, runs).graph(model.graph)
    notes = list(report.notes)
    if strays := [row for name, row in timed.items() if name not in edges.nodes]:
        notes.append(
            "Some of the time is in nodes that the provider made, which are not in this graph: "
            f"{strays[0].node} is the slowest, and `infer-ctl trace report` has them all."
        )
    return ModelGraph(
        graph.inputs,
        graph.outputs,
        graph.nodes,
        model=model.name,
        version=model.version,
        provider=model.provider,
        runs=runs,
        parameters=parameters(edges.nodes.values(), edges.weights),
        macs=sum(node.macs for node in graph.walk()),
        notes=notes,
    )


class _Viewer:
    def __init__(
        self, graph: Graph, edges: Edges, timed: Mapping[str, NodeTime], runs: int
    ) -> None:
        self._weights, self._timed, self._runs = edges.weights, timed, runs
        self._modules = node_modules(graph)
        self._us = {name: row.p50_us * row.calls / max(runs, 1) for name, row in timed.items()}
        self._total_us = sum(self._us.values()) or 1.0
        self._hottest_us = max(self._us.values(), default=0) or 1.0
        self._types = {name: kind for each in graph.walk() for name, kind in each.values.items()}
        self._types |= edges.weights
        for name, row in timed.items():
            if node := edges.nodes.get(name):
                self._learn(node, row)

    def graph(self, graph: Graph) -> GraphView:
        nodes = [self._node(node) for node in graph.nodes]
        return GraphView(self._values(graph.inputs), self._values(graph.outputs), nodes)

    def _learn(self, node: Node, row: NodeTime) -> None:
        """A profile lists only tensors, so a shorter list than the node's cannot be matched up."""
        inputs, outputs = parse_tensors(row.inputs), parse_tensors(row.outputs)
        if len(inputs) >= sum(name not in self._weights for name in node.inputs if name):
            aligned = zip(node.inputs, align_inputs(node, self._weights, inputs), strict=True)
            self._types.update((name, kind) for name, kind in aligned if kind)
        if len(made := [name for name in node.outputs if name]) == len(outputs):
            self._types.update(zip(made, outputs, strict=True))

    def _node(self, node: Node) -> NodeView:
        row = self._timed.get(node.name)
        calls = row.calls / max(self._runs, 1) if row else 0.0
        return NodeView(
            name=node.name,
            op_type=row.op_type if row and row.fused else node.op_type,
            module=self._modules[node.name],
            provider=row.provider if row else "",
            inputs=self._values(node.inputs),
            outputs=self._values(node.outputs),
            parameters=parameters([node], self._weights),
            macs=round(row.macs * calls) if row else 0 if self._runs else self._static_macs(node),
            calls=calls,
            self_us=self._us.get(node.name),
            share=self._us[node.name] / self._total_us if row else None,
            heat=self._us.get(node.name, 0) / self._hottest_us,
            subgraphs=[self.graph(graph) for graph in node.subgraphs],
        )

    def _static_macs(self, node: Node) -> int:
        inputs, outputs = (
            [self._types.get(n, _UNKNOWN) for n in names if n and n not in self._weights]
            for names in (node.inputs, node.outputs)
        )
        return node_cost(node, self._weights, inputs, outputs).macs

    def _values(self, names: Sequence[str]) -> list[Value]:
        return [Value(name, _describe(self._types.get(name, _UNKNOWN))) for name in names if name]


def _describe(kind: TensorType) -> str:
    if kind.shape is None:
        return kind.dtype
    return kind.dtype + format_shape(kind.shape)
