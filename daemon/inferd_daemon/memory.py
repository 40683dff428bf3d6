"""This process's own memory."""

import ctypes
import gc
import os
from pathlib import Path

_LIBC = ctypes.CDLL(None)
_M_ARENA_MAX = -8


def use_one_heap() -> None:
    """glibc gives threads heaps of their own, whose free ends `give_back` cannot return."""
    if mallopt := getattr(_LIBC, "mallopt", None):
        mallopt(_M_ARENA_MAX, 1)


def give_back() -> None:
    """Return freed memory to the system, which glibc otherwise keeps for itself."""
    if trim := getattr(_LIBC, "malloc_trim", None):
        trim(0)


def finish_starting() -> None:
    """Free the garbage of start-up, and exempt what is left from all later collections."""
    gc.collect()
    gc.freeze()
    gc.enable()
    give_back()


def resident() -> int:
    """The bytes in RAM, mapped files included."""
    return _pages()[1] * os.sysconf("SC_PAGE_SIZE")


def private() -> int:
    """The bytes in RAM that no file backs."""
    _, in_ram, shared, *_ = _pages()
    return (in_ram - shared) * os.sysconf("SC_PAGE_SIZE")


def _pages() -> list[int]:
    return [int(count) for count in Path("/proc/self/statm").read_text().split()]
