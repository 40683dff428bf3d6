"""From a program's session options and providers to the daemon's options.

What is not known to be harmless makes a model run in process.
"""

import os
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from inferd.dropin.recording import Snapshot
from inferd.dropin.runtime import Unshareable, ort
from inferd.types import ModelOptions, Optimization, kind_of

CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_AZURE = "AzureExecutionProvider"
"""It runs no operator, but `get_available_providers` lists it first."""
_ON_GPUS = {
    _CUDA: ("cuda", "cuda"),
    "TensorrtExecutionProvider": ("tensorrt", "cuda"),
    "WebGpuExecutionProvider": ("webgpu", "webgpu"),
}
"""The daemon's name for each provider, and for its kind of device."""

_HINTS = {
    *("intra_op_num_threads", "inter_op_num_threads", "use_per_session_threads"),
    *("execution_mode", "execution_order"),
    *("enable_cpu_mem_arena", "enable_mem_pattern", "enable_mem_reuse"),
    *("log_severity_level", "log_verbosity_level", "logid", "profile_file_prefix"),
}
"""These tune one process's threads, memory and log, and change no answer."""
_HINTED_ENTRIES = re.compile(
    r"session\.(int(ra|er)_op[._].*|force_spinning_stop|dynamic_block_base|use_env_allocators)"
)
_LEVELS: dict[int, Optimization] = {0: "none", 1: "basic", 2: "extended", 99: "all"}
_REASONS = {
    "enable_profiling": "it asks for a profile",
    "optimized_model_filepath": "it asks for the optimised model to be written",
    "use_deterministic_compute": "it asks for deterministic compute",
    "register_custom_ops_library": "it has a library of custom operators",
    "add_initializer": "it is given an initializer",
    "add_external_initializers": "it is given initializers",
    "session.set_denormal_as_zero": "session.set_denormal_as_zero would affect other models",
}


class Choice(NamedTuple):
    options: ModelOptions
    providers: dict[str, dict[str, str]]
    """As `get_provider_options` gives them."""


def from_session_options(given: Snapshot | None, keywords: Mapping[str, Any]) -> ModelOptions:
    if given is None:
        raise Unshareable("its SessionOptions were made before inferd could record them")
    for name, value in keywords.items():
        if value and name in ("disabled_optimizers", "read_config_from_model"):
            raise Unshareable(f"it is given {name}")
    if os.environ.get("ORT_LOAD_CONFIG_FROM_MODEL") == "1":
        raise Unshareable("ORT_LOAD_CONFIG_FROM_MODEL is set")
    options = ModelOptions()
    for name, value in given.attributes.items():
        if name == "graph_optimization_level" and int(value) in _LEVELS:
            options = replace(options, optimization=_LEVELS[int(value)])
        elif name not in _HINTS:
            raise Unshareable(_REASONS.get(name, f"its options set {name} to {value}"))
    for method, arguments, _ in given.calls:
        match method, arguments:
            case "add_session_config_entry", (str(key), str(value)):
                if key in _REASONS and value != "0":
                    raise Unshareable(_REASONS[key])
                if not _HINTED_ENTRIES.fullmatch(key):
                    options = replace(options, config=options.config | {key: value})
            case "add_free_dimension_override_by_name", (str(name), size):
                options = replace(options, dimensions=options.dimensions | {name: int(size)})
            case _:
                raise Unshareable(_REASONS.get(method, f"its options had a call to {method}"))
    return options


def choose_provider(
    options: ModelOptions, providers: Any, provider_options: Any, devices: Callable[[], list[str]]
) -> Choice:
    """Take the first provider that the daemon has, unless only the program has an earlier one."""
    listed, own = _listed(providers, provider_options), ort.get_available_providers() if ort else []
    inert = {_AZURE: dict[str, str]()} if _AZURE in listed and _AZURE in own else {}
    wanted = [name for name in listed if name != _AZURE] or [CPU]
    on_cpu = Choice(replace(options, device="cpu"), inert | {CPU: {}})
    for index, name in enumerate(wanted):
        if choice := on_cpu if name == CPU else _on_gpu(options, name, listed[name], devices):
            for each in wanted[:index]:
                warnings.warn(f"Specified provider '{each}' is not available", stacklevel=5)
            return choice
        if name in own:
            break
    raise Unshareable(f"the daemon lacks {name}")


def _on_gpu(
    options: ModelOptions, name: str, given: dict[str, str], devices: Callable[[], list[str]]
) -> Choice | None:
    if name not in _ON_GPUS:
        return None
    provider, kind = _ON_GPUS[name]
    if kind not in map(kind_of, known := devices()):
        return None
    if kind == "cuda" and "CUDA_VISIBLE_DEVICES" in os.environ:
        raise Unshareable("CUDA_VISIBLE_DEVICES may number the GPUs otherwise than the daemon does")
    others = {key: value for key, value in given.items() if key != "device_id"}
    device = f"cuda:{given.get('device_id', 0)}" if kind == "cuda" else kind
    if device not in known:
        return None
    chosen = replace(options, device=device, provider=provider, provider_options=others)
    behind = {_CUDA: dict[str, str]()} if provider == "tensorrt" else {}
    return Choice(chosen, {name: given} | behind | {CPU: {}})


def _listed(providers: Any, provider_options: Any) -> dict[str, dict[str, str]]:
    """Each provider's options, from either of the two ways to write them."""
    malformed = Unshareable("its providers are not a list of names, or of names with options")
    if providers is None:
        return {}
    if isinstance(providers, str) or not isinstance(providers, Sequence):
        raise malformed
    if provider_options is not None:
        if not isinstance(provider_options, Sequence) or len(providers) != len(provider_options):
            raise malformed
        providers = list(zip(providers, provider_options, strict=True))
    listed: dict[str, dict[str, str]] = {}
    for each in providers:
        match each:
            case str(name):
                listed.setdefault(name, {})
            case tuple([str(name), dict(given)]):
                listed.setdefault(name, {str(key): str(value) for key, value in given.items()})
            case _:
                raise malformed
    return listed
