"""The sinks that the administrator names in the config file."""

import pkgutil
from collections.abc import Iterator, Mapping

import structlog

from inferd_daemon.engine.outlets import Outlet
from inferd_daemon.ipc.commands import SinkSettings
from inferd_daemon.sinks import Sink

log = structlog.get_logger()


def outlets(configured: Mapping[str, SinkSettings]) -> Iterator[Outlet]:
    """One that cannot be made is logged and left out, like one that raises later."""
    for name, settings in configured.items():
        try:
            sink = pkgutil.resolve_name(settings.factory)(**settings.options)
            if not isinstance(sink, Sink):
                raise TypeError(f"{settings.factory} is not a subclass of inferd_daemon.sinks.Sink")
        except Exception:
            log.exception("cannot make a trace sink", sink=name)
        else:
            yield Outlet(name, sink, settings.models)
