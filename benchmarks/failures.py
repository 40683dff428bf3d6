"""The failures that a benchmark reports in a sentence rather than with a traceback."""

import sys
from collections.abc import Callable
from typing import NoReturn


class BenchmarkError(Exception):
    """The benchmark cannot go on."""


class WorkloadUnavailable(BenchmarkError):
    """One workload cannot run here; the others still can."""


def run(main: Callable[[], int]) -> NoReturn:
    """Exit with the status that `main` returns, or with a sentence on why it failed."""
    import inferd  # Triton's environment reads this module too, and has no inferd.

    try:
        sys.exit(main())
    except (BenchmarkError, inferd.Error, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
