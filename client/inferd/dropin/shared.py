"""This process's hold on a model in the daemon. Sessions of one model have one between them."""

import copy
import os
import shutil
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from inferd import errors, hook, sources
from inferd.client.base import follow, ignore, upload_missing
from inferd.dropin import daemon, recording, values
from inferd.dropin.daemon import Daemon
from inferd.dropin.runtime import Unshareable, as_onnxruntime_raises
from inferd.forks import late_import
from inferd.names import printable
from inferd.sources import LocalFile, Source
from inferd.transport import addresses
from inferd.transport.waiting import finish
from inferd.types import Model, ModelOptions
from inferd.v1 import models_pb2
from inferd.wire.messages import build

_LINGER_SECONDS = 2.0
"""Some programs make a new session for each call, so a hold outlasts the making of one."""
_OVERLOAD_SECONDS = 0.01
_ATTEMPTS = 5
_CALLERS_FAULT = (errors.RunFailed, errors.InvalidArgument, errors.Cancelled, errors.EngineCrashed)

_held = weakref.WeakValueDictionary[bytes, "SharedModel"]()
_lingering: dict[int, tuple[float, "SharedModel"]] = {}
"""Each with the moment until which it is kept."""


class SharedModel:
    """Its lease ends when it is collected. Its files stay open, in case they are deleted."""

    model: Model

    def __init__(self, source: Source, options: ModelOptions, *, is_bytes: bool) -> None:
        self.files = [_kept_open(each) for each in source.files]
        self.source = source._replace(files=self.files)
        self._request = build(
            models_pb2.ShareModelRequest,
            stem=source.default_name,
            files=[each.file for each in source.files],
            source=source.description,
            options=options,
            temporary=is_bytes,
            has_seed=recording.has_seed,
            program=printable(hook.program_name()),
        )
        self._key, self._leasing = object(), threading.RLock()
        self._daemon: Daemon | None = None
        self._attach()

    @classmethod
    def of(cls, source: Source, options: ModelOptions, *, is_bytes: bool) -> "SharedModel":
        identity = [each.file for each in source.files], options, is_bytes, recording.has_seed
        key = msgspec.json.encode([identity, addresses.named()], order="sorted")
        if not (shared := _held.get(key)):
            shared = _held[key] = cls(source, options, is_bytes=is_bytes)
        _linger(shared)
        return shared

    def run(self, names: list[str], feed: dict[str, Any], run_options: Any) -> list[Any]:
        """Raises what onnxruntime would, or `Unshareable` if the daemon cannot make this call."""
        daemon.waiter.current.run_options = run_options
        try:
            outputs = self._infer(names, feed, run_options)
        except errors.Error as error:
            if type(error) not in _CALLERS_FAULT:
                raise Unshareable(str(error)) from None
            doubtful = (values.may_be_taken_in_process(self.inputs.get(n), feed[n]) for n in feed)
            if type(error) is errors.InvalidArgument and any(doubtful):
                raise Unshareable(str(error)) from None
            raise as_onnxruntime_raises(error) from None
        finally:
            daemon.waiter.current.run_options = None
        if len(outputs) < len(names):  # One that is named twice comes as two values.
            return [copy.deepcopy(outputs[name]) for name in names]
        return [outputs[name] for name in names]

    def is_at(self, path: str) -> bool:
        """Whether a path still has this model."""
        with suppress(errors.Error):
            found = sources.resolve(path).files
            return [each.file.digest for each in found] == [f.file.digest for f in self.files]
        return False

    @contextmanager
    def copied(self) -> Iterator[str]:
        """Yield the path of a copy of the files, for a model whose own have been deleted."""
        with late_import("tempfile").TemporaryDirectory(prefix="inferd-model-") as folder:
            for local in self.files:
                (path := Path(folder, local.file.name)).parent.mkdir(parents=True, exist_ok=True)
                with local.open() as original, path.open("wb") as file:
                    shutil.copyfileobj(original, file)
            if not self.is_at(main := str(Path(folder, self.files[0].file.name))):
                raise errors.FailedPrecondition(
                    f"{self._request.source} has been overwritten since its session was made"
                )
            yield main

    def _infer(self, names: list[str], feed: dict[str, Any], run_options: Any) -> dict[str, Any]:
        losses = 0
        while True:
            if run_options is not None:
                daemon.check_terminate(run_options)
            try:
                infer = self._current().calls.infer
                return finish(infer(self.model.name, feed, outputs=names, version=self._version))
            except errors.Overloaded:
                time.sleep(_OVERLOAD_SECONDS)
            except (errors.Unavailable, errors.NotFound):
                if not self._daemon or (losses := losses + 1) == _ATTEMPTS:
                    raise
                self._attach()

    def _current(self) -> Daemon:
        """Take the lease again if it has ended, or an operator has changed the model."""
        with self._leasing:
            if self._daemon and not self._daemon.channel.is_outdated(self._key):
                return self._daemon
            return self._attach()

    def _attach(self) -> Daemon:
        with self._leasing:
            self._daemon = reached = daemon.attempt(self._lease)
            return reached

    def _lease(self, reached: Daemon) -> Daemon:
        channel, key, receive = reached.channel, self._key, partial(follow, Model, ignore)
        for tries_left in reversed(range(_ATTEMPTS)):
            try:
                self.model = finish(channel.lease(self._request, receive, lambda _: key, None))
                break
            except errors.NotFound:  # More than once, if another program's end deleted the files.
                if not tries_left:
                    raise
                finish(upload_missing(channel, self.files, ignore, None))
        self._version = self.model.version if self.model.programs else None
        self.inputs = {spec.name: spec for spec in self.model.inputs}
        if reached is not self._daemon:
            weakref.finalize(self, channel.drop, key).atexit = False
        return reached


def _linger(shared: SharedModel) -> None:
    async def let_go() -> None:
        while (left := _lingering.get(key, (0, None))[0] - time.monotonic()) > 0:
            time.sleep(left)
        _lingering.pop(key, None)

    is_new = (key := id(shared)) not in _lingering
    _lingering[key] = time.monotonic() + _LINGER_SECONDS, shared
    if is_new:
        daemon.waiter.later(_LINGER_SECONDS, let_go)


def _kept_open(local: LocalFile) -> LocalFile:
    if not isinstance(local.content, Path):
        return local

    def is_ours() -> bool:
        """A program that turns itself into a daemon closes every descriptor, and reuses them."""
        with suppress(OSError):
            return os.path.samestat(os.fstat(descriptor), opened)
        return False

    def reopen() -> BinaryIO:
        return (Path(f"/proc/self/fd/{descriptor}") if is_ours() else path).open("rb")

    def close() -> None:
        if is_ours():
            os.close(descriptor)

    descriptor = os.open(path := local.content, os.O_RDONLY)
    opened = os.fstat(descriptor)
    weakref.finalize(reopen, close).atexit = False
    return local._replace(content=reopen)


def _forget_leases() -> None:
    """A child takes its own at its first call, so that it can outlive its parent."""
    for shared in _held.values():
        shared._daemon, shared._leasing = None, threading.RLock()
    _lingering.clear()


os.register_at_fork(after_in_child=_forget_leases)
