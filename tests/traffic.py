"""Callers that keep a daemon busy while a test does something to it."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from harness import wait_until

X = {"x": np.array([[-1, 0, 1, 2]], np.float32)}
"""An input for `small_models.relu`."""


class Traffic:
    """A thread for each client calls a Relu, and checks each answer. Any failure is raised."""

    def __init__(self, model, *clients, rows=1):
        self._model, self._clients, self._rows = model, clients, rows
        self._counts = [0] * len(clients)
        self._stop = threading.Event()

    def __enter__(self):
        self._pool = ThreadPoolExecutor(len(self._clients))
        self._callers = [self._pool.submit(self._call, n) for n in range(len(self._clients))]
        self.advance()
        return self

    def __exit__(self, *_):
        self._stop.set()
        self._pool.shutdown()
        for caller in self._callers:
            caller.result()

    def advance(self, calls=3):
        """Wait until every caller has had so many more answers."""
        for n, goal in enumerate([count + calls for count in self._counts]):
            wait_until(lambda n=n, goal=goal: self._counts[n] >= goal or self._callers[n].done())

    def _call(self, n):
        while not self._stop.wait(0.001):
            x = np.full((self._rows, 4), self._counts[n] * (n + 1), np.float32)
            assert np.array_equal(self._clients[n].infer(self._model, {"x": x}, timeout=60)["y"], x)
            self._counts[n] += 1
