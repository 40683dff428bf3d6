"""Giving back what a large call left in a model's arena, which by itself only ever grows."""

import time
from contextlib import suppress

import onnxruntime

from inferd.errors import Error
from inferd.inputs.random import random_inputs
from inferd.wire import codec
from inferd_daemon import memory
from inferd_daemon.engine.device import Device
from inferd_daemon.engine.residency.cache import WarmCache
from inferd_daemon.runtime import arenas, exclusion, loading, transfers
from inferd_daemon.runtime.runner import Runner

_QUIET_NS = 3 * 10**9
_MIN_GROWTH = 32 << 20
"""Taking memory again costs the next call some time, so less than this is left alone."""


class Shrinker:
    def __init__(self, models: WarmCache, device: Device) -> None:
        self._models, self._device = models, device
        self._checked_until_ns = self._warm = 0
        self._floor = memory.private()

    def tidy(self) -> None:
        """Shrink the models that have just fallen quiet, or all if together they hold too much.

        On a GPU that is always done: its figures count other processes, and would hide our growth.
        """
        since, until = self._checked_until_ns, time.monotonic_ns() - _QUIET_NS
        self._checked_until_ns = until
        warm, growth = self._models.warm_runners(), memory.private() - self._floor
        weights = sum(runner.artifact.description.session_memory for runner in warm)
        if growth - weights > arenas.max_run_memory:
            for runner in warm:
                runner.shrink()
        quiet = self._models.last_used_between(since, until)
        if quiet and (self._device.is_accelerator or growth > _MIN_GROWTH):
            for runner in quiet:
                runner.shrink()
                _shrink_on_device(runner)
            memory.give_back()
        if self._device.context and (quiet or len(warm) < self._warm):
            with exclusion.using("cuda"), suppress(Error):  # A lost GPU fails its next call.
                transfers.pinned_memory.free_unused()
        self._warm = len(warm)

    def make_room(self) -> bool:
        """On a device that is full, evict the idle models and shrink the others."""
        has_evicted, busy = self._models.evict_idle(), self._models.warm_runners()
        for runner in busy:
            _shrink_on_device(runner)
        return has_evicted or any(loading.has_gpu_arena(each.artifact.recipe) for each in busy)


def _shrink_on_device(runner: Runner) -> None:
    """An arena shrinks only at the end of a run, so make one that stops before any operator.

    WebGPU has no arena, but frees the last run's buffers only in the next.
    """
    runner.free_buffers()
    recipe = runner.artifact.recipe
    if recipe.options.cuda_graph or runner.device == "cpu":
        return
    options = onnxruntime.RunOptions()
    if loading.has_gpu_arena(recipe):
        options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "gpu:0")
    options.terminate = True
    with suppress(Exception), exclusion.using(runner.device):
        payload = codec.Payload()
        made_up = random_inputs(runner.artifact.description.inputs)
        values = {name: codec.encode(value, payload) for name, value in made_up.items()}
        feed = runner.signature.feed(values, memoryview(b"".join(payload.chunks())))
        runner.ort_session.run(None, feed, options)
