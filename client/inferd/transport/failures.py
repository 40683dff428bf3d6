"""From a failure of gRPC to the error that says what to do about it."""

import re
from typing import Any

import grpc

from inferd import errors
from inferd.transport.addresses import SYSTEM_SOCKET, Address, TcpAddress, UnixAddress, user_socket
from inferd.transport.credentials import Credentials

_NOT_CONNECTED = "failed to connect"
_DETAILS = "grpc-status-details-bin"
_CUT_OFF = tuple(grpc.StatusCode[n] for n in ("UNAVAILABLE", "CANCELLED", "INTERNAL", "UNKNOWN"))
"""The last two are how a proxy's reset of a stream shows, and its end with no status."""
_BY_CODE: dict[str, type[errors.Error]] = {
    kind.code: kind for kind in errors.Error.__subclasses__() if kind.__module__ == errors.__name__
}


def was_cut_off(failure: Any) -> bool:
    """Whether the way to the daemon broke. An error that the daemon itself gave has details."""
    if not (isinstance(failure, grpc.RpcError) and failure.code() in _CUT_OFF):
        return False
    trailers: Any = failure.trailing_metadata() or ()
    return all(key != _DETAILS for key, _ in trailers)


def may_pass(failure: Any, error: errors.Error) -> bool:
    """Whether something was there, and another call might reach a daemon behind it."""
    away = isinstance(error, errors.Unavailable | errors.Cancelled)
    return away and _NOT_CONNECTED not in (failure.details() or "").lower()


def translate(failure: Any, address: Address, credentials: Credentials) -> errors.Error:
    from google.rpc import error_details_pb2, status_pb2

    for key, value in failure.trailing_metadata() or ():
        if key == _DETAILS:
            status, info = status_pb2.Status.FromString(value), error_details_pb2.ErrorInfo()
            if any(detail.Unpack(info) for detail in status.details):
                return errors.from_reason(info.reason, status.message)
    if was_cut_off(failure) and failure.code() != grpc.StatusCode.CANCELLED:
        return _unreachable(address, credentials, failure.details() or "")
    if failure.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
        return errors.timed_out()
    if failure.code() == grpc.StatusCode.UNIMPLEMENTED:
        return errors.FailedPrecondition(
            f"the server at {address} lacks this call; if it is an older inferd, upgrade it"
        )
    return _BY_CODE.get(failure.code().name, errors.Error)(failure.details())


def _unreachable(address: Address, credentials: Credentials, details: str) -> errors.Unavailable:
    if status := re.search(r"status: (50\d)", details):
        return errors.Unavailable(f"the proxy at {address} reaches no daemon (HTTP {status[1]})")
    if not isinstance(address, UnixAddress):
        return errors.Unavailable(_diagnose(address, credentials, details))
    problem = address.probe()
    if problem is None:
        return errors.Unavailable(f"the daemon at {address.path} does not answer")
    if isinstance(problem, PermissionError):
        return errors.Unavailable(
            f"no permission to open {address.path}; only its owner and its group may"
        )
    usual = address.path in (SYSTEM_SOCKET, user_socket())
    how = "`inferd`" if usual else f"`inferd --listen {address}`"
    if address.path == SYSTEM_SOCKET:
        how = f"`systemctl start inferd` or {how}"
    return errors.Unavailable(f"no daemon at {address.path}; start one with {how}")


def _diagnose(address: TcpAddress, credentials: Credentials, details: str) -> str:
    """gRPC tells one failure to connect from another only in its text."""
    cause = details.rpartition("last error: ")[2]
    if re.search("RST_STREAM|ping timeout|keepalive", cause, re.I):
        return f"the call to {address} was cut off: {cause}"
    if not re.search(
        "handshake|Socket closed|reset by peer|Broken pipe|verif|TLS|SSL", cause, re.I
    ):
        return f"no daemon answers at {address}; start one with `inferd --listen {address}`"
    if not credentials.tls:
        return f"{address} hung up; if the daemon there uses TLS, set INFERD_CA or INFERD_TLS=1"
    if re.search("verif|WRONG_VERSION", cause, re.I):
        return f"cannot agree on TLS with {address}: {cause}"
    return (
        f"{address} hung up; the daemon there may use no TLS, or want a client certificate "
        "(INFERD_CLIENT_CERT and INFERD_CLIENT_KEY) from its own authority"
    )
