"""A real Dask scheduler with worker processes, on loopback alone."""

import logging
from contextlib import contextmanager


@contextmanager
def cluster(workers=2, **variables):
    """Yields a `distributed.Client`. Dask serves HTTP even with no dashboard."""
    import distributed

    loopback = {"host": "127.0.0.1", "dashboard": False, "dashboard_address": "127.0.0.1:0"}
    quiet = logging.ERROR
    env = {name: str(value) for name, value in variables.items()}
    worker = {
        "cls": distributed.Nanny,
        "options": {"nthreads": 1, "env": env, "silence_logs": quiet, **loopback},
    }
    scheduler = {"cls": distributed.Scheduler, "options": {"port": 0, **loopback}}
    with (
        distributed.SpecCluster(
            dict.fromkeys(range(workers), worker), scheduler, silence_logs=quiet
        ) as spec,
        distributed.Client(spec) as client,
    ):
        client.wait_for_workers(workers)
        yield client
