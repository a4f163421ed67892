"""Parsing and defaults of the `muster.dev/` settings."""

from math import inf

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.fuzzing import SETTING_VALUES
from tests.support.reviews import build_hypothesis_settings
from webhook.api import names, settings

texts = st.text() | st.text("0123456789.-+_edhms \n\u0663", max_size=12) | st.sampled_from(SETTING_VALUES)


@build_hypothesis_settings(300)
@given(texts)
def test_any_text_parses_or_error_names_the_key(text):
    for key in settings.SETTING_PARSERS:
        merged = settings.merge_settings([{key: text}], 3600)
        assert 0 < merged.schedule_timeout <= 3600
        if error_message := settings.find_value_error(key, text):
            assert error_message.startswith(key)
            assert merged == settings.Settings()
        else:
            assert text.isascii()
            assert text == text.strip()


def test_defaults_match_documentation():
    defaults = settings.merge_settings([], 3600)
    timeouts = (
        defaults.gather_timeout,
        defaults.schedule_timeout,
        defaults.ready_timeout,
        defaults.requeue_backoff,
    )
    assert timeouts == (300, 300, 1800, 60)
    assert (defaults.wait_for_room, defaults.requeue_limit, defaults.provisioning_class) == (True, None, None)


def merge_setting(name, own, namespace, chart):
    """Return the `Settings` for the values of the setting `name` in each source, where None is unset."""
    own, namespace, chart = ({names.PREFIX + name: text} if text else {} for text in (own, namespace, chart))
    return settings.merge_settings([own], 3600, namespace_defaults=namespace, chart_defaults=chart)


@pytest.mark.parametrize(
    ("own", "namespace", "chart", "expected_own", "expected_default"),
    [
        (None, None, None, None, inf),
        ("1d", None, None, 86400, inf),
        (None, None, "1m", None, 60),
        (None, "1h", "1m", None, 3600),
        (None, "never", "1m", None, inf),
        (None, "invalid", "1m", None, 60),
        ("never", "1h", None, inf, 3600),
        ("invalid", "1h", None, None, 3600),
    ],
)
def test_own_time_limit_is_separate_from_the_default(own, namespace, chart, expected_own, expected_default):
    merged = merge_setting("time-limit", own, namespace, chart)
    assert (merged.time_limit, merged.default_time_limit) == (expected_own, expected_default)


@pytest.mark.parametrize(
    ("own", "namespace", "chart", "expected"),
    [
        (None, None, None, None),
        (None, None, "fail", "fail"),
        (None, "requeue", "fail", "requeue"),
        ("suspend", "requeue", "fail", "suspend"),
        ("invalid", None, "fail", "fail"),
    ],
)
def test_time_limit_action_is_inherited(own, namespace, chart, expected):
    assert merge_setting("on-time-limit", own, namespace, chart).on_time_limit == expected


@pytest.mark.parametrize(
    ("own", "namespace", "chart", "expected_seconds", "is_default"),
    [
        (None, None, None, 1800, True),
        (None, None, "1m", 60, True),
        (None, "30m", "1m", 1800, False),
        ("30m", None, None, 1800, False),
        ("invalid", None, "1m", 60, True),
    ],
)
def test_only_the_charts_ready_timeout_is_a_default(own, namespace, chart, expected_seconds, is_default):
    merged = merge_setting("ready-timeout", own, namespace, chart)
    assert (merged.ready_timeout, merged.is_ready_timeout_default) == (expected_seconds, is_default)


def test_parameters_are_merged_by_precedence():
    def build_parameters(value, *keys):
        return {names.PARAMETER_PREFIX + key: value for key in keys}

    merged = settings.merge_settings(
        [build_parameters("own", "a")],
        3600,
        namespace_defaults=build_parameters("namespace", "a", "b"),
        chart_defaults={names.PREFIX + "provisioning-class": "class"},
    )
    assert merged.parameters == (("a", "own"), ("b", "namespace"))
