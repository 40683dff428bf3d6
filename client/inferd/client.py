"""The blocking client."""

import functools
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator, Iterator
from contextlib import contextmanager
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from inferd import address as addresses
from inferd import credentials
from inferd.blocking import finish, iterate
from inferd.calls.connection import Connection
from inferd.calls.core import Calls
from inferd.calls.transport import BlockingTransport
from inferd.credentials import Tls
from inferd.job import Job
from inferd.types import Capture

P = ParamSpec("P")
T = TypeVar("T")
U = TypeVar("U")


def _blocking(
    method: Callable[Concatenate[Calls, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate["Client", P], T]:
    @functools.wraps(method)
    def call(self: "Client", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return finish(method(self._calls, *args, **kwargs))

    return call


def _iterating(
    method: Callable[Concatenate[Calls, P], AsyncGenerator[T]],
) -> Callable[Concatenate["Client", P], Generator[T]]:
    @functools.wraps(method)
    def call(self: "Client", /, *args: P.args, **kwargs: P.kwargs) -> Generator[T]:
        return iterate(method(self._calls, *args, **kwargs))

    return call


def _then(call: Callable[P, T], convert: Callable[[T], U]) -> Callable[P, U]:
    return functools.wraps(call)(lambda *args, **kwargs: convert(call(*args, **kwargs)))


def _tracing(
    start: Callable[Concatenate["Client", P], Capture],
) -> Callable[Concatenate["Client", P], Iterator[Capture]]:
    def trace(self: "Client", /, *args: P.args, **kwargs: P.kwargs) -> Iterator[Capture]:
        """Trace for the length of a `with` block. Takes the arguments of `start_trace`."""
        capture = start(self, *args, **kwargs)
        try:
            yield capture
        finally:
            self.stop_trace(capture.id)

    return trace


class Client:
    """A connection to a daemon, made by `connect`. Safe to share between threads."""

    def __init__(self, connection: Connection) -> None:
        self._calls = Calls(connection)
        self.address = str(connection.address)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    close = _blocking(Calls.close)
    status = _blocking(Calls.status)
    devices = _blocking(Calls.devices)
    usage = _blocking(Calls.usage)
    infer = _blocking(Calls.infer)
    infer_many = _iterating(Calls.infer_many)
    profile = _blocking(Calls.profile)

    submit = _then(_blocking(Calls.submit), Job.of)
    job = _then(_blocking(Calls.job), Job.of)
    jobs = _then(_blocking(Calls.jobs), lambda found: list(map(Job.of, found)))
    remove_jobs = _blocking(Calls.remove_jobs)

    load = _blocking(Calls.load)
    model = _blocking(Calls.model)
    models = _blocking(Calls.models)
    update = _blocking(Calls.update)
    rollback = _blocking(Calls.rollback)
    unload = _blocking(Calls.unload)
    remove = _blocking(Calls.remove)
    tune = _blocking(Calls.tune)
    reset_tuning = _blocking(Calls.reset_tuning)

    intermediates = _blocking(Calls.intermediates)
    compare = _blocking(Calls.compare)

    compile = _blocking(Calls.compile)
    compile_to_bytes = _blocking(Calls.compile_to_bytes)
    cache_entries = _blocking(Calls.cache_entries)
    verify_cache = _blocking(Calls.verify_cache)
    prune_cache = _blocking(Calls.prune_cache)

    start_trace = _blocking(Calls.start_trace)
    stop_trace = _blocking(Calls.stop_trace)
    trace = contextmanager(_tracing(start_trace))
    traces = _blocking(Calls.traces)
    pull_trace = _blocking(Calls.pull_trace)
    remove_trace = _blocking(Calls.remove_trace)
    history = _blocking(Calls.history)


def connect(
    address: str | None = None,
    *,
    token: str | None = None,
    tls: Tls | bool | None = None,
    reconnect_timeout: float = 10.0,
) -> Client:
    """Connect to `unix:PATH` or `HOST:PORT`, or raise `Unavailable` if no daemon is there.

    The default is `INFERD_ADDRESS`, then the user's socket, then the system's. If the daemon goes
    away later, a call with no timeout of its own waits `reconnect_timeout` seconds for it.
    `token` and `tls` are for TCP, and by default come from the environment too.
    """
    found = addresses.find(address)
    transport = BlockingTransport(str(found), credentials.find(found, token, tls))
    connection = Connection(found, transport, reconnect_timeout)
    finish(connection.open())
    return Client(connection)
