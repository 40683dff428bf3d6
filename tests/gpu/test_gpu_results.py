"""The results of `make test-gpu`, and the docs' table of them."""

import json

import pytest

from gpu_kit import ROOT, results

DEVICE = {"kind": results.HARDWARE, "card": "Card", "driver": "1.0"}


def ran(*outcomes, **others):
    checks = {f"test_{n}": {"outcome": outcome} for n, outcome in enumerate(outcomes)}
    return DEVICE | {"checks": checks} | others


def test_the_docs_table_is_that_of_the_committed_results():
    page = results.PAGE.read_text()
    assert "| Part | Ran on | Result |" in page
    assert page == results.page_with_table(page), "run `python -m gpu_kit table`"


@pytest.mark.parametrize(
    ("part", "succeeded"),
    [
        (ran("passed", "skipped"), True),
        (ran("passed", "failed"), False),
        (ran("passed", "not reached"), False),
        (ran("passed", "missed"), False),
        (ran("passed", problem="it was stopped"), False),
        (ran("skipped"), False),
        ({"missing": "a driver"}, False),
    ],
)
def test_a_run_succeeds_if_something_ran_and_nothing_went_wrong(part, succeeded):
    parts = {"cuda": part, "tensorrt": {"missing": "TensorRT"}}
    assert results.succeeded({"parts": parts}) == succeeded


@pytest.mark.parametrize("kind", [results.SOFTWARE, results.FAKE])
def test_a_stand_in_never_passes_for_hardware(kind):
    assert results.device(DEVICE) == "Card, driver 1.0"
    assert results.device(DEVICE | {"kind": kind}).startswith(f"**No GPU**: a {kind}")


def test_saved_results_name_neither_the_checkout_nor_the_card_by_its_uuid(tmp_path):
    message = f"{ROOT}/tests/x.py: GPU-a1a1a1a1-a1a1-a1a1-a1a1-a1a1a1a1a1a1"
    results.save({"problem": message}, path := tmp_path / "results.json")
    assert json.loads(path.read_text()) == {"problem": "./tests/x.py: GPU-UUID"}
