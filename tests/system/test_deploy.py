"""The units and the sample config, as far as they can be checked without running systemd."""

import json
import re
import shutil
import ssl
import subprocess
import sys
import tomllib
from functools import partial
from pathlib import Path

import pytest
import trustme
import yaml

import inferd
import web
from harness import BIN, environment, wait_until
from inferd.transport import grpc_connections
from inferd_daemon.config import checking, loading, settings

DEPLOY = Path(__file__).parents[2] / "deploy"
SAMPLE = (DEPLOY / "inferd.toml").read_text()


def switched_on(text):
    return re.sub(r"^#(?=\S)", "", text, flags=re.M)


def test_the_system_unit_is_hardened_and_systemd_knows_its_every_line(require):
    require(shutil.which("systemd-analyze"), "systemd-analyze")
    for unit, most in (("inferd", 25), ("inferd-user", 100), ("inferd-nvidia", 100)):
        command = ["systemd-analyze", "security", "--offline=true", f"--threshold={most}"]
        done = subprocess.run([*command, DEPLOY / f"{unit}.service"], capture_output=True)
        assert done.returncode == 0, done.stdout.decode()
        assert f"{unit}.service:".encode() not in done.stderr


def test_the_sample_names_every_setting_and_sets_none():
    assert tomllib.loads(SAMPLE) == {}
    assert tomllib.loads(switched_on(SAMPLE)).keys() == settings.FIELDS.keys()


def test_the_sample_is_right_about_defaults_and_restarts(tmp_path):
    (config := tmp_path / "inferd.toml").write_text(switched_on(SAMPLE))
    read, defaults = loading.load({}, config), loading.load({}, None)
    for paragraph in SAMPLE.split("\n\n"):
        for name in tomllib.loads(switched_on(paragraph)):
            assert ("Restart." in paragraph) == (name in settings.FIXED), name
            if name in settings.DESCRIPTIONS and "such as" not in paragraph.lower():
                assert getattr(read, name) == getattr(defaults, name), name


def test_the_sample_passes_the_check_with_everything_switched_on(tmp_path):
    (config := tmp_path / "inferd.toml").write_text(switched_on(SAMPLE))
    server = (authority := trustme.CA()).issue_cert("localhost")
    authority.cert_pem.write_to_path(tmp_path / "clients.pem")
    server.cert_chain_pems[0].write_to_path(tmp_path / "server.pem")
    server.private_key_pem.write_to_path(tmp_path / "server.key")
    for name in ("admin.token", "web.token", "ranker.onnx", "libortextensions.so"):
        (tmp_path / name).write_text(name * 2)
    (tmp_path / "repository").mkdir()
    command = [BIN / "inferd", "--config", config, "--check-config"]
    assert b"no mistake found" in subprocess.check_output(command, env=environment())


def test_a_missing_system_daemon_is_to_be_started_by_systemctl(tmp_path, monkeypatch):
    monkeypatch.setattr(grpc_connections, "SYSTEM_SOCKET", tmp_path / "s")
    with pytest.raises(inferd.Unavailable, match=r"with `inferd`, or .* `systemctl start inferd`"):
        inferd.connect(f"unix:{tmp_path}/s")


def test_the_kubernetes_manifest_starts_a_daemon_that_passes_its_probes(
    start_daemon, tmp_path, optional, minilm, shared_cache
):
    """Its config, secrets and probes are real. The addresses and the model are this test's."""
    settings, deployment, _ = yaml.safe_load_all((DEPLOY / "kubernetes.yaml").read_text())
    (container,) = deployment["spec"]["template"]["spec"]["containers"]
    made = (authority := optional("trustme").CA()).issue_cert("127.0.0.1")
    made.cert_chain_pems[0].write_to_path(tmp_path / "tls.crt")
    made.private_key_pem.write_to_path(tmp_path / "tls.key")
    (tmp_path / "token").write_text(token := "t" * 64)
    authority.configure_trust(context := ssl.create_default_context())
    text = settings["data"]["inferd.toml"].replace('"tls/', f'"{tmp_path}/')
    text = text.replace('"token"', f'"{tmp_path}/token"')
    (config := tmp_path / "as-it-is.toml").write_text(text)
    checking.check(read := loading.load({}, config), config)
    ports = {each["name"]: each["containerPort"] for each in container["ports"]}
    assert (read.listen[1], read.http) == tuple(f"0.0.0.0:{ports[n]}" for n in ("grpc", "https"))

    daemon = start_daemon(config=text, cache_dir=shared_cache, http="127.0.0.1:0")

    for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
        path = container[probe]["httpGet"]["path"]
        assert web.request(daemon.http_url + path, context=context).status == 200
    ask = partial(
        web.request, f"{daemon.http_url}/v1/embeddings", {"model": "minilm", "input": "a"}
    )
    shown = {"Authorization": f"Bearer {token}"}
    assert [ask(headers, context).status for headers in ({}, shown)] == [401, 200]

    (check,) = re.findall(r"CMD (\[.*\])", (DEPLOY / "Containerfile").read_text())
    command = [sys.executable, *json.loads(check)[1:]]
    health = partial(subprocess.call, command, env=environment(INFERD_ADDRESS=daemon.address))
    assert health() == 0
    shutil.rmtree(daemon.state_dir)
    wait_until(health)
