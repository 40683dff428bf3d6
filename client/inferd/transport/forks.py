"""What a fork does to the clients in a process.

gRPC has threads of its own, and a child inherits the locks that they held. A new channel there
works most times and otherwise hangs for ever, so the child is not allowed to try.
"""

import functools
import os
import weakref
from typing import NamedTuple, Protocol

import grpc

from inferd.errors import FailedPrecondition

_REFUSAL = (
    "this process was forked after its parent had connected, which gRPC does not survive; connect "
    "only after the fork, or start children with multiprocessing's 'spawn' or 'forkserver' method"
)


class Forkable(Protocol):
    def _rest(self) -> None:
        """End the idle streams. With GRPC_ENABLE_FORK_SUPPORT=1, a child would wait for them."""

    def _disown(self, reason: str) -> None:
        """In the child, which would otherwise read answers meant for the parent."""


class _Use(NamedTuple):
    pid: int
    channel: grpc.Channel


clients: "weakref.WeakSet[Forkable]" = weakref.WeakSet()


def claim_grpc() -> None:
    if _first_use().pid != os.getpid():
        raise FailedPrecondition(_REFUSAL)


@functools.cache
def _first_use() -> _Use:
    # gRPC shuts down in the background when its last channel goes, and a fork at that moment
    # leaves even the parent unable to open another. This one is never used, and never goes.
    return _Use(os.getpid(), grpc.insecure_channel("unix:/dev/null"))


def _before() -> None:
    for client in list(clients):
        client._rest()


def _in_child() -> None:
    for client in clients:
        client._disown(_REFUSAL)


os.register_at_fork(before=_before, after_in_child=_in_child)
