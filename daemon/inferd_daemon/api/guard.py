"""Who may make which RPC. One that is not listed here is for administrators."""

from contextvars import ContextVar
from typing import Any

from inferd.errors import PermissionDenied
from inferd_daemon.access import TRUSTED, Access, Principal

caller: ContextVar[Principal] = ContextVar("caller")

_FOR_INFERENCE = (
    "/grpc.health.v1.Health/",
    "/grpc.reflection.v1alpha.ServerReflection/",
    "/inferd.v1.InferenceService/Infer",
    "/inferd.v1.InferenceService/StreamInfer",
    "/inferd.v1.JobService/",
    "/inferd.v1.ModelService/GetModel",
    "/inferd.v1.ModelService/ListModels",
    "/inferd.v1.SessionService/RunSession",
    "/inferd.v1.StatusService/GetStatus",
    *(
        f"/inference.GRPCInferenceService/{method}"
        for method in (
            *("ServerLive", "ServerReady", "ServerMetadata", "RepositoryIndex"),
            *("ModelReady", "ModelMetadata", "ModelConfig", "ModelStatistics"),
            *("ModelInfer", "ModelStreamInfer"),
        )
    ),
)
"""Methods, and whole services."""


class Guard:
    def __init__(self, access: Access) -> None:
        self.access = access

    def admit(self, method: str, context: Any) -> None:
        """Find out who the caller is, and refuse it unless it may call the method."""
        trusted = self.access.is_open or context.peer().startswith("unix:")
        caller.set(TRUSTED if trusted else self._identify(context))
        service, _, name = method.rpartition("/")
        if method not in _FOR_INFERENCE and f"{service}/" not in _FOR_INFERENCE:
            require_admin(f"call {name}")

    def _identify(self, context: Any) -> Principal:
        header = dict(context.invocation_metadata() or ()).get("authorization")
        scheme, _, token = (header or "").partition(" ")
        names = context.auth_context().get("x509_common_name") or [b""]
        return self.access.identify(
            token.strip() if scheme.lower() == "bearer" else header,
            names[0].decode(errors="backslashreplace"),
        )


def require_admin(action: str) -> None:
    if not (who := caller.get()).is_admin:
        raise PermissionDenied(
            f"{who.name} may only run models; to {action} takes an administrator"
        )
