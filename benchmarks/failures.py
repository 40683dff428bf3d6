"""The failures that a benchmark reports in a sentence rather than with a traceback."""


class BenchmarkError(Exception):
    """The benchmark cannot go on."""


class WorkloadUnavailable(BenchmarkError):
    """One workload cannot run here; the others still can."""
