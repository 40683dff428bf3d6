"""The engine's process."""

import os
from contextlib import suppress

from inferd_daemon import memory
from inferd_daemon.engine.control import Engine
from inferd_daemon.ipc.channel import Outcome, attempt
from inferd_daemon.ipc.children import join_parent
from inferd_daemon.ipc.commands import EngineSettings


def main() -> None:
    channel = join_parent("engine")
    engine = None

    def start() -> object:
        nonlocal engine
        engine = Engine(settings, channel)
        return engine.hello

    with suppress(EOFError, BrokenPipeError):
        settings: EngineSettings = channel.receive(EngineSettings)
        greeting: Outcome = attempt(start)
        memory.finish_starting()
        channel.send(greeting)
        if engine:
            engine.run()
    os._exit(0)  # Lanes' threads may be inside onnxruntime, which an orderly exit would crash.


main()
