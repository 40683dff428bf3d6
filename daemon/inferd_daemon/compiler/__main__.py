from inferd_daemon import memory
from inferd_daemon.compiler.build import build
from inferd_daemon.compiler.export import export
from inferd_daemon.ipc.tasks import Build, Export
from inferd_daemon.ipc.workers import OnStage, work


def perform(task: Build | Export, on_stage: OnStage) -> object:
    try:
        return build(task, on_stage) if isinstance(task, Build) else export(task, on_stage)
    finally:
        memory.give_back()


work("compiler", Build | Export, perform)
