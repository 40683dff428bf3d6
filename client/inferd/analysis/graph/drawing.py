"""A graph in the DOT language, for Graphviz to draw.

Laying a graph out in lanes, a row for each node, as `git log --graph` does with commits.

A lane carries what one node made, from that node down to the last node that reads it.
"""

from collections import ChainMap, deque
from collections.abc import Iterator, Sequence
from itertools import count

from msgspec import Struct

from inferd.analysis.graph.view import GraphView, ModelGraph, NodeView
from inferd.units import format_duration

NODE, THROUGH, CUT = "●", "│", "╵"

# By whether the lane goes on below, then whether the row's line reaches it from the left and right.
_JOINTS = {
    (True, False, True): "├",
    (True, True, False): "┤",
    (True, True, True): "┼",
    (False, False, True): "╰",
    (False, True, False): "╯",
    (False, True, True): "┴",
}


class Row(Struct, frozen=True):
    drawing: str
    below: str
    """The lanes that go on under this row."""
    undrawn: tuple[int, ...]
    """The rows that this one reads from, but whose lanes were cut to make room."""


def lay_out(sources: Sequence[Sequence[int]], max_lanes: int) -> Iterator[Row]:
    """Draw rows, each of which reads from the earlier rows that `sources` lists for it.

    When all lanes are taken, the one that would stay idle longest is cut.
    """
    readers: list[deque[int]] = [deque() for _ in sources]
    for row, read in enumerate(sources):
        for source in set(read):
            readers[source].append(row)
    lanes: list[int | None] = []
    for row, read in enumerate(sources):
        for source in set(read):
            readers[source].popleft()
        undrawn = tuple(source for source in dict.fromkeys(read) if source not in lanes)
        joined = [lane for lane, source in enumerate(lanes) if source in read]
        lanes = [each if each is not None and readers[each] else None for each in lanes]
        own = _free_lane(lanes, joined)
        lanes += [None] * (own + 1 - len(lanes))
        lanes[own] = row if readers[row] else None
        drawing = _draw(lanes, joined, own)
        # One lane always stays free, for the next node to sit in.
        if len(waits := _waits(lanes, readers)) >= max_lanes:
            cut = max((lane for lane in waits if lane != own), key=waits.__getitem__)
            lanes[cut] = None
            drawing[2 * cut] = CUT if drawing[2 * cut] == THROUGH else _ended(drawing[2 * cut])
        below = " ".join(" " if each is None else THROUGH for each in lanes)
        yield Row("".join(drawing).rstrip(), below.rstrip(), undrawn)


def _free_lane(lanes: list[int | None], joined: list[int]) -> int:
    """A node continues the leftmost lane that ends in it, or else starts one."""
    free = [lane for lane, source in enumerate(lanes) if source is None]
    return next((lane for lane in free if lane in joined), free[0] if free else len(lanes))


def _waits(lanes: list[int | None], readers: list[deque[int]]) -> dict[int, int]:
    """The next row that reads each lane."""
    return {lane: readers[source][0] for lane, source in enumerate(lanes) if source is not None}


def _draw(lanes: list[int | None], joined: list[int], own: int) -> list[str]:
    """Two cells for each lane: the lane, and the gap to its right."""
    left, right = min([own, *joined]), max([own, *joined])
    cells = []
    for lane, source in enumerate(lanes):
        if lane == own:
            cells.append(NODE)
        elif lane in joined:
            cells.append(_JOINTS[source is not None, lane > left, lane < right])
        elif source is not None:
            cells.append(THROUGH)
        else:
            cells.append("─" if left < lane < right else " ")
        cells.append("─" if left <= lane < right else " ")
    return cells


def _ended(joint: str) -> str:
    return joint.translate(str.maketrans("├┤┼", "╰╯┴"))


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
