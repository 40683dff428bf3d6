"""The compiler's process."""

from inferd_daemon import memory
from inferd_daemon.compiler.batching.verdict import judge, objection
from inferd_daemon.compiler.build import build
from inferd_daemon.ipc.children import OnStage, work
from inferd_daemon.ipc.tasks import Build, Export, FindPlugin, Inspect, Probe, Prove, Task, Tune
from inferd_daemon.runtime import providers


def perform(task: Task, on_stage: OnStage) -> object:
    """A load waits for the compiler to start, so the tasks that no load needs are imported late."""
    try:
        match task:
            case Build():
                return build(task, on_stage)
            case Probe():
                return judge(task)
            case Prove():
                return objection(task)
            case FindPlugin(name, configured):
                return providers.plugin_device_kinds(providers.find(name, configured))
            case Export():
                from inferd_daemon.compiler.export import export

                return export(task, on_stage)
            case Inspect():
                from inferd_daemon.compiler.intermediates import survey

                return survey(task, on_stage)
            case Tune():
                from inferd_daemon.compiler.tuning.search import tune

                return tune(task, on_stage)
    finally:
        memory.give_back()


work("compiler", Task, perform)
