"""Logging to standard error: for people on a terminal, and as JSON lines anywhere else.

Every process logs, so this stands on the standard library alone. A logging package such as
structlog would bring asyncio, ssl and rich into each engine and compiler.
"""

import json
import logging
import os
import sys
from contextlib import suppress
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import Any, Literal, TypeAlias

Level: TypeAlias = Literal["debug", "info", "warning", "error"]

_PRIORITIES = {"debug": 7, "info": 6, "warning": 4, "error": 3, "critical": 2}
_COLORS = {"debug": 32, "info": 32, "warning": 33}
_NEED_QUOTES = frozenset(" \t=\r\n\"'")

_logger = logging.getLogger("inferd")
rpc_id = ContextVar("rpc_id", default="")
"""While it is set, every line carries it as `request_id`."""


class Log:
    """A line is an event in fixed words, with fields for whatever varies."""

    def debug(self, event: str, **fields: Any) -> None:
        self._write(logging.DEBUG, event, fields)

    def info(self, event: str, **fields: Any) -> None:
        self._write(logging.INFO, event, fields)

    def warning(self, event: str, **fields: Any) -> None:
        self._write(logging.WARNING, event, fields)

    def error(self, event: str, **fields: Any) -> None:
        """An exception given as `exc_info` adds its traceback."""
        self._write(logging.ERROR, event, fields)

    def exception(self, event: str, **fields: Any) -> None:
        """Log an error with the traceback of the exception that is being handled."""
        self.error(event, **{"exc_info": True, **fields})

    def _write(self, level: int, event: str, fields: dict[str, Any]) -> None:
        _logger.log(level, event, exc_info=fields.pop("exc_info", None), extra={"fields": fields})


log = Log()


def configure(level: str, process: str) -> None:
    # Going through `logging` gives the libraries' messages the same form, and means that a closed
    # or full standard error fails no request.
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(process))
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    _logger.setLevel(level.upper())
    logging.captureWarnings(True)


def is_verbose() -> bool:
    """Whether debug lines are written. A hot path asks first, since a dropped line costs too."""
    return _logger.level == logging.DEBUG


def journal_prefix(level: str) -> str:
    """The prefix that tells journald a line's priority, if standard error goes to journald."""
    with suppress(OSError, ValueError):
        stream = os.fstat(sys.stderr.fileno())
        if os.environ.get("JOURNAL_STREAM") == f"{stream.st_dev}:{stream.st_ino}":
            return f"<{_PRIORITIES.get(level, 6)}>"
    return ""


class _Formatter(logging.Formatter):
    def __init__(self, process: str) -> None:
        super().__init__()
        self._process, self._is_terminal = process, sys.stderr.isatty()

    def format(self, record: logging.LogRecord) -> str:
        level, now = record.levelname.lower(), datetime.fromtimestamp(record.created, UTC)
        fields = {**getattr(record, "fields", {}), "event": record.getMessage()}
        if id := rpc_id.get():
            fields.setdefault("request_id", id)
        fields |= {"level": level, "process": self._process}
        fields["timestamp"] = f"{now:%Y-%m-%dT%H:%M:%S.%fZ}"
        if record.exc_info:
            fields["exception"] = self.formatException(record.exc_info)
        if self._is_terminal:
            return _for_terminal(fields | {"timestamp": f"{now.astimezone():%H:%M:%S}"})
        return journal_prefix(level) + json.dumps(fields, default=str)


def _for_terminal(fields: dict[str, Any]) -> str:
    time, level, event = (fields.pop(key) for key in ("timestamp", "level", "event"))
    traceback = f"\n{fields.pop('exception')}" if "exception" in fields else ""
    words = [_styled(time, 2), f"[{_styled(level.ljust(9), _COLORS.get(level, 31), 1)}]"]
    words.append(_styled(event.ljust(30), 1))
    for key, value in sorted(fields.items()):
        is_plain = isinstance(value, str) and _NEED_QUOTES.isdisjoint(value)
        words.append(f"{_styled(key, 36)}={_styled(value if is_plain else repr(value), 35)}")
    return " ".join(words) + traceback


def _styled(text: str, *codes: int) -> str:
    return "".join(f"\x1b[{code}m" for code in codes) + f"{text}\x1b[0m"
