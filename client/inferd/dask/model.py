"""A model that a Dask cluster can run."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Self

import dask.array as da
import distributed

from inferd import sources, types
from inferd.client import arguments
from inferd.client.base import OnProgress, ignore
from inferd.dask import arrays, cleanup, files, machine
from inferd.dask.payload import ModelPayload
from inferd.errors import FailedPrecondition, InvalidArgument
from inferd.types import ModelOptions, Priority


class Model:
    """Made by `load`. Closing it takes it off the scheduler and off every daemon."""

    def __init__(
        self, cluster: distributed.Client, payload: ModelPayload, first: types.Model
    ) -> None:
        self._cluster, self._payload, self._first, self._closed = cluster, payload, first, False
        self.name, self.inputs, self.outputs = payload.name, first.inputs, first.outputs

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def map_array(
        self,
        inputs: Any,
        *,
        outputs: Sequence[str] | None = None,
        batch_size: int | None = None,
        priority: Priority = "low",
    ) -> dict[str, da.Array]:
        """A lazy Dask array for each output, with a row for each row of the inputs.

        `inputs` is a dict of arrays by name, or the one array of a model with one input.
        """
        self._check_open()
        if not isinstance(inputs, Mapping):
            if len(required := [spec.name for spec in self.inputs if spec.required]) != 1:
                raise InvalidArgument(f"give a dict of arrays, for {', '.join(required)}")
            inputs = {required[0]: inputs}
        fixed = arrays.fixed_batch(self._first, inputs)
        if batch_size is None:
            batch_size = fixed or arrays.usual_batch(self._first)
        elif type(batch_size) is not int or batch_size < 1:
            raise InvalidArgument(f"a batch_size is a number from 1, not {batch_size!r}")
        plan = arrays.Plan(self._payload, tuple(inputs), outputs, batch_size, priority)
        threads = max(sum(self._cluster.nthreads().values()), 1)
        return arrays.map_rows(self._cluster, plan, arrays.as_arrays(inputs, fixed or 1, threads))

    def map_files(
        self,
        paths: Iterable[files.Location],
        *,
        read: files.Read | None = None,
        write: files.Write | None = None,
        outputs: Sequence[str] | None = None,
        priority: Priority = "low",
        progress: OnProgress | None = None,
    ) -> Iterator[Any]:
        """Yield each file's outputs, in order, or else what `write(path, outputs)` returns.

        `read(path)` gives one call's inputs. By default a file is read as `infer-ctl run --inputs`
        does. Both functions run on the workers. A failure is raised in its file's place.
        """
        self._check_open()
        if isinstance(paths, str | os.PathLike):
            raise InvalidArgument(
                "give a list of files, such as sorted(Path(folder).glob('*.npz'))"
            )
        plan = files.Plan(self._payload, read, write, outputs, priority)
        return files.map_files(self._cluster, plan, list(paths), progress or ignore)

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            _withdraw(self._cluster, self._payload)

    def _check_open(self) -> None:
        if self._closed:
            raise FailedPrecondition("this model is closed")


def load(
    source: sources.ModelSource,
    *,
    device: str | None = None,
    options: ModelOptions | Mapping[str, Any] | None = None,
    settings: Mapping[str, object] | None = None,
) -> Model:
    """Hand a model to the current `distributed.Client`'s cluster, and load it on one machine.

    The others load it when they first need it. `settings` are those of a private daemon, for a
    machine that runs none.
    """
    try:
        cluster = distributed.get_client()
    except ValueError:
        raise FailedPrecondition("there is no cluster; make a distributed.Client first") from None
    chosen = arguments.model_options(options, device)
    payload = ModelPayload.of(found := sources.resolve(source), chosen, settings or {})
    cluster.register_plugin(cleanup.Cleanup(payload, cluster.id))
    try:
        payload.post(cluster, found)
        first = cluster.submit(partial(machine.describe, payload), pure=False).result()
    except BaseException:
        _withdraw(cluster, payload)
        raise
    return Model(cluster, payload, first)


def _withdraw(cluster: distributed.Client, payload: ModelPayload) -> None:
    if cluster.status == "running":
        with suppress(OSError):
            cluster.run_on_scheduler(cleanup.withdraw, payload)
