"""A copy of a small frame in shared memory, for a reader that is polling.

The frame still goes by the socket, which alone can wake a reader or show that the writer has died.
But a reader that has the copy is at work before that system call is over. A checksum stands in for
the memory barriers that Python lacks, and so a frame that has a payload is never posted.
"""

import struct
from zlib import crc32

SIZE = 8192

_HEAD = struct.Struct("IHI")
"""The frame's number, length and checksum."""
_ROOM = SIZE - _HEAD.size


class Mailbox:
    def __init__(self, memory: memoryview) -> None:
        self._memory = memory

    def post(self, number: int, frame: bytes) -> None:
        if (size := len(frame)) <= _ROOM:
            number &= 0xFFFFFFFF
            letter = _HEAD.pack(number, size, crc32(frame, number)) + frame
            self._memory[: len(letter)] = letter

    def collect(self, number: int) -> bytes | None:
        """That frame, if it has been posted whole."""
        posted, size, checksum = _HEAD.unpack_from(self._memory)
        if posted != number & 0xFFFFFFFF:
            return None
        frame = self._memory[_HEAD.size : _HEAD.size + size].tobytes()
        return frame if size and crc32(frame, posted) == checksum else None
