"""What a client shows a daemon over TCP, and how it knows that daemon."""

import functools
import os
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from msgspec import Struct

from inferd.errors import InvalidArgument
from inferd.files import decode_text
from inferd.transport.addresses import Address, TcpAddress

if TYPE_CHECKING:
    import ssl

Location: TypeAlias = str | os.PathLike[str]

_SWITCH = {"1": True, "true": True, "0": False, "false": False}


class Tls(Struct, frozen=True):
    """PEM files. Without `ca`, the daemon's certificate must be from a public authority."""

    ca: Location | None = None
    cert: Location | None = None
    key: Location | None = None


class Credentials(NamedTuple):
    token: str | None = None
    tls: Tls | None = None

    def __repr__(self) -> str:
        return f"Credentials(tls={self.tls})"


def find(address: Address, token: str | None, tls: Tls | bool | None) -> Credentials:
    """What is not given comes from the environment. A Unix socket needs none of it."""
    if not isinstance(address, TcpAddress):
        return Credentials()
    token = token or os.environ.get("INFERD_TOKEN")
    if not token and (file := os.environ.get("INFERD_TOKEN_FILE")):
        token = read_secret(Path(file))
        if not token:
            raise InvalidArgument(f"{file}, which INFERD_TOKEN_FILE names, is empty")
    if token and not (isinstance(token, str) and token.isascii() and token.strip().isprintable()):
        raise InvalidArgument("a token is one line of ASCII text")
    tls = _tls_from_environment() if tls is None else tls
    if token and tls is None and not address.is_loopback:
        raise InvalidArgument(
            f"the token would go to {address} unencrypted; set INFERD_CA or INFERD_TLS=1 to use "
            "TLS, or INFERD_TLS=0 to send it all the same"
        )
    if isinstance(tls, Tls) and bool(tls.cert) != bool(tls.key):
        raise InvalidArgument("a client certificate and its key go together")
    return Credentials(token.strip() if token else None, Tls() if tls is True else tls or None)


def tls_context(tls: Tls) -> "ssl.SSLContext":
    """It is made again when one of the files changes, so a renewed certificate is used."""
    files = (tls.ca, tls.cert, tls.key)
    return _context(tls, tuple(read_bytes(path) for path in files if path))


@functools.lru_cache(8)
def _context(tls: Tls, contents: tuple[bytes, ...]) -> "ssl.SSLContext":
    import ssl

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.set_alpn_protocols(["h2"])
    try:
        context.load_verify_locations(tls.ca) if tls.ca else context.load_default_certs()
        if tls.cert:
            context.load_cert_chain(tls.cert, tls.key, password=b"")
    except OSError:
        named = ", ".join(str(path) for path in (tls.ca, tls.cert, tls.key) if path)
        raise InvalidArgument(
            f"cannot use {named} for TLS: each must be in PEM, and a key unencrypted"
        ) from None
    return context


def read_bytes(path: Location) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise InvalidArgument(f"cannot read {path}: {error.strerror}") from None


def read_secret(path: Path) -> str:
    return decode_text(read_bytes(path), "replace").strip()


def _tls_from_environment() -> Tls | bool | None:
    switch = os.environ.get("INFERD_TLS", "").lower()
    if switch and switch not in _SWITCH:
        raise InvalidArgument(f"INFERD_TLS is 1 or 0, not {switch!r}")
    files = [os.environ.get(f"INFERD_{n}") or None for n in ("CA", "CLIENT_CERT", "CLIENT_KEY")]
    return Tls(*files) if any(files) and _SWITCH.get(switch, True) else _SWITCH.get(switch)
