"""The soak's models, and what each must answer. All of the arithmetic is exact."""

import numpy as np

WIDTH = 4
SMALL, LARGE = 2, 80_000
"""Rows. A large tensor is more than one gRPC chunk, and a large job has a file of its own."""
TABLES, TABLE_ROWS = 3, 1 << 22
BUDGET = "48MB"
"""Room for two of the tables, and not for the oversized model."""
FACTORS = 4
"""The swapped model cycles through so many versions."""
SHIFTS, SHIFTED_WIDTH = 24, 256
"""Of the one model whose runs are long, and use a pool of threads."""
RUN_MEMORY = 64_000_000
"""The daemon's max_run_memory."""


def rows(number, count):
    """No two numbers below 2**31 give the same."""
    return np.arange(first := number << 20, first + count * WIDTH).reshape(count, WIDTH)


def factor(swap):
    return 2 + swap % FACTORS


def same(actual, expected):
    alike = actual.dtype == expected.dtype and actual.shape == expected.shape
    return alike and actual.tobytes() == expected.tobytes()


def table_entries(table, indices):
    return (indices * 7 + table).astype(np.int32)


def build(folder):
    from small_models import divide, hungry, model, shifts  # The clients have no use for onnx.

    x, y, z = (f"int64[batch,{WIDTH}] {name}" for name in "xyz")
    sources = {"add": model(f"({x}) => ({y}) {{ y = Add(x, k) }}", {"k": 1})}
    sources["shifts"] = shifts(SHIFTS, SHIFTED_WIDTH)
    sources |= {"divide": divide(), "hungry": hungry()}
    sources["broken"] = model(f"({x}) => ({y}) {{ y = NoSuchOperator(x) }}")
    graph = f"({x}) => ({y}) {{ entries = Range(zero, end, one)  y = Gather(entries, x) }}"
    sources["oversized"] = model(graph, {"zero": 0, "end": 2 * TABLE_ROWS, "one": 1})
    for k in map(factor, range(FACTORS)):
        graph = f"({x}) => ({y}, {z}) {{ y = Mul(x, k) z = Add(x, k) }}"
        sources[f"swap{k}"] = model(graph, {"k": k})
    for table in range(TABLES):
        graph = "(int64[N] x) => (int32[N] y) { y = Gather(entries, x) }"
        entries = table_entries(table, np.arange(TABLE_ROWS))
        sources[f"table{table}"] = model(graph, {"entries": entries})
    for name, source in sources.items():
        (folder / f"{name}.onnx").write_bytes(source)
