"""The programs in examples/, run as a user would."""

import asyncio
import os
import re
import socket
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
from huggingface_hub import constants

import small_models
from harness import BIN, environment, wait_until
from programs import User, finish

EXAMPLES = Path(__file__).parents[2] / "examples"


def run(example, *words):
    command = [sys.executable, EXAMPLES / example, *words]
    return subprocess.check_output(command, env=environment(), text=True)


def test_embeddings_put_the_text_with_the_same_meaning_first(minilm, optional):
    best, second, *_ = run("embeddings.py", "Where is my cat?").splitlines()
    assert "kitten" in best
    assert 1 > float(best.split()[0]) > float(second.split()[0]) + 0.1


def test_the_slow_int8_model_is_explained_and_cured():
    _, original, dynamic, static = re.split(r"^\w+: ", run("slow_int8.py"), flags=re.M)
    assert "slow_integer_kernel" in dynamic
    assert "ConvInteger" in dynamic
    assert "slow_integer_kernel" not in original + static
    assert "dequantize_fallback" not in static


def test_the_web_service_answers_many_callers_from_the_daemon(daemon, client, name, optional):
    aiohttp = optional("aiohttp")
    client.load(small_models.add(1), name)
    calls = [(name, f'{{"x": [{n}]}}') for n in range(20)]
    calls += [("absent", '{"x": [1]}'), (name, '{"z": [1]}'), (name, "[1]"), (name, "{")]

    async def call_all(url):
        async def post(model, body):
            async with session.post(f"{url}/models/{model}", data=body) as response:
                return response.status, await response.json()

        async with aiohttp.ClientSession() as session:
            return await asyncio.gather(*(post(*each) for each in calls))

    command = [sys.executable, EXAMPLES / "web.py", "0"]
    variables = environment(INFERD_ADDRESS=daemon.address)
    with subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, text=True) as server:
        try:
            answers = asyncio.run(call_all(server.stdout.readline().split()[-1]))
        finally:
            server.terminate()
    assert answers[:20] == [(200, {"y": [n + 1]}) for n in range(20)]
    assert [status for status, _ in answers[20:]] == [404, 400, 400, 400]
    assert server.returncode == 0


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_whisper_hears_what_piper_says_and_what_onnxruntime_hears(optional):
    if not (folder := EXAMPLES.parent / "build/whisper").exists():
        pytest.skip("needs the model that `make whisper` exports")
    said = run("whisper/transcribe.py", folder)
    assert said.lower().startswith("the next train to the airport leaves in")
    assert "gives the same" in said
    assert "Time in 1 session" in said


APP = """
import numpy as np, onnxruntime
session, ids = onnxruntime.InferenceSession({!r}), np.ones((1, 8), np.int64)
def app(environ, respond):
    session.run(None, dict.fromkeys(["input_ids", "attention_mask", "token_type_ids"], ids))
    respond("200 OK", [])
    return [session.shared_name.encode()]
"""


def test_the_readmes_first_commands_run(minilm, optional):
    def ctl(command):
        return finish(user.start(BIN / "infer-ctl", *command.split()))[0]

    optional("gunicorn")
    text = (EXAMPLES.parent / "README.md").read_text().partition("\n## ")[0]
    serve, start, stop, show, load, call = re.findall("^infer-ctl ([^#\n]*)", text, re.M)
    path = f"{BIN}:{os.environ['PATH']}"
    with closing(User(PATH=path, GUNICORN_CMD_ARGS="--bind=unix:web.sock")) as user:
        user.env["HF_HUB_CACHE"] = constants.HF_HUB_CACHE
        (user.home / "app.py").write_text(APP.format(str(minilm)))
        server = user.start(BIN / "infer-ctl", *serve.replace("-w 8", "-w 2").split())
        wait_until(lambda: user.daemon_pid)
        ctl(start)
        with socket.socket(socket.AF_UNIX) as web:
            web.connect(str(user.home / "web.sock"))
            web.sendall(b"GET / HTTP/1.0\r\n\r\n")
            name = web.makefile().read().split()[-1]
        ctl(stop)
        report = ctl(show)
        assert f"1 run of {name}" in report
        ctl(load)
        assert "last_hidden_state" in ctl(call)
        server.terminate()
        finish(server)
    assert "MatMul" in report
