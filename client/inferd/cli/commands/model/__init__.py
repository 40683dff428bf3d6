"""`infer-ctl model`: what the daemon serves."""

from typing import Annotated, Any

import typer
from rich.text import Text

from inferd.cli import flags, fleet, output
from inferd.cli.model_flags import Programs, as_flags, model_options, note_unknown_programs
from inferd.cli.output import showing_progress
from inferd.cli.tables import MODEL_STATE_STYLES, Cell, table
from inferd.client.blocking import connect
from inferd.transport import addresses
from inferd.types import Model, ModelOptions, Pooling, ValueSpec
from inferd.units import format_duration, format_size

_LONGEST_LINE = 80

app = flags.group(
    "model",
    "Load, inspect and remove models.",
    flags.examples("infer-ctl model load model.onnx --name m", "infer-ctl model show m"),
)
flags.add_commands(
    app,
    graph="inferd.cli.commands.model.graph",
    compare="inferd.cli.commands.model.compare",
    tune="inferd.cli.commands.model.tune",
)

Pin = Annotated[
    bool | None, typer.Option("--pin/--no-pin", help="Whether it stays in memory for good.")
]
KeepAlive = Annotated[
    float | None,
    typer.Option(
        metavar="TIME",
        parser=flags.duration,
        help="How long it stays in memory without a call, such as 5m; 0 is the daemon's setting.",
    ),
]


@app.command(
    epilog=flags.examples(
        "infer-ctl model load hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx --name minilm",
        "infer-ctl model load model.onnx --threads 2 --set batch_size=1 --pin",
    )
)
@flags.bundles(options=model_options)
def load(
    source: flags.Source,
    *,
    name: Annotated[
        str | None,
        typer.Option(
            "--name", metavar="NAME", help="The name to serve it as; by default the file's."
        ),
    ] = None,
    pooling: Annotated[
        Pooling | None,
        typer.Option(help="How a text's tokens become one vector, if the files do not say."),
    ] = None,
    options: ModelOptions,
    pin: Pin = None,
    keep_alive: KeepAlive = None,
    if_absent: Annotated[
        bool,
        typer.Option(
            "--if-absent", help="If a model has this name, change nothing and show that one."
        ),
    ] = False,
    address: flags.Addresses = None,
    as_json: flags.Json = False,
) -> None:
    """Serve a model, or a new version of one."""
    arguments: dict[str, Any] = {
        "name": name,
        "options": options,
        "pooling": pooling,
        "pin": pin,
        "keep_alive": keep_alive,
        "if_absent": if_absent,
    }
    if several := addresses.fleet(address):
        fleet.load(several, source, as_json, **arguments)
        return
    with connect(address) as client, showing_progress() as progress:
        model = client.load(source, progress=progress, **arguments)
    if as_json:
        output.json(model)
        return
    verb = "Serving" if if_absent else "Loaded"
    output.heading(f"{verb} {model.name}, version {model.version}, on {model.device}")
    output.fields(
        _signature(model)
        | {"text": _text(model), "compiled": _compiled(model)}
        | _placement(model, most=3)
    )


@app.command("list", epilog=flags.examples("infer-ctl model list --json"))
def list_(address: flags.Address = None, as_json: flags.Json = False) -> None:
    """List the models, with their state and use."""
    with connect(address) as client:
        models = client.models()
    if as_json:
        output.json(models)
    elif models:
        columns = ["~NAME", ">VERSION", "STATE", "DEVICE", ">MEMORY", ">CALLS", "LAST USE"]
        table(columns, map(_row, models))
    else:
        output.note("There are no models; load one with `infer-ctl model load SOURCE`.")


@app.command(epilog=flags.examples("infer-ctl model show minilm"))
def show(
    name: flags.ModelName,
    version: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Show this version, not the current one.")
    ] = None,
    address: flags.Address = None,
    as_json: flags.Json = False,
) -> None:
    """Show a model's signature, options and versions."""
    with connect(address) as client:
        model = client.model(name, version=version)
        current = client.model(name).version if version else model.version
        others = [client.model(name, version=v.version) for v in model.versions if v.programs]
    if as_json:
        output.json(model)
        return
    calls = f"{output.count(model.calls, 'call')}, {output.count(model.errors, 'error')}"
    output.heading(f"{model.name}, version {model.version}")
    output.fields(
        {
            "state": f"{model.state} on {model.device}, {_retention(model)}",
            "shared": f"by {', '.join(model.used_by) or 'programs'}" if model.shared else "",
            "lasts": "until its last client has gone" if model.temporary else "",
            "set aside": model.set_aside,
            "memory": f"{format_size(model.memory)} when warm" if model.memory else "",
            "use": f"{calls}, last used {_last_use(model)}" if model.last_use_time else calls,
            "source": f"{model.source} ({format_size(model.size)})",
            "digest": model.digest,
            "text": _text(model),
            "compiled": _compiled(model),
            "batching": f"{'on' if model.batching.enabled else 'off'}: {model.batching.reason}",
            "options": as_flags(model.options) or "the defaults",
            "tuned": _tuned(model),
        }
        | {
            f"version {each.version}": [
                f"only for {', '.join(each.programs)}",
                *as_flags(each.options),
                *_tuned(each),
            ]
            for each in others
        }
        | _placement(model, most=len(model.cpu_nodes))
        | _signature(model)
        | _about(model)
    )
    output.line()
    table(
        ["VERSION", "LOADED", "DIGEST", "~SOURCE"],
        (
            [
                f"{each.version} (current)" if each.version == current else str(each.version),
                output.local_time(each.create_time),
                each.digest[:12],
                each.source,
            ]
            for each in model.versions
        ),
    )


@app.command(epilog=flags.examples("infer-ctl model update minilm --no-pin --keep-alive 10m"))
def update(
    name: flags.ModelName,
    pin: Pin = None,
    keep_alive: KeepAlive = None,
    reinstate: Annotated[
        bool, typer.Option("--reinstate", help="Serve it again after it was set aside.")
    ] = False,
    trim_padding: Annotated[
        str | None,
        typer.Option(
            metavar="MASK_INPUT",
            help="Skip the trailing positions that this input masks; '' stops that.",
        ),
    ] = None,
    programs: Programs = None,
    address: flags.Address = None,
    as_json: flags.Json = False,
) -> None:
    """Change a model's pin, keep-alive or padding, or reinstate it."""
    if pin is None and keep_alive is None and not reinstate and trim_padding is None:
        raise typer.BadParameter(
            "nothing to change; give --pin, --no-pin, --keep-alive, --trim-padding or --reinstate"
        )
    with connect(address) as client:
        model = client.update(
            name,
            pin=pin,
            keep_alive=keep_alive,
            reinstate=reinstate,
            trim_padding=trim_padding,
            programs=programs or (),
        )
    note_unknown_programs(model, programs)
    summary = f"{model.name} is {'in service, and ' * reinstate}{_retention(model)}"
    if trim_padding is not None:
        users = f" for {', '.join(programs)}" if programs else ""
        summary = f"{model.name} now trims {'its' if trim_padding else 'no'} padding{users}"
        summary += f", as version {model.version}" + ("" if model.tuning else ", untuned")
    output.result(model, summary, as_json)


@app.command(epilog=flags.examples("infer-ctl model rollback minilm --to 2"))
def rollback(
    name: flags.ModelName,
    to: Annotated[
        int | None,
        typer.Option(
            metavar="VERSION", min=1, help="By default, the version that the current one replaced."
        ),
    ] = None,
    address: flags.Address = None,
    as_json: flags.Json = False,
) -> None:
    """Serve an earlier version of a model."""
    with connect(address) as client:
        model = client.rollback(name, to)
    output.result(model, f"{model.name} now serves version {model.version}", as_json)


@app.command(epilog=flags.examples("infer-ctl model unload minilm"))
def unload(
    name: flags.ModelName, address: flags.Address = None, as_json: flags.Json = False
) -> None:
    """Free a model's memory. The next call loads it again."""
    with connect(address) as client:
        client.unload(name)
        model = client.model(name)
        in_use = any(each.startswith(f"{name}:") for s in client.sessions() for each in s.models)
    done = f"{name} is unloaded when its sessions end" if in_use else f"Unloaded {name}"
    output.result(model, f"{done}; the next call loads it again", as_json)


@app.command(epilog=flags.examples("infer-ctl model remove minilm"))
def remove(
    name: flags.ModelName, address: flags.Address = None, as_json: flags.Json = False
) -> None:
    """Forget a model and all its versions."""
    with connect(address) as client:
        client.remove(name)
    output.result({"name": name}, f"Removed {name}", as_json)


def _row(model: Model) -> list[Cell]:
    marks = {"pinned": model.pinned, "shared": model.shared, "temporary": model.temporary}
    state = ", ".join([model.state, *(mark for mark, applies in marks.items() if applies)])
    return [
        model.name,
        str(model.version),
        Text("set aside", "red")
        if model.set_aside
        else Text(state, MODEL_STATE_STYLES[model.state]),
        model.device,
        format_size(model.memory) if model.state == "warm" else "-",
        f"{model.calls:,}",
        _last_use(model),
    ]


def _last_use(model: Model) -> str:
    return f"{output.since(model.last_use_time)} ago" if model.last_use_time else "-"


def _retention(model: Model) -> str:
    if model.pinned:
        return "pinned"
    if model.keep_alive:
        return f"kept for {format_duration(model.keep_alive)} after a call"
    return "not pinned"


def _compiled(model: Model) -> str:
    if model.precompiled:
        return "ahead of time"
    if model.uncompiled_reason:
        return f"no, it is served from source: {model.uncompiled_reason}"
    if model.state == "cold" and not model.cache_hit:
        return "at an earlier load"
    return "found in the cache" if model.cache_hit else "afresh, at its latest load"


def _tuned(model: Model) -> list[str]:
    if not (tuning := model.tuning):
        return []
    return [tuning.describe(), *as_flags(tuning.options)]


def _text(model: Model) -> str:
    if not (text := model.text) or text.problem:
        return f"not taken: {text.problem}" if text else ""
    vectors = f"embeddings, by {text.pooling} pooling{', normalised' * text.normalize}"
    return f"{vectors if text.pooling else 'reranking'}, of up to {text.max_tokens:,} tokens"


def _placement(model: Model, most: int) -> dict[str, str | list[str]]:
    left = list(model.cpu_nodes[:most])
    if len(model.cpu_nodes) > most:
        left.append(f"and {len(model.cpu_nodes) - most:,} more, which `model show` lists")
    provider = "" if model.device.startswith(model.provider) else f" through {model.provider}"
    if model.options.device != "auto":
        return {"device": f"{model.device}{provider}, as asked", "on the CPU": left}
    chosen = [f"{model.device}{provider}, chosen automatically:", *model.placement.splitlines()]
    if len(chosen) <= 2 and ":" not in model.placement:
        chosen = [", since ".join([model.device + provider, *chosen[1:]])]
    return {"device": chosen, "on the CPU": left}


def _signature(model: Model) -> dict[str, str | list[str]]:
    width = max((len(spec.name) for spec in (*model.inputs, *model.outputs)), default=0)

    def describe(spec: ValueSpec) -> str:
        default = " (has a default)" if spec.has_default else ""
        return f"{spec.name:{width}}  {spec.describe()}{default}"

    return {
        "inputs": [describe(spec) for spec in model.inputs] or "none",
        "outputs": [describe(spec) for spec in model.outputs],
    }


def _about(model: Model) -> dict[str, str | list[str]]:
    """What its author wrote, a line each. `--json` has it in full."""
    return {
        "producer": _clipped(model.producer),
        "description": _clipped(model.description),
        "metadata": [_clipped(f"{key}: {value}") for key, value in model.metadata.items()],
    }


def _clipped(text: str) -> str:
    return text if len(text) <= _LONGEST_LINE else f"{text[:_LONGEST_LINE]}..."
