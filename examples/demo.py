"""Serve a model from a private daemon, call it, and see where its time goes."""

from pathlib import Path

import numpy as np

import inferd

MINILM = "hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx"
TRACE_FILE = Path("demo-trace.json").absolute()
RUNS = 20

# "hello world" in BERT's vocabulary, between its marks for the start and the end of a text.
TOKENS = np.array([[101, 7592, 2088, 102]])
INPUTS = {
    "input_ids": TOKENS,
    "attention_mask": np.ones_like(TOKENS),
    "token_type_ids": np.zeros_like(TOKENS),
}


def main() -> None:
    print("Starting a private daemon")
    with inferd.embedded() as client:
        try:
            print(f"Loading {MINILM}")
            model = client.load(MINILM, name="demo", if_absent=True)
        except inferd.Unavailable as error:
            print(f"The hub is out of reach, so this uses a small model built offline\n  ({error})")
            model = client.load(small_model(), name="demo", if_absent=True)

        inputs = {spec.name: INPUTS[spec.name] for spec in model.inputs}
        for name, value in client.infer("demo", inputs).items():
            print(f"It answers with {name}: {value.dtype}{list(value.shape)}")

        # Tracing is a flag on each run: the model is not reloaded, and no caller notices.
        capture = client.start_trace(model="demo")
        for _ in range(RUNS):
            client.infer("demo", inputs)
        client.stop_trace()
        report = client.pull_trace(capture.id, TRACE_FILE).report()

    print(f"\nTime per operator, over {report.runs} traced runs:")
    for row in report.operators[:10]:
        bar = "#" * round(40 * row.share)
        print(f"  {row.op_type:<24}{row.self_us / 1000:8.2f} ms {row.share:6.1%}  {bar}".rstrip())
    print(f"\nThe trace is in {TRACE_FILE}")
    print(f"Open it at https://ui.perfetto.dev, or run `infer-ctl trace report {TRACE_FILE.name}`")


def small_model() -> bytes:
    """An embedding table and one layer, with random weights."""
    import onnx

    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["" : 21]>
        small (int64[batch, tokens] input_ids) => (float[batch, tokens, 256] hidden) {
            embedded = Gather(table, input_ids)
            mixed = MatMul(embedded, weights)
            hidden = Tanh(mixed)
        }
    """)
    random = np.random.default_rng(0)
    for name, shape in {"table": (8192, 256), "weights": (256, 256)}.items():
        values = random.standard_normal(shape, dtype=np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    return model.SerializeToString()


if __name__ == "__main__":
    main()
