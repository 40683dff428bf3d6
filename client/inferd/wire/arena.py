"""A lane's shared memory."""

import fcntl
import mmap
import os
from typing import Self

from inferd.errors import InvalidArgument

_INITIAL_SIZE = 1 << 20
_KEPT_SIZE = 32 << 20
_SEALS = fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_SEAL

NOTHING = memoryview(b"")


class Arena:
    """A memfd that either end may grow and neither can shrink.

    Touching a mapping past the end of its file raises SIGBUS, so the seal is what lets the engine
    read a client's memory safely.
    """

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self._remap()

    @classmethod
    def create(cls) -> Self:
        fd = os.memfd_create("inferd-lane", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        try:
            os.ftruncate(fd, _INITIAL_SIZE)
            fcntl.fcntl(fd, fcntl.F_ADD_SEALS, _SEALS)
            return cls(fd)
        except OSError:
            os.close(fd)
            raise

    @classmethod
    def adopt(cls, fd: int) -> Self:
        """Take over the other end's memory, if it is sealed."""
        try:
            if fcntl.fcntl(fd, fcntl.F_GET_SEALS) & _SEALS == _SEALS:  # The kernel may add one.
                return cls(fd)
        except (OSError, ValueError):
            pass
        os.close(fd)
        raise InvalidArgument("a lane's memory must be a memfd that is sealed against shrinking")

    def read(self, offset: int, size: int) -> memoryview:
        """Bytes that the other end says it wrote."""
        if not size:
            return NOTHING
        if offset + size > len(self._view):
            self._remap()
            if offset + size > len(self._view):
                raise InvalidArgument(f"{size} bytes at {offset} lie outside the lane's memory")
        return self._view[offset : offset + size]

    def reserve(self, offset: int, size: int) -> memoryview:
        """Room to write in. The file is sparse: only what is written takes memory."""
        if offset + size > len(self._view):
            if offset + size > os.fstat(self.fd).st_size:
                os.ftruncate(self.fd, 1 << (offset + size - 1).bit_length())
            self._remap()
        return self._view[offset : offset + size]

    def trim(self, used: int) -> None:
        """Give back the memory of an unusually large call."""
        if used > _KEPT_SIZE and len(self._view) > _KEPT_SIZE:
            self._map.madvise(mmap.MADV_REMOVE, _KEPT_SIZE)

    def close(self) -> None:
        """Drop the memory. The mapping goes with the last array that looks into it."""
        if self.fd >= 0:
            os.close(self.fd)
            self.fd, self._view = -1, NOTHING
            del self._map

    def _remap(self) -> None:
        self._map = mmap.mmap(self.fd, 0)
        self._map.madvise(mmap.MADV_DONTDUMP)
        self._view = memoryview(self._map)
