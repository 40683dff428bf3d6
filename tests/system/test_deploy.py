"""The units and the sample config, as far as they can be checked without running systemd."""

import re
import shutil
import subprocess
import tomllib
from pathlib import Path

import pytest
import trustme

import inferd
from harness import BIN, environment
from inferd.transport import grpc_connections
from inferd_daemon.config import loading, settings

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
    with pytest.raises(inferd.Unavailable, match="with `systemctl start inferd` or `inferd`"):
        inferd.connect(f"unix:{tmp_path}/s")
