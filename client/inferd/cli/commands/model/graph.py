"""`infer-ctl model graph`: a model as onnxruntime runs it."""

import gc
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, TypeAlias

import typer
from msgspec import Struct
from msgspec.structs import replace
from rich.cells import cell_len
from rich.text import Text

from inferd.analysis.graph.drawing import NODE, lay_out, to_dot
from inferd.analysis.graph.view import GraphView, ModelGraph, NodeView, Value, view_graph
from inferd.analysis.trace.file import Trace
from inferd.analysis.trace.format import TracedModel
from inferd.cli import flags, output
from inferd.cli.commands.trace.files import open_trace
from inferd.cli.commands.trace.tables import si
from inferd.cli.input_flags import InputSources, input_sources
from inferd.cli.model_flags import model_options
from inferd.cli.output import showing_progress
from inferd.cli.tables import Cell, room, table
from inferd.client.blocking import connect
from inferd.client.embedding import embedded
from inferd.errors import EngineCrashed, InvalidArgument, NotFound, ResourceExhausted
from inferd.names import printable
from inferd.types import ModelOptions, Progress
from inferd.units import format_microseconds

_MAX_COLUMNS = 10
_HEAT = ((0.75, "red"), (0.4, "dark_orange"), (0.15, "yellow"), (0.0, ""))
_ASCII = str.maketrans("●│╵├┤┼╰╯┴─┊…←", "*|'+++`'+-:~<")
_SHORTEST_NAME, _LONGEST_TYPE = 12, 22

_Step: TypeAlias = tuple[str, NodeView | Value]

app = typer.Typer(add_completion=False, rich_markup_mode=None)

_RUNS = 3


class _Line(Struct, frozen=True):
    drawing: str
    what: str
    """The operator, or a word such as `input`."""
    name: str
    type: str
    node: NodeView | None = None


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
        model = _named_in(recorded, source, _unbatched(options))
    else:
        if source.endswith(".json"):
            recorded = Trace.open(source)
        elif _is_file(source):
            recorded = _run_file(source, inputs, _unbatched(options))
        else:
            recorded = _run_served(source, inputs, options, address)
        model = _only_one_in(recorded)
    with _no_collections():
        view = view_graph(model, recorded.report())
        if as_json:
            output.json(view)
        elif dot:
            print(to_dot(view), flush=True)
        else:
            print_graph(view)


@contextmanager
def _no_collections() -> Iterator[None]:
    """Pause the garbage collector, which would scan a large graph's rows again as they grow."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def print_graph(model: ModelGraph) -> None:
    nodes = list(model.walk())
    _summary(model, nodes)
    output.line()
    lines = list(_lines(model, ""))
    rows = [_cells(line) for line in lines]
    columns = ["OPERATOR", "NODE", "OUTPUT", ">MULT-ADDS", ">TIME", ">SHARE"]
    if not model.runs:
        columns, rows = columns[:-2], [row[:-2] for row in rows]
    _fit(columns, rows, lines)
    table(columns, rows)


def _fit(columns: list[str], rows: list[list[Cell]], lines: list[_Line]) -> None:
    """On a narrow terminal, long types are cut, and modules stand in for the names of nodes.

    A name's last level repeats the operator, and of what is left the end says the most.
    """

    def spare() -> int:
        cells = zip([heading.lstrip(">") for heading in columns], *rows, strict=True)
        return room() + 2 - sum(max(cell_len(str(c)) for c in column) + 2 for column in cells)

    if spare() >= 0:
        return
    names = [str(row[1]) for row in rows]
    for row in rows:
        row[1] = ""
        if len(kind := str(row[2])) > _LONGEST_TYPE:
            row[2] = _drawable(kind[: _LONGEST_TYPE - 1] + "…")
    width = max(spare() + len(columns[1]), _SHORTEST_NAME)
    if max(map(cell_len, names)) > width:
        modules = (line.node.module.strip("/") if line.node else "" for line in lines)
        names = [_drawable(module) or name for module, name in zip(modules, names, strict=True)]
    for row, name in zip(rows, names, strict=True):
        row[1] = _drawable(_ending(name, width))


def _summary(model: ModelGraph, nodes: list[NodeView]) -> None:
    output.heading(f"{model.model}, version {model.version}, optimised for {model.provider}")
    totals = [
        output.count(len(nodes), "node"),
        f"{si(model.parameters)} parameters",
    ]
    if model.macs:
        totals.append(f"{si(model.macs)} multiply-adds")
    if model.runs:
        time = format_microseconds(sum(node.self_us or 0 for node in nodes))
        totals.append(f"{time} in operators, from {output.count(model.runs, 'run')}")
    output.line(", ".join(totals))
    for note in model.notes:
        output.line(note)


def _lines(graph: GraphView, margin: str) -> Iterator[_Line]:
    steps = list(_steps(graph))
    makers: dict[str, int] = {}
    sources = []
    for row, (what, step) in enumerate(steps):
        if isinstance(step, NodeView):
            reads, makes = step.reads(), [value.name for value in step.outputs]
        else:
            reads, makes = ([], [step.name]) if what == "input" else ([step.name], [])
        sources.append([makers[name] for name in reads if name in makers])
        makers |= dict.fromkeys(makes, row)
    laid = list(lay_out(sources, _MAX_COLUMNS))
    width = max((len(row.drawing) for row in laid), default=0)
    for (what, step), place in zip(steps, laid, strict=True):
        drawing = margin + place.drawing.ljust(width)
        below = margin + place.below.ljust(width)
        if isinstance(step, Value):
            yield _Line(drawing, what, step.name, step.type)
        else:
            types = [value.type for value in step.outputs] or [""]
            more = f" +{len(types) - 1}" if types[0] and len(types) > 1 else ""
            yield _Line(drawing, what, step.name, types[0] + more, step)
        for source in place.undrawn:
            yield _Line(below, "← reads", steps[source][1].name, "")
        for body in step.subgraphs if isinstance(step, NodeView) else ():
            yield from _lines(body, f"{below} ┊ ")


def _steps(graph: GraphView) -> Iterator[_Step]:
    """What reads no other node comes just before its first reader, and an output after its maker.

    A decoder's inputs, or a quantized model's weights, would otherwise hold dozens of columns.
    """
    outputs = {value.name: value for value in graph.outputs}
    waiting: dict[str, _Step] = {value.name: ("input", value) for value in graph.inputs}
    made = {*waiting, *(value.name for node in graph.nodes for value in node.outputs)}
    for node in graph.nodes:
        reads, makes = node.reads(), [value.name for value in node.outputs]
        if len(makes) == 1 and made.isdisjoint(reads):
            waiting[makes[0]] = node.op_type, node
            continue
        yield from (waiting.pop(name) for name in reads if name in waiting)
        yield node.op_type, node
        yield from (("output", outputs.pop(name)) for name in makes if name in outputs)
    yield from waiting.values()
    yield from (("output", value) for value in outputs.values())


def _cells(line: _Line) -> list[Cell]:
    node = line.node
    colour = next(name for least, name in _HEAT if node.heat >= least) if node else "blue"
    first = Text(_drawable(line.drawing), style="dim")
    if (dot := line.drawing.find(NODE)) >= 0:
        first.stylize(f"not dim {colour}", dot, dot + 1)
    first.append(f"  {_drawable(line.what)}", style=f"not dim {colour}")
    time = share = ""
    if node and node.self_us is not None:
        time, share = format_microseconds(node.self_us), f"{node.share:.1%}"
    return [
        first,
        _drawable(line.name),
        re.sub(r"^(bf|f|i|u)(?:loat|nt|int)(?=\d)", r"\1", line.type),
        si(node.macs) if node and node.macs else "",
        Text(time, style=colour),
        Text(share, style=colour),
    ]


def _ending(text: str, width: int) -> str:
    if cell_len(text) <= width:
        return text
    text = text[-width:]
    while cell_len(text) >= width:
        text = text[1:]
    return "…" + text


def _drawable(text: str) -> str:
    text = printable(text)
    return text if output.has_unicode() else text.translate(_ASCII)


def _is_file(source: str) -> bool:
    """Whether it is anything but a served model's name, counting a mistyped file."""
    return "/" in source or source.endswith(".onnx") or Path(source).exists()


def _unbatched(options: ModelOptions) -> ModelOptions:
    """A private daemon has one caller, so its load can skip the costly proof of batching."""
    return replace(options, batching="off") if options.batching == "auto" else options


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
    """Find a model in a trace by its served name or, for a file, by its digest."""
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
    """Choose the newest version, preferring those that were profiled."""
    timed = {(each.model, each.version) for each in trace.report().versions if each.profiled_runs}
    return max(models, key=lambda model: ((model.name, model.version) in timed, model.version))
