"""What one check found."""

from typing import Literal

from msgspec import Struct


class Check(Struct, frozen=True):
    name: str
    result: Literal["ok", "absent", "problem"]
    """What is absent is not there to check, and that is no fault."""
    detail: str
    fix: str = ""
