"""Sizes and durations, as people write and read them."""

import re

from inferd.errors import InvalidArgument

_NUMBER = r"(\d+(?:\.\d*)?|\.\d+)\s*"
_BYTES = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("", 1024), ("i", 1024), ("ib", 1024), ("b", 1000))
}
_SECONDS = {"us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}


def parse_size(size: str | int) -> int:
    """Bytes in `512MB` (powers of 1000), or in `2GiB` or `2G` (powers of 1024)."""
    match = re.fullmatch(_NUMBER + "([a-z]*)", str(size).strip().lower())
    if not match or match[2] not in _BYTES or float(match[1]) * _BYTES[match[2]] >= 2**63:
        raise InvalidArgument(f"{size!r} is not a size; write it like 512MB or 2GiB")
    return round(float(match[1]) * _BYTES[match[2]])


def parse_duration(duration: str | float) -> float:
    """Seconds in `250ms`, `90s` or `1h30m`. A bare number is in seconds."""
    text = (f"{duration:f}" if isinstance(duration, float) else str(duration)).strip().lower()
    if re.fullmatch(_NUMBER, text):
        text += "s"
    part = _NUMBER + r"([a-zµ]+)\s*"
    parts = re.findall(part, text) if re.fullmatch(f"(?:{part})+", text) else []
    if parts and all(unit in _SECONDS for _, unit in parts):
        seconds: float = sum(float(number) * _SECONDS[unit] for number, unit in parts)
        if seconds < 1e9:
            return seconds
    raise InvalidArgument(f"{duration!r} is not a duration; write it like 250ms, 90s or 5m")


def format_size(size: float) -> str:
    """Write a number of bytes as `90.4 MB`."""
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= scale - scale // 20_000:  # From where the unit below would show 1000.0.
            return f"{size / scale:.1f} {unit}"
    return f"{size:.0f} B"


def format_duration(seconds: float) -> str:
    """Write a number of seconds to about three figures, as `3.42 ms` or `2.5 h`."""
    for unit, scale in (("d", 86400), ("h", 3600), ("min", 60)):
        if abs(seconds) >= 2 * scale:
            return f"{seconds / scale:.1f} {unit}"
    for unit, fraction in (("s", 1.0), ("ms", 1e-3)):
        if (number := abs(seconds) / fraction) >= 0.9995:
            decimals = 2 if number < 9.995 else 1 if number < 99.95 else 0
            return f"{seconds / fraction:.{decimals}f} {unit}"
    return f"{seconds * 1e6:.0f} µs"


def format_microseconds(microseconds: float) -> str:
    return format_duration(microseconds / 1e6)
