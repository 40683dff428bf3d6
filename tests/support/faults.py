"""Faults that a test switches on in a running daemon or its children, in place of real bugs."""

SITE = """
import importlib, signal, sys, time
from pathlib import Path

FOLDER = Path(__file__).parent

def wrap(point, owner, name):
    real = getattr(owner, name)

    def faulty(*arguments, **options):
        try:
            fault, wanted, once = (FOLDER / point).read_text().split("|")
        except OSError:
            return real(*arguments, **options)
        if not eval(wanted):
            return real(*arguments, **options)
        if once:
            (FOLDER / point).unlink(missing_ok=True)
        (FOLDER / "met").touch()
        if fault == "kill after":
            real(*arguments, **options)
        if fault == "raise":
            raise OSError("an injected fault")
        while fault == "hang":
            if not (FOLDER / point).exists():
                return real(*arguments, **options)
            time.sleep(0.01)
        signal.raise_signal(signal.SIGABRT if fault == "crash" else signal.SIGKILL)

    setattr(owner, name, faulty)

process = next((word[14:] for word in sys.orig_argv if word.startswith("inferd_daemon.")), "")
process = process or ("daemon" if sys.orig_argv[1].endswith("/inferd") else "")
for point, (where, module, *path) in POINTS.items():
    if where == process:
        owner = importlib.import_module("inferd_daemon." + module)
        wrap(point, getattr(owner, path[0]) if len(path) > 1 else owner, path[-1])
"""
POINTS = {
    "compile": ("compiler", "compiler.build", "_build"),
    "load": ("engine", "runtime.loading", "load"),
    "warm-up": ("engine", "engine.residency.loading", "_warm_up"),
    "free": ("engine", "engine.residency.loading", "Loader", "unload"),
    "watchdog": ("engine", "runtime.scheduler", "Scheduler", "stop_overdue"),
    "accept": ("engine", "engine.admission", "Admission", "_accept"),
    "propose": ("daemon", "models.routes", "Routes", "propose"),
    "store": ("daemon", "storage.state", "Table", "put"),
    "restore": ("daemon", "models.preloading", "Preloader", "_warm"),
    "observe": ("daemon", "history.journal", "Journal", "engine_died"),
}
"""Each has the process, the module and the function."""


class Faults:
    def __init__(self, folder):
        self._folder, self.env = folder, {"PYTHONPATH": folder}
        (folder / "sitecustomize.py").write_text(f"POINTS = {POINTS!r}\n{SITE}")

    def inject(self, point, fault, when="True", *, once=False):
        """A fault is raise, hang, crash, kill or kill after. `when` may look at `arguments`."""
        (self._folder / "met").unlink(missing_ok=True)
        (new := self._folder / "new").write_text(f"{fault}|{when}|{'once' * once}")
        new.rename(self._folder / point)

    def was_met(self):
        return (self._folder / "met").exists()

    def clear(self):
        for point in POINTS:
            (self._folder / point).unlink(missing_ok=True)
