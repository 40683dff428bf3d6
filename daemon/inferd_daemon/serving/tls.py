"""The daemon's certificate, which is read again whenever its files change."""

import ssl

from inferd.errors import InvalidArgument
from inferd.transport.credentials import read_bytes
from inferd_daemon.config.settings import Settings
from inferd_daemon.ipc.artifacts import stamp
from inferd_daemon.logs import log


class Certificate:
    """Its files, as gRPC takes them, and as a context for HTTP."""

    def __init__(self, settings: Settings) -> None:
        self._paths = settings.tls_cert, settings.tls_key, settings.tls_client_ca
        self._stamps = self._look()
        self._read()

    def renew(self) -> bool:
        """Call this before each handshake. It says whether there is a new certificate."""
        if self._stamps == (found := self._look()):
            return False
        self._stamps = found
        try:
            self._read()
        except InvalidArgument as error:
            log.warning("keeping the old certificate", reason=str(error))
            return False
        return True

    def _look(self) -> list[object]:
        return [stamp(path) for path in self._paths if path]

    def _read(self) -> None:
        """`ssl` checks the files for gRPC too, which does not say what is wrong with one."""
        cert, key, authority = self._paths
        assert cert and key  # noqa: PT018
        pair, roots = (
            (read_bytes(key), read_bytes(cert)),
            read_bytes(authority) if authority else None,
        )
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
                context.verify_mode = ssl.CERT_OPTIONAL  # For probes. Every other path wants one.
        except OSError:
            raise InvalidArgument(f"{authority} holds no certificate in PEM") from None
        self.pair, self.roots, self.context = pair, roots, context
