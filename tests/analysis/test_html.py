import os
import shutil

import pytest

import quantized_models
from command_line import InProcess
from inferd.analysis.history.explanation import explain
from inferd.analysis.page import history
from inferd.analysis.trace.merging import merge
from made_history import Writer, calls
from made_traces import run, saved, trace

NODES = {"/encoder/a/MatMul": 9000, "/encoder/b/Softmax": 800, "/head/Add": 70}
_QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]


@pytest.fixture(scope="module")
def browser(optional):
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium and not os.environ.get("CI"):
        pytest.skip("needs chromium on the PATH")
    with optional("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=_QUIET)


@pytest.fixture
def show(browser, tmp_path):
    """Opens a page. The test fails if it logs anything, fails, or asks for another file."""
    page, path, noticed = browser.new_page(offline=True), tmp_path / "report.html", []
    page.set_default_timeout(20_000)
    page.on("console", lambda message: noticed.append(message.text))
    page.on("pageerror", lambda error: noticed.append(str(error)))
    page.on("request", lambda sent: sent.url == path.as_uri() or noticed.append(sent.url))

    def opened(made):
        path.write_text(made if isinstance(made, str) else made.to_html())
        page.goto(path.as_uri())
        return page

    yield opened
    page.close()
    assert noticed == []


def first_column(page):
    return page.locator("td:first-child").all_inner_texts()


def press(page, label):
    page.get_by_role("button", name=label).first.click()


def test_tables_sort_by_value_and_filter_by_words(show):
    page = show(trace([run(NODES)] * 5))
    assert first_column(page) == ["MatMul", "Softmax", "Add"]
    press(page, "Self time")
    press(page, "Self time")  # As text, 350 µs would come between 4 ms and 45 ms.
    assert first_column(page) == ["Add", "Softmax", "MatMul"]
    page.locator("th", has_text="Operator").get_by_role("button").click()
    assert first_column(page) == ["Add", "MatMul", "Softmax"]
    press(page, "Nodes")
    page.get_by_role("searchbox").fill("ENCODER soft")
    assert first_column(page) == ["/encoder/b/Softmax"]
    press(page, "Modules")
    page.get_by_role("searchbox").fill("")
    assert first_column(page) == ["/encoder/a", "/encoder/b", "/head"]


def test_the_timeline_shows_details_zooms_and_has_the_slowest_run(show):
    page = show(trace([run(NODES)] * 4 + [run(NODES | {"/head/Add": 50_000})]))
    softmax = page.locator(".span", has_text="Softmax")
    softmax.hover()
    assert "800 µs, 8.1% of the run" in page.get_by_role("tooltip").inner_text()
    softmax.click()
    whole = page.locator(".flame").bounding_box()["width"]
    assert softmax.bounding_box()["width"] == pytest.approx(whole, abs=1)
    press(page, "Slowest")
    assert page.locator(".span").first.inner_text() == "m, 59.8 ms"


def test_names_stay_text(show):
    name = "</script><img src=x onerror=console.log(1)><!--<script>$title"
    page = show(trace([run({f"/{name}/Add": 50}, model=name, caller=name)], host=name, id=name))
    press(page, "Nodes")
    page.locator(".span").last.hover()
    assert first_column(page) == [f"/{name}/Add"]
    assert page.title() == page.locator("h1").inner_text() == name
    assert name in page.get_by_role("tooltip").inner_text()
    assert (page.locator("img").count(), page.locator("script").count()) == (0, 2)


def test_it_follows_the_system_theme_until_told_otherwise(show):
    page = show(trace([run(NODES)]))

    def background():
        return page.locator("body").evaluate("body => getComputedStyle(body).backgroundColor")

    light = background()
    page.emulate_media(color_scheme="dark")
    assert background() != light
    press(page, "Light / dark")
    assert background() == light


def test_a_trace_with_little_in_it_still_makes_a_page(show):
    assert "No traced model was called" in show(trace([])).inner_text("main")
    page = show(trace([run(NODES, profiled=False)], complete=False, problem="a crash"))
    assert "incomplete: a crash" in page.inner_text("main")
    assert page.is_visible("#latency")
    assert page.is_hidden("#timeline")
    assert page.locator("#tables .choices button").first.inner_text() == "Slowest requests"


def test_a_real_model_shows_its_finding(show, client, name, quantized):
    client.load(quantized["mlp_weight_dq_fallback"], name=name)
    _, recorded = client.profile(name, quantized_models.feed("mlp"))
    finding, page = recorded.report().findings[0], show(recorded)
    page.locator(".finding summary").first.click()
    shown = page.locator(".finding").first.inner_text()
    for text in finding.message, finding.advice, finding.nodes[0]:
        assert text.replace("`", "") in shown


def test_the_page_of_a_huge_trace_is_small_and_keeps_the_slowest_request():
    wide = run({f"/layer{i}/Add": 1 + i % 7 for i in range(6000)})
    plain = [run({"/layer0/Add": 100}, profiled=False)] * 10_000
    plain[7777] = run({"/layer0/Add": 10**6}, profiled=False, caller="the slow one")
    page = trace([wide, *plain]).to_html()
    assert len(page) < 700_000
    assert "the slow one" in page
    assert "the 1,000 with the most time, of 6,000" in page


def test_the_command_replaces_a_page_only_with_force(capsys, tmp_path):
    ctl, page = InProcess(capsys), tmp_path / "report.html"
    words = "trace", "report", saved(trace([run(NODES)]), tmp_path / "t.json"), "--html", page
    page.write_text("mine")
    assert "--force" in ctl(*words, status=1).err
    assert "--force" in ctl("profile", "model.onnx", "--html", page, status=1).err
    assert page.read_text() == "mine"
    assert ctl.json(*words, "--force")["runs"] == 1
    assert page.read_text().startswith("<!doctype html>")


def test_a_fleets_hosts_and_the_steps_of_sessions_have_tables(show):
    def host(factor):
        nodes = {name: us * factor for name, us in NODES.items()}
        return trace([run(nodes, session_id=f"s{factor}", step=n + 1) for n in range(5)])

    page = show(merge({"quick": host(1), "down": "no answer", "slow": host(2)}))
    for label, rows in (
        ("Hosts", ["slow", "quick", "down"]),
        ("Sessions", ["m"]),
        ("Steps", [*"12345"]),
    ):
        press(page, label)
        assert first_column(page) == rows


def test_the_slowest_requests_are_listed_with_the_slowest_first(show):
    page = show(trace([run({"/a/Add": us}) for us in (300, 9000, 70)]))
    press(page, "Slowest requests")
    assert [text[:4] for text in page.locator("td:nth-child(5)").all_inner_texts()] == [
        "9.00",
        "300 ",
        "70 µ",
    ]


def history_page(*writers):
    histories = {f"host{n}": each.history() for n, each in enumerate(writers)}
    return history.render(histories, explain(histories, 86400), 86400)


def test_the_history_marks_incidents_and_swaps_and_totals_the_chosen_period(show):
    odd = "</script><img src=x onerror=alert(1)>"
    writer = Writer().add(20, operators={"MatMul": 2800}).note("swap", "from version 1").add(20)
    writer.add(8, calls(40, 512, 90_000, odd), operators={"MatMul": 80_000}).add(12)
    page = show(history_page(writer, Writer().add(8)))

    assert [page.locator(each).count() for each in (".incident", ".event")] == [1, 1]
    assert f"larger inputs: {odd} began" in page.locator(".finding").inner_text()
    assert first_column(page) == [odd]
    press(page, "Operators")
    assert page.locator("td").all_inner_texts() == ["MatMul", "100.0%", "80.0 ms", "2.80 ms"]
    press(page, "Shapes")
    press(page, "Show all")
    assert first_column(page) == ["ids=int64[1,16]", "ids=int64[1,512]"]

    box = page.locator("#chart").bounding_box()
    page.mouse.move(box["x"] + box["width"] * 0.1, box["y"] + 100)
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] * 0.3, box["y"] + 100)
    page.mouse.up()
    assert first_column(page) == ["ids=int64[1,16]"]
    press(page, "Zoom in")
    assert page.locator(".incident").count() == 0
    press(page, "m on host1")
    assert "never much slower" in page.locator("#incidents").inner_text()


def test_a_history_with_no_calls_says_so(show):
    assert "There were no calls" in show(history_page()).locator("main").inner_text()
