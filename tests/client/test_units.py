import pytest

import inferd
from inferd.units import format_duration, format_size, parse_duration, parse_size


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("512MB", 512_000_000),
        ("2GiB", 2 << 30),
        ("2G", 2 << 30),
        (" 1.5 kb ", 1500),
        (".5Ki", 512),
        ("0", 0),
        (4096, 4096),
    ],
)
def test_sizes_are_read_as_people_write_them(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["", "MB", "-1", "1,5MB", "1XB", "1e99", "9" * 400, None, True])
def test_what_is_no_size_is_refused_with_an_example(text):
    with pytest.raises(inferd.InvalidArgument, match="512MB"):
        parse_size(text)


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("250ms", 0.25),
        ("90s", 90),
        ("1h 30m", 5400),
        ("2d", 172_800),
        ("5 µs", 5e-6),
        ("1.5", 1.5),
        (1e-5, 1e-5),
        (0, 0),
    ],
)
def test_durations_are_read_as_people_write_them(text, seconds):
    assert parse_duration(text) == pytest.approx(seconds)


@pytest.mark.parametrize("text", ["", "s", "-1s", "1h30", "5 weeks", float("inf"), float("nan")])
def test_what_is_no_duration_is_refused_with_an_example(text):
    with pytest.raises(inferd.InvalidArgument, match="90s"):
        parse_duration(text)


@pytest.mark.parametrize(
    ("size", "text"),
    [(0, "0 B"), (999, "999 B"), (1000, "1.0 kB"), (999_999, "1.0 MB"), (90_400_000, "90.4 MB")],
)
def test_sizes_are_written_in_the_unit_that_suits(size, text):
    assert format_size(size) == text
    assert parse_size(text) == pytest.approx(size, rel=0.05)


@pytest.mark.parametrize(
    ("seconds", "text"),
    [
        (42e-6, "42 µs"),
        (0.003421, "3.42 ms"),
        (-0.0123, "-12.3 ms"),
        (0.99999, "1.00 s"),
        (90, "90.0 s"),
        (9000, "2.5 h"),
    ],
)
def test_durations_are_written_to_about_three_figures(seconds, text):
    assert format_duration(seconds) == text
