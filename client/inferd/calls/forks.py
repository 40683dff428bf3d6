"""What a fork does to the clients in a process.

gRPC can start afresh in a child only if no thread was inside it at the fork. Otherwise the child
may hang on a lock, or read what was meant for its parent, so there it must not connect at all.
"""

import os
import threading
import time
import weakref
from typing import Protocol

from inferd.errors import FailedPrecondition

_SETTLE_SECONDS = 0.1
_SPAWN = "start children with multiprocessing's 'spawn' or 'forkserver' method"


class Forkable(Protocol):
    def rest(self) -> None:
        """Close the idle streams, each of which has threads in gRPC."""

    def is_in_grpc(self) -> bool: ...

    def disown(self, reason: str) -> None:
        """In the child, which would otherwise read answers meant for the parent."""


clients: "weakref.WeakSet[Forkable]" = weakref.WeakSet()
_had_threads = _is_spoiled = False


def check_grpc_is_usable() -> None:
    if _is_spoiled:
        raise FailedPrecondition(
            "gRPC cannot be used in this process: it was forked while its parent had a call under "
            f"way or an asyncio client open; fork earlier, or {_SPAWN}"
        )


def _grpc_threads() -> list[threading.Thread]:
    targets = ((thread, getattr(thread, "_target", None)) for thread in threading.enumerate())
    return [t for t, run in targets if str(getattr(run, "__module__", "")).startswith("grpc.")]


def _before() -> None:
    global _had_threads
    for client in list(clients):
        client.rest()
    give_up = time.monotonic() + _SETTLE_SECONDS
    for thread in _grpc_threads():
        thread.join(max(give_up - time.monotonic(), 0))
    _had_threads = bool(_grpc_threads())


def _in_child() -> None:
    global _is_spoiled
    _is_spoiled |= _had_threads or any(client.is_in_grpc() for client in clients)
    for client in clients:
        client.disown(
            f"this client was opened before a fork; connect again in the child, or {_SPAWN}"
        )
    clients.clear()


os.register_at_fork(before=_before, after_in_child=_in_child)
