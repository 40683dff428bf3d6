"""Keeping other work off a CUDA device while a graph is captured."""

import threading

from harness import wait_until
from inferd_daemon.runtime import exclusion


def test_a_capture_waits_for_the_uses_under_way_and_holds_back_new_ones():
    order = []

    def enter(way, name):
        with way("cuda"):
            order.append(name)

    capture = threading.Thread(target=enter, args=(exclusion.capturing, "capture"), daemon=True)
    later = threading.Thread(target=enter, args=(exclusion.using, "later"), daemon=True)
    with exclusion.using("cuda"):
        capture.start()
        wait_until(lambda: exclusion._capturing)
        later.start()
        later.join(0.1)
        enter(exclusion.using, "nested")
    capture.join()
    later.join()
    assert order == ["nested", "capture", "later"]
