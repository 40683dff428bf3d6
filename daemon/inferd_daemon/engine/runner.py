"""A model in memory."""

from collections import deque
from statistics import median_low
from typing import Any

import onnxruntime

from inferd.errors import Error, ResourceExhausted, RunFailed
from inferd.wire import codec, dtypes
from inferd.wire.frames import Sequence, Tensor, Value
from inferd_daemon.devices.cpu import usable_cores
from inferd_daemon.engine import binding, sessions, small_types
from inferd_daemon.engine.mapped import mapped_files
from inferd_daemon.engine.signature import Signature
from inferd_daemon.ipc.artifacts import Artifact

_USUAL_MAX_BATCH = 32
_BATCH_NS = 100 * 10**6


class Runner:
    """One session, with what is needed to call it. Any number of threads may run it at once."""

    def __init__(
        self, name: str, version: int, artifact: Artifact, profile_prefix: str = ""
    ) -> None:
        self.name, self.version, self.artifact = name, version, artifact
        self.signature = Signature(name, artifact.description)
        self.files = mapped_files(artifact)
        self.session = sessions.load(artifact, profile_prefix)
        self._run = self.session.run
        device, description = artifact.recipe.provider.device, artifact.description
        options = artifact.recipe.options
        if device != "cpu" and binding.can_bind(description):
            way = binding.Captured if options.cuda_graph else binding.Bound
            self._run = way(self.session, device, description).run
        self.recent: deque[tuple[int, int]] = deque(maxlen=64)
        """The bytes of input and the nanoseconds of the last runs that were not profiled."""
        self.batches = description.batching.enabled
        self.running = 0
        self.served_ns = 0
        """The time that its runs have had, on the scheduler's clock."""
        self._parallel_runs = options.parallel_runs or _usual_parallel_runs(artifact)
        self._max_batch = options.max_batch
        self._small_outputs = {
            spec.name: dtypes.CODES[spec.dtype]
            for spec in artifact.description.outputs
            if small_types.is_small(spec)
        }

    def run(
        self, names: list[str], feed: dict[str, Any], options: onnxruntime.RunOptions
    ) -> list[Any]:
        try:
            if self._small_outputs and not self._small_outputs.keys().isdisjoint(names):
                specs = [self.signature.outputs[name] for name in names]
                return small_types.run(self.session, specs, feed, options)
            return self._run(names, feed, options)  # type: ignore[no-any-return]
        except Error:
            raise
        except Exception as error:
            reason = sessions.reason(error)
            if sessions.is_out_of_memory(error):
                raise ResourceExhausted(
                    f"model {self.name!r} ran out of memory: {reason}"
                ) from None
            raise RunFailed(
                f"model {self.name!r} failed: {reason.rstrip('.')}; "
                f"it takes {self.signature.describe()}"
            ) from None

    def encode(
        self, names: list[str], values: list[Any], payload: codec.Payload
    ) -> dict[str, Value]:
        outputs: dict[str, Value] = {}
        for name, value in zip(names, values, strict=True):
            if type(value) is list and not value:  # Which would otherwise be an empty tensor.
                outputs[name] = Sequence([])
            else:
                outputs[name] = codec.encode(value, payload)
        for name, code in self._small_outputs.items():
            if isinstance(tensor := outputs.get(name), Tensor):
                tensor.dtype = code
        return outputs

    def has_room(self) -> bool:
        return self.running < self._parallel_runs

    def most_rows(self, row_size: int) -> int:
        """For one batch. Unless the user has said, it should not keep other calls waiting long."""
        if self._max_batch or not self.recent:
            return self._max_batch or _USUAL_MAX_BATCH
        size, elapsed_ns = self.recent[-1]
        return min(_USUAL_MAX_BATCH, _BATCH_NS * size // max(elapsed_ns * row_size, 1))

    def usual_ns(self, input_size: int) -> int:
        """How long a run on so much input takes when nothing measures it; 0 if none was seen."""
        alike = [elapsed for size, elapsed in list(self.recent) if size == input_size]
        return median_low(alike) if alike else 0


def _usual_parallel_runs(artifact: Artifact) -> int:
    """Batches keep their threads busy, so two on the same cores would only slow each other."""
    recipe, cores = artifact.recipe, usable_cores()
    if artifact.description.batching.enabled and recipe.provider.device == "cpu":
        return max(cores // (recipe.options.threads or cores), 1)
    return max(cores, 2)
