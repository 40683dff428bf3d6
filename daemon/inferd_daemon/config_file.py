"""Reading a TOML file, and finding the line that a key is on, which tomllib does not keep."""

import operator
import re
import tomllib
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import Any

from inferd.errors import InvalidArgument
from inferd.files import decode_text

_HEADER = re.compile(r"\s*\[\[?([^\]]+)\]")
_KEY = re.compile(r"""\s*((?:[\w.\s-]|"[^"]*"|'[^']*')+)=""")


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
        """Such as `inferd.toml, line 12`: the key's, or else its nearest table's."""
        best, table = (0, 0), list[str]()
        for number, line in enumerate(self._text.split("\n"), start=1):
            if header := _HEADER.match(line):
                found = table = _split(header[1]) or table
            elif key := _KEY.match(line):
                found = table + _split(key[1])
            else:
                continue
            shared = takewhile(bool, map(operator.eq, found, keys))
            best = max(best, (sum(shared), -number))
        return f"{self.path}, line {-best[1]}" if best[0] else str(self.path)


def _split(dotted: str) -> list[str]:
    keys: list[str] = []
    with suppress(tomllib.TOMLDecodeError):
        nested: Any = tomllib.loads(f"{dotted} = 0")
        while nested:
            ((key, nested),) = nested.items()
            keys.append(key)
    return keys
