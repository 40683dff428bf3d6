"""A graph in the DOT language, for Graphviz to draw."""

from collections import ChainMap
from collections.abc import Iterator
from itertools import count

from inferd.analysis.graph_view import GraphView, ModelGraph, NodeView
from inferd.units import format_duration

_FILLS = ((0.75, "#f19a8e"), (0.4, "#f7bd87"), (0.15, "#fbe7a1"), (0.0, "#f3f5f8"))
_LONGEST_LINE = 200


def to_dot(model: ModelGraph) -> str:
    """Nodes are filled by their heat, edges carry their types, and subgraphs are clusters."""
    lines = [
        f"digraph {_quoted(model.model)} {{",
        '  graph [fontname="Helvetica", fontsize=10]',
        '  node [fontname="Helvetica", fontsize=10, shape=box, style="rounded,filled"]',
        '  edge [fontname="Helvetica", fontsize=9, color="#8791a3", fontcolor="#5f6a7d"]',
        *_statements(model, ChainMap(), count(), "  "),
        "}",
    ]
    return "\n".join(lines)


def _statements(
    graph: GraphView, makers: ChainMap[str, str], numbers: Iterator[int], indent: str
) -> Iterator[str]:
    """Identifiers are made up, so that a model's own names appear only in labels."""

    def terminal(id: str, name: str) -> str:
        return f'{indent}{id} [label={_quoted(name)}, shape=ellipse, fillcolor="#dbe6fc"]'

    for value in graph.inputs:
        makers[value.name] = id = f"n{next(numbers)}"
        yield terminal(id, value.name)
    for node in graph.nodes:
        id, fill = f"n{next(numbers)}", next(fill for least, fill in _FILLS if node.heat >= least)
        yield f'{indent}{id} [label={_label(node)}, fillcolor="{fill}"]'
        for value in node.inputs:
            if value.name in makers:
                yield f"{indent}{makers[value.name]} -> {id} [label={_quoted(value.type)}]"
        for body in node.subgraphs:
            yield f"{indent}subgraph cluster_{next(numbers)} {{"
            yield f"{indent}  graph [label={_quoted(f'in {node.name}')}, style=dashed]"
            # Edges come after the cluster: one inside it would pull its outer end in too.
            inner = list(_statements(body, makers.new_child(), numbers, indent + "  "))
            edges = [line for line in inner if line.split()[1:2] == ["->"]]
            yield from (line for line in inner if line.split()[1:2] != ["->"])
            yield f"{indent}}}"
            yield from (indent + edge.lstrip() for edge in edges)
        makers.update((value.name, id) for value in node.outputs)
    for value in graph.outputs:
        yield terminal(id := f"n{next(numbers)}", value.name)
        if value.name in makers:
            yield f"{indent}{makers[value.name]} -> {id} [label={_quoted(value.type)}]"


def _label(node: NodeView) -> str:
    cost = f"{node.macs:,} multiply-adds" if node.macs else ""
    time = f"{format_duration(node.self_us / 1e6)}, {node.share:.1%}" if node.self_us else ""
    return _quoted(*filter(None, (node.op_type, node.name, cost, time)))


def _quoted(*lines: str) -> str:
    """Graphviz reads backslashes and HTML entities in a label, and refuses very long strings."""

    def escaped(line: str) -> str:
        shown = "".join(each if each.isprintable() else ascii(each)[1:-1] for each in line)
        short = shown if len(shown) <= _LONGEST_LINE else shown[:_LONGEST_LINE] + "…"
        return short.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")

    return '"' + "\\n".join(map(escaped, lines)) + '"'
