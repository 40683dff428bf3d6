"""Choosing the device for a model."""

import asyncio
from typing import NamedTuple

from inferd.devices import AUTO, device_name, kind_of
from inferd.errors import InvalidArgument
from inferd.types import ModelOptions
from inferd.units import format_size
from inferd_daemon.devices import nvml
from inferd_daemon.devices.selection import device_kind_for
from inferd_daemon.supervisor.engine import Engine
from inferd_daemon.supervisor.engines import Engines


class Place(NamedTuple):
    engine: Engine
    reason: str


async def places(
    engines: Engines, options: ModelOptions, size: int, present: Engine | None
) -> list[Place]:
    """The devices to try, best first. A model stays on a GPU where it is `present` and fits."""
    device, provider = device_name(options.device), options.provider
    kind = device_kind_for(provider) if provider else None
    if device != AUTO:
        if kind and kind != kind_of(device):
            raise InvalidArgument(f"provider {provider!r} runs on {kind}, and not on {device}")
        return [Place(await engines.get(device), "it was asked for")]

    eligible = [engine for engine in engines.automatic if kind in (None, kind_of(engine.device))]
    if kind and not eligible:
        eligible = [await engines.get(device_name(kind))]
    down = {each.device: each.problem for each in eligible if each.problem and each.device != "cpu"}
    eligible = [engine for engine in eligible if engine.device not in down] or eligible
    free = {engine: await _free_memory(engine) for engine in eligible if engine.device != "cpu"}
    ranked = sorted(free, key=lambda engine: (engine is not present, -free[engine]))
    found, passed_over = [], [f"{name}: {why}" for name, why in (engines.absent | down).items()]
    for engine in ranked:
        room = format_size(free[engine])
        if size > free[engine] + engine.memory_used:  # Its own models can be evicted.
            passed_over.append(
                f"{engine.device} has {room} free, and the model has {format_size(size)}"
            )
        elif engine is present:
            found.append(Place(engine, "it was there already"))
        else:
            has = f"the most free memory, {room}" if len(free) > 1 and not found else f"{room} free"
            found.append(Place(engine, f"{engine.device} has {has}"))
    for engine in eligible:
        if engine.device == "cpu":
            why = "" if found else "\n".join(passed_over) or "it is the daemon's only device"
            found.append(Place(engine, f"provider {provider!r} runs there" if kind else why))
    return found or [Place(ranked[0], "no device has the memory free for it")]


async def _free_memory(engine: Engine) -> int:
    """What is left of the budget, or less if other processes have taken the memory."""
    free = engine.memory_budget - engine.memory_used
    if engine.hello.gpu:
        reading = await asyncio.to_thread(nvml.read, engine.hello.gpu.uuid)
        if reading.memory_free is not None:
            return min(free, reading.memory_free)
    return free
