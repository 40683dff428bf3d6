"""As much of HTTP/2 as gRPC needs, for a socket that carries one stream at a time.

grpcio's core has threads and locks that do not survive a fork, and the `h2` package drops a call
that is under way when the server says that it is stopping. This has no thread and no shared state:
it reads and writes only while its caller waits.
"""

import mmap
import socket
import struct
from contextlib import nullcontext

import hpack

from inferd.errors import timed_out
from inferd.forks import no_fork
from inferd.transport.waiting import Deadline, Waiter, is_ready, time_left, within

QUIET_SECONDS, PING_SECONDS = 30.0, 20.0
"""Over TCP: how long a peer may be silent before it gets a ping, and how long it has to answer."""

_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_HEAD = struct.Struct(">IBI")
"""A frame's length and type, its flags, and its stream."""
_WORD, _SETTING = struct.Struct(">I"), struct.Struct(">HI")
_DATA, _HEADERS, _RST_STREAM, _SETTINGS = 0, 1, 3, 4
_PING, _GOAWAY, _WINDOW_UPDATE, _CONTINUATION = 6, 7, 8, 9
_END_STREAM, _ACK, _END_HEADERS, _PADDED, _PRIORITY = 1, 1, 4, 8, 32
_TABLE_SIZE, _ENABLE_PUSH, _INITIAL_WINDOW, _MAX_FRAME = 1, 2, 4, 5
_CANCEL = 8
_FIRST_WINDOW, _LARGEST_WINDOW, _LARGEST_FRAME = 65535, 2**31 - 1, 2**24 - 1
_READ_SIZE = 256 << 10


class Http2:
    """Its methods raise OSError when the connection or the stream is lost."""

    def __init__(self, sock: socket.socket, waiter: Waiter) -> None:
        self._socket, self._waiter = sock, waiter
        self._guard = nullcontext() if type(sock) is socket.socket else no_fork  # For OpenSSL.
        self._sends_pings = sock.family != socket.AF_UNIX
        self._buffer = memoryview(mmap.mmap(-1, _READ_SIZE, mmap.MAP_PRIVATE))  # Untouched is free.
        self._inbox, self._outbox = bytearray(), bytearray(_PREFACE)
        self._encoder, self._decoder = hpack.Encoder(), hpack.Decoder()
        self._header_block, self._header_flags = b"", 0
        self._max_frame = 16384
        self._window = self._stream_window = self._new_stream_window = _FIRST_WINDOW
        """How much the peer will take: in all, on this stream, and on a new one."""
        self._unacknowledged = self._stream_unacknowledged = 0
        self._stream = -1
        self._is_greeted = self._is_going_away = False
        self._loss = ""
        self.has_ended = True
        """Whether the peer has ended the stream."""
        self.headers: dict[str, str] = {}
        """Of the response, with its trailers."""
        self.data = bytearray()
        """The part of the response's body that has come and has not been taken."""

    async def greet(self, deadline: Deadline) -> None:
        """The windows are wide open: the socket's own buffers hold the peer back."""
        settings = {_ENABLE_PUSH: 0, _INITIAL_WINDOW: _LARGEST_WINDOW, _MAX_FRAME: _LARGEST_FRAME}
        self._queue(_SETTINGS, 0, 0, b"".join(_SETTING.pack(*each) for each in settings.items()))
        self._queue(_WINDOW_UPDATE, 0, 0, _WORD.pack(_LARGEST_WINDOW - _FIRST_WINDOW))
        while not self._is_greeted:
            await self.advance(deadline)

    def is_usable(self) -> bool:
        """Whether a new call can go here, after all that came while it was idle."""
        try:
            if is_ready(self._socket, 0):
                self._read()
        except OSError:
            return False
        return not self._is_going_away and self._stream < 2**31 - 2

    def open_stream(self, headers: list[tuple[str, str]]) -> None:
        """Begin a request, and cancel the one before it."""
        if self._stream > 0 and not self._loss:
            self._queue(_RST_STREAM, 0, self._stream, _WORD.pack(_CANCEL))
        self._stream += 2
        self._stream_window, self._stream_unacknowledged = self._new_stream_window, 0
        self.has_ended, self._loss, self.headers, self.data = False, "", {}, bytearray()
        self._queue(_HEADERS, _END_HEADERS, self._stream, self._encoder.encode(headers, False))

    async def send(self, data: bytes, deadline: Deadline, *, is_last: bool = False) -> None:
        """It stops early if the peer ends the stream, which is how a refusal comes."""
        rest = memoryview(data)
        while not self.has_ended:
            while rest and (room := min(self._window, self._stream_window, self._max_frame)) > 0:
                part, rest = rest[:room], rest[room:]
                self._queue(_DATA, is_last and not rest, self._stream, part)
                self._window -= len(part)
                self._stream_window -= len(part)
            if is_last and not data:
                self._queue(_DATA, _END_STREAM, self._stream, b"")
                is_last = False
            self._write()
            if not rest and not self._outbox:
                return
            await self.advance(deadline)

    async def advance(self, deadline: Deadline) -> None:
        """Wait until more can be written or read, and do so."""
        if not await self._wait(QUIET_SECONDS, deadline):
            self._queue(_PING, 0, 0, bytes(8))
            self._write()
            if not await self._wait(PING_SECONDS, deadline):
                raise ConnectionAbortedError("it fell silent")
        self._read()
        self._write()

    def check_stream(self) -> None:
        if self._loss:
            raise ConnectionAbortedError(self._loss)

    async def _wait(self, seconds: float, deadline: Deadline) -> bool:
        until = within(seconds, deadline) if self._sends_pings else deadline
        if await self._waiter.until_ready(self._socket, until, to_write=bool(self._outbox)):
            return True
        if until == deadline or time_left(deadline) == 0:
            raise timed_out()
        return False

    def _queue(self, kind: int, flags: int, stream: int, body: bytes | memoryview) -> None:
        self._outbox += _HEAD.pack(len(body) << 8 | kind, flags, stream)
        self._outbox += body

    def _write(self) -> None:
        try:
            while self._outbox:
                with self._guard:
                    del self._outbox[: self._socket.send(self._outbox)]
        except OSError as error:
            if not would_block(error):
                self._outbox.clear()  # A read will say why, after any last words from the peer.

    def _read(self) -> None:
        """The buffer has room for a whole TLS record, so no bytes stay where no poll sees them."""
        try:
            with self._guard:
                count = self._socket.recv_into(self._buffer)
        except OSError as error:
            if would_block(error):
                return
            raise
        if not count:
            raise ConnectionResetError("it hung up")
        self._inbox += self._buffer[:count]
        self._take_frames()

    def _take_frames(self) -> None:
        inbox = self._inbox
        while len(inbox) >= _HEAD.size:
            word, flags, stream = _HEAD.unpack_from(inbox)
            if not self._is_greeted and word & 0xFF != _SETTINGS:
                raise ConnectionAbortedError("it does not speak HTTP/2")
            if len(inbox) < (end := _HEAD.size + (word >> 8)):
                return
            body = inbox[_HEAD.size : end]
            del inbox[:end]
            try:
                self._take_frame(word & 0xFF, flags, stream, body)
            except (struct.error, IndexError, ValueError, hpack.HPACKError):
                raise ConnectionAbortedError("it sent a malformed frame") from None

    def _take_frame(self, kind: int, flags: int, stream: int, body: bytearray) -> None:
        is_ours = stream == self._stream
        if kind == _DATA:
            self._acknowledge(len(body), is_ours)
            if is_ours:
                self.data += _without_padding(body, flags)
                self.has_ended |= bool(flags & _END_STREAM)
        elif kind in (_HEADERS, _CONTINUATION):
            self._take_headers(kind, flags, is_ours, body)
        elif kind == _WINDOW_UPDATE:
            (more,) = _WORD.unpack(body)
            self._window += more * (stream == 0)
            self._stream_window += more * is_ours
        elif kind == _SETTINGS and not flags & _ACK:
            self._take_settings(dict(_SETTING.iter_unpack(body)))
        elif kind == _PING and not flags & _ACK:
            self._queue(_PING, _ACK, 0, bytes(body))
        elif kind == _RST_STREAM and is_ours:
            self._lose("its stream was reset")
        elif kind == _GOAWAY:
            self._is_going_away = True
            if _WORD.unpack_from(body)[0] < self._stream:
                self._lose("it is going away")

    def _take_headers(self, kind: int, flags: int, is_ours: bool, body: bytearray) -> None:
        if kind == _HEADERS:
            self._header_flags = flags
            body = _without_padding(body, flags)[5 if flags & _PRIORITY else 0 :]
        self._header_block += body
        if flags & _END_HEADERS:
            # A cancelled stream's are decoded too, since each may add to the decoder's table.
            found = self._decoder.decode(self._header_block)
            self._header_block = b""
            if is_ours:
                self.headers.update(found)  # type: ignore[arg-type]
                self.has_ended |= bool(self._header_flags & _END_STREAM)

    def _take_settings(self, settings: dict[int, int]) -> None:
        window = settings.get(_INITIAL_WINDOW, self._new_stream_window)
        self._stream_window += window - self._new_stream_window
        self._new_stream_window = window
        self._max_frame = settings.get(_MAX_FRAME, self._max_frame)
        if _TABLE_SIZE in settings:
            self._encoder.header_table_size = min(settings[_TABLE_SIZE], 4096)
        self._is_greeted = True
        self._queue(_SETTINGS, _ACK, 0, b"")

    def _acknowledge(self, size: int, is_ours: bool) -> None:
        """Open the windows again once they are half used."""
        self._unacknowledged += size
        self._stream_unacknowledged += size * is_ours
        if self._unacknowledged > _LARGEST_WINDOW // 2:
            self._queue(_WINDOW_UPDATE, 0, 0, _WORD.pack(self._unacknowledged))
            if self._stream_unacknowledged:
                self._queue(
                    _WINDOW_UPDATE, 0, self._stream, _WORD.pack(self._stream_unacknowledged)
                )
            self._unacknowledged = self._stream_unacknowledged = 0

    def _lose(self, how: str) -> None:
        if not self.has_ended:
            self.has_ended, self._loss = True, how


def would_block(error: OSError) -> bool:
    """Also for ssl's `SSLWantReadError` and `SSLWantWriteError`, without importing that module."""
    return isinstance(error, BlockingIOError) or type(error).__name__.startswith("SSLWant")


def _without_padding(body: bytearray, flags: int) -> bytearray:
    return body[1 : len(body) - body[0]] if flags & _PADDED else body
