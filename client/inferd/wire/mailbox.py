"""Bare frames through a lane's memory, for a lone caller whose calls follow each other at once.

Both ends poll then anyway, and the socket would cost as much as a small model's run.

1. A bare answer may carry a *token*, which says that the engine is about to poll.
2. The client posts its next call under that token, and polls for an answer under the same one.
3. Before it sleeps, the client *rings*: it sends the token by the socket, and from then on reads
   only the socket. The engine takes the call if it had missed it, or else sends its answer again.

So no call is missed or run twice, whatever the timing. Each end writes only in its own turn, when
the memory holds no payload. The token and a checksum tell a whole frame from a part, or from data.
"""

import mmap
import os
import struct
from time import perf_counter
from zlib import crc32

from inferd.wire.frames import BARE, MAX_PLANS, Request, Step
from inferd.wire.lane import REQUESTS, SPIN_SECONDS, Lane

TOKEN = slice(8, 16)
"""Its place in a bare answer."""
NO_TOKEN = bytes(8)

_HEAD = struct.Struct("<8sIH2x")
"""The token, and the frame's checksum and length."""
_CALL, _ANSWER = 0, 4096
_ROOM = _ANSWER - _HEAD.size
_RING = bytes([BARE, MAX_PLANS])


def exchange(lane: Lane, token: bytes, frame: bytes) -> bytes | None:
    """The client's end. Returns the answer, or None if that will come by the socket."""
    if len(frame) > _ROOM:
        lane.send(frame)
        return None
    memory, poll = lane.arena.memory, lane.poll
    _post(memory, _CALL, token, frame)
    until = perf_counter() + SPIN_SECONDS
    while not (answer := _take(memory, _ANSWER, token)):
        if poll(0):
            break
        if perf_counter() > until:
            lane.send(_RING + token)
            break
    return answer


class Mailbox:
    """The engine's end."""

    def __init__(self, lane: Lane) -> None:
        self._lane, self._count = lane, int.from_bytes(os.urandom(7))
        self._has_room = len(lane.arena.memory) >= 2 * _ANSWER
        self._offered = self._taken = NO_TOKEN
        """The token for the next call, and the one that this call was posted under."""
        self._posted = NO_TOKEN, b""

    def new_token(self) -> bytes:
        self._count += 1
        self._offered = self._count.to_bytes(8) if self._has_room else NO_TOKEN
        return self._offered

    def receive(self, should_spin: bool) -> Request | Step | bytes:
        """Wait for the next request, whichever way it comes."""
        lane, token, self._taken = self._lane, self._offered, NO_TOKEN
        self._offered = NO_TOKEN
        if should_spin and token is NO_TOKEN:
            lane.spin()
        elif token is not NO_TOKEN:
            memory, poll, until = lane.arena.memory, lane.poll, perf_counter() + SPIN_SECONDS
            while not (frame := _take(memory, _CALL, token)):
                if poll(0) or not should_spin or perf_counter() > until:
                    break
            else:
                self._taken = token
                return frame
        while type(request := lane.receive(REQUESTS)) is bytes and request.startswith(_RING):
            rung = request.removeprefix(_RING)
            if rung == token != NO_TOKEN and (frame := _take(lane.arena.memory, _CALL, token)):
                return frame
            if rung == self._posted[0] != NO_TOKEN:
                lane.send(self._posted[1])
        return request

    def answer(self, frame: bytes) -> None:
        if self._taken is NO_TOKEN or len(frame) > _ROOM:
            return self._lane.send(frame)
        self._posted = self._taken, frame
        return _post(self._lane.arena.memory, _ANSWER, self._taken, frame)


def _post(memory: mmap.mmap, place: int, token: bytes, frame: bytes) -> None:
    letter = _HEAD.pack(token, crc32(token + frame), len(frame)) + frame
    memory[place : place + len(letter)] = letter


def _take(memory: mmap.mmap, place: int, token: bytes) -> bytes | None:
    found, checksum, size = _HEAD.unpack_from(memory, place)
    if found != token:
        return None
    frame = memory[place + _HEAD.size : place + _HEAD.size + size]
    return frame if crc32(token + frame) == checksum else None
