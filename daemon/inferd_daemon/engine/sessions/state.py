"""What callers keep in the engine between calls: pinned versions and stored tensors.

A session belongs to one lane and ends with it. No frame can name a session, so no caller can reach
another's, and only the lane's own thread changes one.
"""

import itertools
import os
import re
import threading
import time
from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from typing import TypeAlias
from weakref import WeakKeyDictionary

from inferd.errors import InvalidArgument, Overloaded, ResourceExhausted
from inferd.types import SessionInfo
from inferd.units import format_size
from inferd.wire.frames import Step, TensorRef, Value
from inferd_daemon import memory
from inferd_daemon.engine.residency.cache import Resident, WarmCache
from inferd_daemon.engine.tracing.sinks import AttachedSink
from inferd_daemon.ipc.commands import EngineSettings
from inferd_daemon.ipc.counters import SessionTotals
from inferd_daemon.ipc.limits import MAX_ID
from inferd_daemon.runtime.binding import StoredTensor
from inferd_daemon.runtime.calls import new_id
from inferd_daemon.sinks import Interest

_MAX_STARS = 3
"""Each `*` in a pattern multiplies the time that a match can take."""
_MAX_RULES = 1024
_MAX_PATTERN = 1024
Key: TypeAlias = int | str
"""A handle's id, or the name of the input that a carried tensor feeds."""
_WORTH_GIVING_BACK = 16 << 20
_ids = itertools.count((int.from_bytes(os.urandom(3)) >> 4) + 1)
"""One count for all sessions, so that a handle of another is refused and not misread."""


class Sessions:
    """An engine's open sessions, and the limits on their number and size."""

    def __init__(self, settings: EngineSettings, models: WarmCache, totals: SessionTotals) -> None:
        self.settings, self.models, self._totals = settings, models, totals
        self._lock = threading.Lock()
        self._open: dict[Session, None] = {}
        self._size = 0
        totals.write(0, 0)

    def open(self, step: Step, caller: str) -> "Session":
        session = Session(self, step.session_id[:MAX_ID] or new_id(), caller, Carry(step.carry))
        with self._lock:
            if len(self._open) >= (limit := self.settings.max_sessions):
                raise Overloaded(
                    f"{limit} sessions are open, which is the daemon's max_sessions; "
                    "try again later"
                )
            self._open[session] = None
            self._totals.write(len(self._open), self._size)
        return session

    def resize(self, session: "Session", size: int) -> None:
        """Record a session's new size, and refuse growth past a limit."""
        settings, growth = self.settings, size - session.size
        if growth > 0 and size > settings.max_session_size:
            raise ResourceExhausted(
                f"the session would keep {format_size(size)}, and the daemon's max_session_size "
                f"is {format_size(settings.max_session_size)}; release some handles"
            )
        with self._lock:
            if growth > 0 and self._size + growth > settings.total_session_size:
                raise Overloaded(
                    f"the sessions on {settings.device} would keep "
                    f"{format_size(self._size + growth)}, and the daemon's total_session_size is "
                    f"{format_size(settings.total_session_size)}; try again later"
                )
            self._size, session.size = self._size + growth, size
            self._totals.write(len(self._open), self._size)

    def forget(self, session: "Session") -> None:
        with self._lock:
            del self._open[session]
        self.resize(session, 0)

    def any_used_within(self, seconds: float) -> bool:
        return any(session.idle < seconds for session in self.describe())

    def describe(self) -> list[SessionInfo]:
        with self._lock:
            return [session.describe() for session in self._open]


class Session:
    def __init__(self, sessions: Sessions, id: str, caller: str, carry: "Carry") -> None:
        self._sessions, self.id, self._caller, self.carry = sessions, id, caller, carry
        self.tensors: dict[Key, StoredTensor] = {}
        self.size = self.steps = 0
        self.interests: MutableMapping[AttachedSink, Interest | None] = WeakKeyDictionary()
        """What each sink chose when it first saw the session, which holds for all its steps."""
        self.is_over = False
        self.idle_since: float | None = None
        self._start = time.monotonic()
        self._pins: dict[tuple[str, int], Resident] = {}
        """By name and version: both the version that was asked for and the one that it meant."""
        self._residents: list[Resident] = []
        self.have_run: set[Resident] = set()
        self._carried: dict[Resident, dict[str, str]] = {}

    def pin(self, name: str, version: int) -> Resident:
        """The version that the name meant when the session first used it, which stays warm."""
        if (name, version) not in self._pins:
            resident = self._sessions.models.acquire(name, version, for_session=True)
            self._residents.append(resident)
            self._pins[name, version] = self._pins.setdefault((name, resident.version), resident)
            self._pins.setdefault((name, 0), resident)
        return self._pins[name, version]

    def carried(self, resident: Resident) -> dict[str, str]:
        """Each input that an output of this version feeds, with that output."""
        if resident not in self._carried:
            outputs = resident.artifact.description.outputs
            self._carried[resident] = self.carry.targets(spec.name for spec in outputs)
        return self._carried[resident]

    def unclaimed(self) -> list[str]:
        """The carried tensors that none of its models has an input for."""
        inputs = {
            spec.name for each in self._residents for spec in each.artifact.description.inputs
        }
        return [key for key in self.tensors if isinstance(key, str) and key not in inputs]

    def find(self, value: Value) -> StoredTensor:
        if not isinstance(value, TensorRef):
            raise InvalidArgument("only a handle can be read")
        if not (tensor := self.tensors.get(value.id)):
            raise InvalidArgument(f"handle {value.id} was released, or is not this session's")
        return tensor

    def keep(self, tensors: Mapping[Key, StoredTensor]) -> None:
        """Store all the tensors, replacing any under the same keys; or past a limit, store none."""
        replaced = sum(self.tensors[key].size for key in tensors if key in self.tensors)
        self._sessions.resize(
            self, self.size - replaced + sum(tensor.size for tensor in tensors.values())
        )
        self.tensors.update(tensors)

    def release(self, ids: Iterable[int]) -> None:
        freed = sum(self.tensors.pop(id).size for id in ids if id in self.tensors)
        self._sessions.resize(self, self.size - freed)

    def close(self) -> None:
        if not self.is_over:
            self.is_over, size = True, self.size
            self.tensors.clear()  # Before the models go, from whose allocators they came.
            for resident in self._residents:
                self._sessions.models.release_from_session(resident)
            self._sessions.forget(self)
            if size > _WORTH_GIVING_BACK:
                memory.give_back()

    def describe(self) -> SessionInfo:
        """Unlike the other methods, this may be called on any thread."""
        now = time.monotonic()
        return SessionInfo(
            id=self.id,
            caller=self._caller,
            device=self._sessions.settings.device,
            models=tuple({f"{each.name}:{each.version}": None for each in self._residents}),
            steps=self.steps,
            tensors=len(self.tensors),
            size=self.size,
            age=now - self._start,
            idle=max(now - (self.idle_since or now), 0),
        )


def new_handle(tensor: StoredTensor) -> TensorRef:
    return TensorRef(next(_ids), tensor.code, tensor.shape)


class Carry:
    """The rules for which outputs feed which inputs. A `*` in a name stands for any text."""

    def __init__(self, rules: Mapping[str, str]) -> None:
        _check_patterns([*rules])
        _check_patterns([*rules.values()])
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
        for pattern, pieces in self._rules:
            if match := pattern.fullmatch(output):
                yield "".join(a + b for a, b in zip(pieces, [*match.groups(), ""], strict=True))


def expand(patterns: Sequence[str], names: Iterable[str]) -> list[str]:
    """The names that match. A pattern with no match stays as it is, for the caller to refuse."""
    _check_patterns(patterns)
    found = []
    for pattern in patterns:
        fitting = filter(_compile(pattern).fullmatch, names) if "*" in pattern else ()
        found += [*fitting] or [pattern]
    return found


def _check_patterns(patterns: Sequence[str]) -> None:
    if len(patterns) > _MAX_RULES:
        raise InvalidArgument(f"at most {_MAX_RULES} names can be kept or carried; use a `*`")
    for pattern in patterns:
        if pattern.count("*") > _MAX_STARS or len(pattern) > _MAX_PATTERN:
            raise InvalidArgument(
                f"{pattern!r:.80} has more than {_MAX_STARS} `*` or {_MAX_PATTERN} characters"
            )


def _compile(pattern: str) -> re.Pattern[str]:
    return re.compile("(.*)".join(map(re.escape, pattern.split("*"))), re.DOTALL)
