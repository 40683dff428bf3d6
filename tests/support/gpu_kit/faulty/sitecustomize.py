"""In an engine: spoil the CUDA context when the file $FAULT appears, and rename it to .done."""

import os
import runpy
import sys
import threading
import time
from importlib.machinery import PathFinder
from pathlib import Path


def watch(trigger):
    from gpu_kit.fault import spoil_context

    while not trigger.exists():
        time.sleep(0.02)
    taken = trigger.rename(trigger.with_suffix(".taken"))  # The next engine must not see it.
    try:
        print("the faulty kernel gave", spoil_context(), file=sys.stderr)
    finally:
        taken.rename(trigger.with_suffix(".done"))


others = [each for each in sys.path if each != str(Path(__file__).parent)]
if hidden := PathFinder.find_spec("sitecustomize", others):
    runpy.run_path(hidden.origin)
if "inferd_daemon.engine" in sys.orig_argv:
    threading.Thread(target=watch, args=[Path(os.environ["FAULT"])], daemon=True).start()
