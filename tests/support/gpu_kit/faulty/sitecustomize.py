"""In an engine: spoil the CUDA context when the file $FAULTS/PID appears, then delete it."""

import os
import runpy
import sys
import threading
import time
from importlib.machinery import PathFinder
from pathlib import Path


def watch(trigger):
    from gpu_kit.kernels import launch

    while not trigger.exists():
        time.sleep(0.02)
    try:
        print("the faulty kernel gave", launch("fault"), file=sys.stderr)
    finally:
        trigger.unlink()


others = [each for each in sys.path if each != str(Path(__file__).parent)]
if hidden := PathFinder.find_spec("sitecustomize", others):
    runpy.run_path(hidden.origin)
if "inferd_daemon.engine" in sys.orig_argv:
    own = Path(os.environ["FAULTS"], str(os.getpid()))
    threading.Thread(target=watch, args=[own], daemon=True).start()
