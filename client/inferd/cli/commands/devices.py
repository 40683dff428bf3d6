"""`infer-ctl devices`: what the daemon's machine has to run models on."""

import typer

from inferd.cli import flags, output
from inferd.client.blocking import connect
from inferd.types import CpuFacts, Device, GpuFacts, GpuProcess, GpuReading
from inferd.units import format_size

app = typer.Typer()

Fields = dict[str, str | list[str]]


@app.command(epilog=flags.examples("infer-ctl devices --json"))
def devices(address: flags.Address = None, as_json: flags.Json = False) -> None:
    """List the CPU and the GPUs. Each has its facts and live figures, or why it is not in use."""
    with connect(address) as client:
        found = client.devices()
    if as_json:
        output.json(found)
        return
    for index, device in enumerate(found):
        if index:
            output.line()
        output.heading(f"{device.device}: {device.name}" if device.name else device.device)
        output.fields(_fields(device))


def _fields(device: Device) -> Fields:
    fields: Fields = {"state": f"not in use: {device.problem}" if device.problem else "in use"}
    if device.cpu:
        fields |= _cpu(device.cpu)
    if device.gpu:
        fields |= _gpu(device.gpu)
    if device.reading:
        fields |= _reading(device.reading)
    return fields


def _cpu(cpu: CpuFacts) -> Fields:
    sets = cpu.instruction_sets
    return {
        "cores": f"{cpu.cores} usable, {cpu.architecture}",
        "caches": ", ".join(f"{name} {_binary(size)}" for name, size in cpu.caches.items()),
        "instructions": [" ".join(sets[start : start + 7]) for start in range(0, len(sets), 7)],
    }


def _gpu(gpu: GpuFacts) -> Fields:
    return {
        "uuid": gpu.uuid,
        "compute": f"capability {gpu.compute_capability}, {gpu.multiprocessors} multiprocessors",
        "caches": f"L2 {_binary(gpu.l2_cache_size)}, "
        f"shared memory {_binary(gpu.shared_memory_per_block)} a block",
        "driver": f"{gpu.driver_version or 'unknown'}, for CUDA {gpu.cuda_version}",
        "memory": format_size(gpu.total_memory),
    }


def _reading(now: GpuReading) -> Fields:
    limit = "" if now.power_limit_watts is None else f" of {now.power_limit_watts:.0f} W"
    figures = [
        now.memory_used is not None and f"{format_size(now.memory_used)} used",
        now.memory_free is not None and f"{format_size(now.memory_free)} free",
        now.load_percent is not None and f"{now.load_percent}% busy",
        now.temperature_celsius is not None and f"{now.temperature_celsius} °C",
        now.power_watts is not None and f"{now.power_watts:.0f} W{limit}",
    ]
    return {
        "now": now.problem or ", ".join(figure for figure in figures if figure),
        "throttled by": ", ".join(now.throttling),
        "shared with": [_process(each) for each in now.other_processes],
    }


def _process(process: GpuProcess) -> str:
    memory = "" if process.memory is None else f", {format_size(process.memory)}"
    return f"{process.name or 'unknown'} (pid {process.pid}){memory}"


def _binary(size: int) -> str:
    return f"{size / 2**20:g} MiB" if size >= 2**20 else f"{size / 2**10:g} KiB"
