"""How a model's calls are batched and spread over the cores, judged by its last runs.

A lone call is quickest with every core. But a small run scales badly, so once there is a call for
each core, more gets done if each run has one core, on a single-threaded copy of the model.
"""

from collections import deque
from collections.abc import Iterator
from time import monotonic_ns

from inferd_daemon.devices.cpu import usable_cores
from inferd_daemon.ipc.artifacts import Artifact, RowShapes
from inferd_daemon.ipc.limits import MAX_PROOFS, USUAL_MAX_BATCH

_LONG_NS = 100_000_000
"""No batch should take longer, since it keeps others waiting. A longer call needs every core."""
_WINDOW_NS, _WINDOW_SHARE = 5_000_000, 4
"""The batch window lasts at most this long, and at most a quarter of the last run."""
_AMPLE_BATCH = 8
"""A batch of this many calls gains too little from more to wait for them."""
_SHORT_NS = 100_000
"""A shorter call is mostly Python, which a second core does nothing for."""
_MAX_SHAPES_SEEN = 1024


def slots_for(kind: str, cores: int) -> int:
    """How many runs may go on at once."""
    return {
        "cpu": max(2, cores),  # With one, a long run would hold up every other model.
        "cuda": 2,  # One copies while the other computes.
        "webgpu": 1,  # Its models share one queue of commands.
    }[kind]


class RunPolicy:
    """One model's limits on parallel runs and batches. The scheduler's lock guards the counts."""

    def __init__(self, artifact: Artifact) -> None:
        options, description = artifact.recipe.options, artifact.description
        self._cores, self._max_batch = usable_cores(), options.max_batch
        on_cpu = artifact.recipe.provider.name == "cpu"
        self.batches = description.batching.enabled
        # Batches keep their threads busy, so two on the same cores would only slow each other.
        side_by_side = max(self._cores // (options.threads or self._cores), 1)
        # On a GPU too: to spread the calls over more runs than it has slots would thin each batch.
        slots = slots_for(artifact.recipe.provider.device, self._cores)
        usual = side_by_side if self.batches and on_cpu else slots
        self._parallel_runs = options.parallel_runs or usual
        self._may_go_single_threaded = (
            on_cpu
            and self._cores > 1
            and not (options.threads or options.parallel_runs or description.uncompiled_reason)
        )
        if description.is_seeded:  # Its runs draw from one sequence of numbers, in order.
            self._parallel_runs, self._may_go_single_threaded = 1, False
        if options.cuda_graph:  # One thread replays it, for the call that has the slot.
            self._parallel_runs = 1
        self.wants_single_threaded = self.has_single_threaded = False
        self.calls = 0
        """How many calls are waiting or running."""
        self._returning = self._returned_by_ns = 0
        self.runs = 0
        self.served_ns = 0
        """The time that its runs have had, on the scheduler's clock."""
        self.recent: deque[tuple[int, int, int, bool]] = deque(maxlen=64)
        """The last unprofiled runs: input bytes, calls, nanoseconds, whether single-threaded."""

    def arrive(self) -> None:
        self.calls += 1
        if self._returning:
            self._returning -= 1

    def finish(self, calls: int, elapsed_ns: int, now_ns: int) -> None:
        self.calls -= calls
        self.runs -= 1
        self.served_ns += elapsed_ns
        if self.batches and (self.calls or calls > 1):
            self._returning = calls + (self._returning if now_ns < self._returned_by_ns else 0)
            self._returned_by_ns = now_ns + min(elapsed_ns // _WINDOW_SHARE, _WINDOW_NS)

    def batch_window_ns(self, waiting: int) -> int:
        """How much longer a small batch should wait for the callers that were just answered.

        They need the free core to read their answers anyway. With no other run, nothing waits.
        """
        if not (self.runs and self._returning) or waiting >= min(self.max_calls(), _AMPLE_BATCH):
            return 0
        return max(self._returned_by_ns - monotonic_ns(), 0)

    def has_room(self) -> bool:
        return self.runs < self._parallel_runs or self.goes_single_threaded()

    def goes_single_threaded(self) -> bool:
        if self.calls < self._cores or not (self._may_go_single_threaded and self.recent):
            return False
        _, calls, elapsed_ns, _ = self.recent[-1]
        if not _SHORT_NS < elapsed_ns // calls < _LONG_NS:
            return False
        self.wants_single_threaded = True
        return self.has_single_threaded

    def max_calls(self) -> int:
        """The most calls for one batch, so that the runs beside it get their share."""
        calls = self.calls + (self._returning if monotonic_ns() < self._returned_by_ns else 0)
        return -(-calls // (self._cores if self.goes_single_threaded() else self._parallel_runs))

    def max_rows(self, row_size: int) -> int:
        if self._max_batch or not self.recent:
            return self._max_batch or USUAL_MAX_BATCH
        size, _, elapsed_ns, _ = self.recent[-1]
        return min(USUAL_MAX_BATCH, _LONG_NS * max(size, 1) // max(elapsed_ns * row_size, 1))

    def usual_ns(self, input_size: int, single_threaded: bool) -> int:
        """The median time of recent unprofiled runs on this much input, or 0 if there are none."""
        wanted = input_size, single_threaded
        times = sorted(ns for size, _, ns, single in list(self.recent) if (size, single) == wanted)
        return times[(len(times) - 1) // 2] if times else 0


class ProvedShapes:
    """The shapes at which a model's calls may be batched, and those that are worth a proof."""

    def __init__(self, artifact: Artifact) -> None:
        self._any_shape = artifact.description.batching.any_shape
        self._is_forced = artifact.recipe.options.batching == "on"
        self.proved = frozenset(artifact.description.proved_shapes)
        self._seen_once: set[RowShapes] = set()
        self._asked: set[RowShapes] = set()
        self._wanted: deque[RowShapes] = deque()

    def allow(self, shapes: RowShapes) -> bool:
        """Whether a waiting call may be batched. Shapes seen twice are queued for a proof."""
        # The proof for all sizes leaves out 0, which a reshape reads otherwise.
        if (self._any_shape and all(map(all, shapes))) or self._is_forced or shapes in self.proved:
            return True
        if shapes not in self._seen_once:
            if len(self._seen_once) == _MAX_SHAPES_SEEN:
                self._seen_once.clear()
            self._seen_once.add(shapes)
        elif shapes not in self._asked and len(self._asked) < MAX_PROOFS:
            self._asked.add(shapes)
            self._wanted.append(shapes)
        return False

    def take_wanted(self) -> Iterator[RowShapes]:
        while self._wanted:
            yield self._wanted.popleft()
