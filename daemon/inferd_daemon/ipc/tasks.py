"""What the daemon asks of the compiler."""

from typing import TypeAlias

from msgspec import Struct

from inferd.analysis.intermediates import Selection
from inferd.types import TuneOptions
from inferd.wire.frames import Value
from inferd_daemon.ipc.artifacts import Artifact, Description, Recipe, RowShapes
from inferd_daemon.ipc.commands import PluginSettings

MODEL_FILE = "model.onnx"


class Source(Struct, frozen=True):
    """A model's files, laid out in a folder as the model expects them."""

    path: str
    label: str
    """The name that its owner knows the ONNX file by."""
    side_files: tuple[str, ...]
    precompiled: bool
    """Whether `infer-ctl compile` wrote it."""


class Build(Struct, frozen=True, tag=True):
    """Compile a model into an empty folder of the cache."""

    source: Source
    recipe: Recipe
    folder: str
    """Empty if the cache cannot be written."""
    max_size: int


class Built(Struct, frozen=True):
    description: Description
    graph: bytes
    checksums: dict[str, str]
    """The checksum of each file in the folder. With none, the model is loaded from its source."""


class Probe(Struct, frozen=True, tag=True):
    """Find out whether a model that has been built may be batched."""

    source: Source
    recipe: Recipe
    description: Description
    path: str
    """The ONNX file that an engine will load."""
    optimized: bool


class Prove(Struct, frozen=True, tag=True):
    """Find out whether calls of some shapes may be batched. The result says why not, if not."""

    source: Source
    recipe: Recipe
    description: Description
    shapes: RowShapes


class Export(Struct, frozen=True, tag=True):
    """Compile a model into files for a client."""

    source: Source
    recipe: Recipe
    path: str
    """The ONNX file to write. Side files go beside it."""
    embed_context: bool
    external_threshold: int | None


class Inspect(Struct, frozen=True, tag=True):
    """Run a model once, for its inner tensors."""

    source: Source
    recipe: Recipe
    model: str
    """The model's name, for error messages."""
    inputs: dict[str, Value]
    payload: str
    """The file that holds the large inputs."""
    selection: Selection
    folder: str
    """A folder to make and to work in."""
    saved: str
    """The file to write the chosen tensors to."""


class Tune(Struct, frozen=True, tag=True):
    """Time a model in other forms, and under other options."""

    source: Source
    artifact: Artifact
    """The model as compiled with no tuning."""
    model: str
    calls: list[dict[str, Value]]
    payload: str
    options: TuneOptions
    max_run_memory: int
    folder: str
    """To work in. The winner's form is left there as `MODEL_FILE`."""
    providers: dict[str, PluginSettings] | None
    """The plugins that are configured. None if the model's owner chose its provider."""
    may_rewrite: bool


class FindPlugin(Struct, frozen=True, tag=True):
    """Load a plugin provider. The result is the kinds of device that it finds."""

    name: str
    configured: dict[str, PluginSettings]


Task: TypeAlias = FindPlugin | Build | Probe | Prove | Export | Inspect | Tune
