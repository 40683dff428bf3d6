"""Who may make which call. An HTTP path counts as the RPC that does the same.

An RPC that is not listed here is for administrators, with no balancer.
"""

import itertools
import math
import os
import time
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import NamedTuple
from urllib.parse import unquote

from inferd.errors import FailedPrecondition, PermissionDenied, Unavailable
from inferd.wire.frames import Request
from inferd_daemon import logs
from inferd_daemon.ipc.limits import MAX_ID
from inferd_daemon.models.catalog import Catalog
from inferd_daemon.serving.access import TRUSTED, Access, Principal


class Origin(NamedTuple):
    """What a front knows of a call before it reads the request."""

    connection: str
    """As gRPC writes it: `unix:`, or `ipv4:HOST:PORT`."""
    headers: Mapping[str, str]
    common_name: str = ""
    """That of the client's certificate."""
    has_deadline: bool = False

    @property
    def is_local(self) -> bool:
        """A balancer on the Unix socket speaks for callers that could not open it."""
        return self.connection.startswith("unix:") and BALANCER_HEADER not in self.headers


caller: ContextVar[Principal] = ContextVar("caller")
origin: ContextVar[Origin] = ContextVar("origin")
request_id = ContextVar("request_id", default="")

BALANCER_HEADER = "x-inferd-balancer"
KSERVE, TEXT = "/inference.GRPCInferenceService/", "/inferd.v1.TextService/"

_ID_PREFIX, _numbers = os.urandom(4).hex(), itertools.count(1)
_FOR_ANY_DAEMON = {
    "/grpc.health.v1.Health/",
    "/grpc.reflection.v1alpha.ServerReflection/",
    "/inferd.v1.InferenceService/Infer",
    "/inferd.v1.InferenceService/StreamInfer",
    "/inferd.v1.ModelService/GetModel",
    "/inferd.v1.ModelService/ListModels",
    "/inferd.v1.SessionService/RunSession",
    "/inferd.v1.StatusService/GetStatus",
    *(TEXT + name for name in ("Embed", "Rerank")),
    *(KSERVE + name for name in ("ServerLive", "ServerReady", "ServerMetadata", "RepositoryIndex")),
    *(KSERVE + name for name in ("ModelReady", "ModelMetadata", "ModelConfig")),
    *(KSERVE + name for name in ("ModelInfer", "ModelStreamInfer")),
}
"""The methods and whole services that mean the same at each daemon of a fleet."""
_FOR_INFERENCE = {*_FOR_ANY_DAEMON, "/inferd.v1.JobService/", KSERVE + "ModelStatistics"}


class Guard:
    def __init__(self, access: Access, why_unfit: Callable[[], str]) -> None:
        self.access, self._why_unfit = access, why_unfit
        self.last_balanced = -math.inf
        """When a load balancer last called, on the monotonic clock."""

    def admit(self, method: str) -> None:
        """Find out who the caller is, and refuse it unless it may call the method."""
        known = origin.get()
        who = TRUSTED if known.is_local else self._identify(known)
        if balanced := BALANCER_HEADER in known.headers:
            who, self.last_balanced = who._replace(is_balanced=True), time.monotonic()
        caller.set(who)
        service, _, name = method.rpartition("/")
        if method not in _FOR_ANY_DAEMON and f"{service}/" not in _FOR_ANY_DAEMON:
            require_one_daemon(name)
        if method not in _FOR_INFERENCE and f"{service}/" not in _FOR_INFERENCE:
            require_admin(f"call {name}")
        if balanced and (reason := self._why_unfit()):
            raise Unavailable(f"this daemon takes no calls from a balancer, since {reason}")

    def _identify(self, known: Origin) -> Principal:
        scheme, _, token = ((header := known.headers.get("authorization")) or "").partition(" ")
        shown = token.strip() if scheme.lower() == "bearer" else header
        return self.access.identify(shown, known.common_name)


def begin(known: Origin) -> str:
    """Note where this task's call comes from, and give it an id."""
    id = known.headers.get("x-request-id", "")[:MAX_ID] or f"{_ID_PREFIX}-{next(_numbers)}"
    origin.set(known)
    request_id.set(id)
    logs.rpc_id.set(id)
    return id


def sign(request: Request) -> None:
    """Put in a request what is known of its caller, for the scheduler, the history and traces."""
    who, known = caller.get(), origin.get()
    if who.name and not who.is_anonymous:
        request.peer, request.caller = who.name, who.name.removesuffix(":")
    else:
        host = unquote(known.connection.partition(":")[2].rpartition(":")[0])
        is_unix = known.connection.startswith("unix:")
        request.peer, request.caller = known.connection, "gRPC on the socket" if is_unix else host
    request.request_id = request.request_id or request_id.get()
    request.has_deadline |= known.has_deadline
    request.traceparent = (request.traceparent or known.headers.get("traceparent", ""))[:MAX_ID]


def require_admin(action: str) -> None:
    if (who := caller.get()).is_admin:
        return
    if who.is_anonymous:
        raise PermissionDenied(
            f"a caller with no credentials may only run models; to {action} takes an "
            "administrator. Use the daemon's Unix socket; or start the daemon with --token-file, "
            "and give that token in INFERD_TOKEN; or, to trust all who reach its port, start it "
            "with --anonymous-admin"
        )
    raise PermissionDenied(
        f"{who.name} may only run models; to {action} takes an administrator. Use the daemon's "
        'Unix socket, a token whose role is "admin", or a certificate that tls_admins lists'
    )


def is_offered(catalog: Catalog, name: str) -> bool:
    """A model that programs share is theirs, so only an administrator can tell that it is there."""
    return caller.get().is_admin or not catalog.is_shared(name)


def check_offered(catalog: Catalog, name: str) -> None:
    if not is_offered(catalog, name):
        raise catalog.not_found(name)


def require_one_daemon(what: str) -> None:
    if caller.get().is_balanced:
        raise FailedPrecondition(
            f"{what} belongs to one daemon, as do all jobs, traces, loads and version numbers, but "
            "this address is a load balancer's; connect to a daemon's own address"
        )


def check_version(version: int) -> None:
    if version:
        require_one_daemon(f"version {version}")
