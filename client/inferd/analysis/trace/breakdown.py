"""The time in operators by node, by type and by module."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from inferd.analysis.graph.cost import Cost, node_cost, parse_tensors
from inferd.analysis.graph.modules import module_of, node_modules, up_to
from inferd.analysis.graph.structure import Edges, Graph, Node
from inferd.analysis.trace import timings
from inferd.analysis.trace.columns import Columns, Site, Version, groups
from inferd.analysis.trace.format import TracedModel
from inferd.analysis.trace.report import ModuleTime, NodeTime, OperatorTime, Timed, timed
from inferd.analysis.trace.timings import Integers, percentiles

_Key = TypeVar("_Key", bound=Hashable)
_Row = TypeVar("_Row", bound=Timed)

_MOST_SHAPES = 32
"""A node that ran on more shapes than this has its cost taken from as many of its calls."""


class Model:
    """What a trace's header says about one version. Without that, its graph is empty."""

    def __init__(self, traced: TracedModel | None) -> None:
        graph = traced.graph if traced else Graph((), (), (), {}, {})
        self.provider = traced.provider if traced else ""
        self.tuning = traced.tuning if traced else None
        self.edges = Edges(graph)
        self.modules = node_modules(graph)
        self.op_types = {node.op_type for node in self.edges.nodes.values()}


class Breakdown:
    def __init__(self, columns: Columns, models: Mapping[Version, Model]) -> None:
        self._columns, self._models = columns, models
        self._total_us = int(columns.self_us.sum())
        self._with_kernels = {(c.model, c.version) for c in columns.calls if c.kernels or c.copies}

    def nodes(self) -> list[NodeTime]:
        return _ranked(self._by_site)

    def operators(self) -> list[OperatorTime]:
        gpu_us: dict[str, float] = {}
        for row in self._by_site:
            if row.gpu_us is not None:
                gpu_us[row.op_type] = round(gpu_us.get(row.op_type, 0) + row.gpu_us, 3)
        return _ranked(
            [
                OperatorTime(
                    op_type, gpu_us.get(op_type), **self._timed(self._columns.self_us[events])
                )
                for op_type, events in self._grouped([row.op_type for row in self._by_site])
            ]
        )

    def modules(self, depth: int | None) -> list[ModuleTime]:
        columns, rows = self._columns, []
        keys = [(row.model, row.version, up_to(row.module, depth)) for row in self._by_site]
        for key, events in self._grouped(keys):
            _, run = np.unique(columns.call[events], return_inverse=True)
            per_run = np.bincount(run, columns.self_us[events])
            figures = self._timed(per_run)
            figures["calls"] = events.size
            rows.append(ModuleTime(*key, np.unique(columns.site[events]).size, **figures))
        return _ranked(rows)

    @cached_property
    def _by_site(self) -> list[NodeTime]:
        return list(map(self._node, self._columns.sites, groups(self._columns.site)))

    def _node(self, site: Site, events: Integers) -> NodeTime:
        model, columns = self._models[site.model, site.version], self._columns
        fused = timings.is_fused(site.op_type, site.provider, model.op_types)
        shapes, counts = np.unique(columns.shape[events], return_counts=True)
        inputs, outputs = columns.shapes[shapes[counts.argmax()]]
        sample = events
        if shapes.size > _MOST_SHAPES:
            sample = np.random.default_rng(0).choice(events, _MOST_SHAPES, replace=False)
        cost, gflops = self._cost(site, model, sample)
        return NodeTime(
            model=site.model,
            version=site.version,
            node=site.node,
            op_type=f"fused by {timings.short_name(site.provider)}" if fused else site.op_type,
            module=model.modules.get(site.node) or module_of(site.node),
            provider=site.provider,
            fused=fused,
            inputs=inputs,
            outputs=outputs,
            macs=cost.macs,
            parameters=cost.parameters,
            bytes_moved=cost.bytes_moved,
            gflops=None if timings.only_launches(site.provider) else gflops,
            gpu_us=columns.gpu_ns[site] / 1000 if site[:2] in self._with_kernels else None,
            **self._timed(columns.self_us[events]),
        )

    def _cost(self, site: Site, model: Model, events: Integers) -> tuple[Cost, float | None]:
        """The mean cost of some calls of a node, and their median speed."""
        columns = self._columns
        shapes, which = np.unique(columns.shape[events], return_inverse=True)
        known, costs = model.edges.find(site.node, site.op_type), []
        for shape in shapes:
            inputs, outputs = map(parse_tensors, columns.shapes[shape])
            node = known or Node(site.node, site.op_type, ("?",) * len(inputs), ())
            costs.append(node_cost(node, model.edges.weights, inputs, outputs))
        macs, moved = np.array([(each.macs, each.bytes_moved) for each in costs], float)[which].T
        mean = Cost(round(macs.mean()), costs[0].parameters, round(moved.mean()))
        if not mean.macs:
            return mean, None
        speeds = 2 * macs / np.maximum(columns.self_us[events], 1) / 1000
        return mean, round(float(np.median(speeds)), 3)

    def _grouped(self, key_of_site: Sequence[_Key]) -> Iterator[tuple[_Key, Integers]]:
        """Each key with the events of the nodes that have it."""
        numbers = {key: number for number, key in enumerate(dict.fromkeys(key_of_site))}
        of_site = np.array([numbers[key] for key in key_of_site], dtype=np.int64)
        return zip(numbers, groups(of_site[self._columns.site]), strict=True)

    def _timed(self, times_us: ArrayLike) -> dict[str, Any]:
        return timed(percentiles(times_us), self._total_us)


def _ranked(rows: list[_Row]) -> list[_Row]:
    return sorted(rows, key=lambda row: -row.self_us)
