"""Slowdowns of each kind, staged on a real daemon whose history has short steps."""

import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import pairwise

import numpy as np

import small_models
from harness import wait_until
from traffic import traffic

STEP = 0.25
SETTINGS = {"history_step": STEP, "max_crashes": 0}


def victim(products=6):
    """Its time grows with the rows of `x`, and in `Tile` and `ReduceMax` with the value of `n`."""
    names = ["x", *(f"h{n}" for n in range(products - 1)), "y"]
    chain = " ".join(f"{b} = MatMul({a}, w)" for a, b in pairwise(names))
    return small_models.model(
        f"""(float[batch,256] x, int64[2] n) => (float[batch,256] y, float z) {{
            {chain}  tiled = Tile(x, n)  z = ReduceMax<keepdims = 0>(tiled)
        }}""",
        {"w": np.roll(np.eye(256, dtype=np.float32), 1, axis=1)},
    )


class Stage:
    """One caller of the model `victim`. Each method is a context in which one thing is wrong."""

    def __init__(self, daemon):
        self.daemon, self.client = daemon, daemon.connect()
        self.feed = {"x": np.ones((24, 256), np.float32), "n": np.ones(2, np.int64)}
        self.client.load(victim(120), "victim")
        self.client.load(victim(), "victim")
        self.client.load(small_models.shifts(), "bulk")

    def play(self, *kinds, calm=3.0, trouble=2.5):
        """Return the incidents that `explain` finds."""
        with traffic(self.call):
            time.sleep(calm)
            with ExitStack() as stack:
                for kind in kinds:
                    stack.enter_context(getattr(self, kind)())
                time.sleep(trouble)
        return self.client.explain("victim").incidents

    def call(self):
        self.client.infer("victim", self.feed)

    def larger_inputs(self):
        return self._sending(x=np.ones((600, 256), np.float32))

    def slower_operator(self):
        return self._sending(n=np.array([1, 1500]))

    def unknown(self):
        """Where no operators are sampled, the same cause leaves no evidence."""
        return self.slower_operator()

    def more_traffic(self):
        return traffic(*[self.call] * 24)

    def busy_neighbour(self):
        feed = {"x": np.ones((512, 256), np.float32)}
        return traffic(*[lambda: self.client.infer("bulk", feed)] * 3 * os.cpu_count())

    @contextmanager
    def new_version(self):
        self.client.rollback("victim", 1)
        yield

    def cold_loads(self):
        return traffic(lambda: self.client.unload("victim"))

    def engine_restart(self):
        def kill():
            os.kill(pid := self.daemon.engine_pid, signal.SIGKILL)
            wait_until(lambda: self.daemon.engine_pid != pid)
            time.sleep(1.2)

        return traffic(kill)

    def tracing(self):
        return self.client.trace("victim")

    @contextmanager
    def cpu_starved(self):
        script = self.daemon.folder / "hog.py"
        script.write_text("import time\nend = time.time() + 60\nwhile time.time() < end: pass")
        # Some kernels share the cores among sessions first, so each gets one of its own.
        start = partial(subprocess.Popen, [sys.executable, "-S", script], start_new_session=True)
        hogs = [start() for _ in range(5 * os.cpu_count())]
        try:
            yield
        finally:
            for hog in hogs:
                hog.kill()
                hog.wait()

    @contextmanager
    def _sending(self, **inputs):
        self.feed = self.feed | inputs
        yield
