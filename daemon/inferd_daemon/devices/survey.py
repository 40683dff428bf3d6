"""A worker that lists the GPUs. CUDA, once initialised, would stay so in the daemon for good."""

from inferd_daemon.devices import cuda
from inferd_daemon.ipc.children import work

work("survey", None, lambda _task, _on_stage: cuda.list_gpus())
