"""A model on its way to a cluster's machines.

Its files wait in the scheduler, which outlives every worker, and each machine fetches those that
its daemon lacks. Tasks carry only this description.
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

_PART_SIZE = 32 << 20
_PATIENCE_SECONDS = 5
_CLOSED = "the model has been closed; compute its results inside its `with` block"


class Parcel(NamedTuple):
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
        parcel = cls(name, source.description, files, options, dict(settings))
        for local in source.files:
            with local.open() as file:
                for part in parcel._parts(cluster, local.file):
                    part.set(file.read(_PART_SIZE))
        cluster.set_metadata(["inferd", name], True)
        return parcel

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
