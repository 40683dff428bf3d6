"""The names that the daemon serves, as it stores them."""

import itertools
from collections import defaultdict
from collections.abc import Sequence, Set
from datetime import datetime

from msgspec import Struct
from msgspec.structs import replace

from inferd.errors import FailedPrecondition, NotFound
from inferd.types import File, ModelOptions, TextModel, Tuning
from inferd_daemon.ipc.artifacts import Description
from inferd_daemon.repository.config import TritonConfig
from inferd_daemon.storage.blobs import content_digest
from inferd_daemon.storage.database import Database
from inferd_daemon.storage.state import Table


class Version(Struct, frozen=True, kw_only=True):
    number: int
    files: tuple[File, ...]
    options: ModelOptions
    source: str
    create_time: datetime
    description: Description
    """This field and the next three describe the version as loaded, until it is placed again."""
    device: str = "cpu"
    provider: str = "cpu"
    placement: str = ""
    replaced: int = 0
    """The version that was current before it."""
    tunings: dict[str, Tuning] = {}
    """By `Hello.fingerprint`, so that each holds only where it was measured."""
    set_aside: str = ""
    """Why the version is in quarantine, or empty if it is not."""
    triton: TritonConfig = TritonConfig()
    programs: tuple[str, ...] = ()
    """For a shared model, the programs that get this version while `stands_for` is current."""
    stands_for: int = 0
    text: TextModel | None = None

    @property
    def forms(self) -> list["Version"]:
        """The version with each rewritten file of its tunings in the place of its own."""
        files = (tuning.file for tuning in self.tunings.values())
        return [replace(self, files=(file,), tunings={}) for file in files if file]

    @property
    def digest(self) -> str:
        return content_digest(self.files)

    def check_in_service(self, name: str) -> None:
        if self.set_aside:
            raise FailedPrecondition(
                f"version {self.number} of model {name!r} is set aside, since {self.set_aside}; "
                f"load it again, or run `infer-ctl model update {name} --reinstate`"
            )


def tokenizer_of(text: TextModel | None) -> list[File]:
    """It is stored as a model's files are, but is no part of what is compiled."""
    return [text.tokenizer] if text and text.tokenizer else []


class Registration(Struct, frozen=True, kw_only=True):
    name: str
    current: int = 0
    versions: tuple[Version, ...] = ()
    """Oldest first."""
    pinned: bool = False
    keep_alive: float | None = None
    temporary: bool = False
    """Whether it lasts only while a client holds a lease on it."""
    shared: str = ""
    """For a model that programs share, the key by which they find it."""
    use_time: datetime | None = None
    """When a program last had a shared model, to within an hour."""

    def version(self, number: int = 0) -> Version:
        """By default, the current one."""
        for version in self.versions:
            if version.number == (number or self.current):
                return version
        numbers = ", ".join(str(version.number) for version in self.versions)
        raise NotFound(f"model {self.name!r} has no version {number}; it has {numbers}")

    def version_for(self, *programs: str) -> Version:
        """The version that these programs get. With none, the current one."""
        own = [each for each in self.versions if each.stands_for == self.current]
        numbers = {next((v.number for v in own if name in v.programs), 0) for name in programs}
        if len(numbers) > 1:
            raise FailedPrecondition(
                f"{' and '.join(programs)} get different versions of model {self.name!r}; "
                "name them one at a time"
            )
        return self.version(*numbers)

    def grouped(self, programs: Sequence[str]) -> list[list[str]]:
        """The programs, by the version that they get. None means all, with [] for the current."""
        own = (v.programs for v in self.versions if v.stands_for == self.current)
        groups = defaultdict[int, list[str]](list)
        for name in programs or itertools.chain(*own):
            groups[self.version_for(name).number].append(name)
        return [*groups.values(), *([] if programs else [[]])]

    def without(self, programs: Set[str]) -> "Registration":
        """A copy in which these programs get the current version."""
        versions = (
            replace(each, programs=tuple(name for name in each.programs if name not in programs))
            if each.stands_for == self.current
            else each
            for each in self.versions
        )
        return replace(self, versions=tuple(v for v in versions if v.programs or not v.stands_for))

    def next_number(self) -> int:
        return self.versions[-1].number + 1 if self.versions else 1

    def with_version(self, version: Version) -> "Registration":
        """A copy with the version added, or replacing the one of the same number."""
        by_number = {other.number: other for other in (*self.versions, version)}
        return replace(self, versions=tuple(by_number[n] for n in sorted(by_number)))

    def trimmed(self, keep: int) -> "Registration":
        """A copy without the oldest versions. The current one and its predecessor go last.

        Programs' versions do not count, and go with the one that they stand for.
        """
        needed = (self.version().replaced, self.current)
        numbers = [version.number for version in self.versions if not version.stands_for]
        kept = sorted(numbers, key=lambda n: needed.index(n) if n in needed else -1)[-keep:]
        versions = tuple(v for v in self.versions if (v.stands_for or v.number) in kept)
        return replace(self, versions=versions)


class Registry(Table[Registration]):
    """Every name that is served. A temporary one is kept only in memory."""

    def __init__(self, database: Database) -> None:
        super().__init__(database, "models", Registration)

    def put(self, key: str, record: Registration, *, anyway: bool = False) -> None:
        if record.temporary:
            self._records[key] = record
        else:
            super().put(key, record, anyway=anyway)

    def delete(self, key: str) -> None:
        if self[key].temporary:
            del self._records[key]
        else:
            super().delete(key)
