"""Models' files, stored under their SHA-256."""

import asyncio
import hashlib
import os
import re
import shutil
import tempfile
import time
from bisect import bisect_left
from collections import Counter
from collections.abc import AsyncIterator, Iterable, Sequence, Set
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from inferd import names
from inferd.errors import FailedPrecondition, InvalidArgument, NotFound, ResourceExhausted
from inferd.types import File
from inferd.units import format_size
from inferd_daemon.ipc.artifacts import Stamp, stamp
from inferd_daemon.storage import disk
from inferd_daemon.storage.held import HeldPaths

_STAGED_MAIN = "@main.onnx"
_GRACE_SECONDS = 3600
"""How long an unused file is spared, since a load may be about to use it."""


def content_digest(files: Sequence[File]) -> str:
    """A model's identity. What its ONNX file is called does not matter."""
    if len(files) == 1:
        return files[0].digest
    listing = [files[0].digest, *sorted(f"{file.name}\0{file.digest}" for file in files[1:])]
    return hashlib.sha256("\n".join(listing).encode()).hexdigest()


def file_of(folder: Path, name: str) -> File:
    with (folder / name).open("rb") as file:
        return File(name, hashlib.file_digest(file, "sha256").hexdigest(), file.tell())


def check_files(files: Sequence[File]) -> None:
    if not files:
        raise InvalidArgument("a model needs at least its ONNX file")
    side = Counter(file.name for file in files[1:])
    ordered = sorted(side)
    for name, count in side.items():
        after = bisect_left(ordered, folder := f"{name}/")  # Its files would sort first from here.
        clashes = count > 1 or any(other.startswith(folder) for other in ordered[after : after + 1])
        if names.file_name(name) != name or name == _STAGED_MAIN or clashes:
            raise InvalidArgument(f"{name!r} cannot be the name of a model's file")


class Blobs:
    def __init__(self, folder: Path, scratch: Path, max_size: int, held: HeldPaths) -> None:
        self._held = held
        self._folder, self._scratch, self.max_size = folder, scratch, max_size
        self._staged = scratch / "sources"
        self._verified: dict[str, Stamp | None] = {}
        self._wanted: dict[str, float] = {}
        """When a client last asked about each digest."""
        folder.mkdir(exist_ok=True)
        held.add(folder)

    def path(self, digest: str) -> Path:
        if not re.fullmatch("[0-9a-f]{64}", digest):
            raise InvalidArgument(f"{digest!r:.80} is not a SHA-256 in lower-case hexadecimal")
        return self._folder / digest

    def missing(self, digests: Iterable[str]) -> list[str]:
        paths = {digest: self.path(digest) for digest in digests}
        self._wanted |= dict.fromkeys(paths, time.time())
        return [digest for digest, path in paths.items() if not path.exists()]

    def require(self, files: Sequence[File]) -> None:
        absent = self.missing(file.digest for file in files)
        for file in files:
            if file.digest in absent:
                self._held.check()
                raise NotFound(
                    f"the daemon does not have {file.name}; load the model again to send it"
                )
            if self.path(file.digest).stat().st_size != file.size:
                self._verify(file)
                raise InvalidArgument(f"{file.name} does not have the size {file.size}")

    async def receive(self, digest: str, size: int, chunks: AsyncIterator[bytes]) -> None:
        path, hashed, received = self.path(digest), hashlib.sha256(), 0
        self._held.check()
        self._check_room(size)
        self._scratch.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self._scratch) as folder:
            partial = Path(folder, digest)
            with partial.open("wb") as file:
                async for chunk in chunks:
                    if (received := received + len(chunk)) > size:
                        break
                    await asyncio.to_thread(_absorb, chunk, file, hashed)
            if received < size:
                raise InvalidArgument(
                    f"the upload was cut short: only {received} of the {size} bytes arrived"
                )
            if received != size or hashed.hexdigest() != digest:
                raise InvalidArgument(
                    "the bytes that arrived do not have the size and SHA-256 that were announced; "
                    "did the file change while it was sent?"
                )
            partial.chmod(0o400)
            await asyncio.to_thread(disk.publish, partial, path)
        self._verified[digest], self._wanted[digest] = _content_stamp(path), time.time()

    def stage(self, files: Sequence[File]) -> Path:
        """Link a model's files into one folder, and give its ONNX file. Blocks.

        onnxruntime refuses external data behind symbolic links, so these are hard ones.
        """
        self._held.check()
        for file in files:
            self._verify(file)
        try:
            return self._link(files)
        except OSError as error:
            if len(files) > 1 or not disk.is_out_of_space(error):
                raise
            return self.path(files[0].digest)  # A file that is alone can be read where it is.

    def sweep(self, models: Iterable[Sequence[File]], at_once: Set[str] = frozenset()) -> None:
        """Delete what none of these models uses: now if it is in `at_once`, or else when old."""
        self._held.check()  # A folder that was put in its place may be another daemon's.
        models = list(models)
        used, old = (
            {file.digest for files in models for file in files},
            time.time() - _GRACE_SECONDS,
        )
        self._wanted = {digest: when for digest, when in self._wanted.items() if when > old}
        for path in self._folder.iterdir():
            stale = path.name not in self._wanted and path.stat().st_mtime < old
            if path.name not in used and (stale or path.name in at_once):
                path.unlink()
                self._verified.pop(path.name, None)
        staged = {content_digest(files) for files in models}
        for folder in self._staged.glob("*"):
            if folder.name not in staged:
                shutil.rmtree(folder, ignore_errors=True)

    def _link(self, files: Sequence[File]) -> Path:
        folder = self._staged / content_digest(files)
        for file, name in zip(files, [_STAGED_MAIN, *(f.name for f in files[1:])], strict=True):
            link, blob = folder / name, self.path(file.digest)
            link.parent.mkdir(parents=True, exist_ok=True)
            # An older file is a blob that was damaged, and a newer one the compiler's own copy.
            if link.exists() and link.stat().st_mtime_ns < blob.stat().st_mtime_ns:
                link.unlink(missing_ok=True)
            with suppress(FileExistsError):
                link.hardlink_to(blob)
        return folder / _STAGED_MAIN

    def _verify(self, file: File) -> None:
        path = self.path(file.digest)
        found = _content_stamp(path)
        if found and found == self._verified.get(file.digest):
            return
        with suppress(FileNotFoundError), path.open("rb") as content:
            if hashlib.file_digest(content, "sha256").hexdigest() == file.digest:
                self._verified[file.digest] = found
                return
        path.unlink(missing_ok=True)
        raise FailedPrecondition(
            f"the daemon's copy of {file.name} is damaged or gone; "
            "load the model again to replace it"
        )

    def _check_room(self, size: int) -> None:
        if size > self.max_size:
            raise ResourceExhausted(
                f"the file has {format_size(size)}, and the daemon's max_model_size is "
                f"{format_size(self.max_size)}"
            )
        if size > (free := disk.room(self._folder).free):
            raise ResourceExhausted(
                f"the file has {format_size(size)}, and the disk of the daemon's state_dir has "
                f"{format_size(free)} free; free some space on it"
            )


def _absorb(chunk: bytes, file: BinaryIO, hashed: "hashlib._Hash") -> None:
    file.write(chunk)
    hashed.update(chunk)


def _content_stamp(path: os.PathLike[str]) -> Stamp | None:
    """A file's stamp without its ctime, which every new hard link changes."""
    return (found := stamp(path)) and found._replace(changed_ns=0)
