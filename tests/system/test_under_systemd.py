"""The installed service, under real systemd. The tests share one machine, and go in order."""

import base64
import json
import textwrap

import pytest

import small_models
import vm
from harness import wait_until

pytestmark = [pytest.mark.systemd, pytest.mark.timeout(2 * vm.PATIENCE)]

INSTALL, UNINSTALL = "/srv/inferd/deploy/install.sh", "/srv/inferd/deploy/uninstall.sh"
CONFIG = "/etc/inferd/inferd.toml"
PRELUDE = """
import os, subprocess, sys, threading, time
import numpy as np, inferd
client, x = inferd.connect(reconnect_timeout=600), np.float32([[-1, 0, 1, 2]])
def wait(condition):
    end = time.monotonic() + 600
    while not condition():
        assert time.monotonic() < end
        time.sleep(0.2)
def systemctl(*words):
    subprocess.run(["systemctl", *words, "inferd"], check=True)
"""


@pytest.fixture(scope="module")
def sh(tmp_path_factory):
    with vm.boot(tmp_path_factory.mktemp("vm")) as machine:
        machine("for name in member outsider; do useradd -m $name; chmod 700 /home/$name; done")
        yield machine


@pytest.fixture(scope="module")
def lent_packages(sh):
    """Later installs find the first one's dependencies, which take an emulator long to unpack."""
    sh("""
        cp -al /opt/inferd/current/lib/python3.11/site-packages /srv/lent
        rm -r /srv/lent/inferd* /srv/lent/pip* /srv/lent/setuptools*
        echo 'import sys; sys.path.append("/srv/lent")' > /etc/python3.11/sitecustomize.py
    """)


def python(sh, code, user="root"):
    program = PRELUDE + textwrap.dedent(code)
    return sh(f"/opt/inferd/current/bin/python - <<'END'\n{program}\nEND", user)


def put(sh, path, content, user="root"):
    sh(f"echo {base64.b64encode(content).decode()} | base64 -d > {path}", user)


def unit(sh, name):
    return sh(f"systemctl show inferd --value --property {name}")


def await_restart(sh, old):
    def replaced():
        sh("sleep 3")  # Asking without a pause would take the one core.
        return unit(sh, "MainPID") not in (old, "0") and unit(sh, "ActiveState") == "active"

    wait_until(replaced, 600)


def test_one_command_installs_and_starts_it(sh):
    assert "inferd is running" in sh(INSTALL)
    assert sh("systemctl is-enabled inferd") == "enabled"
    assert unit(sh, "StatusText").startswith("Serving; models: 0")
    assert sh(f"stat -c %U /proc/{unit(sh, 'MainPID')}") == "inferd"
    assert sh("stat -c %a /run/inferd /run/inferd/inferd.sock /var/lib/inferd") == "750\n660\n700"
    assert sh("systemd-analyze verify inferd.service inferd-nvidia.service --man=no") == ""


def test_a_member_of_the_group_loads_from_home_infers_by_lane_and_traces(sh):
    sh("usermod -aG inferd member")
    put(sh, "relu.onnx", small_models.relu(), "member")
    put(sh, "counter.onnx", small_models.counter(), "member")
    code = """
        client.load("relu.onnx", "m")
        capture = client.start_trace()
        assert client.infer("m", {"x": x})["y"].tolist() == [[0, 0, 1, 2]]
        client.stop_trace()
        assert "memfd:" in open("/proc/self/maps").read(), "no lane"
        report = client.pull_trace(capture.id, "trace.json").report()
        assert [each.op_type for each in report.operators] == ["Relu"]
        assert f"python ({os.getpid()})" in open("trace.json").read()
        client.load("counter.onnx", "counter")
    """
    python(sh, code, "member")
    sh("infer-ctl doctor", "member")


def test_a_user_outside_the_group_is_refused(sh):
    assert "no permission to open /run/inferd/inferd.sock" in sh("infer-ctl status", "outsider", 1)


def test_a_reload_preloads_a_new_model_and_drops_no_call(sh):
    put(sh, "/etc/inferd/add.onnx", small_models.add(1))
    settings = b'drain_timeout = "10m"\n[models.add]\nsource = "add.onnx"\n'
    put(sh, CONFIG, settings)
    pid = unit(sh, "MainPID")
    code = """
        reload = subprocess.Popen(["systemctl", "reload", "inferd"])
        def called_and_loaded():
            assert client.infer("m", {"x": x})["y"].sum() == 3
            return any(each.name == "add" and each.state == "warm" for each in client.models())
        wait(called_and_loaded)
        assert reload.wait() == 0
    """
    python(sh, code)
    wait_until(lambda: unit(sh, "ActiveState") == "active", 300)
    assert unit(sh, "MainPID") == pid


def test_a_reload_of_a_bad_config_fails_and_the_daemon_serves_on(sh):
    pid = unit(sh, "MainPID")
    sh(f"cp {CONFIG} good.toml; sed -i '1i memory_budgit = 1' {CONFIG}")
    try:
        sh("systemctl reload inferd", status=1)
    finally:
        sh(f"cp good.toml {CONFIG}")
    errors = sh("journalctl --sync; journalctl --identifier inferd --priority err --output cat")
    assert "did you mean 'memory_budget'" in errors
    assert '"ready"' not in errors
    assert (unit(sh, "MainPID"), unit(sh, "ActiveState")) == (pid, "active")


def test_a_killed_daemon_comes_back_warm_and_finishes_its_job(sh):
    pid = unit(sh, "MainPID")
    code = f"""
        job = client.submit("counter", {{"n": np.int64(300_000)}})
        wait(lambda: client.job(job.id).state == "running")
        os.kill({pid}, 9)
        print(job.id)
    """
    job = python(sh, code).split()[-1]
    await_restart(sh, pid)
    assert unit(sh, "NRestarts") == "1"
    code = f"""
        assert client.model("add").state == "warm"
        assert client.job({job!r}).result(timeout=600)["total"] == 300_000
    """
    python(sh, code, "member")


def test_the_watchdog_replaces_a_stuck_daemon(sh):
    sh(f"kill -STOP {(pid := unit(sh, 'MainPID'))}")
    await_restart(sh, pid)
    journal = sh("journalctl --sync; journalctl --unit inferd --lines 80 --output cat")
    assert "Watchdog timeout" in journal
    assert "Fatal Python error: Aborted" in journal


def test_a_stop_lets_a_running_call_finish(sh):
    code = """
        client.infer("counter", {"n": np.int64(1)})
        answers = []
        call = lambda: answers.append(client.infer("counter", {"n": np.int64(300_000)}))
        (thread := threading.Thread(target=call)).start()
        stat = f"/proc/{client.status().engines[0].pid}/stat"
        ticks = lambda: int(open(stat).read().split()[13])
        idle = ticks()
        wait(lambda: ticks() > idle + 30)
        assert not answers
        systemctl("stop")
        thread.join(60)
        assert answers[0]["total"] == 300_000
    """
    python(sh, code)
    assert (unit(sh, "Result"), unit(sh, "ActiveState")) == ("success", "inactive")
    assert "`systemctl start inferd`" in sh("infer-ctl status", "member", 1)


def test_installing_again_keeps_the_config_and_the_models(sh, lent_packages):
    sh("systemctl start inferd")
    config, old = sh(f"cat {CONFIG}"), sh("readlink -f /opt/inferd/current")
    sh(INSTALL)
    assert sh(f"cat {CONFIG}") == config
    new = sh("echo /opt/inferd/env-*")
    assert old not in new
    assert new in sh(f"cat /proc/{unit(sh, 'MainPID')}/cmdline")
    assert json.loads(sh("infer-ctl status --json", "member"))["models"] == 3


def test_uninstalling_keeps_the_data_until_it_is_purged(sh):
    sh(f"{UNINSTALL}; {UNINSTALL}")
    assert unit(sh, "LoadState") == "not-found"
    assert sh("find /opt /usr/local /run /etc/systemd -name '*infer*'") == ""
    sh(f"test -s /var/lib/inferd/inferd.db; test -s {CONFIG}")
    sh(f"{UNINSTALL} --purge; {UNINSTALL} --purge")
    assert sh("find /etc /var/lib /var/cache -name '*inferd*'") == ""
    sh("grep inferd /etc/passwd /etc/group", status=1)


def test_a_user_installs_a_service_of_their_own(sh, lent_packages):
    sh("loginctl enable-linger outsider; systemctl start user@$(id -u outsider)")
    assert "takes root" in sh(INSTALL, "outsider", 1)
    sh(f"{INSTALL} --user", "outsider")
    put(sh, "relu.onnx", small_models.relu(), "outsider")
    sh(
        ".local/bin/infer-ctl model load relu.onnx; .local/bin/infer-ctl run relu --random",
        "outsider",
    )
    sh("systemctl --user reload inferd", "outsider")
    sh(
        "echo 'colour = 1' > .config/inferd/inferd.toml; systemctl --user reload inferd",
        "outsider",
        1,
    )
    sh(f"test -s .local/state/inferd/inferd.db; {UNINSTALL} --user --purge", "outsider")
    assert sh("find . -name '*infer*'", "outsider") == ""
