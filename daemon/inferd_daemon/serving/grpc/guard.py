"""Who may make which RPC. One that is not listed here is for administrators, with no balancer."""

import math
import time
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any

from inferd.errors import FailedPrecondition, PermissionDenied, Unavailable
from inferd.wire.frames import Request
from inferd_daemon.models.catalog import Catalog
from inferd_daemon.serving.access import TRUSTED, Access, Principal

caller: ContextVar[Principal] = ContextVar("caller")

BALANCER_HEADER = "x-inferd-balancer"

_KSERVE = "/inference.GRPCInferenceService/"
_FOR_ANY_DAEMON = {
    "/grpc.health.v1.Health/",
    "/grpc.reflection.v1alpha.ServerReflection/",
    "/inferd.v1.InferenceService/Infer",
    "/inferd.v1.InferenceService/StreamInfer",
    "/inferd.v1.ModelService/GetModel",
    "/inferd.v1.ModelService/ListModels",
    "/inferd.v1.SessionService/RunSession",
    "/inferd.v1.StatusService/GetStatus",
    *(
        _KSERVE + name
        for name in ("ServerLive", "ServerReady", "ServerMetadata", "RepositoryIndex")
    ),
    *(_KSERVE + name for name in ("ModelReady", "ModelMetadata", "ModelConfig")),
    *(_KSERVE + name for name in ("ModelInfer", "ModelStreamInfer")),
}
"""The methods and whole services that mean the same at each daemon of a fleet."""
_FOR_INFERENCE = {*_FOR_ANY_DAEMON, "/inferd.v1.JobService/", _KSERVE + "ModelStatistics"}


class Guard:
    def __init__(self, access: Access, why_unfit: Callable[[], str]) -> None:
        self.access, self._why_unfit = access, why_unfit
        self.last_balanced = -math.inf
        """When a load balancer last called, on the monotonic clock."""

    def admit(self, method: str, metadata: Mapping[str, Any], context: Any) -> None:
        """Find out who the caller is, and refuse it unless it may call the method."""
        balanced = BALANCER_HEADER in metadata
        # A balancer on the Unix socket speaks for callers that could not open it.
        trusted = context.peer().startswith("unix:") and not balanced
        who = TRUSTED if trusted else self._identify(metadata.get("authorization"), context)
        if balanced:
            who, self.last_balanced = who._replace(is_balanced=True), time.monotonic()
        caller.set(who)
        service, _, name = method.rpartition("/")
        if method not in _FOR_ANY_DAEMON and f"{service}/" not in _FOR_ANY_DAEMON:
            require_one_daemon(name)
        if method not in _FOR_INFERENCE and f"{service}/" not in _FOR_INFERENCE:
            require_admin(f"call {name}")
        if balanced and (reason := self._why_unfit()):
            raise Unavailable(f"this daemon takes no calls from a balancer, since {reason}")

    def _identify(self, header: str | None, context: Any) -> Principal:
        scheme, _, token = (header or "").partition(" ")
        names = context.auth_context().get("x509_common_name") or [b""]
        return self.access.identify(
            token.strip() if scheme.lower() == "bearer" else header,
            names[0].decode(errors="backslashreplace"),
        )


def stamp(request: Request, context: Any) -> None:
    """Say in a request who makes it, and whether the RPC has a deadline."""
    caller.get().sign(request, context.peer())
    request.has_deadline |= context.time_remaining() is not None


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
