"""A model in memory, ready to run."""

import os
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import onnxruntime
from msgspec.structs import replace
from numpy.typing import NDArray

from inferd.errors import Error, ResourceExhausted, RunFailed
from inferd.wire import codec, dtypes
from inferd.wire.frames import Sequence, Tensor, Value
from inferd_daemon.devices.selection import DEVICE_KINDS
from inferd_daemon.ipc.artifacts import Artifact
from inferd_daemon.ipc.counters import tag_of
from inferd_daemon.runtime import arenas, binding, exclusion, loading, small_types, transfers
from inferd_daemon.runtime.binding import StoredTensor
from inferd_daemon.runtime.policy import ProvedShapes, RunPolicy
from inferd_daemon.runtime.run_profiling import FirstProfileLock
from inferd_daemon.runtime.signature import Signature
from inferd_daemon.runtime.trimming import Trimmer
from inferd_daemon.storage import disk

_one_at_a_time = threading.Lock()
"""For runs that are known to be large."""


class Runner(exclusion.DeviceObject):
    """An onnxruntime session and what is needed to call it. Many threads may run it at once."""

    def __init__(
        self,
        name: str,
        version: int,
        artifact: Artifact,
        profile_prefix: str = "",
        *,
        is_exact: bool = False,
    ) -> None:
        self.name, self.version, self.artifact = name, version, artifact
        self.device = artifact.recipe.provider.device
        self.signature = Signature(name, artifact.description)
        self.files = _mapped_files(artifact)
        self.tag = tag_of(name, version, artifact)
        with arenas.registered(_heap_size(artifact), is_exact=is_exact) as self.arena:
            self.ort_session = loading.load(artifact, profile_prefix)
        # The Python wrapper only repeats the signature's checks, and they are slow.
        self._run = getattr(self.ort_session, "_sess", self.ort_session).run
        device, description = self.device, artifact.description
        options = artifact.recipe.options
        self._bound: binding.BoundRunner | None = None
        self.empty: Callable[[tuple[int, ...], np.dtype[Any]], NDArray[Any]] = np.empty
        """Makes an array for an input, in memory from which the device copies quickly."""
        has_own_provider = artifact.recipe.provider.name in DEVICE_KINDS
        if device != "cpu" and has_own_provider and binding.can_bind(description):
            self.empty = transfers.for_device(device).empty
            if options.cuda_graph:
                self._run = binding.GraphRunner(self.ort_session, device, description).run
            else:
                self._bound = binding.BoundRunner(self.ort_session, device, description)
                self._run = self._bound.run
        elif device != "cpu":
            self._run = partial(binding.run_unbound, self.ort_session, device)
        self.policy, self.shapes = RunPolicy(artifact), ProvedShapes(artifact)
        self.trimmer = Trimmer(artifact) if options.trim_padding else None
        self.single_threaded: Runner | None = None
        """The same model with one thread, once `policy` has wanted it."""
        self.first_profile: FirstProfileLock | None = None
        """Set if the model could not be primed for profiling."""
        self._small_outputs = {
            spec.name: dtypes.CODES[spec.dtype]
            for spec in artifact.description.outputs
            if small_types.is_small(spec)
        }

    def open_single_threaded(self) -> bool:
        """Open a single-threaded copy, which maps the same weights. A failure is final."""
        recipe = self.artifact.recipe
        recipe = replace(recipe, options=replace(recipe.options, threads=1))
        self.single_threaded = self._copy(replace(self.artifact, recipe=recipe), is_exact=False)
        self.policy.single_threaded_was_tried(bool(self.single_threaded))
        return bool(self.single_threaded)

    def run_again(self, over: arenas.OverLimit, *arguments: Any) -> list[Any]:
        """Repeat a run that filled the arena: on a copy that has one to itself, if that is cheap.

        Other runs, sessions' tensors and the waste of doubling then no longer count against it.
        """
        self.arena.shrink()
        if over.is_hopeless or self.artifact.description.is_seeded:  # Its draws would move on.
            raise over
        is_cheap = self.device == "cpu" and _heap_size(self.artifact) < arenas.max_run_memory
        with _one_at_a_time:
            runner = (is_cheap and self._copy(self.artifact, is_exact=True)) or self
            try:
                return runner.run(*arguments)
            finally:
                runner.arena.shrink()

    def shrink(self) -> None:
        """Give back the host memory that earlier runs have left."""
        for runner in filter(None, (self, self.single_threaded)):
            runner.arena.shrink()

    def free_buffers(self) -> None:
        """Give the device buffers that no run is using back to the arena."""
        if self._bound:
            self._bound.free_buffers()

    def run(
        self,
        names: list[str],
        feed: dict[str, Any],
        options: onnxruntime.RunOptions,
        keep: set[str] | None = None,
        is_checked: bool = False,
    ) -> list[Any]:
        """With `keep`, inputs may be stored tensors, and those outputs may stay on the device."""
        if self.arena.needs_check and not is_checked:
            with self.arena.checking(self.name):
                return self.run(names, feed, options, keep, True)
        if self.artifact.description.is_seeded:  # It gets no second try, so leave it all the room.
            self.arena.shrink()
        try:
            if keep is not None:
                if self._bound:
                    return self._bound.run(names, feed, options, keep)
                feed = {n: v.on_host() if type(v) is StoredTensor else v for n, v in feed.items()}
            if self._small_outputs and not self._small_outputs.keys().isdisjoint(names):
                specs = [self.signature.outputs[name] for name in names]
                with exclusion.using(self.device):
                    return small_types.run(self.ort_session, specs, feed, options)
            return self._run(names, feed, options)  # type: ignore[no-any-return]
        except Error:
            raise
        except Exception as error:
            if "gpu_mem_limit" not in loading.provider_options(self.artifact.recipe):
                arenas.check_limit(self.name, error)
            reason = loading.reason(error)
            if loading.is_out_of_memory(error) or loading.is_beyond_webgpu(error, self.device):
                raise ResourceExhausted(
                    f"model {self.name!r} ran out of memory: {reason}"
                ) from None
            raise RunFailed(
                f"model {self.name!r} failed: {loading.status(error)}{reason.rstrip('.')}; "
                f"it takes {self.signature.describe()}"
            ) from None

    def encode(
        self, names: list[str], values: list[Any], payload: codec.Payload
    ) -> dict[str, Value]:
        outputs: dict[str, Value] = {}
        for index, value in enumerate(values):
            name = names[index]
            if type(value) is list and not value:  # Which would otherwise be an empty tensor.
                outputs[name] = Sequence([])
            else:
                outputs[name] = codec.encode(value, payload)
        for name in self._small_outputs:
            if isinstance(tensor := outputs.get(name), Tensor):
                tensor.dtype = self._small_outputs[name]
        if payload.size:
            arenas.check_outputs(self.name, payload.size)
        return outputs

    def _copy(self, artifact: Artifact, *, is_exact: bool) -> "Runner | None":
        with suppress(Error, OSError):
            copy = Runner(self.name, self.version, artifact, is_exact=is_exact)
            return copy if artifact.is_intact() else None
        return None


class MappedFile:
    """A file of weights that onnxruntime has mapped, and that anything could write to.

    It stays open, because the model goes on reading a file that has been deleted.
    """

    def __init__(self, path: str, changed_ns: int, checksum: str) -> None:
        self._fd = os.open(path, os.O_RDONLY)
        self._changed_ns, self._checksum = changed_ns, checksum
        weakref.finalize(self, os.close, self._fd)

    def is_intact(self) -> bool:
        """Costs one `fstat`, unless the file has been touched in any way."""
        if (changed_ns := os.fstat(self._fd).st_ctime_ns) != self._changed_ns:
            if disk.checksum(f"/proc/self/fd/{self._fd}") != self._checksum:
                return False
            self._changed_ns = changed_ns
        return True


def _heap_size(artifact: Artifact) -> int:
    """About how much of its arena a model takes for its weights. Mapped ones take none."""
    description = artifact.description
    return description.session_memory if len(artifact.seals) > 1 else description.memory


def _mapped_files(artifact: Artifact) -> list[MappedFile]:
    """The ONNX file itself is read once, and not mapped."""
    return [
        MappedFile(path, seal.stamp.changed_ns, seal.checksum)
        for path, seal in artifact.seals.items()
        if path != artifact.path
    ]
