"""The inferd daemon, and the engine, compiler and trace writer that it runs as children."""

import os

# onnxruntime reports usage unless this is set before it is imported. Every process that imports
# it starts from this package.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# The daemon forks only to start other programs, for which gRPC need not stop its threads.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
