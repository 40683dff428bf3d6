"""Loading settings: a flag beats an INFERD_* variable, which beats the config file."""

import difflib
import os
import re
import tomllib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, get_args

import msgspec

from inferd.errors import InvalidArgument
from inferd.files import decode_text
from inferd.units import parse_duration, parse_size
from inferd_daemon.config.settings import (
    DESCRIPTIONS,
    FIELDS,
    Location,
    Seconds,
    Settings,
    Size,
    is_repeatable,
)

_HEADER = re.compile(r"\s*\[\[?([^\]]+)\]")
_KEY = re.compile(r"""\s*((?:[\w.\s-]|"[^"]*"|'[^']*')+)=""")


class Source(NamedTuple):
    """What the settings were loaded from, so that a reload can read them again."""

    flags: Mapping[str, Any]
    config: Path | None
    defaults: Mapping[str, str] | None = None


def users_file() -> Path:
    """The config file of a user's service, and of a daemon that a program starts."""
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "inferd/inferd.toml")


def load(
    flags: Mapping[str, Any], config: Path | None, defaults: Mapping[str, str] | None = None
) -> Settings:
    """Merge the three sources. An error names the source of the value that is wrong."""
    values = _from_file(ConfigFile(config)) if config else {}
    for name in DESCRIPTIONS:
        variable = f"INFERD_{name.upper()}"
        if flags.get(name) is not None:
            values[name] = _setting(name, flags[name], "--" + name.replace("_", "-"), Path.cwd())
        elif text := os.environ.get(variable):
            value = [part.strip() for part in text.split(",")] if is_repeatable(name) else text
            values[name] = _setting(name, value, variable, Path.cwd())
        elif defaults and name in defaults and name not in values:
            values[name] = _setting(name, defaults[name], name, Path.cwd())
    return Settings(**values)


class ConfigFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self._text = decode_text(path.read_bytes())
            self.table = tomllib.loads(self._text)
        except OSError as error:
            raise InvalidArgument(f"cannot read {path}: {error.strerror}") from None
        except (ValueError, RecursionError) as error:
            raise InvalidArgument(f"{path} is not valid TOML: {error}") from None

    def place(self, *keys: str) -> str:
        """Where a key is, or else its nearest table, as in `inferd.toml, line 12`.

        The text is searched, since tomllib keeps no line numbers.
        """
        for length in range(len(keys), 0, -1):
            if number := self._first_lines.get(keys[:length]):
                return f"{self.path}, line {number}"
        return str(self.path)

    @cached_property
    def _first_lines(self) -> dict[tuple[str, ...], int]:
        """The line on which each key, and each table around one, first appears."""
        lines, table = dict[tuple[str, ...], int](), list[str]()
        for number, line in enumerate(self._text.split("\n"), start=1):
            if header := _HEADER.match(line):
                found = table = _split(header[1]) or table
            elif key := _KEY.match(line):
                found = table + _split(key[1])
            else:
                continue
            for length in range(len(found)):
                lines.setdefault(tuple(found[: length + 1]), number)
        return lines


def _from_file(file: ConfigFile) -> dict[str, Any]:
    values, base = {}, file.path.absolute().parent
    for name, value in file.table.items():
        if name not in FIELDS:
            hint = _suggest(name, FIELDS) or "`inferd --help` lists them"
            raise InvalidArgument(f"{file.place(name)}: there is no setting {name!r}; {hint}")
        if name in DESCRIPTIONS:
            value = [value] if is_repeatable(name) and isinstance(value, str) else value
            values[name] = _setting(name, value, f"{file.place(name)}: {name}", base)
        elif isinstance(value, dict):
            values[name] = {key: _entry(file, name, key, base) for key in value}
        else:
            raise InvalidArgument(f"{file.place(name)}: {name} is a table; write [{name}.NAME]")
    return values


def _entry(file: ConfigFile, table: str, name: str, base: Path) -> Any:
    """Convert an entry such as `[models.NAME]`, key by key so that an error can give the line."""
    kind, value = get_args(FIELDS[table])[1], file.table[table][name]
    if isinstance(value, dict) and issubclass(kind, msgspec.Struct):
        fields = {each.encode_name: each.type for each in msgspec.structs.fields(kind)}
        for key, item in value.items():
            place = file.place(table, name, key)
            if key not in fields:
                hint = _suggest(key, fields) or f"it takes {', '.join(fields)}"
                if key in DESCRIPTIONS:
                    hint = "a setting of the daemon goes above the first table"
                raise InvalidArgument(f"{place}: [{table}.{name}] has no key {key!r}; {hint}")
            _convert(item, fields[key], f"{place}: {table}.{name}.{key}", base)
    return _convert(value, kind, f"{file.place(table, name)}: {table}.{name}", base)


def _split(dotted: str) -> list[str]:
    keys: list[str] = []
    with suppress(tomllib.TOMLDecodeError):
        nested: Any = tomllib.loads(f"{dotted} = 0")
        while nested:
            ((key, nested),) = nested.items()
            keys.append(key)
    return keys


def _suggest(wrong: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(wrong.lower(), list(known), n=1)
    return f"did you mean {close[0]!r}?" if close else ""


def _setting(name: str, value: Any, origin: str, base: Path) -> Any:
    if value == "" and getattr(Settings(), name) is None:
        return None
    return _convert(value, FIELDS[name], origin, base, f" ({DESCRIPTIONS[name]})")


def _convert(value: Any, kind: Any, origin: str, base: Path, meaning: str = "") -> Any:
    def custom(kind: type, value: Any) -> Any:
        if kind is Size:
            return Size(parse_size(value))
        if kind is Seconds:
            return Seconds(parse_duration(value))
        if not isinstance(value, str) or not value or "\0" in value:
            raise InvalidArgument(f"{value!r} is not a path")
        try:
            path = base / Path(value).expanduser()
        except RuntimeError:
            raise InvalidArgument(f"{value!r} is in the home folder of no known user") from None
        return Location(value if "://" in value else path) if kind is Location else path

    try:
        return msgspec.convert(value, kind, strict=False, dec_hook=custom)
    except msgspec.ValidationError as error:
        raise InvalidArgument(f"{origin}: {error}{meaning}") from None
    except InvalidArgument as error:
        raise InvalidArgument(f"{origin}: {error}") from None
