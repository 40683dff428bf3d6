"""Reading the settings again while the daemon serves."""

from msgspec.structs import replace

from inferd_daemon import logs, on_demand
from inferd_daemon.config import checking, loading
from inferd_daemon.config.settings import FIELDS, FIXED
from inferd_daemon.ipc.channel import explain
from inferd_daemon.logs import log
from inferd_daemon.services import Services
from inferd_daemon.serving.guard import Guard


async def reload(source: loading.Source, services: Services, guard: Guard) -> str:
    """Apply the settings as they are now, and return a remark for the operator, if any.

    Settings with a mistake are refused as a whole.
    """
    old = services.settings
    try:
        wanted = loading.load(*source)
        new = replace(wanted, **{name: getattr(old, name) for name in FIXED})
        checking.check(wanted, source.config)
        guard.access = checking.check(new, source.config)
    except Exception as exception:  # Not even a bug in the checks may end a daemon that serves.
        error = explain(exception)
        log.error("the new settings are refused", reason=str(error))
        return f"reload refused: {error}"
    logs.configure(new.log_level, "daemon")
    services.reconfigure(new)
    if source.defaults is None:
        on_demand.note_retention(new)
    changed = [name for name in FIELDS if getattr(wanted, name) != getattr(old, name)]
    if fixed := [name for name in changed if name in FIXED]:
        log.warning("some settings take a restart", settings=fixed)
    await services.preloader.preload(new)
    log.info("reloaded", changed=[name for name in changed if name not in FIXED])
    return f"restart to change {', '.join(fixed)}" if fixed else ""
