"""Many more models than fit in memory, called at random: does the engine keep to its budget?"""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
from onnx import TensorProto, helper, numpy_helper

import inferd
from failures import BenchmarkError
from inferd.units import format_size
from peaks import engine_growth, watching
from scorecard import Figure, Section, announce, bounded
from workloads import as_model

CALLERS = 4
LAYERS, WIDTH = 4, 512
FEED = {"x": np.ones((1, WIDTH), np.float32)}


def measure(models: int, room: int, calls: int) -> Section:
    title = f"{models} models with room for {room}, {calls:,} calls by {CALLERS} threads"
    announce(title)
    with inferd.embedded() as client:
        budget = room * client.load(_network(0)[0], name="sample").memory

    with (
        inferd.embedded(memory_budget=budget) as client,
        watching(growth := engine_growth(client), every=0.002) as real,
        watching(lambda: client.status().engines[0].memory_used, every=0.02) as accounted,
        watching(lambda: client.status().warm_models, every=0.1) as warm,
    ):
        answers = []
        for number in range(models):
            model, answer = _network(number)
            client.load(model, name=f"m{number}")
            answers.append(answer)

        def call(number: int) -> None:
            answer = client.infer(f"m{number}", FEED)["y"]
            if not np.allclose(answer, answers[number], atol=1e-4):
                raise BenchmarkError(f"model m{number} gave another answer than numpy")

        with ThreadPoolExecutor(CALLERS) as pool:
            list(pool.map(call, np.random.default_rng(0).integers(models, size=calls)))
        for number in range(models):
            client.unload(f"m{number}")
        left = growth()

    return Section(
        title,
        [
            Figure("budget", budget, format_size(budget)),
            bounded("peak of real memory, over idle", real.value, budget),
            Figure("  still there with no model warm", left, format_size(left)),
            bounded("peak of accounted memory", accounted.value, budget),
            Figure("most models warm at once", warm.value, str(warm.value)),
        ],
    )


def _network(seed: int) -> tuple[bytes, np.ndarray]:
    """A model with 4 MB of weights that no other has, and its answer to `FEED`."""
    random = np.random.default_rng(seed)
    nodes, weights, value, answer = [], [], "x", FEED["x"]
    for layer in range(LAYERS):
        matrix = random.standard_normal((WIDTH, WIDTH), np.float32) / np.float32(WIDTH**0.5)
        weights.append(numpy_helper.from_array(matrix, f"w{layer}"))
        output = "y" if layer == LAYERS - 1 else f"h{layer}"
        nodes.append(helper.make_node("MatMul", [value, f"w{layer}"], [f"p{layer}"]))
        nodes.append(helper.make_node("Tanh", [f"p{layer}"], [output]))
        value, answer = output, np.tanh(answer @ matrix)
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, (1, WIDTH)) for name in "xy")
    graph = helper.make_graph(nodes, "network", [x], [y], weights)
    return as_model(graph).SerializeToString(), answer
