"""The models that programs share through `InferenceSession`: finding them, and letting them go.

One that a program has as a file is stored, so that the program's next run finds it compiled. One
that programs have only as bytes is temporary.
"""

import asyncio
import hashlib
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import asdict, replace

from inferd import names
from inferd.errors import Error, FailedPrecondition
from inferd.files import replacing
from inferd.types import File, Model, ModelOptions, Tuning
from inferd_daemon.config.settings import Settings
from inferd_daemon.ipc.children import OnStage
from inferd_daemon.logs import log
from inferd_daemon.models.catalog import Catalog, Load
from inferd_daemon.models.leases import Lease, ModelLeases
from inferd_daemon.models.registry import Registration
from inferd_daemon.storage.blobs import Blobs, check_files, content_digest

_MOST_UNUSED = 64
"""Each has threads while it is warm, however small it is."""
_PLAIN = ModelOptions(device="cpu")
_STEM_LENGTH = 100
_MOST_PROGRAMS = 32
_USE_TIME_SECONDS = 3600
_SWEEP_SECONDS = 1.0


class Share(Struct, frozen=True):
    """A program's request for a model."""

    stem: str
    files: tuple[File, ...] = ()
    source: str = ""
    options: ModelOptions = ModelOptions()
    temporary: bool = False
    has_seed: bool = False
    program: str = ""


class SharedModels:
    def __init__(
        self, catalog: Catalog, leases: ModelLeases, blobs: Blobs, folder: Path, settings: Settings
    ) -> None:
        self._catalog, self._leases, self._blobs = catalog, leases, blobs
        self._folder, self.settings = folder, settings
        self._released: dict[str, datetime] = {}
        self.changed = asyncio.Event()
        catalog.on_retune.append(self._save_tunings)
        catalog.on_remove.append(lambda name: self._released.pop(name, None))
        catalog.on_commit.append(self._leases.tell_of_change)

    def lease(self, share: Share) -> Lease:
        """A lease on the model with this content and these options, whatever its file is called."""
        check_files(share.files)
        self._blobs.require(share.files)  # A client sends the files only once it hears this.
        key = content_digest(share.files)[:12], *_suffix(share.options)
        whole = _digest([content_digest(share.files), _given(share.options)])
        known: tuple[Registration | Load, ...] = (
            *self._catalog.shared(),
            *self._leases.held().values(),
        )
        name = next((each.name for each in known if each.shared == whole), "")
        if not name:
            name = "-".join([names.model_name_from(share.stem)[:_STEM_LENGTH], *key])
            if name in self._catalog:
                raise FailedPrecondition(f"the daemon has another model called {name!r}")
        load = Load(name, share.files, share.source, share.options, if_absent=True, shared=whole)
        return Lease(replace(load, temporary=share.temporary))

    async def acquire(self, lease: Lease, share: Share, on_stage: OnStage) -> Model:
        """Always call `release` later."""
        name = (await self._leases.acquire(lease, on_stage)).name
        registration = self._catalog.registration(name)
        if registration.shared != lease.load.shared:
            raise FailedPrecondition(f"the daemon has another model called {name!r}")
        (version := registration.version()).check_in_service(name)
        if share.has_seed and version.description.is_random:
            raise FailedPrecondition("it has a random operator, and the program has set a seed")
        if version.number == 1 and not version.tunings:
            with suppress(OSError, msgspec.DecodeError, Error):  # It then runs untuned.
                text = self._tunings_file(registration).read_bytes()
                tunings = msgspec.json.decode(text, type=dict[str, Tuning])
                await self._catalog.retune(name, version, tunings, on_stage)
        if share.program:
            programs = dict.fromkeys(
                [share.program[:_STEM_LENGTH], *self._catalog.get(name).used_by]
            )
            self._catalog.used_by[name] = [*programs][:_MOST_PROGRAMS]
        lease.changed.clear()
        return self.model_for(lease, share)

    def model_for(self, lease: Lease, share: Share) -> Model:
        version = self._catalog.registration(name := lease.load.name).version_for(share.program)
        return self._catalog.get(name, version.number)

    async def release(self, lease: Lease) -> None:
        if lease.load.name in self._catalog:
            self._released[lease.load.name] = datetime.now(UTC)
        self.changed.set()
        await self._leases.release(lease)

    async def run(self) -> None:
        """Unload, and later remove, the models that no program holds."""
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)  # For many programs that end together.
            self.changed.clear()
            with suppress(TimeoutError):
                await asyncio.wait_for(self.changed.wait(), await self._sweep())

    async def _sweep(self) -> float:
        """Return the seconds until there may be more to do."""
        settings, now, held = self.settings, datetime.now(UTC), self._leases.held()
        waits, size, count = [float(_USE_TIME_SECONDS)], 0, 0
        models = [(each, self._catalog.get(each.name)) for each in self._catalog.shared()]
        used = {m.name: now if m.name in held else self._last_use(r, m) for r, m in models}
        for registration, model in sorted(models, key=lambda p: used[p[1].name], reverse=True):
            name, idle = model.name, (now - used[model.name]).total_seconds()
            if model.temporary or model.pinned:
                continue
            with suppress(Error, OSError):  # It has gone meanwhile, or the disk is full.
                if name not in held and not _has_operators_work(registration):
                    size, count = size + model.size, count + 1
                    is_crowded = size > settings.shared_store_size or count > _MOST_UNUSED
                    if is_crowded or 0 < settings.shared_retention <= idle:
                        await self._catalog.remove(name, only_if=self._is_unused)
                        continue
                    waits.append(settings.shared_retention - idle)
                if name not in held and not model.keep_alive:
                    states = (
                        self._catalog.get(name, each.version).state for each in model.versions
                    )
                    if 0 < settings.shared_keep_alive <= idle and "warm" in states:
                        await self._catalog.unload(name)
                    # A program that outlived a restart has no lease, and may warm it again.
                    waits += [settings.shared_keep_alive - idle, settings.shared_keep_alive]
                stored = registration.use_time or now
                if (used[name] - stored).total_seconds() > _USE_TIME_SECONDS:
                    await self._catalog.note_use(name, used[name])
        return min(wait for wait in waits if wait > 0)

    def _last_use(self, registration: Registration, model: Model) -> datetime:
        moments = registration.use_time, model.last_use_time, self._released.get(model.name)
        return max(filter(None, moments), default=registration.version().create_time)

    def _is_unused(self, registration: Registration) -> bool:
        return not registration.pinned and registration.name not in self._leases.held()

    def _save_tunings(self, registration: Registration) -> None:
        """Options are kept apart from their model, which may go and come back."""
        if registration.shared and registration.current == 1:
            file, tunings = self._tunings_file(registration), registration.version().tunings
            tunings = {key: tuning for key, tuning in tunings.items() if not tuning.file}
            try:
                if tunings:
                    self._folder.mkdir(exist_ok=True)
                    with replacing(file) as partial:
                        partial.write_bytes(msgspec.json.encode(tunings))
                else:
                    file.unlink(missing_ok=True)
            except OSError as error:
                log.warning("cannot keep a tuning", model=registration.name, reason=str(error))

    def _tunings_file(self, registration: Registration) -> Path:
        return self._folder / f"{registration.shared}.json"


def _has_operators_work(registration: Registration) -> bool:
    return any(version.number > 1 or version.forms for version in registration.versions)


def _suffix(options: ModelOptions) -> list[str]:
    return [] if options == _PLAIN else [_digest(_given(options))[:6]]


def _given(options: ModelOptions) -> dict[str, object]:
    """Without the defaults, so that a release which adds an option changes no key."""
    defaults = asdict(ModelOptions())
    return {name: value for name, value in asdict(options).items() if value != defaults[name]}


def _digest(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value, order="deterministic")).hexdigest()
