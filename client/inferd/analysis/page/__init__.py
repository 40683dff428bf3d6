"""A trace's report as one HTML page that needs nothing else."""

import base64
import hashlib
import html
from collections.abc import Callable, Iterable
from importlib.resources import files
from string import Template

import msgspec

from inferd.analysis.page.content import build_page
from inferd.analysis.trace.format import Event, Header
from inferd.analysis.trace.report import Report


def render(header: Header, report: Report, events: Callable[[], Iterable[Event]]) -> str:
    """`events` is called for each pass over the trace, which is never held in memory as a whole."""
    page = build_page(header, report, events)
    template, style, script = (
        (files(__name__) / f"page.{kind}").read_text("utf-8") for kind in ("html", "css", "js")
    )
    # The browser is told to run this script alone and to fetch nothing, whatever a name holds.
    policy = (
        f"default-src 'none'; img-src data:; style-src {_hash(style)}; script-src {_hash(script)}"
    )
    return Template(template).substitute(
        policy=policy,
        title=html.escape(page.title),
        style=style,
        script=script,
        # Without a `<`, nothing in the JSON can end the element that holds it.
        content=msgspec.json.encode(page).decode().replace("<", "\\u003c"),
    )


def _hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
