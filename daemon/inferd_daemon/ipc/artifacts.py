"""A compiled model, as the compiler, the cache and the engine all know it."""

import os
from typing import NamedTuple, TypeAlias

from msgspec import Struct
from msgspec.structs import replace

from inferd.types import Batching, ModelOptions, Tuning, ValueSpec

RowShapes: TypeAlias = tuple[tuple[int, ...], ...]
"""The shape of one row of each required input, in the model's order."""


class Provider(Struct, frozen=True):
    """An execution provider that this machine has."""

    name: str
    """As users write it, such as `qnn`."""
    runtime_name: str
    """As onnxruntime writes it, such as `QNNExecutionProvider`."""
    version: str
    library: str = ""
    """The plugin's file. Empty for a provider that is built into onnxruntime."""
    options: dict[str, str] = {}
    """Options from the config file. Unlike a client's, they may name paths."""
    compiles: bool = False
    """Whether it turns graphs into code of its own, which onnxruntime saves as EPContext nodes."""
    device: str = "cpu"
    """The kind of device whose memory it computes in."""


class Library(Struct, frozen=True):
    """A library of custom operators."""

    name: str
    path: str
    digest: str


class Recipe(Struct, frozen=True):
    """Everything besides its files that decides how onnxruntime compiles and runs a model."""

    options: ModelOptions
    provider: Provider
    custom_ops: tuple[Library, ...] = ()


def tuned(own: ModelOptions, added: ModelOptions) -> ModelOptions:
    """Add a tuning's options to a model's own. Where both give a value, the model's wins."""
    return replace(
        own,
        threads=own.threads or added.threads,
        parallel_runs=own.parallel_runs or added.parallel_runs,
        max_batch=own.max_batch or added.max_batch,
        config=added.config | own.config,
        provider=own.provider or added.provider,
        provider_options=added.provider_options | own.provider_options,
        cuda_graph=own.cuda_graph or added.cuda_graph,
        pad_batches=own.pad_batches or added.pad_batches,
    )


class Metadata(Struct, frozen=True):
    """What a model's author wrote about it."""

    properties: dict[str, str] = {}
    producer: str = ""
    graph_name: str = ""
    domain: str = ""
    description: str = ""
    graph_description: str = ""
    model_version: int | None = None


class Description(Struct, frozen=True, kw_only=True):
    """What the compiler learned about a model."""

    inputs: tuple[ValueSpec, ...]
    outputs: tuple[ValueSpec, ...]
    memory: int
    """The size of its files, and the memory that loading them added."""
    session_memory: int = 0
    """The memory that loading added, which a second copy of the model takes again."""
    uncompiled_reason: str = ""
    precompiled: bool = False
    cpu_nodes: tuple[str, ...] = ()
    batching: Batching = Batching()
    proved_shapes: tuple[RowShapes, ...] = ()
    """The shapes for which batching is proved, if it is not proved for all."""
    metadata: Metadata | None = None
    """None in a version that was stored in format 1, until it is described again."""
    is_seeded: bool = False
    """Whether it draws random numbers from a seed, so that each run moves a sequence on."""
    is_random: bool = False


class Stamp(NamedTuple):
    """A file's metadata, which changes whenever the file does. It saves repeating a checksum."""

    inode: int
    size: int
    modified_ns: int
    changed_ns: int


def stamp(path: str | os.PathLike[str]) -> Stamp | None:
    try:
        found = os.stat(path)  # noqa: PTH116 - the engine's paths are strings
    except OSError:
        return None
    return Stamp(found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns)


class Seal(NamedTuple):
    """A file's checksum, and its stamp when that was last found right."""

    checksum: str
    stamp: Stamp


class Artifact(Struct, frozen=True, kw_only=True):
    """A model that is ready to load."""

    key: str
    digest: str
    """The digest of the source model."""
    path: str
    """The ONNX file."""
    optimized: bool
    recipe: Recipe
    description: Description
    graph: bytes
    """An `inferd.analysis.graph.Graph`, as gzipped JSON. Only traces need it."""
    seals: dict[str, Seal]
    """The seal of each of its files in the cache, by path."""
    tuning: Tuning | None = None
    """What has gone into its recipe and its files, for traces to show."""

    def is_intact(self) -> bool:
        is_sealed = all(stamp(path) == seal.stamp for path, seal in self.seals.items())
        return is_sealed and (self.path in self.seals or stamp(self.path) is not None)
