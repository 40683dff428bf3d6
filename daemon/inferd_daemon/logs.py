"""Logging to standard error: for people on a terminal, and as JSON lines anywhere else."""

import logging
import os
import sys
from contextlib import suppress
from typing import Literal, TextIO, TypeAlias

import structlog

Level: TypeAlias = Literal["debug", "info", "warning", "error"]

_PRIORITIES = {"debug": 7, "info": 6, "warning": 4, "error": 3, "critical": 2}


def journal_prefix(level: str) -> str:
    """What tells journald a line's priority, if standard error goes there."""
    with suppress(OSError, ValueError):
        stream = os.fstat(sys.stderr.fileno())
        if os.environ.get("JOURNAL_STREAM") == f"{stream.st_dev}:{stream.st_ino}":
            return f"<{_PRIORITIES.get(level, 6)}>"
    return ""


class _Handler(logging.StreamHandler[TextIO]):
    def format(self, record: logging.LogRecord) -> str:
        return journal_prefix(record.levelname.lower()) + super().format(record)


def is_verbose() -> bool:
    """For a hot path, where even a line that is left out costs too much."""
    return logging.getLogger("inferd").level == logging.DEBUG


def configure(level: str, process: str) -> None:
    terminal = sys.stderr.isatty()
    stamp = structlog.processors.TimeStamper("%H:%M:%S" if terminal else "iso", utc=not terminal)
    shared: list[structlog.typing.Processor] = [
        structlog.contextvars.merge_contextvars,
        structlog.processors.add_log_level,
        lambda _logger, _method, event: {**event, "process": process},
        stamp,
    ]
    render: list[structlog.typing.Processor] = (
        [structlog.dev.ConsoleRenderer(exception_formatter=structlog.dev.plain_traceback)]
        if terminal
        else [structlog.processors.format_exc_info, structlog.processors.JSONRenderer(default=str)]
    )
    structlog.configure(
        processors=[*shared, structlog.stdlib.ProcessorFormatter.wrap_for_formatter],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=lambda *_: logging.getLogger("inferd"),
    )
    # Going through `logging` gives the libraries' messages the same form, and means that a closed
    # or full standard error fails no request.
    handler = _Handler()
    strip = structlog.stdlib.ProcessorFormatter.remove_processors_meta
    handler.setFormatter(
        structlog.stdlib.ProcessorFormatter(processors=[strip, *render], foreign_pre_chain=shared)
    )
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.getLogger("inferd").setLevel(level.upper())
    logging.captureWarnings(True)
