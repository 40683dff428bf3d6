"""`infer-ctl bench`: a model's latency and throughput, as its callers see them."""

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import ExitStack
from functools import partial
from typing import Annotated

import numpy as np
import typer
from msgspec import Struct
from msgspec.structs import replace

from inferd.analysis.timer import CallTimer
from inferd.cli import flags, output
from inferd.cli.input_flags import InputSources, input_sources
from inferd.cli.output import showing_progress
from inferd.cli.tables import table
from inferd.cli.values import describe
from inferd.client.blocking import connect
from inferd.errors import FailedPrecondition, Overloaded
from inferd.transport.pool import POOL_SIZE
from inferd.types import Priority, Progress
from inferd.units import format_duration

app = typer.Typer()

_COLUMNS = ["CALLERS", "CALLS", "CALLS/S", "MEAN", "P50", "P90", "P99", "MAX"]


class Result(Struct, frozen=True, kw_only=True):
    concurrency: int
    seconds: float
    calls: int
    refused: int
    """Calls refused for overload. They count in no other figure."""
    throughput: float
    mean_us: float
    min_us: float
    p50_us: float
    p90_us: float
    p99_us: float
    max_us: float


@app.command(
    epilog=flags.examples(
        "infer-ctl bench minilm --set sequence_length=128",
        "infer-ctl bench minilm --concurrency 1 --concurrency 8 --duration 10s --json",
    )
)
@flags.bundles(inputs=input_sources)
def bench(
    name: flags.ModelName,
    *,
    concurrency: Annotated[
        list[int] | None,
        typer.Option(
            "--concurrency",
            "-c",
            metavar="N",
            min=1,
            max=1024,
            help="Callers at once; by default 1. Repeat it for a row each.",
        ),
    ] = None,
    duration: Annotated[
        float,
        typer.Option(metavar="TIME", parser=flags.duration, help="How long each row is measured."),
    ] = 5,
    warmup: Annotated[
        float,
        typer.Option(metavar="TIME", parser=flags.duration, help="How long it runs before that."),
    ] = 1,
    priority: Annotated[Priority, typer.Option(help="The priority of the calls.")] = "normal",
    inputs: InputSources,
    address: flags.Address = None,
    as_json: flags.Json = False,
) -> None:
    """Measure a model's latency and throughput. Inputs that no file gives are random."""
    counts, results = concurrency or [1], []
    with ExitStack() as stack:
        clients = [stack.enter_context(connect(address)) for _ in range(0, max(counts), POOL_SIZE)]
        model = clients[0].model(name)
        first_call = partial(clients[0].infer, name, priority=priority)
        feed, _ = replace(inputs, random=True).run(model, first_call)
        calls = [partial(client.infer, name, feed, priority=priority) for client in clients]
        progress = stack.enter_context(showing_progress())
        for count in counts:
            progress(Progress(f"measuring with {output.count(count, 'caller')}"))
            results.append(measure([calls[n // POOL_SIZE] for n in range(count)], warmup, duration))
    shapes = {key: describe(value) for key, value in feed.items()}
    if as_json:
        about = {"model": name, "version": model.version, "device": model.device, "inputs": shapes}
        return output.json(about | {"results": results})
    output.heading(f"{name}, version {model.version}, on {model.device}")
    output.fields({"inputs": [f"{key} {shape}" for key, shape in shapes.items()] or "none"})
    output.line()
    columns = _COLUMNS + ["REFUSED"] * any(result.refused for result in results)
    return table([f">{each}" for each in columns], [_row(r)[: len(columns)] for r in results])


def measure(callers: Sequence[Callable[[], object]], warmup: float, duration: float) -> Result:
    """Run each caller back to back on its own thread, and time the calls after the warm-up."""
    for call in callers:  # The first call loads the model and opens the lanes.
        call()
    start = time.perf_counter() + warmup
    stop, timers = threading.Event(), [CallTimer(start, duration) for _ in callers]

    def repeat(call: Callable[[], object], timer: CallTimer) -> None:
        for _ in timer:
            if stop.is_set():
                return
            try:
                call()
            except Overloaded:
                timer.refuse()

    with ThreadPoolExecutor(len(callers)) as pool:
        try:
            threads = [pool.submit(repeat, *pair) for pair in zip(callers, timers, strict=True)]
            for thread in wait(threads, return_when=FIRST_EXCEPTION).done:
                thread.result()
        finally:
            stop.set()
    return _summary(timers, duration)


def _summary(timers: list[CallTimer], duration: float) -> Result:
    times = np.concatenate([timer.times for timer in timers]) * 1e6
    if not times.size:
        raise FailedPrecondition("no call ended within the time; give a longer --duration")
    least, p50, p90, p99, most = np.percentile(times, [0, 50, 90, 99, 100]).round(1).tolist()
    return Result(
        concurrency=len(timers),
        seconds=duration,
        calls=times.size,
        refused=sum(timer.refusals for timer in timers),
        throughput=round(times.size / duration, 2),
        mean_us=round(float(times.mean()), 1),
        min_us=least,
        p50_us=p50,
        p90_us=p90,
        p99_us=p99,
        max_us=most,
    )


def _row(result: Result) -> list[str]:
    times = result.mean_us, result.p50_us, result.p90_us, result.p99_us, result.max_us
    return [
        str(result.concurrency),
        f"{result.calls:,}",
        f"{result.throughput:,.1f}",
        *(format_duration(each / 1e6) for each in times),
        f"{result.refused:,}",
    ]
