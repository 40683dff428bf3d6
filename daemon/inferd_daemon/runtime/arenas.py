"""The arena from which a model's runs take their host memory, and its limit.

Python can limit an arena only by registering it for the whole process. Each registration replaces
the last, and a model keeps the one that it found as it loaded. So each load registers its own.
With one arena for all, one model's large call would stall or fail the calls of the others.
"""

import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
import onnxruntime

from inferd.errors import ResourceExhausted
from inferd.units import format_size

USE_REGISTERED = "session.use_env_allocators"
_FULL = re.compile(r"Available memory of \d+ is smaller than requested bytes of (\d+)")
_SAME_AS_REQUESTED = 1
_ZEROS = bytes.fromhex(  # A model: (int64[1] n) => (float[] y) { y = ConstantOfShape(n) }
    "08083a3a0a190a016e120179220f436f6e7374616e744f6653686170653a001201675a0f0a016e"
    "120a0a08080712040a02080162090a017912040a02080142040a00100d"
)
_FEED, _IMPOSSIBLE = ({"n": np.array([size], np.int64)} for size in (1, 1 << 59))
_GUESTS_SHARE = 8
"""Loads that overlap share an arena, while their weights take at most an eighth of its limit."""

max_run_memory = 1 << 60
"""An engine sets this as it starts, and a compiler when it tunes."""


class OverLimit(ResourceExhausted):
    """A run has filled its arena, perhaps only with the help of other runs."""

    def __init__(self, model: str, requested: int) -> None:
        self.is_hopeless = requested > max_run_memory
        need = f"{format_size(requested)} for one tensor" if self.is_hopeless else "more memory"
        super().__init__(
            f"this call to model {model!r} needs {need}, and the daemon's max_run_memory is "
            f"{format_size(max_run_memory)}; send smaller inputs, or raise that setting"
        )


OverLimit.reason = ResourceExhausted.reason  # Callers know only that class.


def check_limit(model: str, error: Exception) -> None:
    """Raise `OverLimit` if that is what onnxruntime's error means."""
    if full := _FULL.search(str(error)):
        raise OverLimit(model, int(full[1])) from None


def check_outputs(model: str, size: int) -> None:
    """Outputs are copied for the caller, so they count twice."""
    if 2 * size > max_run_memory:
        raise ResourceExhausted(
            f"this call to model {model!r} gives {format_size(size)}, which with its copy is more "
            f"than the daemon's max_run_memory of {format_size(max_run_memory)}; "
            "ask for less, or raise that setting"
        )


class Arena:
    """An arena, with a tiny model of its own, since only the end of a run can shrink one."""

    def __init__(self, weights: int, is_exact: bool) -> None:
        self.spare = 0 if is_exact else max_run_memory // _GUESTS_SHARE
        self.is_loading = self.needs_check = True
        self._losses = 0
        config = {"max_mem": weights + max_run_memory}
        if is_exact:
            config["arena_extend_strategy"] = _SAME_AS_REQUESTED
        kinds = onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, onnxruntime.OrtMemType.DEFAULT
        onnxruntime.create_and_register_allocator(
            onnxruntime.OrtMemoryInfo("Cpu", *kinds), onnxruntime.OrtArenaCfg(config)
        )
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.add_session_config_entry(USE_REGISTERED, "1")
        self._ort_session = onnxruntime.InferenceSession(_ZEROS, options, ["CPUExecutionProvider"])
        self._ort_session.run(None, _FEED)  # The first block is never freed, so make it small.

    @contextmanager
    def checking(self, model: str) -> Iterator[None]:
        """Around a run, make sure that the limit holds.

        A load adds its weights with no regard to the limit, even after another model's run has
        filled the arena. And an arena that is past its limit has none.
        """
        was_loading = self.is_loading
        if not self._restore_limit():
            raise OverLimit(model, 0)
        self.needs_check, losses = was_loading, self._losses
        yield
        if was_loading and not (self._restore_limit() and self._losses == losses):
            raise OverLimit(model, 0)

    def _restore_limit(self) -> bool:
        if self._has_limit():
            return True
        self._losses += 1
        self.shrink()
        return self._has_limit()

    def _has_limit(self) -> bool:
        try:
            self._ort_session.run(None, _IMPOSSIBLE)
        except Exception as error:
            return _FULL.search(str(error)) is not None
        return False

    def shrink(self) -> None:
        """Free the blocks that nothing uses. Unlike freeing a model, this releases the GIL."""
        options = onnxruntime.RunOptions()
        options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
        options.terminate = True  # Or its output could keep a large block in use.
        with suppress(Exception):
            self._ort_session.run(None, _FEED, options)


_changed = threading.Condition()
_in_use: list[Arena] = []
"""The registered arena, once for each load that is under way."""


@contextmanager
def registered(weights: int, *, is_exact: bool) -> Iterator[Arena]:
    """Keep an arena registered for a load. An exact one grows only as asked, and wastes nothing."""
    with _changed:
        _changed.wait_for(lambda: not _in_use or (not is_exact and weights < _in_use[0].spare))
        if _in_use:
            (arena := _in_use[0]).spare -= weights
        else:
            arena = Arena(weights, is_exact)
        _in_use.append(arena)
    try:
        yield arena
    finally:
        with _changed:
            _in_use.pop()
            arena.is_loading = bool(_in_use)
            _changed.notify_all()
