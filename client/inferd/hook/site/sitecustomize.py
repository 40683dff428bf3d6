"""Has inferd's `InferenceSession` take the place of onnxruntime's, once that is imported.

`infer-ctl exec` puts this folder on PYTHONPATH, so any Python may run this file as it starts, even
one that is old or has no inferd. It imports nothing but `sys` until then.
"""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class _Finder:
    is_inferds = True
    _is_looking = False

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        """Find onnxruntime as the other finders do, and add a step to its loading."""
        if name != "onnxruntime" or self._is_looking:
            return None
        import importlib.util

        self._is_looking = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_looking = False
        if spec and spec.loader and spec.origin:
            spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, real: "Any") -> None:
        self._real = real

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._real, name)

    def exec_module(self, module: "Any") -> None:
        module.__loader__ = module.__spec__.loader = self._real
        self._real.exec_module(module)
        _patch()


def _patch() -> None:
    if "inferd_daemon" in sys.modules:  # The daemon's own processes need the real thing.
        return
    try:
        from inferd.dropin.patching import patch
    except ImportError as error:
        sys.stderr.write(
            f"inferd: models run in process, since {sys.executable} cannot import inferd's client "
            f"({error}); install it there, with `pip install ./client` in a clone\n"
        )
    else:
        patch()


def watch() -> None:
    if "onnxruntime" in sys.modules:
        _patch()
    elif not any(hasattr(each, "is_inferds") for each in sys.meta_path):
        sys.meta_path.insert(0, _Finder())


def _make_way() -> None:
    """Leave the path, and run the `sitecustomize` that this one hides, if there is one."""
    folder, own = __file__.rpartition("/")[0], sys.modules.pop(__name__)
    sys.path[:] = [each for each in sys.path if each != folder]
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, own)


if __name__ == "sitecustomize":
    watch()
    _make_way()
