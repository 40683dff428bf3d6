"""Execution providers, by the names that users know them by."""

import importlib
import importlib.metadata
import threading
from collections.abc import Mapping
from pathlib import Path

import onnxruntime

from inferd.errors import FailedPrecondition, InvalidArgument
from inferd_daemon.disk import checksum
from inferd_daemon.ipc.artifacts import Provider
from inferd_daemon.ipc.commands import PluginSettings

_BUILT_IN = {"cpu": "CPUExecutionProvider"}
_PACKAGES = {"qnn": "onnxruntime_qnn", "openvino": "onnxruntime_ep_openvino"}

_registered: set[str] = set()
_registering = threading.Lock()


def find(name: str, configured: Mapping[str, PluginSettings]) -> Provider:
    """Describe a provider, or say what is missing. No plugin's code is loaded."""
    settings = configured.get(name, PluginSettings())
    if name in _BUILT_IN:
        return Provider(name, _BUILT_IN[name], onnxruntime.__version__, options=settings.options)
    package = settings.package or _PACKAGES.get(name)
    if not package:
        known = ", ".join(dict.fromkeys([*_BUILT_IN, *_PACKAGES, *configured]))
        raise InvalidArgument(f"there is no provider {name!r}; the daemon knows {known}")
    try:
        importlib.invalidate_caches()  # It may have been installed since the engine started.
        module = importlib.import_module(package.replace("-", "_"))
        library, runtime_name = module.get_library_path(), module.get_ep_name()
    except (ImportError, AttributeError) as error:
        raise FailedPrecondition(
            f"provider {name!r} needs the plugin package {package.replace('_', '-')} in the "
            f"daemon's environment, which its administrator can install ({error})"
        ) from None
    defaults = {"backend_path": module.get_qnn_htp_path()} if name == "qnn" else {}
    if "backend_type" in settings.options:  # QNN takes one or the other.
        defaults = {}
    version = _version(package, library)
    return Provider(name, runtime_name, version, library, defaults | settings.options, True)


def _version(package: str, library: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return checksum(Path(library))


def add_plugin(
    options: onnxruntime.SessionOptions, provider: Provider, settings: dict[str, str]
) -> None:
    with _registering:
        if provider.library not in _registered:
            onnxruntime.register_execution_provider_library(provider.runtime_name, provider.library)
            _registered.add(provider.library)
    devices = [
        each for each in onnxruntime.get_ep_devices() if each.ep_name == provider.runtime_name
    ]
    if not devices:
        raise FailedPrecondition(f"provider {provider.name!r} finds no device on this machine")
    options.add_provider_for_devices(devices[:1], settings)
