"""Finding the mistakes in settings that their types do not catch."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from msgspec.structs import asdict

from inferd import names
from inferd.errors import Error, InvalidArgument
from inferd.sources import hub
from inferd.transport import addresses
from inferd.types import ModelOptions, device_name
from inferd_daemon.config.loading import ConfigFile
from inferd_daemon.config.settings import Settings
from inferd_daemon.models.options import check_config_entries, check_options
from inferd_daemon.repository import folders
from inferd_daemon.serving import sockets
from inferd_daemon.serving.access import Access
from inferd_daemon.serving.tls import Certificate
from inferd_daemon.storage.state import SCHEMA

_CREDENTIALS = ("tls_cert", "tls_key", "tls_client_ca", "token_file")


def check(settings: Settings, config: Path | None, *, sources: bool = False) -> Access:
    """Raise InvalidArgument at the first mistake, or else return the rules of access.

    With `sources`, a missing model file is a mistake too, though a daemon would start without it.
    """
    file = ConfigFile(config) if config else None

    @contextmanager
    def at(*keys: str) -> Iterator[None]:
        try:
            yield
        except Error as error:
            place = f"{file.place(*keys)}: " if file and keys[0] in file.table else ""
            raise InvalidArgument(f"{place}{error}") from None

    try:
        access = Access(settings)
        if settings.tls_cert:
            Certificate(settings)
    except Error as error:
        with at(*_credential_in(str(error), settings)):
            raise
    with at("listen"):
        access.check_addresses(sockets.parse_all(settings.listen))
    with at("http"):
        access.check_addresses([*filter(None, [http_address(settings)])])
    with at("otlp_endpoint"):
        _check_otlp(settings.otlp_endpoint)
    with at("metrics"):
        metrics_address(settings)
    with at("max_run_memory"):
        if settings.max_run_memory is not None and settings.max_run_memory < 10**6:
            raise InvalidArgument(
                f"max_run_memory is {settings.max_run_memory} bytes, which no run fits in; "
                'write a size with its unit, such as "4GB"'
            )
    with at("history_step"):
        if not 0.1 <= settings.history_step <= 30 or 60_000 % round(settings.history_step * 1000):
            raise InvalidArgument(
                "history_step must be from 100ms to 30s, and divide a minute, as 2s and 10s do"
            )
    with at("device"):
        list(map(device_name, settings.device))
    for name, preload in settings.models.items() if sources else ():
        with at("models", name):
            names.check_model_name(name)
        for key, value in asdict(preload.options()).items():
            with at("models", name, key):
                _check_option(ModelOptions(**{key: value}), settings)
        with at("models", name, "config"):
            check_config_entries(preload.options())
        with at("models", name, "source"):
            if preload.source.startswith(hub.SCHEME):
                hub.locate(preload.source)
            else:
                _require(Path(preload.source))
    for name, library in settings.custom_ops.items() if sources else ():
        with at("custom_ops", name):
            _require(library)
    with at("model_repository"):
        folder = settings.model_repository
        # A daemon that has run before has its own copies of the models, and serves those.
        if sources or not os.path.exists(settings.state_dir / SCHEMA.file):  # noqa: PTH110
            _require(folder)
        if folder and os.path.exists(folder) and not folder.is_dir():  # noqa: PTH110
            raise InvalidArgument(f"{folder} is not a folder, such as one with NAME/1/model.onnx")
    return access


def refusals(settings: Settings) -> Iterator[str]:
    """Why models of the repository would be left out. The daemon serves the others."""
    from inferd_daemon.repository import reading  # Its protos clash with tritonclient's.

    for folder in folders(settings.model_repository):
        try:
            for path in reading.read(folder).versions.values():
                _require(path)
        except (Error, OSError) as error:
            yield str(error)


def metrics_address(settings: Settings) -> addresses.TcpAddress | None:
    if not settings.metrics:
        return None
    if not isinstance(found := addresses.parse(settings.metrics), addresses.TcpAddress):
        raise InvalidArgument(f"metrics are served on HOST:PORT, and not on {found}")
    if not (found.is_loopback or settings.insecure):
        raise InvalidArgument(
            f"metrics have no TLS and need no token, so to serve them on {found} takes --insecure"
        )
    return found


def http_address(settings: Settings) -> addresses.TcpAddress | None:
    if not settings.http:
        return None
    with suppress(InvalidArgument):
        if isinstance(found := addresses.parse(settings.http), addresses.TcpAddress):
            return found
    raise InvalidArgument(
        f"HTTP is served on HOST:PORT, such as 127.0.0.1:8000, not {settings.http}"
    )


def _check_otlp(endpoint: str | None) -> None:
    if endpoint is None:
        return
    from importlib import metadata  # It takes memory that most daemons save.

    if not re.fullmatch(r"https?://([\w.-]+|\[[\w:.]+\])(:\d{1,5})?(/\S*)?", endpoint):
        raise InvalidArgument(
            f"{endpoint!r} is not the URL of a collector; write it like http://localhost:4318"
        )
    try:
        metadata.distribution("opentelemetry-exporter-otlp-proto-http")
    except metadata.PackageNotFoundError:
        raise InvalidArgument("spans need the extra `otel`: run `pip install '.[otel]'`") from None


def _credential_in(message: str, settings: Settings) -> tuple[str, ...]:
    """The config keys of the credential file that an error about tokens or TLS names."""
    files: dict[tuple[str, ...], Path | None] = {
        (key,): getattr(settings, key) for key in _CREDENTIALS
    }
    files |= {("tokens", name, "file"): token.file for name, token in settings.tokens.items()}
    given = [keys for keys, path in files.items() if path]
    named = (keys for keys in given if re.search(rf"{re.escape(str(files[keys]))}[ :]", message))
    return next(named, given[0])


def _check_option(options: ModelOptions, settings: Settings) -> None:
    check_options(options)
    device_name(options.device)
    for library in options.custom_ops:
        if library not in settings.custom_ops:
            raise InvalidArgument(f"there is no library {library!r} under [custom_ops]")


def _require(path: Path | None) -> None:
    try:
        if path:
            path.stat()
    except OSError as error:
        raise InvalidArgument(f"cannot read {path}: {error.strerror}") from None
