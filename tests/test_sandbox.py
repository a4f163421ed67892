"""The sandbox helpers that need no control plane."""

import pytest

from sandbox import previous
from sandbox.api import ApiError, assert_consistently, wait_until


def test_wait_propagates_key_error():
    pod = {"status": {"phase": "Running"}}
    with pytest.raises(KeyError, match="phaze"):
        wait_until(lambda: pod["status"]["phaze"])


@pytest.mark.parametrize("error", [ApiError(404, "not found"), IndexError(), AssertionError()], ids=repr)
def test_wait_retries_transient_errors(error):
    errors = [error]

    def get_value():
        if errors:
            raise errors.pop()
        return "ready"

    assert wait_until(get_value, interval=0) == "ready"


def test_wait_timeout_shows_condition_and_last_value():
    with pytest.raises(AssertionError, match=r"count == 4.*\nlast value: 3"):
        wait_until(lambda: 3, timeout=0, predicate=lambda count: count == 4)


def test_wait_timeout_is_chained_to_last_error():
    pods = []
    with pytest.raises(AssertionError, match="waiting for a pod") as raised:
        wait_until(lambda: pods[0], timeout=0, description="a pod")
    assert isinstance(raised.value.__cause__, IndexError)


def test_failed_consistency_check_shows_condition_and_value():
    with pytest.raises(AssertionError, match=r"count == 4.*\nobserved value: 3"):
        assert_consistently(lambda: 3, predicate=lambda count: count == 4)


def test_failed_consistency_check_shows_expected_value():
    with pytest.raises(AssertionError, match=r"value == \[True\]\nobserved value: \[False\]"):
        assert_consistently(lambda: [False], predicate=[True].__eq__)


@pytest.mark.skipif(not previous.is_available(), reason="the previous release is not in this clone")
def test_previous_source_is_extracted_without_cache_directory(monkeypatch, tmp_path):
    monkeypatch.setattr(previous, "CACHE", tmp_path / "missing")
    assert (previous.extract_source() / "pyproject.toml").exists()
