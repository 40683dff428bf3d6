"""What a worker does: find its machine's daemon or start one, and see that it has the model.

The workers of a machine share one private daemon, which lives as long as the worker that started
it. They agree through a lock file, which holds its address, and exists only while that
daemon runs or the lock is held. Each worker holds a lease on the models that it has used.
"""

import asyncio
import fcntl
import hashlib
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TextIO, TypeVar

from inferd.client.blocking import Client, connect
from inferd.client.embedding import embedded
from inferd.dask.payload import ModelPayload
from inferd.errors import Error, NotFound, Unavailable
from inferd.transport import addresses, on_demand
from inferd.types import Model

T = TypeVar("T")

_ATTEMPTS = 4

_lock = threading.Lock()
_attached: dict[str, tuple[Client, Model]] = {}
_started: list[tuple[Client, ExitStack, Path]] = []
"""The private daemons that this worker started, each with what stops it and its lock file."""


def using(payload: ModelPayload, work: Callable[[Client, Model], T]) -> T:
    """Run `work` on the daemon, and again if that goes, as a private one does with its worker."""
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
    with _lock, _machine_lock(_lock_path(payload)) as lock_file, suppress(Error):
        attachment = _attached.pop(payload.name, None)
        if client := attachment[0] if attachment else _find(lock_file):
            with client:
                client.remove(payload.name)


def stop_unused() -> None:
    """Stop the private daemons of this worker that have no model left."""
    with _lock:
        for client, stack, path in list(_started):
            with _machine_lock(path) as lock_file:
                with suppress(Unavailable):
                    if client.models(timeout=5):
                        continue
                _started.remove((client, stack, path))
                stack.close()
                if lock_file.read() == client.address:
                    lock_file.truncate(0)


async def off_the_loop(work: Callable[..., None], *arguments: object) -> None:
    """Run `work` on a thread: `Client.run` would block the worker's event loop and heartbeat."""
    await asyncio.to_thread(work, *arguments)


def _attach(payload: ModelPayload) -> tuple[Client, Model]:
    if attachment := _attached.get(payload.name):
        return attachment
    with _lock:
        if payload.name not in _attached:
            payload.check_open()  # Under the lock, so that `forget` cannot come before the load.
            with _machine_lock(_lock_path(payload)) as lock_file:
                client = _find(lock_file) or _start(payload, lock_file)
                try:
                    model = client.load(
                        payload.source(),
                        payload.name,
                        options=payload.options,
                        if_absent=True,
                        temporary=True,
                    )
                except BaseException:
                    client.close()
                    raise
            _attached[payload.name] = client, model
        return _attached[payload.name]


def _find(lock_file: TextIO) -> Client | None:
    """Connect to the machine's daemon, or else to the private one that the lock file names."""
    try:
        return connect()
    except Unavailable:
        if addresses.named():
            raise
    with suppress(Unavailable):
        return connect(shared, reconnect_timeout=0) if (shared := lock_file.read()) else None
    lock_file.truncate(0)  # Its daemon has gone.
    return None


def _start(payload: ModelPayload, lock_file: TextIO) -> Client:
    stack = ExitStack()
    private = stack.enter_context(embedded(**payload.settings))
    _started.append((private, stack, _lock_path(payload)))
    lock_file.write(private.address)
    return connect(private.address, reconnect_timeout=0)


def _lacks(client: Client, model: Model) -> bool:
    """Whether the daemon lost the model. If not, a `NotFound` was about the caller's file."""
    with suppress(Unavailable):
        return all(each.name != model.name for each in client.models())
    return True


def _lock_path(payload: ModelPayload) -> Path:
    settings = hashlib.sha256(repr(sorted(payload.settings.items())).encode()).hexdigest()[:12]
    return on_demand.folder() / f"dask-{settings}.lock"


@contextmanager
def _machine_lock(path: Path) -> Iterator[TextIO]:
    """Admit one worker of a machine at a time, so that only the first loads the model."""
    while True:
        with path.open("a+") as lock_file:
            fcntl.flock(lock_file, fcntl.LOCK_EX)
            if not os.fstat(lock_file.fileno()).st_nlink:  # The last holder deleted it.
                continue
            lock_file.seek(0)
            try:
                yield lock_file
            finally:
                if not lock_file.seek(0, os.SEEK_END):
                    path.unlink(missing_ok=True)
            return
