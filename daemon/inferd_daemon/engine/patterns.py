"""Names in which `*` stands for any text, by which a session keeps and carries outputs."""

import re
from collections.abc import Iterable, Mapping, Sequence

from inferd.errors import InvalidArgument

_MOST_STARS = 3
"""Each multiplies the time that a match can take."""
_MOST_RULES = 1024
_LONGEST = 1024


class Carry:
    """Which outputs feed which inputs."""

    def __init__(self, rules: Mapping[str, str]) -> None:
        _check([*rules])
        _check([*rules.values()])
        for output, feeds in rules.items():
            if output.count("*") != feeds.count("*"):
                raise InvalidArgument(
                    f"cannot carry {output!r} to {feeds!r}: the two need as many `*` each"
                )
        self.rules = dict(rules)
        self._rules = [(_compile(output), feeds.split("*")) for output, feeds in rules.items()]

    def targets(self, outputs: Iterable[str]) -> dict[str, str]:
        """Each input that one of a model's outputs feeds, with that output."""
        sources: dict[str, str] = {}
        for output in outputs:
            for target in self._targets_of(output):
                if sources.setdefault(target, output) != output:
                    raise InvalidArgument(
                        f"the session carries both {sources[target]!r} and {output!r} to {target!r}"
                    )
        return sources

    def feeds(self, name: str) -> str | None:
        """The rule, if any, that has an input of this name on its right."""
        return next(
            (f"{a!r} to {b!r}" for a, b in self.rules.items() if _compile(b).fullmatch(name)), None
        )

    def _targets_of(self, output: str) -> Iterable[str]:
        for pattern, parts in self._rules:
            if match := pattern.fullmatch(output):
                yield "".join(a + b for a, b in zip(parts, [*match.groups(), ""], strict=True))


def expand(patterns: Sequence[str], names: Iterable[str]) -> list[str]:
    """The names that fit. A pattern that none fits stays as it is, for the caller to refuse."""
    _check(patterns)
    found = []
    for pattern in patterns:
        fitting = filter(_compile(pattern).fullmatch, names) if "*" in pattern else ()
        found += [*fitting] or [pattern]
    return found


def _check(patterns: Sequence[str]) -> None:
    if len(patterns) > _MOST_RULES:
        raise InvalidArgument(f"at most {_MOST_RULES} names can be kept or carried; use a `*`")
    for pattern in patterns:
        if pattern.count("*") > _MOST_STARS or len(pattern) > _LONGEST:
            raise InvalidArgument(
                f"{pattern!r:.80} has more than {_MOST_STARS} `*` or {_LONGEST} characters"
            )


def _compile(pattern: str) -> re.Pattern[str]:
    return re.compile("(.*)".join(map(re.escape, pattern.split("*"))), re.DOTALL)
