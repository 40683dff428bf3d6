"""Pressing Tab, with the scripts that `infer-ctl completion` prints."""

import os
import shutil
import socket
import subprocess

import pytest

import small_models
from command_line import InProcess
from harness import BIN, environment

# zsh's own functions work only under a terminal's editor, so this stands in for two of them.
ZSH = 'compdef() { }; _arguments() { print -r -- "$@" }; '


@pytest.fixture
def tab(capsys, monkeypatch):
    """What bash is offered for the last of the words, as it has split them."""

    def press(*words):
        monkeypatch.setenv("_INFER_CTL_COMPLETE", "complete_bash")
        monkeypatch.setenv("COMP_WORDS", "\n".join(["infer-ctl", *map(str, words)]))
        monkeypatch.setenv("COMP_CWORD", str(len(words)))
        printed = InProcess(capsys)()
        assert not printed.err
        return printed.out.split()

    return press


@pytest.mark.parametrize("shell", ["bash", "zsh", "fish"])
def test_a_shell_completes_a_model_s_name(shell, daemon, client, capsys, require):
    require(shutil.which(shell), shell)
    client.load(small_models.relu(), "tabbed")
    press = {
        "bash": "COMP_WORDS=(infer-ctl run tabb) COMP_CWORD=2; _infer_ctl_completion infer-ctl; "
        'echo "${COMPREPLY[@]}"',
        "zsh": "words=(infer-ctl run tabb) CURRENT=3; _infer_ctl_completion",
        "fish": "complete --do-complete 'infer-ctl run tabb'",
    }[shell]
    script = (ZSH if shell == "zsh" else "") + InProcess(capsys)("completion", shell).out + press
    variables = environment(INFERD_ADDRESS=daemon.address, PATH=f"{BIN}:{os.environ['PATH']}")
    flags = ["--no-config" if shell == "fish" else "-f", "-c"]
    assert "tabbed" in subprocess.check_output([shell, *flags, script], env=variables, text=True)


def test_commands_and_flags_are_completed_and_lazy_ones_too(tab):
    assert tab("t") == ["trace", "top"]
    assert tab("model", "tu") == ["tune"]
    assert tab("model", "tune", "--go") == ["--goal"]
    assert tab("status", "--j") == ["--json"]


def test_models_come_from_the_address_that_is_typed(tab, daemon, client, name):
    client.load(small_models.relu(), name)
    address = ("--address", "=", "unix", ":", daemon.socket)
    assert tab(*address, "model", "show", name[:-1]) == [name]
    assert tab("trace", "start", *address, "--model", "=", name[:-1]) == [name]


def test_a_daemon_that_is_absent_or_silent_offers_no_models(tab):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        assert tab("--address", address, "run", "") == []
    assert tab("--address", "unix:/nonexistent/inferd.sock", "run", "") == []
