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
from inferd_daemon.runtime import exclusion, loading, transfers
from inferd_daemon.runtime.runner import Runner

_QUIET_NS = 3 * 10**9
_MIN_GROWTH = 32 << 20
"""Taking memory again costs the next call some time, so less than this is left alone."""


class Shrinker:
    def __init__(self, models: WarmCache, device: Device) -> None:
        self._models, self._device = models, device
        self._checked_until_ns = 0
        self._floor = memory.private()

    def tidy(self) -> None:
        """Shrink the models that have just fallen quiet.

        On a GPU that is always done: its figures count other processes, and would hide our growth.
        """
        since, until = self._checked_until_ns, time.monotonic_ns() - _QUIET_NS
        self._checked_until_ns = until
        runners = self._models.last_used_between(since, until)
        if runners and (self._device.is_accelerator or self._has_grown()):
            for runner in runners:
                for copy in filter(None, (runner, runner.single_threaded)):
                    _shrink(copy)
            if self._device.context:
                with exclusion.using("cuda"), suppress(Error):  # A lost GPU fails its next call.
                    transfers.pinned_memory.free_unused()
            memory.give_back()

    def _has_grown(self) -> bool:
        return memory.private() - self._floor > _MIN_GROWTH


def _shrink(runner: Runner) -> None:
    """An arena shrinks only at the end of a run, so make one that stops before any operator."""
    if runner.artifact.recipe.options.cuda_graph:
        return
    runner.free_buffers()
    arenas = "cpu:0;gpu:0" if loading.has_gpu_arena(runner.artifact.recipe) else "cpu:0"
    options = onnxruntime.RunOptions()
    options.add_run_config_entry("memory.enable_memory_arena_shrinkage", arenas)
    options.terminate = True
    with suppress(Exception), exclusion.using(runner.device):
        payload = codec.Payload()
        made_up = random_inputs(runner.artifact.description.inputs)
        values = {name: codec.encode(value, payload) for name, value in made_up.items()}
        feed = runner.signature.feed(values, memoryview(b"".join(payload.chunks())))
        runner.ort_session.run(None, feed, options)
