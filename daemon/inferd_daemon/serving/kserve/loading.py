"""Loading and unloading as Triton's clients mean it: an unloaded model is out of service."""

from collections.abc import Iterator
from pathlib import Path

from inferd.errors import FailedPrecondition
from inferd_daemon.models.catalog import Catalog
from inferd_daemon.models.preloading import Preloader
from inferd_daemon.models.warming import Warmer
from inferd_daemon.repository import folders

_UNLOADED = "unloaded"


class Repository:
    """Refuses an unloaded model to KServe calls only, and only until something else warms it."""

    def __init__(self, catalog: Catalog, preloader: Preloader, warmer: Warmer) -> None:
        self._catalog, self._preloader, self._warmer = catalog, preloader, warmer
        self._unloaded: set[str] = set()
        catalog.on_remove.append(self._unloaded.discard)

    def check_loaded(self, name: str) -> None:
        if self._is_unloaded(name):
            raise FailedPrecondition(f"model {name!r} was unloaded; load it again")

    def index(self, folder: Path | None) -> Iterator[tuple[str, int, str]]:
        """Yield each name and version, with the reason that it is not ready, if any."""
        for model in self._catalog.list():
            for version in self._catalog.registration(model.name).versions:
                unloaded = _UNLOADED if self._is_unloaded(model.name) else ""
                yield model.name, version.number, version.set_aside or unloaded
        for each in _folders(folder):
            if each.name not in self._catalog:
                yield each.name, 0, self._preloader.failures.get(each.name, _UNLOADED)

    async def load(self, name: str, folder: Path | None) -> None:
        """Load a model from the repository if it is there, or else warm the stored one."""
        if found := [each for each in _folders(folder) if each.name == name]:
            await self._preloader.load_from_repository(found[0])
        else:
            await self._warmer.warm(name, self._catalog.registration(name).version())
        self._unloaded.discard(name)

    async def unload(self, name: str) -> None:
        await self._catalog.unload(name)
        self._unloaded.add(name)

    def _is_unloaded(self, name: str) -> bool:
        if name in self._unloaded and not (
            name in self._catalog and self._catalog.get(name).state == "cold"
        ):
            self._unloaded.remove(name)
        return name in self._unloaded


def _folders(folder: Path | None) -> list[Path]:
    """The daemon has its own copies, so it goes on without a repository that has gone."""
    return folders(folder) if folder and folder.exists() else []
