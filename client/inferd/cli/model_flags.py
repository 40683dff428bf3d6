"""The flags that say how a model is compiled and run. Use as `@bundles(options=model_options)`."""

from typing import Annotated

from typer import Option

from inferd.cli import flags, output
from inferd.types import BatchingMode, Model, ModelOptions, Optimization, device_name

_DEFAULT = ModelOptions()
_SINGLE_VALUES = (
    "device",
    "threads",
    "optimization",
    "provider",
    "batching",
    "max_batch",
    "parallel_runs",
    "trim_padding",
)

Programs = Annotated[
    list[str] | None,
    Option(
        "--program",
        metavar="NAME",
        help="Under `exec`, apply this only to this program, as `model show` names it. Repeatable.",
    ),
]


def note_unknown_programs(model: Model, programs: list[str] | None) -> None:
    if unknown := [name for name in programs or () if name not in model.used_by]:
        output.note(
            f"No program called {', '.join(unknown)} has used {model.name} since the daemon "
            f"started; those that have are: {', '.join(model.used_by) or 'none'}. "
            "This takes effect only if a program of that name runs."
        )


def model_options(
    device: Annotated[
        str,
        Option(
            "--device",
            metavar="DEVICE",
            parser=flags.usage(device_name),
            help="auto, cpu, cuda:N or webgpu.",
        ),
    ] = _DEFAULT.device,
    threads: Annotated[
        int,
        Option(metavar="N", min=0, max=1024, help="Threads for one run; 0 is one for each core."),
    ] = _DEFAULT.threads,
    optimization: Annotated[
        Optimization, Option(help="How far the graph is optimised.")
    ] = _DEFAULT.optimization,
    config: Annotated[
        list[str] | None,
        Option(metavar="KEY=VALUE", help="A session config entry of onnxruntime. Repeatable."),
    ] = None,
    sizes: Annotated[
        list[str] | None,
        Option("--set", metavar="DIM=N", help="Fix the size of a named dimension. Repeatable."),
    ] = None,
    provider: Annotated[
        str | None, Option(metavar="NAME", help="The execution provider; by default the device's.")
    ] = _DEFAULT.provider,
    provider_option: Annotated[
        list[str] | None, Option(metavar="KEY=VALUE", help="An option of the provider. Repeatable.")
    ] = None,
    warmup_shape: Annotated[
        list[str] | None,
        Option(metavar="INPUT=1x16", help="An input's shape in the warm-up run. Repeatable."),
    ] = None,
    custom_op: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="A library of operators in the daemon's config. Repeatable."),
    ] = None,
    cuda_graph: Annotated[
        bool,
        Option(
            "--cuda-graph", help="Capture its kernels once, and replay them. Needs fixed shapes."
        ),
    ] = False,
    batching: Annotated[
        BatchingMode, Option(help="Run waiting calls together; auto does where that is safe.")
    ] = _DEFAULT.batching,
    max_batch: Annotated[
        int, Option(metavar="N", min=0, max=65536, help="The most rows in a batch.")
    ] = _DEFAULT.max_batch,
    parallel_runs: Annotated[
        int, Option(metavar="N", min=0, max=65536, help="The most runs of this model at once.")
    ] = _DEFAULT.parallel_runs,
    trim_padding: Annotated[
        str, Option(metavar="MASK_INPUT", help="Skip the trailing positions that this input masks.")
    ] = _DEFAULT.trim_padding,
    pad_batches: Annotated[
        bool, Option("--pad-batches", help="Trim to a few lengths only, so that more calls batch.")
    ] = False,
) -> ModelOptions:
    return ModelOptions(
        trim_padding=trim_padding,
        pad_batches=pad_batches,
        batching=batching,
        max_batch=max_batch,
        parallel_runs=parallel_runs,
        device=device,
        cuda_graph=cuda_graph,
        threads=threads,
        optimization=optimization,
        config=flags.pairs("--config KEY=VALUE", config, str),
        dimensions=flags.pairs("--set DIM=N", sizes, flags.dimension),
        provider=provider,
        provider_options=flags.pairs("--provider-option KEY=VALUE", provider_option, str),
        warmup_shapes=flags.pairs("--warmup-shape INPUT=1x16", warmup_shape, _shape),
        custom_ops=tuple(custom_op or ()),
    )


def as_flags(options: ModelOptions) -> list[str]:
    """The flags that would give these options, leaving out the defaults."""
    shapes = {name: "x".join(map(str, shape)) for name, shape in options.warmup_shapes.items()}
    single = [
        f"--{name.replace('_', '-')} {getattr(options, name)}"
        for name in _SINGLE_VALUES
        if getattr(options, name) != getattr(_DEFAULT, name)
    ]
    paired = [
        f"{flag} {key}={value}"
        for flag, entries in (
            ("--provider-option", options.provider_options),
            ("--config", options.config),
            ("--set", options.dimensions),
            ("--warmup-shape", shapes),
        )
        for key, value in sorted(entries.items())
    ]
    single += ["--cuda-graph"] * options.cuda_graph + ["--pad-batches"] * options.pad_batches
    return single + paired + [f"--custom-op {name}" for name in options.custom_ops]


def _shape(text: str) -> tuple[int, ...]:
    return tuple(flags.dimension(size) for size in text.split("x")) if text else ()
