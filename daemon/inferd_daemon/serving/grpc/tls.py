"""The daemon's certificate, which is read again whenever its files change."""

import ssl
from typing import Any

import grpc

from inferd.errors import InvalidArgument
from inferd.transport.credentials import read_bytes
from inferd_daemon.config.settings import Settings
from inferd_daemon.ipc.artifacts import stamp
from inferd_daemon.logs import log


def server_credentials(settings: Settings) -> grpc.ServerCredentials | None:
    if not settings.tls_cert:
        return None
    paths = list(filter(None, [settings.tls_cert, settings.tls_key, settings.tls_client_ca]))
    stamps = list(map(stamp, paths))

    def renewed() -> Any:
        """gRPC calls this before each handshake. None means that the certificate stays."""
        if stamps == (found := list(map(stamp, paths))):
            return None
        stamps[:] = found
        try:
            return _read(settings)
        except InvalidArgument as error:
            log.warning("keeping the old certificate", reason=str(error))
            return None

    return grpc.dynamic_ssl_server_credentials(
        _read(settings), renewed, bool(settings.tls_client_ca)
    )


def _read(settings: Settings) -> grpc.ServerCertificateConfiguration:
    """Read the files, and check them with `ssl`, since gRPC does not say what is wrong with one."""
    cert, key, authority = settings.tls_cert, settings.tls_key, settings.tls_client_ca
    assert cert and key  # noqa: PT018
    pair, roots = (read_bytes(key), read_bytes(cert)), read_bytes(authority) if authority else None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(cert, key, password=b"")
    except OSError:
        raise InvalidArgument(
            f"{cert} and {key} are not a certificate and its unencrypted key, in PEM"
        ) from None
    try:
        if authority:
            context.load_verify_locations(authority)
    except OSError:
        raise InvalidArgument(f"{authority} holds no certificate in PEM") from None
    return grpc.ssl_server_certificate_configuration([pair], roots)
