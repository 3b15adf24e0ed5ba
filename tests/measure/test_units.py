"""Quantities as people type them."""

import pytest

from jaxgrad._measure.text import format_bytes, format_seconds
from jaxgrad._measure.units import parse_bandwidth, parse_bytes, parse_count, parse_seconds

GIGABIT = [
    *("1Gbit", "1 Gbps", "1gbps", "1Gb/s", "1Gb", "1 Gbit/s", "1GbE", "1 gigabit per second", "1e9 bps"),
    *("1,000 Mbps", "1000mbit", " 1 Gbits/sec ", "125MB/s", "125 MBps", "125 MBytes/sec", "0.125GB/s"),
]


@pytest.mark.parametrize("text", GIGABIT)
def test_ways_to_write_a_gigabit(text):
    assert parse_bandwidth(text, "bandwidth") == pytest.approx(1e9)


@pytest.mark.parametrize(
    ("parse", "value", "expected"),
    [
        (parse_bandwidth, "2MiB/s", 2 * 8 * 2**20),
        (parse_bandwidth, "64kb/s", 64_000),
        (parse_count, "124M", 124_000_000),
        (parse_count, "1.3b", 1_300_000_000),
        (parse_count, "70 billion", 70 * 10**9),
        (parse_count, "4.1M", 4_100_000),
        (parse_count, "1,024", 1024),
        (parse_count, "1_000", 1000),
        (parse_count, 7e9, 7 * 10**9),
        (parse_seconds, "20ms", 0.02),
        (parse_seconds, "50 µs", 5e-5),
        (parse_seconds, "1.5 seconds", 1.5),
        (parse_seconds, "2min", 120),
        (parse_seconds, "0", 0),
        (parse_seconds, 0.25, 0.25),
        (parse_bytes, "2 MB", 2e6),
        (parse_bytes, "64KiB", 65536),
        (parse_bytes, "100 bytes", 100),
        (parse_bytes, 0, 0),
    ],
)
def test_values(parse, value, expected):
    assert parse(value, "x") == pytest.approx(expected)


@pytest.mark.parametrize(
    ("parse", "value", "message"),
    [
        (parse_bandwidth, "1G", "1Gbit/s or 1GB/s"),
        (parse_bandwidth, "100mb/s", "100Mbit/s or 100MB/s"),
        (parse_bandwidth, "1000", "1000Mbit/s"),
        (parse_bandwidth, 1e9, "no unit"),
        (parse_bandwidth, "1,5Gbit", "comma"),
        (parse_bandwidth, "0Gbit", "more than 0"),
        (parse_bandwidth, "-1Gbit", "not negative"),
        (parse_bandwidth, "1 Gbit/h", "unknown unit"),
        (parse_bandwidth, "fast", "cannot read"),
        (parse_seconds, "20", "20ms or 20s"),
        (parse_seconds, "5m", "5ms or 5min"),
        (parse_seconds, "3 apples", "not a time"),
        (parse_seconds, float("inf"), "finite"),
        (parse_count, "1.5", "whole number"),
        (parse_count, "0", "at least 1"),
        (parse_count, "7GB", "not a count"),
        (parse_count, "1e999", "finite"),
        (parse_bytes, "2Mb", "2Mbit or 2MB"),
    ],
)
def test_refusals_name_the_argument_and_the_choices(parse, value, message):
    with pytest.raises(ValueError, match=f"^the_name.*{message}"):
        parse(value, "the_name")


@pytest.mark.parametrize("value", [None, True, [1]])
def test_wrong_types(value):
    with pytest.raises(TypeError, match="latency"):
        parse_seconds(value, "latency")


def test_rounding_moves_to_the_next_unit():
    assert [format_bytes(count) for count in (0, 999, 999.9, 1_254_000)] == [
        "0 B",
        "999 B",
        "1 kB",
        "1.25 MB",
    ]
    assert [format_seconds(time) for time in (0.0123, 0.9999, 4321)] == ["12.3 ms", "1 s", "4,321 s"]
