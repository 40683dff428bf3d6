"""`infer-ctl model graph`: a model as onnxruntime runs it."""

from pathlib import Path
from typing import Annotated

import typer
from msgspec.structs import replace

from inferd.analysis.dot import to_dot
from inferd.analysis.format import TracedModel
from inferd.analysis.graph_view import view_graph
from inferd.analysis.trace import Trace
from inferd.cli import flags, output
from inferd.cli.graph import print_graph
from inferd.cli.input_flags import InputSources, input_sources
from inferd.cli.model_flags import model_options
from inferd.cli.progress import showing_progress
from inferd.cli.trace_files import open_trace
from inferd.client import connect
from inferd.embedding import embedded
from inferd.errors import EngineCrashed, InvalidArgument, NotFound, ResourceExhausted
from inferd.types import ModelOptions, Progress

app = typer.Typer(add_completion=False, rich_markup_mode=None)

_RUNS = 3


@app.command(
    epilog=flags.examples(
        "infer-ctl model graph model.onnx --set sequence_length=128",
        "infer-ctl model graph minilm --trace trace.json",
        "infer-ctl model graph trace.json --dot | dot -Tsvg > graph.svg",
    )
)
@flags.bundles(inputs=input_sources, options=model_options)
def graph(
    source: Annotated[
        str,
        typer.Argument(
            metavar="SOURCE",
            help="An ONNX file, a folder, hf://OWNER/REPO/FILE, a trace file or a served model.",
        ),
    ],
    *,
    trace: Annotated[
        str | None,
        typer.Option(metavar="ID|FILE", help="Take times and shapes from this trace of the model."),
    ] = None,
    inputs: InputSources,
    options: ModelOptions,
    dot: Annotated[bool, typer.Option("--dot", help="Print the graph for Graphviz.")] = False,
    address: flags.Address = None,
    as_json: flags.Json = False,
) -> None:
    """Draw the optimised graph, with each node's shape, cost and time.

    Unless a trace gives these, the model is run. Inputs that no file gives are random.
    """
    if dot and as_json:
        raise typer.BadParameter("give --dot or --json, not both")
    inputs, options = replace(inputs, random=True), replace(options, dimensions={})
    if trace:
        recorded = open_trace(trace, address)
        model = _named_in(recorded, source, options)
    else:
        if source.endswith(".json"):
            recorded = Trace.open(source)
        elif _is_file(source):
            recorded = _run_file(source, inputs, options)
        else:
            recorded = _run_served(source, inputs, options, address)
        model = _only_one_in(recorded)
    view = view_graph(model, recorded.report())
    if as_json:
        output.json(view)
    elif dot:
        print(to_dot(view), flush=True)
    else:
        print_graph(view)


def _is_file(source: str) -> bool:
    """Whether it is anything but a served model's name, counting a mistyped file."""
    return "/" in source or source.endswith(".onnx") or Path(source).exists()


def _run_file(source: str, inputs: InputSources, options: ModelOptions) -> Trace:
    with embedded() as client:
        with showing_progress() as progress:
            model = client.load(source, options=options, progress=progress)
        try:
            feed = inputs.read(model)
            client.infer(model.name, feed)
        except (InvalidArgument, ResourceExhausted, EngineCrashed) as error:
            if inputs.files or inputs.file_of_all or inputs.sizes:
                raise
            output.note(f"The model did not run on random inputs: {error}")
            output.note("These are its declared shapes; --set or --inputs can give real ones.")
            client.remove(model.name)
            with client.trace() as capture:  # A load is enough to put a graph in a trace.
                client.load(source, options=options)
        else:
            with showing_progress() as progress, client.trace() as capture:
                progress(Progress("running"))
                for _ in range(_RUNS):
                    client.infer(model.name, feed)
        return client.pull_trace(capture.id)


def _run_served(
    name: str, inputs: InputSources, options: ModelOptions, address: str | None
) -> Trace:
    if options != ModelOptions():
        raise typer.BadParameter("a served model keeps its options; name its file to try others")
    with connect(address) as client:
        feed = inputs.read(client.model(name))
        client.infer(name, feed)  # The first run on a shape spends its time allocating.
        return client.profile(name, feed)[1]


def _named_in(trace: Trace, source: str, options: ModelOptions) -> TracedModel:
    """A file is known by its content, whatever name it was served under."""
    if _is_file(source):
        with embedded() as client, showing_progress() as progress:
            digest = client.load(source, options=options, progress=progress).digest
        found = [model for model in trace.header.models if model.digest == digest]
    else:
        found = [model for model in trace.header.models if model.name == source]
    if not found:
        names = ", ".join(sorted({model.name for model in trace.header.models})) or "none"
        raise NotFound(f"trace {trace.header.id} does not have {source}; its models: {names}")
    return _newest(trace, found)


def _only_one_in(trace: Trace) -> TracedModel:
    names = sorted({model.name for model in trace.header.models})
    if not names:
        raise NotFound(f"trace {trace.header.id} has no graph: no model loaded or ran during it")
    if len(names) > 1:
        raise InvalidArgument(
            f"the trace has the models {', '.join(names)}; "
            f"choose one with `infer-ctl model graph NAME --trace {trace.path}`"
        )
    return _newest(trace, list(trace.header.models))


def _newest(trace: Trace, models: list[TracedModel]) -> TracedModel:
    """Of the versions that have times, if any has."""
    timed = {(each.model, each.version) for each in trace.report().versions if each.profiled_runs}
    return max(models, key=lambda model: ((model.name, model.version) in timed, model.version))
