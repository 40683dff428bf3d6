"""Laying a graph out in lanes, a row for each node, as `git log --graph` does with commits.

A lane carries what one node made, from that node down to the last node that reads it.
"""

from collections import deque
from collections.abc import Iterator, Sequence

from msgspec import Struct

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
