"""HTML pages that need nothing else: a trace's report, and the history behind `explain`."""

import base64
import hashlib
import html
from importlib.resources import files
from string import Template

import msgspec


def assemble(name: str, title: str, content: object) -> str:
    """Put `NAME.html` and `NAME.js` in the frame that the pages share, with what they draw."""
    style, script = _read("page.css"), _read("page.js") + _read(f"{name}.js")
    # The browser is told to run this script alone and to fetch nothing, whatever a name holds.
    policy = (
        f"default-src 'none'; img-src data:; style-src {_hash(style)}; script-src {_hash(script)}"
    )
    return Template(_read("page.html")).substitute(
        policy=policy,
        title=html.escape(title),
        body=Template(_read(f"{name}.html")).substitute(title=html.escape(title)),
        style=style,
        script=script,
        # Without a `<`, nothing in the JSON can end the element that holds it.
        content=msgspec.json.encode(content).decode().replace("<", "\\u003c"),
    )


def _read(name: str) -> str:
    return (files(__name__) / name).read_text("utf-8")


def _hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
