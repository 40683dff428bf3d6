"""The programs in examples/, run as a user would."""

import asyncio
import re
import subprocess
import sys
from pathlib import Path

import pytest

import small_models
from harness import environment

EXAMPLES = Path(__file__).parents[2] / "examples"


def run(example, *words):
    command = [sys.executable, EXAMPLES / example, *words]
    return subprocess.check_output(command, env=environment(), text=True)


def test_embeddings_put_the_text_with_the_same_meaning_first(minilm, optional):
    optional("tokenizers")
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
    optional("tokenizers")
    if not (folder := EXAMPLES.parent / "build/whisper").exists():
        pytest.skip("needs the model that `make whisper` exports")
    said = run("whisper/transcribe.py", folder)
    assert said.lower().startswith("the next train to the airport leaves in")
    assert "gives the same" in said
    assert "Time in 1 session" in said


def test_the_readmes_first_commands_run(start_daemon, minilm, tmp_path):
    block = (EXAMPLES.parent / "README.md").read_text().split("```")[1]
    daemon, commands = start_daemon(), re.findall("^infer-ctl (.*)", block, re.M)
    *_, report = (daemon.ctl(*command.split(), cwd=tmp_path).stdout for command in commands)
    assert "1 run of minilm" in report
    assert "MatMul" in report
