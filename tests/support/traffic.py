"""Callers that keep a daemon busy while a test does something to it."""

import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np

from harness import wait_until

X = {"x": np.array([[-1, 0, 1, 2]], np.float32)}
"""An input for `small_models.relu`."""


class Answers(list):
    """Each caller's results so far."""

    def advance(self, calls=3):
        """Wait until every caller has had so many more, or one has failed."""
        goals = [(own, len(own) + calls) for own in self]
        wait_until(
            lambda: (
                all(len(own) >= goal for own, goal in goals) or any(c.done() for c in self.callers)
            )
        )


@contextmanager
def traffic(*calls):
    """Repeat each call on a thread of its own, and yield their `Answers`. A failure is raised."""
    answers, stop = Answers([] for _ in calls), threading.Event()

    def repeat(call, own):
        while not stop.is_set():
            own.append(call())

    with ThreadPoolExecutor(len(calls) or 1) as pool:
        answers.callers = [pool.submit(repeat, *pair) for pair in zip(calls, answers, strict=True)]
        try:
            answers.advance(1)
            yield answers
        finally:
            stop.set()
            for caller in answers.callers:
                caller.result()


def relu_traffic(model, *clients, rows=1):
    """Each client calls a Relu with inputs of its own, and checks the answers."""
    numbers = itertools.count()

    def call(client):
        time.sleep(0.001)
        x = np.full((rows, 4), next(numbers), np.float32)
        assert np.array_equal(client.infer(model, {"x": x}, timeout=60)["y"], x)

    return traffic(*(lambda client=client: call(client) for client in clients))
