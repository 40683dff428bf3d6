"""NVML's figures, as the counter tracks of every trace."""

import time

from inferd_daemon.devices import nvml
from inferd_daemon.engine.tracer import Tracer
from inferd_daemon.sinks import CounterEvent

_SAMPLE_SECONDS = 0.1


def sample(uuid: str, tracer: Tracer) -> None:
    """Give every sink the GPU's figures, for ever. With no sink it sleeps."""
    while tracer.attached.wait():
        now = nvml.read(uuid)
        figures = {
            "GPU memory": now.memory_used,
            "GPU load (%)": now.load_percent,
            "GPU temperature (°C)": now.temperature_celsius,
            "GPU power (W)": now.power_watts,
            "GPU throttled": None if now.problem else bool(now.throttling),
        }
        if values := {name: float(value) for name, value in figures.items() if value is not None}:
            for outlet in tracer.outlets.values():
                outlet.record(CounterEvent(time_ns=time.monotonic_ns(), values=values))
        time.sleep(_SAMPLE_SECONDS)
