"""Noticing that a file or folder which the daemon has open is no longer at its path."""

import os
from pathlib import Path

from inferd.errors import FailedPrecondition


class HeldPaths:
    """Paths that must go on naming the same files. `advice` says what to do if one does not."""

    def __init__(self, advice: str = "") -> None:
        self._advice = advice
        self._held: dict[Path, tuple[int, os.stat_result]] = {}

    def add(self, path: Path) -> None:
        self.discard(path)
        fd = os.open(path, os.O_PATH)  # While it is open, no new file gets the inode's number.
        self._held[path] = fd, os.fstat(fd)

    def discard(self, path: Path) -> None:
        if held := self._held.pop(path, None):
            os.close(held[0])

    def close(self) -> None:
        for path in list(self._held):
            self.discard(path)

    def problem(self) -> str:
        """What became of the first path that is lost, and what to do. Empty if none is. Blocks."""
        for path, (_, original) in self._held.copy().items():
            try:
                if os.path.samestat(original, path.stat()):
                    continue
                fate = "was replaced or unmounted"
            except (FileNotFoundError, NotADirectoryError):
                fate = "was deleted, moved or unmounted"
            except OSError as error:
                fate = f"cannot be reached ({error.strerror})"
            return f"{bytes(path).decode(errors='replace')} {fate}{self._advice}"
        return ""

    def check(self) -> None:
        if problem := self.problem():
            raise FailedPrecondition(problem)
