"""The fuzzer's targets, without the fuzzer."""

import pytest

from fuzz.targets import TARGETS


@pytest.mark.parametrize("name", TARGETS)
def test_each_target_accepts_its_seeds(name, tmp_path):
    assert {TARGETS[name].feed(seed, tmp_path) for seed in TARGETS[name].seeds()} == {True}
