"""Each way to install, into a new environment, used from outside the checkout."""

import functools
import json
import os
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest

import installs
import released
import small_models
from harness import environment
from inferd import __version__

pytestmark = [pytest.mark.packaging, pytest.mark.timeout(900)]

ROOT = Path(__file__).parents[2]
OURS = "{}.{}".format(*sys.version_info)

MAIN_JOB = """
import sys, inferd
assert inferd.__file__.startswith(sys.prefix)
with inferd.embedded() as client:
    client.load("model.onnx", "m")
    with client.trace() as capture:
        print(client.infer("m", {"x": [[-1, 0, 1, 2]]})["y"].sum())
    client.pull_trace(capture.id, "trace.json")
"""
BESIDE_TRITON = """
import importlib.util, sys, tritonclient.grpc, inferd
assert not any(map(importlib.util.find_spec, ["onnxruntime", "inferd_daemon"]))
with inferd.connect(sys.argv[1]) as client:
    client.load("model.onnx", "packaged")
    print(client.infer("packaged", {"x": [[-1, 0, 1, 2]]})["y"].sum())
with tritonclient.grpc.InferenceServerClient(sys.argv[1]) as triton:
    print(triton.is_model_ready("packaged"))
"""


def run(*command, cwd=None):
    variables = {k: v for k, v in environment(PIP_COMPILE=0).items() if k != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(params=[OURS] if os.environ.get("CI") else ["3.11", "3.12", "3.13"])
def install(request, tmp_path):
    """Installs into a new environment, and returns a function that runs its commands."""
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    found = sorted(pyenv.glob(f"versions/{request.param}.*/bin/python"))
    python = found[-1] if found else shutil.which(f"python{request.param}")
    if not (python := sys.executable if request.param == OURS else python):
        pytest.skip(f"needs Python {request.param}")
    env = tmp_path / "env"
    (tmp_path / "model.onnx").write_bytes(small_models.relu())

    def install(*what):
        run(python, "-m", "venv", "--without-pip", env)
        run(sys.executable, "-m", "pip", "--python", env / "bin/python", "install", *what)
        return lambda name, *words: run(env / "bin" / name, *words, cwd=tmp_path)

    yield install
    shutil.rmtree(env, ignore_errors=True)


@pytest.fixture
def wheel(built):
    return built(ROOT)


def do_the_main_job(command):
    assert command("python", "-c", MAIN_JOB) == "3.0\n"
    report = command("infer-ctl", "trace", "report", "trace.json", "--json", "--html", "page.html")
    assert json.loads(report)["operators"][0]["op_type"] == "Relu"
    assert command("inferd", "--version").startswith("inferd ")


def test_the_wheel_does_the_main_job(install, wheel):
    do_the_main_job(install(wheel))


@pytest.mark.slow
def test_the_last_commit_does_the_main_job(install):
    do_the_main_job(install(f"git+{ROOT.as_uri()}"))


def test_the_client_installs_without_onnxruntime_and_beside_tritonclient(install, daemon):
    command = install(ROOT / "client", "tritonclient[grpc]")
    assert command("python", "-c", BESIDE_TRITON, daemon.address).split() == ["3.0", "True"]
    assert "packaged" in command("infer-ctl", "model", "list", "--address", daemon.address)


def test_the_wheel_has_its_licence_and_its_types(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
        metadata = archive.read(next(name for name in names if name.endswith("/METADATA")))
    assert b"License-Expression: Apache-2.0" in metadata
    assert any(name.endswith("/licenses/LICENSE") for name in names)
    assert {"inferd/py.typed", "inferd_daemon/py.typed"} <= set(names)


def test_the_two_distributions_agree():
    folders = (ROOT, ROOT / "client")
    whole, client = (tomllib.loads((f / "pyproject.toml").read_text())["project"] for f in folders)
    assert set(client["dependencies"]) < set(whole["dependencies"])
    assert client["requires-python"] == whole["requires-python"]
    assert (ROOT / "client/LICENSE").read_text() == (ROOT / "LICENSE").read_text()


@pytest.fixture(scope="module")
def borrowed(tmp_path_factory):
    return installs.lend_packages(tmp_path_factory.mktemp("borrowed"))


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    return released.unpack(tmp_path_factory.mktemp("release"))


@pytest.fixture(scope="module")
def built(tmp_path_factory, borrowed):
    """Gives the wheel of a source folder, which it builds once."""

    @functools.cache
    def build(source):
        folder = tmp_path_factory.mktemp("built")
        code = "import site, sys; site.addsitedir(sys.argv[1]); import hatchling.build as b; "
        run(
            sys.executable, "-Sc", f"{code}b.build_wheel(sys.argv[2])", borrowed, folder, cwd=source
        )
        return next(folder.glob("*.whl"))

    return build


def publish_runtimes(folder, version):
    """Small wheels that overlap as the two real ones do."""
    for name, provider in (("onnxruntime", "CPU"), ("onnxruntime-gpu", "CUDA")):
        code = f"def get_available_providers(): return ['{provider}ExecutionProvider']"
        files = {"onnxruntime/__init__.py": f"__version__ = '{version}'\n{code}\n"}
        requires = ["numpy", 'stand-in-cudnn; extra == "cudnn"', 'unwanted; extra == "other"']
        installs.write_wheel(folder, name, version, files, requires, ["cuda", "cudnn", "other"])


def runtime(env):
    return env.python("import onnxruntime as o; print(*o.get_available_providers(), o.__version__)")


@pytest.fixture
def wheels(tmp_path):
    (folder := tmp_path / "wheels").mkdir()
    publish_runtimes(folder, "1.50.0")
    installs.write_wheel(folder, "stand-in-cudnn", "9")
    installs.write_wheel(folder, "cupti-python", "13.99")
    return folder


@pytest.fixture
def env(tmp_path, borrowed, wheels):
    """A quick environment. The test fails if pip asks the registry for one of our names."""
    with installs.empty_registry() as (address, asked):
        yield installs.Environment(tmp_path / "env", borrowed, address, wheels)
    assert not [name for name in asked if "infer" in name]


def assert_works(env, library):
    assert env.python("import inferd; inferd.Client; print(inferd.__file__)") == str(
        library / "inferd/__init__.py"
    )
    assert __version__ in env.run("python", "-m", "inferd", "--version")


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("name", "way"),
    [
        *[("inferd", way) for way in ("clone", "wheel", "git")],
        ("inferd-client", "clone"),
        *[slow("inferd-client", way) for way in ("wheel", "git")],
    ],
)
def test_an_upgrade_from_the_release_leaves_every_file(env, release, built, name, way):
    part = "client" if name == "inferd-client" else ""
    if way == "git":
        url, fragment = f"git+{ROOT.as_uri()}", part and f"#subdirectory={part}"
        old, new = f"{url}@{released.COMMIT}{fragment}", url + fragment
    else:
        old, new = built(release / part), built(ROOT / part) if way == "wheel" else ROOT / part
    env.pip("install", old)
    before = env.files(name)
    env.pip("install", new)
    assert not env.missing(name)
    assert not [path for path in before - env.files(name) if path.exists()]
    assert __version__ in env.run("infer-ctl", "--version")
    assert_works(env, env.packages / "inferd_client" if part else env.packages)


@pytest.mark.parametrize("removed", [slow("inferd"), "inferd-client"])
@pytest.mark.parametrize("first", ["inferd", slow("inferd-client")])
def test_the_two_share_only_the_launcher_and_each_outlives_the_other(env, built, first, removed):
    both = {"inferd": built(ROOT), "inferd-client": built(ROOT / "client")}
    for name in sorted(both, key=lambda name: name != first):
        env.pip("install", both[name])
    assert env.files("inferd") & env.files("inferd-client") == {env.bin / "infer-ctl"}
    assert_works(env, env.packages)

    env.pip("uninstall", "--yes", removed)
    (kept,) = both.keys() - {removed}
    assert env.missing(kept) == {env.bin / "infer-ctl"}
    assert_works(env, env.packages if kept == "inferd" else env.packages / "inferd_client")
    ((detail, fix),) = env.problems().items()
    assert detail.endswith(f"infer-ctl, which {kept} installed, is gone")
    env.apply(fix)
    assert __version__ in env.run("infer-ctl", "--version")


@pytest.mark.slow
@pytest.mark.parametrize("order", [("", "client"), ("client", "")])
def test_both_of_the_release_upgrade_in_either_order(env, release, built, order):
    env.pip("install", built(release), built(release / "client"))
    for part in order:
        env.pip("install", ROOT / part)
    assert __version__ in env.run("infer-ctl", "--version")
    assert __version__ in env.run("inferd", "--version")
    for fix in env.problems().values():  # The old client takes the new whole's library with it.
        env.apply(fix)
    assert env.missing("inferd") == env.missing("inferd-client") == set()


def test_the_client_works_from_a_target_folder(env, built, tmp_path):
    env.pip("install", "--no-deps", "--target", tmp_path / "target", built(ROOT / "client"))
    env.variables["PYTHONPATH"] = str(tmp_path / "target")
    assert_works(env, tmp_path / "target/inferd_client")
    typed = "import importlib.resources as r; print((r.files('inferd') / 'py.typed').is_file())"
    assert env.python(typed) == "True"


@pytest.mark.slow
def test_editable_installs_use_the_clone_and_mypy_finds_the_client(env, built):
    env.pip("install", "--editable", ROOT / "client")
    assert_works(env, ROOT / "client")
    env.pip("install", "--force-reinstall", "--no-deps", built(ROOT / "client"))
    program = "import inferd; reveal_type(inferd.connect())"
    assert "inferd.client.blocking.Client" in env.run("python", "-m", "mypy", "-c", program)
    env.pip("install", "--editable", ROOT)
    assert_works(env, ROOT / "client")


def test_cuda_outlasts_upgrades_until_it_is_undone(env, built, release, wheels):
    env.pip("install", built(release))
    env.run(ROOT / "deploy/install-cuda.sh", env.bin / "python", PIP_NO_INDEX="1")
    assert env.files("stand-in-cudnn")
    other = installs.write_wheel(wheels, "other", "1", requires=["onnxruntime>=1.60,<2"])
    env.pip("install", ROOT, other)
    assert runtime(env) == "CUDAExecutionProvider 1.50.0"
    assert not env.problems()

    publish_runtimes(wheels, "1.60.0")
    env.pip("install", "--upgrade", "--upgrade-strategy", "eager", other)
    assert runtime(env) == "CUDAExecutionProvider 1.60.0"

    env.run("inferd-install-cuda", "--undo")
    assert runtime(env) == "CPUExecutionProvider 1.60.0"
    assert not list(env.packages.glob("onnxruntime_gpu*"))


def test_a_failed_download_leaves_the_cpu_runtime_working(env, built, wheels):
    env.pip("install", built(ROOT))
    next(wheels.glob("stand_in_cudnn*")).unlink()
    assert "`pip install` failed" in env.run("inferd-install-cuda", status=1)
    assert runtime(env) == "CPUExecutionProvider 1.50.0"


@pytest.mark.slow
@pytest.mark.parametrize(
    "damage",
    [
        ("install", "--force-reinstall", "onnxruntime", "--no-deps"),
        ("uninstall", "--yes", "onnxruntime-gpu"),  # As when the command is interrupted.
        ("uninstall", "--yes", "onnxruntime"),  # As 0.1.0 left it.
        ("install", "onnxruntime-gpu==1.20.0"),  # As when inferd raises its bound.
    ],
)
def test_the_doctors_fix_repairs_a_cuda_install(env, built, wheels, damage):
    publish_runtimes(wheels, "1.20.0")
    env.pip("install", built(ROOT))
    env.run("inferd-install-cuda", "--no-libraries")
    assert not list(env.packages.glob("stand_in_cudnn*"))
    assert "onnxruntime-gpu==1.50.0" in env.pip("freeze").split()
    env.pip(*damage)
    (fix,) = env.problems().values()
    env.apply(fix)
    assert runtime(env) == "CUDAExecutionProvider 1.50.0"
    assert not env.problems()


@pytest.mark.slow
def test_an_environment_without_pip_is_told_how_to_get_it(env, built):
    env.pip("install", built(ROOT))
    (env.packages / "borrowed.pth").unlink()
    assert "-m ensurepip" in env.run("inferd-install-cuda", status=1)
