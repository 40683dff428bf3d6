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
        wait_until(lambda: exclusion._is_taken)
        later.start()
        later.join(0.1)
        enter(exclusion.using, "nested")
    capture.join()
    later.join()
    assert order == ["nested", "capture", "later"]


def test_a_thread_that_cannot_have_the_device_alone_in_time_leaves_it_free():
    outcomes = []

    def attempt():
        with exclusion.alone(patience=0.01) as is_alone:
            outcomes.append(is_alone)
        with exclusion.using("cuda"):
            outcomes.append("shared")

    with exclusion.using("cuda"):
        (thread := threading.Thread(target=attempt, daemon=True)).start()
        thread.join()
    attempt()
    assert outcomes == [False, "shared", True, "shared"]
