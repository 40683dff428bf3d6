"""A model on its way to a cluster's machines.

Its files wait in the scheduler, which outlives every worker, and each machine fetches those that
its daemon lacks. Tasks carry only their description.
"""

import io
import secrets
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, BinaryIO, NamedTuple, Self

import distributed

from inferd.errors import FailedPrecondition
from inferd.sources import LocalFile, Source
from inferd.types import File, ModelOptions

_CHUNK_SIZE = 32 << 20
_TIMEOUT_SECONDS = 5
_CLOSED = "the model has been closed; compute its results inside its `with` block"


class ModelPayload(NamedTuple):
    name: str
    """A unique name, so that it disturbs no model that a daemon serves."""
    description: str
    files: tuple[File, ...]
    options: ModelOptions
    settings: dict[str, object]
    """For a private daemon."""

    @classmethod
    def of(cls, source: Source, options: ModelOptions, settings: Mapping[str, object]) -> Self:
        name = f"dask-{secrets.token_hex(4)}-{source.default_name}"[:128]
        files = tuple(local.file for local in source.files)
        return cls(name, source.description, files, options, dict(settings))

    def post(self, cluster: distributed.Client, source: Source) -> None:
        for local in source.files:
            with local.open() as file:
                for chunk in self._chunks(cluster, local.file):
                    chunk.set(file.read(_CHUNK_SIZE))
        cluster.set_metadata(["inferd", self.name], True)

    def check_open(self) -> None:
        """Raise, on a worker, if the model has been closed."""
        if not distributed.get_client().get_metadata(["inferd", self.name], False):
            raise FailedPrecondition(_CLOSED)

    def source(self) -> Source:
        """The model's files, for a worker. Nothing is fetched until one is opened."""
        cluster = distributed.get_client()
        files = [LocalFile(file, partial(self._open, cluster, file)) for file in self.files]
        return Source(self.description, self.name, files)

    async def withdraw(self, scheduler: distributed.Scheduler) -> None:
        """Delete the files and the mark that the model is open. This runs in the scheduler."""
        scheduler.get_metadata(["inferd"], {}).pop(self.name, None)
        for file in self.files:
            for name in self._chunk_names(file):
                await scheduler.extensions["variables"].delete(name)

    def _open(self, cluster: distributed.Client, file: File) -> BinaryIO:
        event = {"model": self.name, "file": file.name, "size": file.size}
        cluster.log_event("inferd", event)
        return io.BufferedReader(_Download(self._chunks(cluster, file)))

    def _chunks(self, cluster: distributed.Client, file: File) -> Iterator[distributed.Variable]:
        return (distributed.Variable(name, cluster) for name in self._chunk_names(file))

    def _chunk_names(self, file: File) -> list[str]:
        return [f"{self.name}/{file.name}/{start}" for start in range(0, file.size, _CHUNK_SIZE)]


class _Download(io.RawIOBase):
    def __init__(self, chunks: Iterator[distributed.Variable]) -> None:
        self._chunks, self._current = chunks, io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not (size := self._current.readinto(buffer)) and (chunk := next(self._chunks, None)):
            try:
                self._current = io.BytesIO(chunk.get(timeout=_TIMEOUT_SECONDS))
            except TimeoutError:
                raise FailedPrecondition(_CLOSED) from None
        return size
