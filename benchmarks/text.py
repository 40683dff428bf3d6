"""Measure the HTTP front: embeddings against Infinity, and a tiny call against Triton.

All get the same requests from the same small client, on connections that stay open. The servers
take turns. Exits with status 1 unless every target is met.
"""

import asyncio
import base64
import itertools
import json
import os
import random
import re
import shutil
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from statistics import median

import numpy as np
from tokenizers import Tokenizer

import footprint
import workloads
from contenders import MODEL
from failures import BenchmarkError, run
from inferd.units import format_duration, format_size
from scorecard import Figure, Section, announce, at_least, at_most, score
from servers import Server, TritonSettings, inferd_server, infinity_server, triton_server

CALLERS = 16
SHORT = "How do I bake bread?"
INFINITY_SETTINGS = [
    ["--batch-size", "32"],
    ["--batch-size", "8"],
    ["--batch-size", "4"],
    ["--batch-size", "2"],
]
"""Its default first. It fuses the model's graph by itself, which inferd does only when tuned."""


def measure(quick: bool) -> Iterator[Section]:
    with tempfile.TemporaryDirectory(prefix="inferd-bench-") as folder:
        yield from embeddings(Path(folder), *((1, 0.5) if quick else (3, 3.0)))
        yield tiny_call(Path(folder), 2 if quick else 20)


def embeddings(folder: Path, rounds: int, seconds: float) -> Iterator[Section]:
    texts, model = _sentences(), _model_folder(folder / "minilm")
    loads = {size: [_embed(texts[n : n + size]) for n in range(0, 2000, size)] for size in (1, 8)}
    with ExitStack() as stack:
        announce("embeddings")
        servers = {"inferd": stack.enter_context(inferd_server(model, with_http=True))}
        for flags in INFINITY_SETTINGS:
            servers[" ".join(flags)] = stack.enter_context(infinity_server(model, flags))
        _check_alike(list(servers.values()), loads[8][0])
        rates = {size: {name: list[float]() for name in servers} for size in loads}
        latencies = {name: list[float]() for name in servers}
        for turn, (name, server) in itertools.product(range(rounds + 1), servers.items()):
            length = seconds if turn else seconds / 3  # The first turn warms it up.
            for size, requests in loads.items():
                count, elapsed = asyncio.run(_crowd(server, requests, length))
                rates[size][name] += [size * count / elapsed] * bool(turn)
            latencies[name] += asyncio.run(_one_by_one(server, _embed([SHORT]), 50)) * bool(turn)
        footprint.wait_for_compilers(servers["inferd"])
        memory = {name: footprint.pss(server.pid) for name, server in servers.items()}

    bare = _bare_rate(model, texts[: 100 * rounds])
    for size, by_server in rates.items():
        ours, *peers = ((median(own), name) for name, own in by_server.items())
        best, flags = max(peers)
        yield Section(
            f"Texts a second: {CALLERS} callers, with {size} in each call",
            [
                Figure("inferd", ours[0], f"{ours[0]:.0f}"),
                Figure(f"Infinity, {flags}", best, f"{best:.0f}"),
                at_least("their ratio", ours[0] / best, 1.5),
                Figure("onnxruntime, with no server", bare, f"{bare:.0f}"),
            ],
        )
    times = {name: median(own) for name, own in latencies.items()}
    for title, values, shown, target in [
        ("One short text", times, format_duration, 0.5),
        ("Memory (PSS), after the runs", memory, format_size, 0.33),
    ]:
        own, least = values.pop("inferd"), min(values.values())
        figures = [
            Figure("inferd", own, shown(own)),
            Figure("Infinity's best", least, shown(least)),
        ]
        yield Section(title, [*figures, at_most("their ratio", own / least, target)])


def tiny_call(folder: Path, rounds: int) -> Section:
    announce("a tiny call")
    work = workloads.relu(folder)
    data = (x := work.feed["x"]).tobytes()
    tensor = {"name": "x", "datatype": "FP32", "shape": x.shape}
    asked = {
        "inputs": [tensor | {"parameters": {"binary_data_size": len(data)}}],
        "parameters": {"binary_data_output": True},
    }
    head = json.dumps(asked).encode()
    header = f"Inference-Header-Content-Length: {len(head)}"
    request = _request(f"/v2/models/{MODEL}/infer", head + data, header)
    times: tuple[list[float], list[float]] = [], []
    with (
        inferd_server(work.model, with_http=True) as ours,
        triton_server(work.model, TritonSettings()) as peer,
    ):
        for _, (server, own) in itertools.product(
            range(rounds), zip((ours, peer), times, strict=True)
        ):
            own += asyncio.run(_one_by_one(server, request, 200))
    own, theirs = map(median, times)
    return Section(
        "A tiny call by HTTP, with binary tensors",
        [
            Figure("inferd", own, format_duration(own)),
            Figure("Triton", theirs, format_duration(theirs)),
            at_most("their ratio", own / theirs, 1.0),
        ],
    )


def _bare_rate(model: Path, texts: list[str]) -> float:
    """Texts a second with a run on each core, no padding, and the tokens made beforehand."""
    import onnxruntime  # Not before `contenders` has turned its telemetry off.

    (tokenizer := Tokenizer.from_file(str(model / "tokenizer.json"))).no_padding()
    tokenizer.no_truncation()
    (options := onnxruntime.SessionOptions()).intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model / "model.onnx", options)
    rows = (np.array([each.ids]) for each in tokenizer.encode_batch(texts))
    feeds = [{"input_ids": r, "attention_mask": np.sign(r), "token_type_ids": 0 * r} for r in rows]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads:
        start = time.perf_counter()
        list(threads.map(partial(session.run, None), feeds))
        return len(texts) / (time.perf_counter() - start)


def _sentences() -> list[str]:
    """Those of Python's own reference, in a fixed order. Most have 5 to 60 words."""
    text = " ".join(" ".join(topics[name].split()) for name in sorted(topics))
    found = sorted({each for each in re.split(r"(?<=[a-z]\.) ", text) if 10 < len(each) < 500})
    return random.Random(0).choices(found, k=2000)


def _model_folder(folder: Path) -> Path:
    """sentence-transformers' files, with Xenova's export of the same weights."""
    (folder / "1_Pooling").mkdir(parents=True)
    shutil.copy(workloads.minilm().model, folder / "model.onnx")
    names = "config modules sentence_bert_config tokenizer tokenizer_config 1_Pooling/config"
    for name in (f"{stem}.json" for stem in names.split()):
        shutil.copy(
            workloads.download("sentence-transformers/all-MiniLM-L6-v2", name), folder / name
        )
    return folder


def _embed(texts: Sequence[str]) -> bytes:
    body = json.dumps({"model": MODEL, "input": texts, "encoding_format": "base64"}).encode()
    return _request("/v1/embeddings", body, "Content-Type: application/json")


def _request(path: str, body: bytes, header: str) -> bytes:
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\n{header}\r\nContent-Length: {len(body)}"
    return f"{head}\r\n\r\n".encode() + body


async def _exchange(
    streams: tuple[asyncio.StreamReader, asyncio.StreamWriter], data: bytes
) -> bytes:
    reader, writer = streams
    writer.write(data)
    head = await reader.readuntil(b"\r\n\r\n")
    body = await reader.readexactly(int(re.findall(rb"(?im)^content-length: (\d+)", head)[0]))
    if not head.startswith(b"HTTP/1.1 200"):
        raise BenchmarkError(f"a server refused a request: {body[:200]!r}")
    return body


async def _connect(server: Server) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    return await asyncio.open_connection(*server.http.split(":"))


async def _one_by_one(server: Server, request: bytes, count: int) -> list[float]:
    streams, times = await _connect(server), []
    for _ in range(count):
        start = time.perf_counter()
        await _exchange(streams, request)
        times.append(time.perf_counter() - start)
    streams[1].close()
    return times


async def _crowd(server: Server, requests: Sequence[bytes], seconds: float) -> tuple[int, float]:
    """How many requests were answered, and in what time. Every server gets them in one order."""
    numbers, start = itertools.count(), time.perf_counter()

    async def call() -> None:
        streams = await _connect(server)
        while time.perf_counter() - start < seconds:
            await _exchange(streams, requests[next(numbers) % len(requests)])
        streams[1].close()

    await asyncio.gather(*(call() for _ in range(CALLERS)))
    return next(numbers), time.perf_counter() - start


def _check_alike(servers: Sequence[Server], request: bytes) -> None:
    async def vectors(server: Server) -> np.ndarray:
        answer = json.loads(await _exchange(streams := await _connect(server), request))
        streams[1].close()
        return np.array(
            [np.frombuffer(base64.b64decode(e["embedding"]), "f4") for e in answer["data"]]
        )

    ours, *others = (asyncio.run(vectors(server)) for server in servers)
    if (difference := max(np.abs(each - ours).max() for each in others)) > 1e-4:
        raise BenchmarkError(f"the servers' vectors differ by {difference:.2g}")


if __name__ == "__main__":
    run(partial(score, __doc__, measure, infinity="0.0.78"))
