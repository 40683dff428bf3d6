"""Opening onnxruntime's sessions. The compiler opens them this way too."""

import re

import onnxruntime

from inferd.errors import Error, LoadFailed
from inferd_daemon.devices.cpu import usable_cores
from inferd_daemon.engine import providers
from inferd_daemon.ipc.artifacts import Artifact, Recipe

LEVELS = {
    "none": onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL,
    "basic": onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC,
    "extended": onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED,
    "all": onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL,
}

_FATAL_ONLY = 4
_DEFAULTS = {
    # A pool that spins on after its run takes the cores from the next model's.
    "session.force_spinning_stop": "1",
}

# Every failure is also an exception, which reaches the caller. Logging it too is only noise.
onnxruntime.set_default_logger_severity(_FATAL_ONLY)


def session_options(recipe: Recipe, *, optimized: bool) -> onnxruntime.SessionOptions:
    wanted = recipe.options
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    # onnxruntime's own default ignores the affinity mask and the cgroup's quota.
    options.intra_op_num_threads = wanted.threads or usable_cores()
    options.graph_optimization_level = LEVELS["none" if optimized else wanted.optimization]
    for key, value in (_DEFAULTS | wanted.config).items():
        options.add_session_config_entry(key, value)
    for name, size in wanted.dimensions.items():
        options.add_free_dimension_override_by_name(name, size)
    for library in recipe.custom_ops:
        options.register_custom_ops_library(library.path)
    if recipe.provider.library:
        providers.add_plugin(options, recipe.provider, provider_options(recipe))
    return options


def open_session(
    path: str, recipe: Recipe, options: onnxruntime.SessionOptions
) -> onnxruntime.InferenceSession:
    provider = recipe.provider
    built_in = None if provider.library else [(provider.runtime_name, provider_options(recipe))]
    session = onnxruntime.InferenceSession(path, options, built_in, enable_fallback=False)
    if provider.runtime_name not in session.get_providers():  # It falls back whatever it is told.
        raise LoadFailed(f"onnxruntime could not start provider {provider.name!r}")
    return session


def load(artifact: Artifact, profile_prefix: str = "") -> onnxruntime.InferenceSession:
    """With a prefix, the session profiles itself from its load until `end_profiling`."""
    try:
        options = session_options(artifact.recipe, optimized=artifact.optimized)
        if profile_prefix:
            options.enable_profiling, options.profile_file_prefix = True, profile_prefix
        return open_session(artifact.path, artifact.recipe, options)
    except Error:
        raise
    except Exception as error:
        raise LoadFailed(f"onnxruntime cannot load the model: {reason(error)}") from None


def reason(error: Exception) -> str:
    """onnxruntime's message, without the status codes and the places in its C++ source."""
    text = re.sub(r"\[ONNXRuntimeError\] : \d+ : \w+ : ", "", str(error))
    # A place is a file, a line and then a function, with or without its signature.
    signature = r"(?:[\w:<>,*&\[\] ]+?\((?:[^()]|\([^()]*\))*\)(?: const)?(?: \[with .*?\])?|\w+) "
    text = re.sub(rf"\S+\.(?:cc|h|cpp|cu):\d+ {signature}", "", text)
    return " ".join(text.split())


def provider_options(recipe: Recipe) -> dict[str, str]:
    return recipe.provider.options | recipe.options.provider_options
