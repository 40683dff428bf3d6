"""What a worker does: find its machine's daemon or start one, and see that it has the model.

The workers of a machine share one private daemon, which lives as long as the worker that started
it. They agree through a lock file, which holds its address.

A model on its way to a cluster's machines.

Its files wait in the scheduler, which outlives every worker, and each machine fetches those that
its daemon lacks. Tasks carry only this description.
"""

import asyncio
import fcntl
import hashlib
import io
import os
import secrets
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, BinaryIO, NamedTuple, Self, TextIO, TypeVar

import distributed

from inferd.client.blocking import Client, connect
from inferd.client.embedding import embedded
from inferd.errors import Error, FailedPrecondition, NotFound, Unavailable
from inferd.sources import LocalFile, Source
from inferd.transport import addresses
from inferd.types import File, Model, ModelOptions

_PART_SIZE = 32 << 20
_PATIENCE_SECONDS = 5
_CLOSED = "the model has been closed; compute its results inside its `with` block"


class ModelPayload(NamedTuple):
    name: str
    """Its own, so that it disturbs no model that a daemon serves."""
    description: str
    files: tuple[File, ...]
    options: ModelOptions
    settings: dict[str, object]
    """For a private daemon."""

    @classmethod
    def post(
        cls,
        cluster: distributed.Client,
        source: Source,
        options: ModelOptions,
        settings: Mapping[str, object],
    ) -> Self:
        name = f"dask-{secrets.token_hex(4)}-{source.default_name}"[:128]
        files = tuple(local.file for local in source.files)
        payload = cls(name, source.description, files, options, dict(settings))
        for local in source.files:
            with local.open() as file:
                for part in payload._parts(cluster, local.file):
                    part.set(file.read(_PART_SIZE))
        cluster.set_metadata(["inferd", name], True)
        return payload

    def check_open(self) -> None:
        """On a worker."""
        if not distributed.get_client().get_metadata(["inferd", self.name], False):
            raise FailedPrecondition(_CLOSED)

    def source(self) -> Source:
        """On a worker. Nothing is fetched until a file is opened."""
        cluster = distributed.get_client()
        files = [LocalFile(file, partial(self._open, cluster, file)) for file in self.files]
        return Source(self.description, self.name, files)

    def withdraw(self, cluster: distributed.Client) -> None:
        cluster.set_metadata(["inferd", self.name], False)
        for file in self.files:
            for part in self._parts(cluster, file):
                part.delete()

    def _open(self, cluster: distributed.Client, file: File) -> BinaryIO:
        event = {"model": self.name, "file": file.name, "size": file.size}
        cluster.log_event("inferd", event)
        return io.BufferedReader(_Download(self._parts(cluster, file)))

    def _parts(self, cluster: distributed.Client, file: File) -> Iterator[distributed.Variable]:
        for start in range(0, file.size, _PART_SIZE):
            yield distributed.Variable(f"{self.name}/{file.name}/{start}", cluster)


class _Download(io.RawIOBase):
    def __init__(self, parts: Iterator[distributed.Variable]) -> None:
        self._parts, self._current = parts, io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not (size := self._current.readinto(buffer)) and (part := next(self._parts, None)):
            try:
                self._current = io.BytesIO(part.get(timeout=_PATIENCE_SECONDS))
            except TimeoutError:
                raise FailedPrecondition(_CLOSED) from None
        return size


T = TypeVar("T")

_ATTEMPTS = 4

_lock = threading.Lock()
_attached: dict[str, tuple[Client, Model]] = {}
_started: list[tuple[Client, ExitStack]] = []


def using(payload: ModelPayload, work: Callable[[Client, Model], T]) -> T:
    """The work is repeated if the daemon goes, as a private one does with its worker."""
    for _ in range(_ATTEMPTS - 1):
        attachment = None
        try:
            return work(*(attachment := _attach(payload)))
        except (Unavailable, NotFound) as error:
            if isinstance(error, NotFound) and not (attachment and _lacks(*attachment)):
                raise
            with _lock:
                if _attached.get(payload.name) is attachment:
                    _attached.pop(payload.name, None)
    return work(*_attach(payload))


def describe(payload: ModelPayload) -> Model:
    return using(payload, lambda _, model: model)


def forget(payload: ModelPayload) -> None:
    """Take the model off this machine's daemon, whichever worker put it there."""
    with _lock, _turn(payload) as note, suppress(Error):
        attachment = _attached.pop(payload.name, None)
        if client := attachment[0] if attachment else _find(note):
            with client:
                client.remove(payload.name)


def stop_unused() -> None:
    """Stop the private daemons of this worker that have no model left."""
    with _lock:
        for client, stack in list(_started):
            with suppress(Unavailable):
                if client.models(timeout=5):
                    continue
            _started.remove((client, stack))
            stack.close()


async def off_the_loop(work: Callable[..., None], *arguments: object) -> None:
    """`Client.run` would call it on the worker's event loop, which must go on beating."""
    await asyncio.to_thread(work, *arguments)


def _attach(payload: ModelPayload) -> tuple[Client, Model]:
    if attachment := _attached.get(payload.name):
        return attachment
    payload.check_open()
    with _lock:
        if payload.name not in _attached:
            with _turn(payload) as note:
                client = _find(note) or _start(payload, note)
                try:
                    model = client.load(
                        payload.source(), payload.name, options=payload.options, if_absent=True
                    )
                except BaseException:
                    client.close()
                    raise
            _attached[payload.name] = client, model
        return _attached[payload.name]


def _find(note: TextIO) -> Client | None:
    """The machine's daemon, or else the private one that the note names."""
    try:
        return connect()
    except Unavailable:
        if os.environ.get("INFERD_ADDRESS"):
            raise
    with suppress(Unavailable):
        return connect(shared, reconnect_timeout=0) if (shared := note.read()) else None
    return None


def _start(payload: ModelPayload, note: TextIO) -> Client:
    stack = ExitStack()
    _started.append((private := stack.enter_context(embedded(**payload.settings)), stack))
    note.truncate(0)
    note.write(private.address)
    return connect(private.address, reconnect_timeout=0)


def _lacks(client: Client, model: Model) -> bool:
    """Otherwise it is a file of the caller's that was not found."""
    with suppress(Unavailable):
        return all(each.name != model.name for each in client.models())
    return True


@contextmanager
def _turn(payload: ModelPayload) -> Iterator[TextIO]:
    """One worker of a machine at a time, so that the others find the model there."""
    (folder := addresses.user_socket().parent).mkdir(0o750, parents=True, exist_ok=True)
    if not addresses.is_own(folder):
        raise FailedPrecondition(f"{folder} belongs to another user; set XDG_RUNTIME_DIR")
    settings = hashlib.sha256(repr(sorted(payload.settings.items())).encode()).hexdigest()[:12]
    with (folder / f"dask-{settings}.lock").open("a+") as note:
        fcntl.flock(note, fcntl.LOCK_EX)
        note.seek(0)
        yield note
