"""A session of the blocking client."""

from typing import Self

from inferd.client import sessions
from inferd.transport.waiting import blocking


class Session:
    """Made by `Client.session`. It takes one call at a time, and others wait their turn."""

    def __init__(self, calls: sessions.Session) -> None:
        self._calls = calls
        self.id = calls.id
        """What traces and `infer-ctl top` call it."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    infer = blocking(sessions.Session.infer)
    pin = blocking(sessions.Session.pin)
    upload = blocking(sessions.Session.upload)
    read = blocking(sessions.Session.read)
    release = blocking(sessions.Session.release)
    close = blocking(sessions.Session.close)
