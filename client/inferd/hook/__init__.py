"""Making onnxruntime's programs use inferd, and the variables that tell their processes how."""

PREFIX = "INFERD_EXEC_"
DAEMON_PYTHON = PREFIX + "PYTHON"
"""A Python that has the daemon, for a program in an environment that has only the client."""
REPORT_FOLDER = PREFIX + "REPORT"
