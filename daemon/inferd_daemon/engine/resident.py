"""A version of a model, as the warm cache keeps track of it."""

from inferd_daemon.engine.runner import Runner
from inferd_daemon.ipc.artifacts import Artifact
from inferd_daemon.ipc.counters import Row


class Absent(Exception):
    """There is no usable artifact under that name and version. The daemon can make one."""


class Resident:
    """One version of one model."""

    def __init__(self, name: str, version: int, artifact: Artifact, row: Row) -> None:
        self.name, self.version, self.artifact, self.row = name, version, artifact, row
        self.size = artifact.description.memory
        self.runner: Runner | None = None
        self.loading = False
        self.failure: Exception | None = None
        """Why the last load failed, for those who waited for it."""
        self.draining = ""
        """The reason, if it is."""
        self.users = 0
        self.holds = 0
        """How many of its users are sessions."""
        self.doomed = ""
        """Why it will drain once no session holds it, if it will."""
        self.is_damaged = False
        self.last_use_ns = 0
        self.departures = 0

    def reprieve(self) -> None:
        """It is wanted again, and so outlasts the sessions that hold it."""
        if not self.is_damaged:
            self.doomed = ""
