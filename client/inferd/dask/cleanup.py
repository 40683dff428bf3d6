"""Taking a model off a cluster, when its program closes it or dies. This runs in the scheduler."""

import asyncio

import distributed
from distributed.protocol.pickle import dumps

from inferd.dask import machine
from inferd.dask.payload import ModelPayload

_withdrawals: set[asyncio.Task[None]] = set()


class Cleanup(distributed.SchedulerPlugin):
    """Withdraws a model when the Dask client that loaded it leaves the scheduler."""

    def __init__(self, payload: ModelPayload, owner: str) -> None:
        self.name, self._payload, self._owner = payload.name, payload, owner

    def remove_client(self, scheduler: distributed.Scheduler, client: str) -> None:
        if client == self._owner:
            _withdrawals.add(task := asyncio.create_task(withdraw(self._payload, scheduler)))
            task.add_done_callback(_withdrawals.discard)


async def withdraw(payload: ModelPayload, dask_scheduler: distributed.Scheduler) -> None:
    """Take a model off the scheduler and the daemons. Dask fills in the last argument by name."""
    if payload.name not in dask_scheduler.plugins:
        return
    dask_scheduler.remove_plugin(payload.name)
    await payload.withdraw(dask_scheduler)
    for call in (machine.forget, payload), (machine.stop_unused,):
        # `Client.run` sends this message, and the client may be gone.
        run = {"op": "run", "function": dumps(machine.off_the_loop), "args": dumps(call)}
        await dask_scheduler.broadcast(msg=run, on_error="ignore")
