"""The files that a session has mapped, which anything could write to while it runs."""

import os
import weakref

from inferd_daemon import disk
from inferd_daemon.ipc.artifacts import Artifact


class MappedFile:
    """Held open, since a session goes on reading a file that has been deleted."""

    def __init__(self, path: str, changed_ns: int, checksum: str) -> None:
        self._fd, self._changed_ns, self._checksum = (
            os.open(path, os.O_RDONLY),
            changed_ns,
            checksum,
        )
        weakref.finalize(self, os.close, self._fd)

    def is_sound(self) -> bool:
        """Costs one `fstat`, unless the file has been touched in any way."""
        if (changed_ns := os.fstat(self._fd).st_ctime_ns) != self._changed_ns:
            if disk.checksum(f"/proc/self/fd/{self._fd}") != self._checksum:
                return False
            self._changed_ns = changed_ns
        return True


def mapped_files(artifact: Artifact) -> list[MappedFile]:
    """The ONNX file itself is read once, and not mapped."""
    return [
        MappedFile(path, seal.stamp.changed_ns, seal.checksum)
        for path, seal in artifact.seals.items()
        if path != artifact.path
    ]
