"""After a fork at any moment, parent and child both get right answers."""

import http.client
import json
import socket
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
import trustme

import small_models
from harness import BIN, Daemon, environment, wait_until

FORKING = Path(small_models.__file__).with_name("forking.py")
APP = """
    import json, os, inferd

    client = inferd.connect()
    client.infer("plus-one", {"x": [0]})

    def app(request, respond):
        (y,) = client.infer("plus-one", {"x": [int(request["QUERY_STRING"])]})["y"].tolist()
        respond("200 OK", [])
        return [json.dumps([os.getpid(), y]).encode()]
"""


@pytest.fixture(scope="module")
def pem(tmp_path_factory):
    folder, ca = tmp_path_factory.mktemp("tls"), trustme.CA()
    ca.cert_pem.write_to_path(folder / "ca")
    (leaf := ca.issue_cert("127.0.0.1")).cert_chain_pems[0].write_to_path(folder / "cert")
    leaf.private_key_pem.write_to_path(folder / "key")
    return folder


@pytest.fixture(scope="module")
def daemon(pem, shared_cache):
    with closing(Daemon(tls_cert=pem / "cert", tls_key=pem / "key", cache_dir=shared_cache)) as own:
        own.start().connect().load(small_models.add(1), "plus-one")
        yield own


def run(*arguments, **variables):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=environment(**variables),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip() + done.stderr.partition("Traceback")[2]


@pytest.mark.parametrize("path", ["lane", "tls"])
@pytest.mark.parametrize("forks", [64, pytest.param(1000, marks=pytest.mark.slow)])
@pytest.mark.timeout(600)
def test_children_forked_amid_calls_do_all_that_a_worker_does(daemon, pem, path, forks):
    if path == "lane":
        assert run(FORKING, daemon.address, forks) == str(forks)
    else:
        assert run(FORKING, daemon.tcp_address, forks, INFERD_CA=str(pem / "ca")) == str(forks)


def test_the_workers_of_a_pool_use_their_parents_client(daemon):
    script = """
        import multiprocessing, inferd

        def call(number):
            return client.infer("plus-one", {"x": [number]})["y"].item()

        client = inferd.connect()
        call(0)
        with multiprocessing.get_context("fork").Pool(4, maxtasksperchild=5) as pool:
            print(sum(pool.map(call, range(200), 5)), call(1))
    """
    assert run("-c", textwrap.dedent(script), INFERD_ADDRESS=daemon.address) == "20100.0 2.0"


def test_a_session_stays_with_the_parent_and_the_child_is_told_so(daemon):
    script = """
        import os, inferd

        with inferd.connect() as client, client.session({"y": "x"}) as session:
            session.infer("plus-one", {"x": [0]})
            if not os.fork():
                try:
                    session.infer("plus-one", {})
                except inferd.FailedPrecondition as error:
                    print(error, flush=True)
                raise SystemExit
            os.wait()
            print(session.infer("plus-one", {}, outputs=["y"])["y"].item())
    """
    told, answer = run("-c", textwrap.dedent(script), INFERD_ADDRESS=daemon.address).splitlines()
    assert (told.endswith("forked from; open a new one"), answer) == (True, "2.0")


def test_a_fork_waits_for_an_import_that_the_library_has_begun(tmp_path):
    (tmp_path / "slow.py").write_text("import __main__, time\n__main__.began.set()\ntime.sleep(.3)")
    script = """
        import os, signal, threading
        from inferd.forks import late_import

        began = threading.Event()
        threading.Thread(target=late_import, args=["slow"]).start()
        began.wait()
        if not os.fork():
            signal.alarm(5)
            late_import("slow")
            os._exit(0)
        print(os.wait()[1])
    """
    assert run("-c", textwrap.dedent(script), PYTHONPATH=str(tmp_path)) == "0"


def test_gunicorns_workers_use_the_client_that_was_preloaded(daemon, optional, tmp_path):
    optional("gunicorn")
    (tmp_path / "app.py").write_text(textwrap.dedent(APP))
    path = daemon.folder / "web.sock"

    def get(number):
        with closing(http.client.HTTPConnection("web", timeout=30)) as web:
            web.sock = socket.socket(socket.AF_UNIX)
            web.sock.connect(str(path))
            web.request("GET", f"/?{number}")
            return json.loads(web.getresponse().read())

    flags = ["--preload", "--workers=3", "--max-requests=20", f"--bind=unix:{path}"]
    with subprocess.Popen(
        [BIN / "gunicorn", *flags, "app:app"],
        cwd=tmp_path,
        env=environment(INFERD_ADDRESS=daemon.address, HOME=str(tmp_path)),
    ) as server:
        try:
            wait_until(path.exists)
            with ThreadPoolExecutor(4) as pool:
                pids, answers = zip(*pool.map(get, range(100)), strict=True)
        finally:
            server.terminate()
    assert answers == tuple(range(1, 101))
    assert len(set(pids)) >= 5
