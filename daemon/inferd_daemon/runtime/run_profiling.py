"""Profiling one run of a loaded model, which onnxruntime offers only in its C API.

This calls the wheel's shared library on an object that the wheel's Python module made. Upstream
does not support mixing the two, so `works` proves it in a throwaway process first.

A model's first profiled operator also switches its thread pool's profiling on, for good. That can
crash a run that is under way, which `prime` or `FirstProfileLock` prevents. It also leaks memory,
which `sweep` frees.
"""

import ctypes
import json
import os
import signal
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

# Positions in the OrtApi table, which only ever grows.
_API_VERSION = 25
_GET_RUN_TAG = 45
_ENABLE_PROFILING = 415

_PROBE_SECONDS = 20
_PRIMING_SECONDS = 1.0
"""A model that needs no input could run for ever."""
NEGATE = bytes.fromhex(  # A model: (float x) => (float y) { y = Neg(x) }
    "080a3a2c0a0d0a017812017922034e65673a001201675a0b0a017812060a0408011200"
    "620b0a017912060a040801120042040a001015"
)


def enable(options: onnxruntime.RunOptions, prefix: str) -> None:
    """Make each run with these options write a file whose name starts with the prefix."""
    if hasattr(options, "enable_profiling"):
        options.enable_profiling, options.profile_file_prefix = True, prefix
    elif _function(_ENABLE_PROFILING)(_pointer(options), os.fsencode(prefix)):
        raise OSError("onnxruntime refused to profile a run")


def prime(ort_session: onnxruntime.InferenceSession) -> bool:
    """Switch the pool's profiling on before any other run. Say whether that is sure to have worked.

    A run that is under way when it comes on fails, or kills the process. This run is given no
    inputs, so it fails at the first operator that needs one, and costs next to nothing. Only
    onnxruntime's own CPU operators check for a missing input: a plugin's would crash.
    """
    options = _discarding_options()
    timer = threading.Timer(_PRIMING_SECONDS, setattr, (options, "terminate", True))
    timer.start()
    try:  # The Python wrapper would refuse the run for its missing inputs.
        getattr(ort_session, "_sess", ort_session).run(
            [o.name for o in ort_session.get_outputs()], {}, options
        )
    except Exception as error:
        return "returned while running" in str(error)
    finally:
        timer.cancel()
    return True


class FirstProfileLock:
    """For a model that cannot be primed: makes its first profiled run its only run at that time."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._runs = 0
        self._is_exclusive = self._was_profiled = False

    @contextmanager
    def around_run(self, is_profiled: bool) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: not self._is_exclusive)
            if is_first := is_profiled and not self._was_profiled:
                self._is_exclusive = True
                self._changed.wait_for(lambda: not self._runs)
            self._runs += 1
        try:
            yield
            self._was_profiled |= is_profiled
        finally:
            with self._changed:
                self._runs -= 1
                self._is_exclusive &= not is_first
                self._changed.notify_all()


def sweep() -> None:
    """Empty this thread's log of parallel loops, which only a profiled operator does.

    Each unprofiled run of a primed model adds 8 bytes a loop to it.
    """
    _sweeper().run(None, {"x": np.array(1, np.float32)}, _discarding_options())


@cache
def _sweeper() -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 2  # With one, it would have no pool.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return onnxruntime.InferenceSession(NEGATE, options, ["CPUExecutionProvider"])


def _discarding_options() -> onnxruntime.RunOptions:
    """Options for a profiled run that writes no file, because its folder cannot exist."""
    enable(options := onnxruntime.RunOptions(), f"{os.devnull}/discarded")
    return options


def works() -> bool:
    """Try profiling a run in a fork, which may crash. Call this before any thread starts."""
    if (pid := os.fork()) == 0:
        signal.alarm(_PROBE_SECONDS)
        os.environ.setdefault("TEMP", "/dev/shm")  # For `tempfile`, when the disk is full.
        worked = False
        try:
            worked = _probe()
        finally:
            os._exit(0 if worked else 1)
    return os.waitpid(pid, 0)[1] == 0


def _probe() -> bool:
    options, tag = onnxruntime.RunOptions(), ctypes.c_char_p()
    options.logid = "inferd"
    if not hasattr(options, "enable_profiling"):
        _function(_GET_RUN_TAG)(_pointer(options), ctypes.byref(tag))
        if tag.value != b"inferd":
            return False
    single = onnxruntime.SessionOptions()
    single.intra_op_num_threads = 1
    ort_session = onnxruntime.InferenceSession(NEGATE, single, ["CPUExecutionProvider"])
    with tempfile.TemporaryDirectory() as folder:
        enable(options, f"{folder}/probe")
        (negated,) = ort_session.run(None, {"x": np.array(1, np.float32)}, options)
        (file,) = Path(folder).iterdir()
        operators = [event["args"].get("op_name") for event in json.loads(file.read_bytes())]
    return bool(negated == -1) and "Neg" in operators


def _pointer(options: onnxruntime.RunOptions) -> ctypes.c_void_p:
    """pybind11 keeps the C++ object's address in the first word after the Python object's head."""
    return ctypes.c_void_p(ctypes.c_void_p.from_address(id(options) + object.__basicsize__).value)


@cache
def _function(position: int) -> Callable[..., Any]:
    (path, *_) = sorted(Path(onnxruntime.__file__).parent.glob("capi/libonnxruntime.so.*"))
    get_base = ctypes.CDLL(str(path)).OrtGetApiBase
    get_base.restype = table = ctypes.POINTER(ctypes.c_void_p)
    base = get_base()
    if ctypes.CFUNCTYPE(ctypes.c_char_p)(base[1])().decode() != onnxruntime.__version__:
        raise OSError("onnxruntime's shared library is not of the module's version")
    api = ctypes.CFUNCTYPE(table, ctypes.c_uint32)(base[0])(_API_VERSION)
    return ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)(api[position])
