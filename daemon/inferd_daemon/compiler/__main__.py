from inferd_daemon import memory
from inferd_daemon.compiler.build import build
from inferd_daemon.compiler.export import export
from inferd_daemon.compiler.survey import survey
from inferd_daemon.ipc.tasks import Build, Export, Inspect
from inferd_daemon.ipc.workers import OnStage, work


def perform(task: Build | Export | Inspect, on_stage: OnStage) -> object:
    try:
        match task:
            case Build():
                return build(task, on_stage)
            case Export():
                return export(task, on_stage)
            case Inspect():
                return survey(task, on_stage)
    finally:
        memory.give_back()


work("compiler", Build | Export | Inspect, perform)
