"""The README and the manual: their examples run, and their tables agree with the code."""

import doctest
import inspect
import re
import shlex
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from markdown_it import MarkdownIt
from typer.core import TyperCommand

import inferd
import small_models
from command_line import InProcess
from harness import Daemon
from inferd.cli import trace_start
from inferd_daemon.config import loading, settings

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(DOCS.rglob("*.md"))]
MARKDOWN = MarkdownIt().enable("table")


def blocks(page, *languages):
    tokens = MARKDOWN.parse(page.read_text())
    return [token for token in tokens if token.type == "fence" and token.info in languages]


def spans(page):
    return [span for token in MARKDOWN.parse(page.read_text()) for span in token.children or ()]


def anchors(page):
    tokens = MARKDOWN.parse(page.read_text())
    titles = [tokens[n + 1].content for n, each in enumerate(tokens) if each.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def rows(page):
    """The cells of each table row that starts with a name in code, by that name."""
    found = re.findall(r"^\| `(\w+)(.*)\|$", page.read_text(), re.MULTILINE)
    return {name: [cell.strip(" `") for cell in rest.split("|")] for name, rest in found}


def commands(page):
    """The words of each `infer-ctl` command in the shell examples, up to any redirection."""
    for block in blocks(page, "sh", "console"):
        prompt = r"\$ " if block.info == "console" else ""
        lines = block.content.replace("\\\n", " ")
        for line in re.findall(rf"^{prompt} *(?:\w+=\S+ )?infer-ctl (.*)", lines, re.MULTILINE):
            yield shlex.split(re.split(r" [<>|&]", line)[0], comments=True)


def each_page(*languages):
    chosen = [page for page in PAGES if not languages or blocks(page, *languages)]
    return pytest.mark.parametrize("page", chosen, ids=lambda page: page.name)


@pytest.fixture(scope="module")
def daemon():
    """Not the shared one, since the examples choose their own names and trace every model."""
    with closing(Daemon()) as own:
        yield own.start()


@pytest.fixture
def reader(daemon, client, tmp_path, monkeypatch):
    """The names and files that a page's examples start with."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("INFERD_ADDRESS", daemon.address)
    Path("model.onnx").write_bytes(small_models.relu())
    Path("retrained.onnx").write_bytes(small_models.matmul(4))
    x = np.ones((1, 4), np.float32)
    client.load("model.onnx", "m")
    client.profile("m", {"x": x})[1].save("trace.json")
    names = {"inferd": inferd, "np": np, "client": client, "x": x}
    yield names
    names["client"].close()


@each_page("python", "pycon", "python no-run")
def test_the_python_examples_run(page, reader):
    for block in blocks(page, "python", "pycon", "python no-run"):
        line = block.map[0] + 1
        if block.info == "pycon":
            example = doctest.DocTestParser().get_doctest(block.content, {}, "", str(page), line)
            example.globs = reader
            assert not doctest.DocTestRunner(verbose=False).run(example, clear_globs=False).failed
        else:
            code = compile("\n" * line + block.content, page, "exec")
            if block.info == "python":
                exec(code, reader)


@each_page("toml")
def test_the_daemon_takes_the_config_examples(page, tmp_path):
    for block in blocks(page, "toml"):
        (config := tmp_path / "inferd.toml").write_text(block.content)
        assert loading.load({}, config) != loading.load({}, None)


@each_page()
def test_the_parser_takes_the_commands(page, daemon, capsys, monkeypatch):
    monkeypatch.setattr(TyperCommand, "invoke", lambda *_: None)
    monkeypatch.setattr(trace_start, "plain_arguments", lambda _: None)
    parse = InProcess(capsys, "--address", daemon.address)
    for words in commands(page):
        parse(*words)
    # Prose leaves arguments out, which asking for help excuses. A last flag may swallow one --help.
    for span in spans(page):
        if span.type == "code_inline" and span.content.startswith("infer-ctl "):
            parse(*span.content.split()[1:], "--help", "--help")


@each_page()
def test_relative_links_lead_somewhere(page):
    targets = [span.attrs.get("href") or span.attrs.get("src") for span in spans(page)]
    broken = []
    for target in targets:
        if target and "://" not in target:
            name, _, anchor = target.partition("#")
            path = page.parent / name if name else page
            if not path.exists() or (anchor and anchor not in anchors(path)):
                broken.append(target)
    assert not broken


def test_the_readme_lists_every_page():
    linked = {span.attrs.get("href") for span in spans(ROOT / "README.md")}
    assert {str(page.relative_to(ROOT)) for page in DOCS.rglob("*.md")} <= linked


def test_every_setting_is_listed_with_its_default():
    listed, defaults = rows(DOCS / "daemon.md"), settings.Settings()
    assert settings.FIELDS.keys() <= listed.keys()
    in_words = {"listen", "state_dir", "cache_dir", "memory_budget", "gpu_memory_budget"}
    in_words.add("max_run_memory")
    written = {name: listed[name][1] for name in settings.DESCRIPTIONS.keys() - in_words}
    written = {
        name: [text] if settings.is_repeatable(name) else text
        for name, text in written.items()
        if text != "Off" or getattr(defaults, name)
    }
    read = loading.load(written, None)
    assert {n: getattr(read, n) for n in written} == {n: getattr(defaults, n) for n in written}


def test_every_call_is_listed_with_its_arguments():
    listed = rows(DOCS / "library.md")
    for name, call in inspect.getmembers(inferd.Client, inspect.isfunction):
        if not name.startswith("_") and listed[name][0] != "(...)":
            taken = [n for n in inspect.signature(call).parameters if n not in ("self", "timeout")]
            assert re.findall(r"\w+", listed[name][0]) == taken, name


def test_every_error_is_listed_with_its_code():
    listed = rows(DOCS / "library.md")
    for name, kind in inspect.getmembers(inferd, inspect.isclass):
        if issubclass(kind, inferd.Error) and kind is not inferd.Error:
            assert listed[name][1] == kind.code


def test_every_rpc_is_listed_under_its_service():
    listed = rows(DOCS / "grpc.md")
    for proto in (ROOT / "protos/inferd/v1").glob("*.proto"):
        for service, body in re.findall(r"^service (\w+) (.*?)^}", proto.read_text(), re.M | re.S):
            assert re.findall(r"\w+", listed[service][1]) == re.findall(r"rpc (\w+)", body)


def test_every_model_option_is_listed():
    assert set(inferd.ModelOptions.__struct_fields__) <= rows(DOCS / "models.md").keys()


def test_the_files_that_the_architecture_names_exist():
    for row in re.findall(r"^\|.*‖.*$", (DOCS / "architecture.md").read_text(), re.M):
        homes = ROOT / "client/inferd", ROOT / "daemon/inferd_daemon"
        for name in re.findall(r"`(.*?)`", row):
            assert any((home / name).exists() for home in homes), name
