"""Leases on models. A temporary model lasts only as long as some client holds one."""

import asyncio
import secrets
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct

from inferd.errors import Error, FailedPrecondition, NotFound
from inferd.types import File, Model, ModelOptions
from inferd_daemon.ipc.children import OnStage
from inferd_daemon.logs import log
from inferd_daemon.models.catalog import Catalog, Load
from inferd_daemon.models.leftovers import Leftovers
from inferd_daemon.models.registry import Registration
from inferd_daemon.storage.blobs import check_files, content_digest


class _Content(Struct, frozen=True):
    """What a lease loads. It is noted on disk, so that a start after a crash can delete it."""

    files: tuple[File, ...]
    options: ModelOptions
    provider: str = ""

    @property
    def digest(self) -> str:
        return content_digest(self.files)


class Lease:
    """One client's claim on a name. It counts from before its load, so no removal overtakes it."""

    def __init__(self, load: Load) -> None:
        self.load, self.id = load, secrets.token_hex(8)
        self.content = _Content(load.files, load.options)
        self.is_served = False
        """Whether a model has had its content, whose files then go with that model."""
        self.is_void = False
        """Whether its model was removed. It has no claim on a later one of the same name."""
        self.is_loading = True
        self.changed = asyncio.Event()
        """Set when something about its model has been stored."""


class ModelLeases:
    def __init__(self, catalog: Catalog, leftovers: Leftovers, folder: Path) -> None:
        self._catalog, self._leftovers, self._folder = catalog, leftovers, folder
        self._leases: set[Lease] = set()
        self._releasing: set[asyncio.Task[None]] = set()
        catalog.on_remove.append(self._void)

    def held(self) -> dict[str, Load]:
        """The names that have a lease, each with the load of one."""
        return {each.load.name: each.load for each in self._leases if not each.is_void}

    def tell_of_change(self, name: str) -> None:
        for lease in self._leases:
            if lease.load.name == name and not lease.is_void:
                lease.changed.set()

    async def recover(self) -> None:
        """Delete the files and cache entries of the temporary models of a daemon that died."""
        notes, gone = list(self._folder.glob("*.json")), []
        for note in notes:
            with suppress(OSError, msgspec.DecodeError):  # The crash may have cut it short.
                gone.append(msgspec.json.decode(note.read_bytes(), type=_Content))
        with suppress(OSError):  # The next start tries again.
            await self._leftovers.release(gone)
            for note in notes:
                note.unlink()

    async def acquire(self, lease: Lease, on_stage: OnStage) -> Model:
        """Load a lease's model, or share the one that is there. Always call `release` later."""
        load = lease.load
        check_files(load.files)
        self._leases.add(lease)
        if load.temporary:
            with suppress(OSError):  # A full disk need not fail a model that is there already.
                self._folder.mkdir(exist_ok=True)
                self._note(lease).write_bytes(msgspec.json.encode(lease.content))
        model = await self._catalog.load(load, on_stage)
        lease.is_loading = False
        lease.is_served = (model.digest, model.options) == (lease.content.digest, load.options)
        if load.if_absent or (model.temporary and lease.is_served):
            return model
        other = "a temporary model of other files or options" if model.temporary else "stored"
        raise FailedPrecondition(
            f"model {load.name!r} is {other}, and a temporary load replaces nothing; "
            "choose another name, or give if_absent to use that model"
        )

    async def release(self, lease: Lease) -> None:
        """End a lease, and remove its model if no other holds it. Cancelling does not stop that."""
        if lease in self._leases:
            self._leases.remove(lease)
            self._releasing.add(task := asyncio.create_task(self._clean_up(lease)))
            task.add_done_callback(self._releasing.discard)
            await asyncio.shield(task)

    async def close(self) -> None:
        await asyncio.gather(*self._releasing, *map(self.release, list(self._leases)))

    async def _clean_up(self, lease: Lease) -> None:
        try:
            if (name := lease.load.name) in self._catalog:
                with suppress(NotFound):
                    await self._catalog.remove(name, only_if=self._is_abandoned)
            if not lease.is_served:
                await self._leftovers.release([lease.content])
            self._note(lease).unlink(missing_ok=True)
        except (Error, OSError) as error:
            log.warning("cannot delete a temporary model's files", model=name, reason=str(error))

    def _is_abandoned(self, model: Registration) -> bool:
        holders = (each for each in self._leases if each.load.name == model.name)
        return model.temporary and all(each.is_void for each in holders)

    def _void(self, name: str) -> None:
        for lease in self._leases:
            lease.is_void |= lease.load.name == name and not lease.is_loading

    def _note(self, lease: Lease) -> Path:
        return self._folder / f"{lease.id}.json"
