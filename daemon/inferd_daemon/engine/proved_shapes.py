"""The shapes at which a model's calls may be joined, and those that are worth a proof."""

from collections import deque
from collections.abc import Iterator

from inferd_daemon.ipc.artifacts import Artifact, RowShapes
from inferd_daemon.ipc.limits import MAX_PROOFS

_MOST_REMEMBERED = 1024


class ProvedShapes:
    def __init__(self, artifact: Artifact) -> None:
        self._any_shape = artifact.description.batching.any_shape
        self._is_forced = artifact.recipe.options.batching == "on"
        self.proved = frozenset(artifact.description.proved_shapes)
        self._seen_once: set[RowShapes] = set()
        self._asked: set[RowShapes] = set()
        self._wanted: deque[RowShapes] = deque()

    def allow(self, shapes: RowShapes) -> bool:
        """For a call that has to wait. The second of some shapes makes their proof wanted."""
        # The proof for all sizes leaves out 0, which a reshape reads otherwise.
        if (self._any_shape and all(map(all, shapes))) or self._is_forced or shapes in self.proved:
            return True
        if shapes not in self._seen_once:
            if len(self._seen_once) == _MOST_REMEMBERED:
                self._seen_once.clear()
            self._seen_once.add(shapes)
        elif shapes not in self._asked and len(self._asked) < MAX_PROOFS:
            self._asked.add(shapes)
            self._wanted.append(shapes)
        return False

    def take_wanted(self) -> Iterator[RowShapes]:
        while self._wanted:
            yield self._wanted.popleft()
