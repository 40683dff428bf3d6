"""Who a caller is, by the token or the certificate that it shows."""

import hashlib
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from inferd.errors import InvalidArgument, Unauthenticated
from inferd.transport.addresses import Address, TcpAddress
from inferd.transport.credentials import read_secret
from inferd_daemon.config.settings import Settings, Token
from inferd_daemon.jobs.ledger import ANONYMOUS_OWNER

_TOKEN = re.compile(r"[!-~]{16,1024}")


class Principal(NamedTuple):
    name: str
    """The owner of the caller's jobs."""
    is_admin: bool
    is_balanced: bool = False
    """Whether the call came through a load balancer."""

    @property
    def is_anonymous(self) -> bool:
        return self.name == ANONYMOUS.name


TRUSTED = Principal("", True)
"""Whoever can open the Unix socket."""
ANONYMOUS = Principal(ANONYMOUS_OWNER, False)
"""Whoever reaches a port that asks for no credentials. Such callers cannot be told apart."""


class Access:
    """The rules for callers over TCP."""

    def __init__(self, settings: Settings) -> None:
        named = dict(settings.tokens)
        if settings.token_file:
            named[""] = Token(settings.token_file, "admin")
        self._tokens: dict[bytes, Principal] = {}
        for name, token in named.items():
            if (digest := _digest(_read_token(token.file))) in self._tokens:
                raise InvalidArgument(f"{token.file} repeats another token; each needs its own")
            self._tokens[digest] = Principal(f"token:{name}", token.role == "admin")
        self._settings = settings
        if bool(settings.tls_cert) != bool(settings.tls_key):
            raise InvalidArgument("TLS needs both tls_cert and tls_key")
        if settings.tls_client_ca and not settings.tls_cert:
            raise InvalidArgument("client certificates need TLS; give tls_cert and tls_key too")

    def check_addresses(self, addresses: Sequence[Address]) -> None:
        settings = self._settings
        if settings.insecure or settings.tls_client_ca or (settings.tls_cert and self._tokens):
            return
        for each in addresses:
            if isinstance(each, TcpAddress) and not each.is_loopback:
                raise InvalidArgument(
                    f"cannot listen on {each}: beyond loopback the daemon needs TLS (--tls-cert "
                    "and --tls-key) with --token-file or --tls-client-ca; on a network that you "
                    "trust wholly, --insecure goes without"
                )

    def identify(self, token: str | None, common_name: str | None) -> Principal:
        """Identify a caller by its token, or else by its certificate's verified name."""
        if token is not None and self._tokens:
            if found := self._tokens.get(_digest(token)):  # Timing shows nothing through a hash.
                return found
            raise Unauthenticated("the daemon does not know this token")
        if self._settings.tls_client_ca:
            if not common_name:
                raise Unauthenticated("the client's certificate needs a common name")
            return Principal(f"cert:{common_name}", common_name in self._settings.tls_admins)
        if self._tokens:
            raise Unauthenticated(
                "the daemon wants a token; give it in INFERD_TOKEN, or in a file that "
                "INFERD_TOKEN_FILE names. Other clients send `Authorization: Bearer TOKEN`"
            )
        return TRUSTED if self._settings.anonymous_admin else ANONYMOUS


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode(errors="replace")).digest()


def _read_token(path: Path) -> str:
    token = read_secret(path)
    if not _TOKEN.fullmatch(token):
        raise InvalidArgument(
            f"{path} must hold one token of at least 16 ASCII characters, with no spaces; "
            "`openssl rand -hex 32` makes one"
        )
    return token
