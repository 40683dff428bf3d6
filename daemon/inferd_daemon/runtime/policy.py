"""How a model's calls are batched and spread over the cores, judged by its last runs.

A lone call is quickest with every core. But a small run scales badly, so once there is a call for
each core, more gets done if each run has one core, on a single-threaded copy of the model.

Calls whose inputs differ much in size are kept apart, so that a short one waits for no long one.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from time import monotonic_ns
from typing import Protocol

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
_BRIEF_NS = 2_000_000
"""A caller hardly notices a wait for a run of this length."""
_MUCH_SMALLER, _LATELY_NS = 2, 10**9
"""In size classes, each of which is twice the last; and for how long such a call is remembered."""
_MAX_SHAPES_SEEN = 1024


class _Call(Protocol):
    run_ns: tuple[int, int] | None

    @property
    def runner(self) -> object: ...

    def input_size(self) -> int: ...

    def size_class(self) -> int: ...


class _Slot(Protocol):
    start_ns: int
    is_typical: bool

    @property
    def calls(self) -> Sequence[_Call]: ...

    @property
    def runner(self) -> object: ...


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
        self._limits_each_size = not (
            options.parallel_runs or description.is_seeded or options.cuda_graph
        )
        """Whether the limit on parallel runs holds for each size of call, and not for them all."""
        self._on_cpu = on_cpu
        self.demand = min(options.threads / self._cores, 1.0) if on_cpu and options.threads else 1.0
        """The share of the device that one run could use."""
        self.wants_single_threaded = self._has_single_threaded = False
        self.calls = 0
        """How many calls are waiting or running."""
        self._returning = self._returned_by_ns = 0
        self.running: list[_Slot] = []
        self._by_size: dict[int, tuple[int, int]] = {}
        """For each size class, its last run's time for one call, and when that ended."""
        self.served_ns = 0
        """The time that its runs have had, on the scheduler's clock."""
        self.recent: deque[tuple[int, int, int, bool]] = deque(maxlen=64)
        """The last unprofiled runs: input bytes, calls, nanoseconds, whether single-threaded."""

    def arrive(self) -> None:
        self.calls += 1
        if self._returning:
            self._returning -= 1

    def single_threaded_was_tried(self, is_open: bool) -> None:
        self._has_single_threaded = self._may_go_single_threaded = is_open
        self.wants_single_threaded = False

    def finish(self, slot: _Slot, now_ns: int) -> None:
        first, calls, elapsed_ns = slot.calls[0], len(slot.calls), now_ns - slot.start_ns
        self.calls -= calls
        self.running.remove(slot)
        self.served_ns += elapsed_ns
        if slot.is_typical and first.run_ns:
            size = sum([call.input_size() for call in slot.calls])
            run_ns = first.run_ns[1] - first.run_ns[0]
            self.recent.append((size, calls, run_ns, slot.runner is not first.runner))
            self._by_size[(size // calls).bit_length()] = run_ns // calls, now_ns
        if self.batches and (self.calls or calls > 1):
            self._returning = calls + (self._returning if now_ns < self._returned_by_ns else 0)
            self._returned_by_ns = now_ns + min(elapsed_ns // _WINDOW_SHARE, _WINDOW_NS)

    def batch_window_ns(self, waiting: int) -> int:
        """How much longer a small batch should wait for the callers that were just answered.

        They need the free core to read their answers anyway. With no other run, nothing waits.
        """
        if not (self.running and self._returning):
            return 0
        if waiting >= min(self.max_calls(self.running[0].calls[0]), _AMPLE_BATCH):
            return 0
        return max(self._returned_by_ns - monotonic_ns(), 0)

    def may_run(self, call: _Call, is_gathering: bool) -> bool:
        """A call waits, for room or for a fuller batch, only beside runs of its own size."""
        beside = len(self.running)
        if self._limits_each_size:
            beside = sum([each.calls[0].size_class() == call.size_class() for each in self.running])
        if beside and is_gathering:
            return False
        return beside < self._parallel_runs or self.goes_single_threaded(call)

    def goes_single_threaded(self, call: _Call) -> bool:
        if self.calls < self._cores or not self._may_go_single_threaded:
            return False
        if not _SHORT_NS < self._usual_call_ns(call) < _LONG_NS:
            return False
        self.wants_single_threaded = not self._has_single_threaded
        return self._has_single_threaded

    def is_worth_batching(self, call: _Call) -> bool:
        """On the CPU a batch of long calls gains little, and short calls would wait it out."""
        if not self._on_cpu or self._usual_call_ns(call) < _BRIEF_NS:
            return True
        small, lately = call.size_class() - _MUCH_SMALLER, monotonic_ns() - _LATELY_NS
        return not any(size <= small and end > lately for size, (_, end) in self._by_size.items())

    def may_share_a_run(self, a: _Call, b: _Call) -> bool:
        if abs(a.size_class() - b.size_class()) < _MUCH_SMALLER:
            return True
        return max(self._usual_call_ns(a), self._usual_call_ns(b)) < _BRIEF_NS

    def max_calls(self, call: _Call) -> int:
        """The most calls for one batch, so that the runs beside it get their share."""
        calls = self.calls + (self._returning if monotonic_ns() < self._returned_by_ns else 0)
        runs = self._cores if self.goes_single_threaded(call) else self._parallel_runs
        return -(-calls // runs)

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

    def _usual_call_ns(self, call: _Call) -> int:
        """How long a call of this size took last, or 0 if there has been none."""
        return self._by_size.get(call.size_class(), (0, 0))[0]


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
