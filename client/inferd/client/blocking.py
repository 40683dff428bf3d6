"""The blocking client."""

import functools
from collections.abc import AsyncGenerator, Callable, Generator, Iterator, Mapping
from contextlib import contextmanager
from typing import Concatenate, ParamSpec, Self, TypeVar

from inferd.client.calls import Calls
from inferd.client.job import Job
from inferd.client.session import Session
from inferd.transport import addresses, credentials
from inferd.transport.channel import Channel
from inferd.transport.credentials import Tls
from inferd.transport.waiting import BlockingWaiter, blocking, finish, iterate
from inferd.types import Capture

P = ParamSpec("P")
T = TypeVar("T")
U = TypeVar("U")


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
        kwargs.setdefault("temporary", True)
        capture = start(self, *args, **kwargs)
        try:
            yield capture
        finally:
            self.stop_trace(capture.id)

    return trace


class Client:
    """A connection to a daemon, made by `connect`. Safe to share between threads."""

    def __init__(self, channel: Channel) -> None:
        self._calls = Calls(channel)
        self.address = str(channel.address)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def session(self, carry: Mapping[str, str] | None = None) -> Session:
        return Session(self._calls.session(carry))

    session.__doc__ = Calls.session.__doc__

    close = blocking(Calls.close)
    status = blocking(Calls.status)
    devices = blocking(Calls.devices)
    usage = blocking(Calls.usage)
    infer = blocking(Calls.infer)
    infer_many = _iterating(Calls.infer_many)
    embed = blocking(Calls.embed)
    rerank = blocking(Calls.rerank)
    profile = blocking(Calls.profile)
    sessions = blocking(Calls.sessions)

    submit = _then(blocking(Calls.submit), Job.of)
    job = _then(blocking(Calls.job), Job.of)
    jobs = _then(blocking(Calls.jobs), lambda found: list(map(Job.of, found)))
    remove_jobs = blocking(Calls.remove_jobs)

    load = blocking(Calls.load)
    model = blocking(Calls.model)
    models = blocking(Calls.models)
    update = blocking(Calls.update)
    rollback = blocking(Calls.rollback)
    unload = blocking(Calls.unload)
    remove = blocking(Calls.remove)
    tune = blocking(Calls.tune)
    reset_tuning = blocking(Calls.reset_tuning)

    intermediates = blocking(Calls.intermediates)
    compare = blocking(Calls.compare)

    compile = blocking(Calls.compile)
    compile_to_bytes = blocking(Calls.compile_to_bytes)
    cache_entries = blocking(Calls.cache_entries)
    verify_cache = blocking(Calls.verify_cache)
    prune_cache = blocking(Calls.prune_cache)

    start_trace = blocking(Calls.start_trace)
    stop_trace = blocking(Calls.stop_trace)
    trace = contextmanager(_tracing(start_trace))
    traces = blocking(Calls.traces)
    pull_trace = blocking(Calls.pull_trace)
    remove_trace = blocking(Calls.remove_trace)

    history = blocking(Calls.history)
    explain = blocking(Calls.explain)
    pull_history = blocking(Calls.pull_history)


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
    shown = credentials.find(found, token, tls)
    channel = Channel(found, shown, BlockingWaiter(), reconnect_timeout)
    finish(channel.open())
    return Client(channel)
