"""The options that a client may give a model. None may make the daemon open a path."""

import re

from inferd.errors import InvalidArgument
from inferd.types import ModelOptions

_MAX_THREADS = 1024
_MAX_COUNT = 65536
_MAX_ENTRY = 1024
_ASK_THE_ADMINISTRATOR = "; the administrator can set it under [providers] in the config file"
_PATH_WORDS = re.compile(r"(file(name|path)?|(sub)?dir(ectory)?|folder|\w*path|lib(rary)?|dump)s?")
_RESERVED = (
    # These write files, read them or take addresses, under a key that does not say so.
    "ep.context_enable",
    "ep.share_ep_contexts",
    "ep.stop_share_ep_contexts",
    "session.debug_layout_transformation",
    "session.resource_cuda_partitioning_settings",
    "load_config",
    "op_packages",
    "calibration_table",
    "compute_stream",
    "gpu_external_",
    "webgpuInstance",
    "webgpuDevice",
    "dawnProcTable",
    "bytestream",
    "cache_prefix",
    # These have options of their own.
    "device_id",
    "cuda_graph",
    "enableGraphCapture",
    # These are the compiler's to choose.
    "session.load_model_format",
    "session.save_",
    "session.optimized_model_",
)


def check_options(options: ModelOptions) -> None:
    if not 0 <= options.threads <= _MAX_THREADS:
        raise InvalidArgument(f"threads must be from 1 to {_MAX_THREADS}, or 0 for one a core")
    for name in ("max_batch", "parallel_runs"):
        if not 0 <= getattr(options, name) <= _MAX_COUNT:
            raise InvalidArgument(f"{name} must be from 1 to {_MAX_COUNT}, or 0 for the default")
    for name, size in options.dimensions.items():
        if size < 1:
            raise InvalidArgument(f"dimension {name!r} must be at least 1, not {size}")
    for name, shape in options.warmup_shapes.items():
        if any(size < 0 for size in shape):
            raise InvalidArgument(f"the warm-up shape of {name!r} has a negative size")
    for key, value in options.config.items():
        _check_entry("config entry", key, value)
    for key, value in options.provider_options.items():
        _check_entry("provider option", key, value, _ASK_THE_ADMINISTRATOR)


def _check_entry(kind: str, key: str, value: str, advice: str = "") -> None:
    if not key or len(key) > _MAX_ENTRY or len(value) > _MAX_ENTRY or "\0" in key + value:
        raise InvalidArgument(
            f"{kind} {key!r:.60} needs a key and a value of up to {_MAX_ENTRY} characters"
        )
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+", key)
    names_path = any(_PATH_WORDS.fullmatch(word.lower()) for word in words)
    if names_path or "/" in value or re.search(r"\.so(\.|$)", value):
        raise InvalidArgument(
            f"{kind} {key!r} names a path or writes files, which a client may not ask for{advice}"
        )
    if any(reserved in key for reserved in _RESERVED):
        raise InvalidArgument(f"{kind} {key!r} is not for clients to set: the daemon chooses it")
