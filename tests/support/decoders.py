"""A small encoder and a decoder with a key-value cache, and the loop that drives them."""

import numpy as np

from small_models import in_process, model

WIDTH, WORDS, LAYERS = 16, 50, 2
CACHE = [f"{layer}.{kind}" for layer in range(LAYERS) for kind in ("key", "value")]
CARRY = {"present.*": "past.*"}
EMPTY = {f"past.{part}": np.zeros((0, WIDTH), np.float32) for part in CACHE}
AUDIO = np.random.default_rng(1).standard_normal((300, WIDTH), dtype=np.float32)


def encoder():
    graph = f"(float[frames,{WIDTH}] audio) => (float[frames,{WIDTH}] memory)"
    return model(f"{graph} {{ h = MatMul(audio, w) memory = Tanh(h) }}", _weights(0, "w"))


def decoder(seed=1):
    """Each layer attends to its cache, which grows by a row a step, and then to the memory."""

    def attend(name, query, keys, values):
        return f"""
            {name}t = Transpose({keys})
            {name}s = MatMul({query}, {name}t)
            {name}p = Softmax({name}s)
            {name} = MatMul({name}p, {values})"""

    body, names = "h0 = Gather(words, token)", []
    for n in range(LAYERS):
        names += [f"wq{n}", f"wk{n}", f"wv{n}"]
        body += f"""
            q{n} = MatMul(h{n}, wq{n})
            k{n} = MatMul(h{n}, wk{n})
            v{n} = MatMul(h{n}, wv{n})
            "present.{n}.key" = Concat<axis=0>("past.{n}.key", k{n})
            "present.{n}.value" = Concat<axis=0>("past.{n}.value", v{n})
            {attend(f"own{n}", f"q{n}", f'"present.{n}.key"', f'"present.{n}.value"')}
            {attend(f"cross{n}", f"q{n}", "memory", "memory")}
            both{n} = Add(own{n}, cross{n})
            h{n + 1} = Sub(both{n}, h{n})"""
    inputs = "".join(f', float[before,{WIDTH}] "past.{part}"' for part in CACHE)
    outputs = "".join(f', float[after,{WIDTH}] "present.{part}"' for part in CACHE)
    words, unembed = np.random.default_rng(seed).standard_normal((2, WORDS, WIDTH), np.float32)
    return model(
        f"""(int64[1] token, float[frames,{WIDTH}] memory{inputs})
        => (float[1,{WORDS}] logits{outputs}) {{ {body} logits = MatMul(h{LAYERS}, unembed) }}""",
        _weights(seed, *names) | {"words": words, "unembed": unembed.T},
    )


def token(step):
    return np.array([step * 7 % WORDS])


def expected(steps, seed=1):
    """The logits of each step, from onnxruntime itself."""
    import onnxruntime

    session, past = onnxruntime.InferenceSession(decoder(seed)), EMPTY
    memory, found = in_process(encoder(), {"audio": AUDIO})["memory"], []
    for step in range(steps):
        logits, *present = session.run(None, {"token": token(step), "memory": memory, **past})
        past = dict(zip(EMPTY, present, strict=True))
        found.append(logits)
    return found


def load(client, prefix, **options):
    names = f"{prefix}-encoder", f"{prefix}-decoder"
    client.load(encoder(), names[0], **options)
    client.load(decoder(), names[1], **options)
    return names


def decode(session, names, steps):
    """Yield the logits of each step, from a session that has `CARRY`."""
    memory = session.infer(names[0], {"audio": AUDIO}, keep=["memory"])["memory"]
    for step in range(steps):
        feed = {"token": token(step), "memory": memory, **({} if step else EMPTY)}
        yield session.infer(names[1], feed)["logits"]


def _weights(seed, *names):
    random = np.random.default_rng(seed + 100)
    return {name: random.standard_normal((WIDTH, WIDTH), np.float32) / 4 for name in names}
