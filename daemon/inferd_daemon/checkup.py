"""The mistakes in settings that their types do not show."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from inferd import address, names
from inferd.devices import device_name
from inferd.errors import Error, InvalidArgument
from inferd_daemon import sockets
from inferd_daemon.access import Access
from inferd_daemon.api.tls import server_credentials
from inferd_daemon.config_file import ConfigFile
from inferd_daemon.models.options import check_options
from inferd_daemon.settings import Settings


def check(settings: Settings, config: Path | None, *, sources: bool = False) -> Access:
    """With `sources`, a missing model is a mistake too. A daemon starts without it."""
    file = ConfigFile(config) if config else None

    @contextmanager
    def at(*keys: str) -> Iterator[None]:
        try:
            yield
        except Error as error:
            place = f"{file.place(*keys)}: " if file and keys[0] in file.table else ""
            raise InvalidArgument(f"{place}{error}") from None

    access = Access(settings)
    server_credentials(settings)
    with at("listen"):
        access.check_addresses(sockets.parse_all(settings.listen))
    with at("metrics"):
        metrics_address(settings)
    with at("device"):
        list(map(device_name, settings.device))
    for name, preload in settings.models.items() if sources else ():
        with at("models", name):
            names.check_model_name(name)
            check_options(preload.options())
        with at("models", name, "source"):
            _require(None if "://" in preload.source else Path(preload.source))
    for name, library in settings.custom_ops.items() if sources else ():
        with at("custom_ops", name):
            _require(library)
    with at("model_repository"):
        _require(settings.model_repository)
    return access


def metrics_address(settings: Settings) -> address.TcpAddress | None:
    if not settings.metrics:
        return None
    if not isinstance(found := address.parse(settings.metrics), address.TcpAddress):
        raise InvalidArgument(f"metrics are served on HOST:PORT, and not on {found}")
    if not (found.is_loopback or settings.insecure):
        raise InvalidArgument(
            f"metrics have no TLS and need no token, so to serve them on {found} takes --insecure"
        )
    return found


def _require(path: Path | None) -> None:
    try:
        if path:
            path.stat()
    except OSError as error:
        raise InvalidArgument(f"cannot read {path}: {error.strerror}") from None
