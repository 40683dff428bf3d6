"""What a rule may look at."""

import re
from collections.abc import Iterable, Sequence

from msgspec import Struct

from inferd.analysis.graph.structure import Edges
from inferd.analysis.trace.columns import Call
from inferd.analysis.trace.report import Finding, NodeTime
from inferd.types import Tuning

_LEAST_SHARE = 0.01


class Machine(Struct, frozen=True):
    """The facts of a trace's header that verdicts depend on."""

    architecture: str = ""
    cores: int = 1


class Evidence(Struct, frozen=True):
    """One version of one model."""

    model: str
    version: int
    provider: str
    machine: Machine
    edges: Edges
    nodes: Sequence[NodeTime]
    """Those that ran."""
    calls: Sequence[Call]
    tuning: Tuning | None = None

    def matters(self, nodes: Sequence[NodeTime], least_share: float = _LEAST_SHARE) -> bool:
        """Judged by each node's fastest call, which a busy machine disturbs least."""
        return bool(nodes) and _undisturbed(nodes) >= least_share * _undisturbed(self.nodes)

    def finding(self, kind: str, nodes: Sequence[NodeTime], message: str, advice: str) -> Finding:
        at_stake_us = sum(node.self_us for node in nodes)
        return Finding(
            kind=kind,
            model=self.model,
            version=self.version,
            nodes=[node.node for node in sorted(nodes, key=lambda node: -node.self_us)],
            at_stake_us=at_stake_us,
            share=at_stake_us / (sum(node.self_us for node in self.nodes) or 1),
            message=message,
            advice=advice,
        )


def check_outputs(arguments: str = "ORIGINAL.onnx NEW.onnx") -> str:
    """The sentence that follows any advice that changes a model's numbers."""
    return (
        "That can change the outputs, so check them on real inputs: "
        f"`infer-ctl model compare {arguments} --inputs FILE`."
    )


def program_flag(model: str) -> str:
    """A model that programs share has a hash in its name, and changes only for those named."""
    return " --program NAME" if re.search(r"-[0-9a-f]{12}(-[0-9a-f]{6})?$", model) else ""


def tune_command(model: str, *, lossy: bool) -> str:
    tolerance = f" --min-cosine 0.99{program_flag(model)}" if lossy else ""
    return (
        f"`infer-ctl model tune {model} --inputs TRACE{tolerance}`, where TRACE is the file of a "
        "trace that was started with `--keep-inputs`"
    )


def naming(nodes: Sequence[NodeTime]) -> str:
    """Such as `4 Conv and MatMul nodes`."""
    types = list(dict.fromkeys(node.op_type for node in nodes))
    *first, last = types if len(types) <= 3 else [*types[:2], "other"]
    listed = f"{', '.join(first)} and {last}" if first else last
    return f"{len(nodes):,} {listed} node" + ("s" if len(nodes) > 1 else "")


def _undisturbed(nodes: Iterable[NodeTime]) -> float:
    return sum(node.min_us * node.calls for node in nodes)
