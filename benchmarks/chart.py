"""Draw the median times of a lone call, from what `speed.py --json FILE` wrote, as SVG.

python benchmarks/chart.py FILE > docs/latency.svg
"""

import json
import sys
from collections.abc import Iterator
from html import escape
from pathlib import Path

from inferd.units import format_duration

_SUFFIX = ": p50 / p99"
_WIDTH, _LABELS, _BARS, _ROW = 720, 190, 450, 22


def draw(sections: list[dict]) -> Iterator[str]:
    """Each workload has a scale of its own, from zero."""
    y, shapes = 8, []
    for section in (each for each in sections if each["title"].endswith(_SUFFIX)):
        times = {f["label"]: f["value"] for f in section["figures"] if " / " in f["shown"]}
        title = escape(section["title"].removesuffix(_SUFFIX))
        shapes.append(f'<text x="12" y="{(y := y + _ROW)}" font-weight="bold">{title}</text>')
        for label, seconds in times.items():
            y, length = y + _ROW, _BARS * seconds / max(times.values())
            colour = "#1f6feb" if label.startswith("inferd") else "#a8b1bb"
            shapes += [
                f'<text x="{_LABELS - 8}" y="{y}" text-anchor="end">{escape(label)}</text>',
                f'<path d="M{_LABELS} {y - 5}h{length:.0f}" stroke-width="16" stroke="{colour}"/>',
                f'<text x="{_LABELS + length + 6:.0f}" y="{y}">{format_duration(seconds)}</text>',
            ]
        y += _ROW // 2
    size = f'width="{_WIDTH}" height="{y + 8}"'
    yield f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    yield f'<rect {size} fill="white"/>'
    yield from shapes
    yield "</svg>"


if __name__ == "__main__":
    print(*draw(json.loads(Path(sys.argv[1]).read_text())["sections"]), sep="\n")
