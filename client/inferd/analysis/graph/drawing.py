"""Drawing a graph, as text or in Graphviz's DOT language.

As text, each node has a row, as a commit has in `git log --graph`. A column carries a node's
outputs down to the last node that reads them.
"""

from collections import ChainMap, deque
from collections.abc import Iterator, Sequence
from itertools import count

from msgspec import Struct

from inferd.analysis.graph.view import GraphView, ModelGraph, NodeView
from inferd.names import printable
from inferd.units import format_duration

NODE, THROUGH, CUT = "●", "│", "╵"

# By whether the column goes on below, then whether an edge reaches it from the left and right.
_JOINTS = {
    (True, False, True): "├",
    (True, True, False): "┤",
    (True, True, True): "┼",
    (False, False, True): "╰",
    (False, True, False): "╯",
    (False, True, True): "┴",
}

_FILLS = ((0.75, "#f19a8e"), (0.4, "#f7bd87"), (0.15, "#fbe7a1"), (0.0, "#f3f5f8"))
_LONGEST_LINE = 200


class Row(Struct, frozen=True):
    drawing: str
    below: str
    """The columns that go on under this row."""
    undrawn: tuple[int, ...]
    """The rows that this one reads from, but whose columns were cut to make room."""


def lay_out(sources: Sequence[Sequence[int]], max_columns: int) -> Iterator[Row]:
    """Draw rows, each of which reads from the earlier rows that `sources` lists for it.

    When all columns are taken, the one that would stay idle longest is cut.
    """
    readers: list[deque[int]] = [deque() for _ in sources]
    for row, read in enumerate(sources):
        for source in set(read):
            readers[source].append(row)
    columns: list[int | None] = []
    for row, read in enumerate(sources):
        for source in set(read):
            readers[source].popleft()
        undrawn = tuple(source for source in dict.fromkeys(read) if source not in columns)
        joined = [column for column, source in enumerate(columns) if source in read]
        columns = [each if each is not None and readers[each] else None for each in columns]
        own = _free_column(columns, joined)
        columns += [None] * (own + 1 - len(columns))
        columns[own] = row if readers[row] else None
        drawing = _draw(columns, joined, own)
        # One column always stays free, for the next node to sit in.
        if len(waits := _waits(columns, readers)) >= max_columns:
            cut = max((column for column in waits if column != own), key=waits.__getitem__)
            columns[cut] = None
            drawing[2 * cut] = CUT if drawing[2 * cut] == THROUGH else _ended(drawing[2 * cut])
        below = " ".join(" " if each is None else THROUGH for each in columns)
        yield Row("".join(drawing).rstrip(), below.rstrip(), undrawn)


def _free_column(columns: list[int | None], joined: list[int]) -> int:
    """A node continues the leftmost column that ends in it, or else starts one."""
    free = [column for column, source in enumerate(columns) if source is None]
    return next((column for column in free if column in joined), free[0] if free else len(columns))


def _waits(columns: list[int | None], readers: list[deque[int]]) -> dict[int, int]:
    """The next row that reads each column."""
    return {
        column: readers[source][0] for column, source in enumerate(columns) if source is not None
    }


def _draw(columns: list[int | None], joined: list[int], own: int) -> list[str]:
    """Two cells for each column: the column, and the gap to its right."""
    left, right = min([own, *joined]), max([own, *joined])
    cells = []
    for column, source in enumerate(columns):
        if column == own:
            cells.append(NODE)
        elif column in joined:
            cells.append(_JOINTS[source is not None, column > left, column < right])
        elif source is not None:
            cells.append(THROUGH)
        else:
            cells.append("─" if left < column < right else " ")
        cells.append("─" if left <= column < right else " ")
    return cells


def _ended(joint: str) -> str:
    return joint.translate(str.maketrans("├┤┼", "╰╯┴"))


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
        shown = printable(line)
        short = shown if len(shown) <= _LONGEST_LINE else shown[:_LONGEST_LINE] + "…"
        return short.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")

    return '"' + "\\n".join(map(escaped, lines)) + '"'
