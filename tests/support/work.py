"""Counting work, which a busy machine does not change as it changes time."""

import sys


def steps(function):
    """Count the lines, calls and returns that Python runs in a call of the function."""
    count = 0

    def note(frame, event, argument):
        nonlocal count
        count += 1
        return note

    before = sys.gettrace()
    sys.settrace(note)
    try:
        function()
    finally:
        sys.settrace(before)
    return count


def assert_linear(prepare, size):
    """`prepare(size)` returns the function whose steps are counted at that size and four times it.

    Each size adds to the last, so taking differences leaves out whatever is fixed.
    """
    prepare(size)()  # The first call also pays for imports and caches.
    one, two, four = (steps(prepare(size * times)) for times in (1, 2, 4))
    assert 0 < four - two <= 2.15 * (two - one), (one, two, four)
