"""Round trips of durations and timestamps through their text formats."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.reviews import (
    build_hypothesis_settings,
)
from webhook.api.times import format_duration, format_timestamp, parse_duration, parse_timestamp


@build_hypothesis_settings(100)
@given(st.integers(1, 10**11))
def test_duration_round_trips(milliseconds):
    assert parse_duration(format_duration(milliseconds / 1000)) == pytest.approx(milliseconds / 1000)


@pytest.mark.parametrize(
    ("text", "seconds", "formatted"),
    [
        ("3d", 259200, "3d"),
        ("0.5d", 43200, "12h"),
        ("36h", 129600, "1d12h"),
        ("1d1h1m1s500ms", 90061.5, "1d1h1m1.5s"),
    ],
)
def test_duration_takes_days(text, seconds, formatted):
    assert parse_duration(text) == seconds
    assert format_duration(seconds) == formatted


@build_hypothesis_settings(100)
@given(st.integers(1, 4 * 10**15))
def test_timestamp_round_trips_in_microseconds(microseconds):
    assert round(parse_timestamp(format_timestamp(microseconds / 1e6)) * 1e6) == microseconds
