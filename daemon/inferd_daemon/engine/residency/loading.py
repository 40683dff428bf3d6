"""Bringing a model into memory, and warming it up."""

import threading
import time
from contextlib import suppress

import onnxruntime

from inferd.errors import Error, LoadFailed, ResourceExhausted
from inferd.inputs.random import count_elements, random_inputs
from inferd_daemon.engine.device import Recovery
from inferd_daemon.engine.residency.cache import Absent, Resident
from inferd_daemon.engine.tracing.tracer import Tracer
from inferd_daemon.ipc.counters import Work
from inferd_daemon.ipc.records import ModelEvent
from inferd_daemon.logs import log
from inferd_daemon.runtime import arenas, small_types
from inferd_daemon.runtime.runner import Runner
from inferd_daemon.runtime.scheduler import Scheduler

_WARM_UP_SECONDS = 5.0
_CHECK_SECONDS = 0.005
_BYTES_TO_MAKE_ONE = 8


class Loader:
    """Loads through the scheduler, so that if the engine dies meanwhile the daemon knows of it."""

    def __init__(self, tracer: Tracer, recovery: Recovery, scheduler: Scheduler) -> None:
        self._tracer, self._recovery, self._scheduler = tracer, recovery, scheduler

    def load(self, resident: Resident, warm_up: bool) -> Runner:
        with self._scheduler.loading(resident.tag) as note:
            try:
                runner = self._open(resident)
            except Error as error:
                if not self._recovery.is_worth_retrying(error):
                    raise
                runner = self._open(resident)
            note(Work.WARM_UP)
            if warm_up and resident.users == 1 and (refusal := _warm_up(runner, resident)):
                self._recovery.check()
                log.info("warm-up run skipped", model=runner.name, reason=str(refusal))
            return runner

    def load_single_threaded(self, runner: Runner) -> bool:
        with self._scheduler.loading(runner.tag):
            return runner.open_single_threaded()

    def unload(self, runner: Runner, reason: str) -> None:
        self._tracer.unloaded(runner, reason)
        runner.shrink()  # Or its destructor would free that memory, and hold the GIL meanwhile.

    def _open(self, resident: Resident) -> Runner:
        name, version, artifact = resident.name, resident.version, resident.artifact
        if not artifact.is_intact():
            raise Absent
        start_ns = time.monotonic_ns()
        try:
            runner, profile = self._tracer.open_runner(name, version, artifact)
        except (LoadFailed, OSError):
            if artifact.is_intact():
                raise
            raise Absent from None  # The cache was deleted just now.
        self._tracer.profiler.prime(runner)
        event = ModelEvent(
            kind="load",
            model=name,
            version=version,
            start_ns=start_ns,
            end_ns=time.monotonic_ns(),
            profile=profile,
        )
        self._tracer.note(event, artifact)
        return runner


def _warm_up(runner: Runner, resident: Resident) -> Error | None:
    """Run once on made-up inputs, so that the first caller finds the weights and buffers ready.

    It stops when a real call is waiting, or if it goes on too long. A failure means only that the
    model did not like the inputs. A seeded model is left alone: its first draw is its caller's.
    """
    description = resident.artifact.description
    if description.is_seeded or any(map(small_types.is_small, description.inputs)):
        return None
    options, finished = onnxruntime.RunOptions(), threading.Event()

    def stop_when_due() -> None:
        give_up = time.monotonic() + _WARM_UP_SECONDS
        while not finished.wait(_CHECK_SECONDS):
            options.terminate = resident.users > 1 or time.monotonic() > give_up

    timer = threading.Thread(target=stop_when_due, name="warm-up", daemon=True)
    timer.start()
    try:
        shapes = resident.artifact.recipe.options.warmup_shapes
        if count_elements(description.inputs, shapes) * _BYTES_TO_MAKE_ONE > arenas.max_run_memory:
            raise ResourceExhausted("its inputs alone might pass max_run_memory")
        with suppress(MemoryError):
            feed = random_inputs(description.inputs, shapes=shapes)
            runner.run(runner.signature.output_names(None), feed, options)
            log.debug("warm-up run done", model=runner.name)
    except Error as error:
        return error
    finally:
        finished.set()
        timer.join()
    return None
