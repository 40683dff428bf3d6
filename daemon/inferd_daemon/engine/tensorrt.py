"""TensorRT's engine and timing caches, which it rewrites whenever it meets a new shape.

The compiler fills them in an entry of our cache, where they are sealed like any other file. Each
session then works on a private copy, so the entry never changes.
"""

import shutil
import tempfile
from pathlib import Path

from msgspec.structs import replace

from inferd_daemon.ipc.artifacts import Artifact, Recipe

FOLDER = "tensorrt"


def caching_in(recipe: Recipe, folder: Path | str) -> Recipe:
    options = {
        "trt_engine_cache_enable": "True",
        "trt_engine_cache_path": str(folder),
        "trt_timing_cache_enable": "True",
        "trt_timing_cache_path": str(folder),
    }
    return replace(
        recipe, provider=replace(recipe.provider, options=recipe.provider.options | options)
    )


def private_copy(artifact: Artifact) -> str:
    """A new folder with the artifact's caches in it, which the caller deletes."""
    folder = tempfile.mkdtemp(prefix=f"{FOLDER}-", dir=Path.cwd())
    for path in artifact.seals:
        shutil.copyfile(path, Path(folder, Path(path).name))
    return folder
