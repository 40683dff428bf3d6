"""A model over files, which the workers read."""

import os
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import distributed

from inferd.client.base import OnProgress
from inferd.client.blocking import Client
from inferd.dask import machine
from inferd.dask.payload import ModelPayload
from inferd.errors import Error, Unavailable
from inferd.inputs.files import read_inputs
from inferd.types import Model, Priority, Progress

Location: TypeAlias = str | os.PathLike[str]
Read: TypeAlias = Callable[[Any], Mapping[str, object]]
Write: TypeAlias = Callable[[Any, dict[str, Any]], object]

_TASKS_A_THREAD = 4
_MOST_FILES_A_TASK = 64


class Plan(NamedTuple):
    payload: ModelPayload
    read: Read | None
    write: Write | None
    outputs: Sequence[str] | None
    priority: Priority


def map_files(
    cluster: distributed.Client, plan: Plan, paths: Sequence[Location], progress: OnProgress
) -> Iterator[Any]:
    """Yield results in order, with a bounded number of tasks in flight so that none pile up."""

    def window() -> int:
        return _TASKS_A_THREAD * max(sum(cluster.nthreads().values()), 1)

    size = min(max(len(paths) // (2 * (room := window())), 1), _MOST_FILES_A_TASK)
    groups = (paths[start : start + size] for start in range(0, len(paths), size))
    in_flight: deque[distributed.Future[Any]] = deque()
    done = 0
    try:
        while True:
            for group in islice(groups, max(room - len(in_flight), 0)):
                in_flight.append(cluster.submit(_Task(plan, group), pure=False))
            if not in_flight:
                return
            results, failure = in_flight.popleft().result()
            progress(Progress("running", done := done + len(results), len(paths), "files"))
            yield from results
            if failure:
                raise failure
            room = window()
    finally:
        cluster.cancel(list(in_flight))


class _Task:
    """An object, so that Dask does not take a path for the key of another task."""

    def __init__(self, plan: Plan, paths: Sequence[Location]) -> None:
        self._plan, self._paths, self.__name__ = plan, paths, plan.payload.name
        self._results: list[object] = []

    def __call__(self) -> tuple[list[object], Exception | None]:
        """Return the results before the first failure, and that failure if there is one."""
        self._results = []
        try:
            machine.using(self._plan.payload, self._run)
        except Exception as failure:
            path = str(self._paths[len(self._results)])
            if isinstance(failure, Error) and not isinstance(failure, Unavailable):
                named = failure if path in str(failure) else type(failure)(f"{path}: {failure}")
                return self._results, named
            failure.add_note(f"while mapping {path}")
            return self._results, failure
        return self._results, None

    def _run(self, client: Client, model: Model) -> None:
        plan, left = self._plan, self._paths[len(self._results) :]
        read = plan.read or (lambda path: read_inputs(Path(path), model.inputs))
        answers = client.infer_many(
            model.name, map(read, left), outputs=plan.outputs, priority=plan.priority
        )
        for path, answer in zip(left, answers, strict=True):
            self._results.append(plan.write(path, answer) if plan.write else answer)
