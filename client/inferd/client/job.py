"""A job of the blocking client."""

from collections.abc import Iterator
from typing import Any, Self

from msgspec.structs import asdict

from inferd.client import jobs
from inferd.transport.waiting import finish, iterate
from inferd.types import JobInfo


class Job(JobInfo, frozen=True, dict=True):
    """A job as it stood when it was asked about. Its calls return it as it stands then."""

    @classmethod
    def of(cls, awaitable: jobs.Job) -> Self:
        job = cls(**asdict(awaitable))
        vars(job)["awaitable"] = awaitable
        return job

    def result(self, timeout: float | None = None) -> dict[str, Any]:
        """Wait for its outputs, or raise the error that it ended with. A timeout leaves it be."""
        return finish(self._awaitable.result(timeout))

    def wait(self, timeout: float | None = None) -> Self:
        """Wait for its outcome, whatever that is."""
        return self.of(finish(self._awaitable.wait(timeout)))

    def watch(self, timeout: float | None = None) -> Iterator[Self]:
        """Yield it as it stood, and then in each state that it is seen to reach."""
        return map(self.of, iterate(self._awaitable.watch(timeout)))

    def cancel(self, timeout: float | None = None) -> Self:
        """End it, and stop its run. If it has an outcome already, it keeps that."""
        return self.of(finish(self._awaitable.cancel(timeout)))

    @property
    def _awaitable(self) -> jobs.Job:
        return vars(self).get("awaitable") or jobs.Job(**asdict(self))
