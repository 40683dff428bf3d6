"""Seeded random graphs whose shapes are computed from their input's, as exporters write them.

Each takes `x` of shape [n, channels, length] and gives one row of `y` for each of its rows. Many
keep rows apart at some sizes only.
"""

import random

import numpy as np
import onnxruntime
from onnx import ModelProto, TensorProto, helper, numpy_helper

INPUT = helper.make_tensor_value_info("x", TensorProto.FLOAT, ["n", "c", "length"])
USUAL = (2, 16)
"""The channels and the length at which a load tries the graph."""
_WIDTHS = (2, 3, 4, 8, 16, 16, 24, 32, 32)


def open_session(source):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])


class _Builder:
    def __init__(self, seed):
        self.random, self.nodes = random.Random(seed), []
        self.ranks = {"x": 3}

    def node(self, operator, *inputs, **attributes):
        names = [each if isinstance(each, str) else self.constant(each) for each in inputs]
        self.nodes.append(helper.make_node(operator, names, [f"t{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def constant(self, value):
        return self.node("Constant", value=numpy_helper.from_array(np.asarray(value)))

    def vector(self, *sizes):
        return self.node("Concat", *([n] if isinstance(n, int) else n for n in sizes), axis=0)

    def dimension(self, tensor, axis):
        return self.node("Shape", tensor, start=axis, end=axis + 1)

    def axis(self, tensor):
        """Seldom the first, where the rows usually are."""
        rank = self.ranks[tensor]
        return 0 if rank == 1 or self.random.random() < 0.3 else self.random.randrange(1, rank)

    def count(self):
        """A number that is often 0 at the usual sizes, and something else at others."""
        tensor = self.random.choice([*self.ranks, "x"])
        size, width = self.dimension(tensor, self.axis(tensor)), [self.random.choice(_WIDTHS)]
        return self.random.choice(
            [
                lambda: self.constant([self.random.randrange(3)]),
                lambda: self.node("Div", size, width),
                lambda: self.node("Div", self.node("Sub", size, [1]), width),
                lambda: self.node("Mod", size, width),
                lambda: self.node("Mod", self.node("Neg", size), width),
                lambda: self.node("Max", self.node("Sub", size, width), [0]),
                lambda: self.node("Cast", self.node("Equal", size, width), to=TensorProto.INT64),
            ]
        )()

    def positive(self):
        return self.node("Add", self.count(), [1])

    def pool(self, t):
        return self.node(
            self.random.choice(["MaxPool", "AveragePool"]),
            t,
            kernel_shape=[self.random.randint(1, 4)] * max(self.ranks[t] - 2, 1),
            strides=[self.random.randint(1, 4)] * max(self.ranks[t] - 2, 1),
            ceil_mode=self.random.randrange(2),
        )

    def pad(self, t):
        pads = self.vector(*self.random.sample([self.count(), 0], 2))
        return self.node(
            "Pad", t, pads, "", [self.axis(t)], mode=self.random.choice(["constant", "edge"])
        )

    def slice(self, t):
        start, end = self.random.choice([(self.count(), [2**62]), ([0], self.positive())])
        return self.node("Slice", t, start, end, [self.axis(t)])

    def roll(self, t):
        """Padding and slicing that leave the shape as it was."""
        axis, shift = [self.axis(t)], self.count()
        padded = self.node("Pad", t, self.vector(0, shift), "", axis)
        return self.node("Slice", padded, shift, [2**62], axis)

    def reshape(self, t):
        n, last = self.dimension("x", 0), self.dimension(t, self.ranks[t] - 1)
        width, other = self.random.choice(_WIDTHS), self.random.choice([*self.ranks])
        forms = [(-1, width), (-1, last), (n, -1), (n, -1, last), (0, -1), (last, -1), (-1,)]
        forms += [(self.positive(), n, -1), (self.count(), -1), (self.node("Shape", other),)]
        return self.node("Reshape", t, self.vector(*self.random.choice(forms)))

    def transpose(self, t):
        return self.node("Transpose", t, perm=self.random.sample(range(r := self.ranks[t]), r))

    def tile(self, t):
        repeats = [1] * self.ranks[t]
        repeats[self.axis(t)] = self.positive()
        return self.node("Tile", t, self.vector(*repeats))

    def gather(self, t):
        length = self.dimension(t, axis := self.axis(t))
        places = self.node("Range", 0, self.node("Squeeze", length), 1)
        shifted = self.node("Mod", self.node("Add", places, self.count()), length)
        return self.node("Gather", t, self.random.choice([shifted, self.count(), [0]]), axis=axis)

    def reduce(self, t):
        axes = self.random.choice([[self.axis(t)], self.node("Mod", self.count(), [self.ranks[t]])])
        reduced = self.node(self.random.choice(["ReduceSum", "ReduceMax"]), t, axes)
        return self.node("Add", t, reduced) if self.random.random() < 0.7 else reduced

    def add_ramp(self, t):
        """0, 1, 2 and so on, along an axis."""
        steps = self.node("Range", 0, self.node("Squeeze", self.positive()), 1)
        shape = [-1] + [1] * (self.ranks[t] - 1 - self.axis(t))
        return self.node("Add", t, self.node("Cast", self.node("Reshape", steps, shape), to=1))

    def combine(self, t):
        other = self.random.choice([*self.ranks])
        if self.random.random() < 0.5:
            return self.node("Concat", t, other, axis=self.axis(t))
        return self.node("Add", t, other)

    def model(self, output, rank=None):
        nodes = [*self.nodes, helper.make_node("Identity", [output], ["y"])]
        y = helper.make_tensor_value_info("y", TensorProto.FLOAT, rank and [None] * rank)
        graph, opset = helper.make_graph(nodes, "g", [INPUT], [y]), helper.make_opsetid("", 21)
        return ModelProto(ir_version=10, opset_import=[opset], graph=graph).SerializeToString()

    def grow(self, tensor):
        """Add a random step, if it runs at the usual sizes. Give the newest tensor."""
        steps = [self.pool, self.pad, self.slice, self.roll, self.reshape, self.reshape, self.tile]
        steps += [self.transpose, self.gather, self.reduce, self.add_ramp, self.combine]
        before = len(self.nodes)
        made = self.random.choice(steps)(tensor)
        try:
            session = open_session(self.model(made))
            ys = [session.run(None, {"x": np.ones((n, *USUAL), np.float32)})[0] for n in (1, 2)]
        except Exception:
            ys = []
        if not ys or not all(y.ndim and 0 < y.size < 4096 for y in ys):
            del self.nodes[before:]
            return tensor
        self.ranks[made] = ys[0].ndim
        return made


def graph(seed):
    builder, tensor = _Builder(seed), "x"
    for _ in range(builder.random.randint(1, 6)):
        tensor = builder.grow(tensor)
    rows = builder.vector(builder.dimension("x", 0), -1)
    return builder.model(builder.node("Reshape", tensor, rows), 2)
