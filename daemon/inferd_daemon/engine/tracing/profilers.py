"""Two ways to time the operators of a run. Neither parses what onnxruntime writes."""

import os
import shutil
import tempfile
import threading
import time
from pathlib import Path

import onnxruntime

from inferd.errors import LoadFailed
from inferd_daemon.devices.cpu import usable_cores
from inferd_daemon.engine.tracing.sinks import AttachedSink
from inferd_daemon.ipc.artifacts import Artifact
from inferd_daemon.ipc.children import scratch_folder
from inferd_daemon.ipc.records import Profile, ProfileEvent
from inferd_daemon.logs import log
from inferd_daemon.runtime import exclusion, run_profiling
from inferd_daemon.runtime.dispatch import Probe
from inferd_daemon.runtime.runner import Runner

_ROTATION_SIZE = 8 << 20
"""About 10,000 events. Ending a model's profile holds the GIL for 4 µs an event."""


class Profiler:
    name: str

    def can_time(self, artifact: Artifact) -> bool:
        """A CUDA graph's replay runs no operators."""
        return not artifact.recipe.options.cuda_graph

    def prime(self, runner: Runner) -> None:
        """Make a model that has not run yet safe to profile at any moment."""

    def sweep(self) -> None:
        """Free what this thread's unprofiled runs have left behind."""

    def prepare(self, runner: Runner, sinks: list[AttachedSink]) -> Probe:
        raise NotImplementedError

    def flush(self, runner: Runner | None = None) -> None:
        """Deliver the operators of the runs so far: of one model, or by default of all."""


def choose(setting: str) -> Profiler:
    """Pick the profiler that a setting asks for. Call this before any thread starts."""
    _clear_away_orphans()
    if setting != "session":
        if run_profiling.works():
            return RunProfiler()
        if setting == "run":
            raise LoadFailed("this onnxruntime cannot profile single runs; set profiler to auto")
        log.warning("this onnxruntime cannot profile single runs; a second session will do it")
    return SessionProfiler()


class RunProfiler(Profiler):
    """Sets a flag on the run itself."""

    name = "run"

    def prime(self, runner: Runner) -> None:
        artifact = runner.artifact
        if (artifact.recipe.options.threads or usable_cores()) == 1 or not self.can_time(artifact):
            return  # It has no thread pool, or is never profiled.
        if artifact.description.is_seeded:
            return  # It has one run at a time, and this one might draw a number.
        is_built_in = artifact.recipe.provider.name == "cpu" and not artifact.recipe.custom_ops
        if not (is_built_in and run_profiling.prime(runner.ort_session)):
            runner.first_profile = run_profiling.FirstProfileLock()

    def sweep(self) -> None:
        run_profiling.sweep()

    def prepare(self, runner: Runner, sinks: list[AttachedSink]) -> Probe:
        folder, options = _new_folder(), onnxruntime.RunOptions()
        run_profiling.enable(options, f"{folder}/run")
        limit = max(sink.max_size for sink in sinks)

        def finish(start_ns: int, end_ns: int) -> Profile:
            return Profile(start_ns, _collect(folder, limit))

        return Probe(None, options, finish)


class ProfiledModel:
    """A model that profiles itself from its load until `end`, and cannot start again."""

    def __init__(self, name: str, version: int, artifact: Artifact) -> None:
        self._folder = _new_folder()
        try:
            self.runner = Runner(name, version, artifact, f"{self._folder}/session")
        except BaseException:
            shutil.rmtree(self._folder, ignore_errors=True)
            raise
        # Being preempted between the two readings only ever makes their difference smaller.
        clocks_apart = max(time.time_ns() - time.monotonic_ns() for _ in range(3))
        self.origin_ns = self.runner.ort_session.get_profiling_start_time_ns() - clocks_apart

    def end(self, limit: int = 1 << 30) -> Profile:
        with exclusion.using(self.runner.device):
            self.runner.ort_session.end_profiling()
        return Profile(self.origin_ns, _collect(self._folder, limit))


class _ProfilingCopy(ProfiledModel):
    def __init__(self, original: Runner, allowance: tuple[int, int]) -> None:
        if not original.artifact.is_intact():
            raise LoadFailed("its files are no longer in the cache; unload it to rebuild them")
        super().__init__(original.name, original.version, original.artifact)
        self.original = original
        self.allowed_ns, self.allowed_runs = allowance
        self.busy_ns = self.runs = self.users = 0
        self.sinks: set[AttachedSink] = set()
        self.retired = False


class SessionProfiler(Profiler):
    """Runs traced calls on a profiling copy of the model, and replaces the copy as it grows.

    How much a run writes depends on the graph and its loops, so each copy may run for as long as
    its predecessor would have needed to fill `_ROTATION_SIZE`. The first makes a single run.
    """

    name = "session"

    def __init__(self) -> None:
        self._copies: dict[Runner, _ProfilingCopy] = {}
        self._allowances: dict[str, tuple[int, int]] = {}
        self._lock = threading.Lock()
        self._opening = threading.Lock()

    def can_time(self, artifact: Artifact) -> bool:
        """A copy would start a seeded model's sequence again."""
        return super().can_time(artifact) and not artifact.description.is_seeded

    def prepare(self, runner: Runner, sinks: list[AttachedSink]) -> Probe:
        with self._opening:
            with self._lock:
                if copy := self._copies.get(runner):
                    self._enter(copy, sinks)
            if copy is None:
                copy = _ProfilingCopy(runner, self._allowances.get(runner.artifact.key, (0, 0)))
                with self._lock:
                    self._copies[runner] = copy
                    self._enter(copy, sinks)
        return Probe(copy.runner, onnxruntime.RunOptions(), lambda a, b: self._leave(copy, b - a))

    def flush(self, runner: Runner | None = None) -> None:
        with self._lock:
            chosen = [copy for copy in self._copies.values() if runner in (None, copy.original)]
            for copy in chosen:
                self._retire(copy)
            unused = [copy for copy in chosen if not copy.users]
        for copy in unused:
            self._deliver(copy)

    def _enter(self, copy: _ProfilingCopy, sinks: list[AttachedSink]) -> None:
        copy.users += 1
        copy.sinks.update(sinks)
        for sink in sinks:
            sink.pending.add(copy)

    def _leave(self, copy: _ProfilingCopy, elapsed_ns: int) -> Profile:
        with self._lock:
            copy.users -= 1
            copy.busy_ns += elapsed_ns
            copy.runs += 1
            # Time alone would not do: one stalled run would allow the next copy far too many.
            if copy.busy_ns >= copy.allowed_ns or copy.runs >= copy.allowed_runs:
                self._retire(copy)
            last = copy.retired and not copy.users
        if last:
            self._deliver(copy)
        return Profile(copy.origin_ns, b"")

    def _retire(self, copy: _ProfilingCopy) -> None:
        if not copy.retired:
            copy.retired = True
            del self._copies[copy.original]

    def _deliver(self, copy: _ProfilingCopy) -> None:
        sizes = [sink.max_size for sink in copy.sinks]
        try:
            profile, runner = copy.end(max(sizes)), copy.original
            growth = min(_ROTATION_SIZE, min(sizes) / 4) / (len(profile.data) or max(sizes))
            allowance = int(copy.busy_ns * growth), int(copy.runs * growth)
            self._allowances[runner.artifact.key] = allowance
            for sink in copy.sinks:
                sink.record(
                    ProfileEvent(model=runner.name, version=runner.version, profile=profile)
                )
        except Exception:
            log.exception("cannot end a profile", model=copy.original.name)
        finally:
            for sink in copy.sinks:
                sink.pending.discard(copy)


def _new_folder() -> str:
    """onnxruntime names a profile by the millisecond, so each needs a folder of its own."""
    return tempfile.mkdtemp(prefix=f"profile-{os.getpid()}-", dir=scratch_folder())


def _clear_away_orphans() -> None:
    """Delete the folders of dead engines, but not those of other devices' live ones."""
    for folder in scratch_folder().glob("profile-*-*"):
        if not Path("/proc", folder.name.split("-")[1]).exists():
            shutil.rmtree(folder, ignore_errors=True)


def _collect(folder: str, limit: int) -> bytes:
    """Read the profile and delete its folder. A profile over the limit is not read."""
    try:
        with os.scandir(folder) as files:
            paths = [file.path for file in files if file.stat().st_size <= limit]
        return Path(paths[0]).read_bytes() if paths else b""
    except OSError:
        return b""
    finally:
        shutil.rmtree(folder, ignore_errors=True)
