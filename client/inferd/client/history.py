"""The calls that read the daemon's history."""

from collections.abc import AsyncGenerator
from typing import TYPE_CHECKING, get_args

from inferd.client import arguments
from inferd.client.arguments import Duration
from inferd.client.base import Base
from inferd.errors import InvalidArgument
from inferd.forks import no_fork
from inferd.transport.waiting import deadline_after
from inferd.types import History, HistoryBy, Incident
from inferd.v1 import history_pb2
from inferd.wire.messages import build, read

if TYPE_CHECKING:  # Most programs never need these.
    from inferd.analysis.history.explanation import Explanation
    from inferd.analysis.history.stretches import StoredHistory


class HistoryCalls(Base):
    async def history(
        self,
        model: str | None = None,
        *,
        since: Duration | None = None,
        step: Duration | None = None,
        by: HistoryBy | None = None,
        timeout: float | None = None,
    ) -> History:
        """Latency for each model and version, by the minute, and what happened to them.

        With `by`, it has `totals` in place of `periods`: for each caller, shape or type of
        operator, over each step or by default over the whole time.
        """
        seconds = arguments.seconds(step)
        if by is None:
            times = {"since": arguments.seconds(since), "step": seconds}
            request = build(history_pb2.GetHistoryRequest, model=model, **times)
            return read((await self._call(request, timeout)).history, History)
        if by not in get_args(HistoryBy):
            raise InvalidArgument(f"a history is by caller, shape or operator, not by {by!r:.40}")
        with no_fork:
            from inferd.analysis.history.totals import totals
        stored = await self.pull_history(model, since=since, timeout=timeout)
        found = await self._channel.waiter.offload(lambda: tuple(totals(stored, by, seconds)))
        return History((), tuple(stored.incidents), found)

    async def explain(
        self,
        model: str | None = None,
        *,
        since: Duration | None = None,
        timeout: float | None = None,
    ) -> "Explanation":
        """When a model, or each, was slower than its usual, and why. By default, over a day."""
        with no_fork:
            from inferd.analysis.history.explanation import LOOK_BACK, USUAL_SINCE, explain
        seconds = USUAL_SINCE if since is None else arguments.seconds(since) or 0
        stored = await self.pull_history(model, since=seconds + LOOK_BACK, timeout=timeout)
        return await self._channel.waiter.offload(lambda: explain({"": stored}, seconds))

    async def pull_history(
        self,
        model: str | None = None,
        *,
        since: Duration | None = None,
        timeout: float | None = None,
    ) -> "StoredHistory":
        """The history's steps as the daemon stores them, each with all its `detail`."""
        with no_fork:
            from inferd.analysis.history.record import Step
            from inferd.analysis.history.stretches import StoredHistory

        async def join(parts: AsyncGenerator[history_pb2.PullHistoryResponse]) -> StoredHistory:
            stored = read(await anext(parts), StoredHistory)
            async for part in parts:
                stored.steps.extend(read(each, Step) for each in part.steps)
                stored.incidents.extend(read(each, Incident) for each in part.incidents)
            return stored

        request = build(history_pb2.PullHistoryRequest, model=model, since=arguments.seconds(since))
        return await self._channel.stream(lambda: [request], join, deadline_after(timeout))
