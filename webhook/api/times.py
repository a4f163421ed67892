"""Parsing and formatting of timestamps (seconds since the epoch) and durations (seconds)."""

import re
from datetime import UTC, datetime

_SECONDS_PER_UNIT = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_DURATION_TERM = re.compile(r"([0-9]{1,9}(?:\.[0-9]{1,9})?)(ms|s|m|h|d)")
_DURATION = re.compile(f"(?:{_DURATION_TERM.pattern}){{1,5}}")
# Keeps every deadline within the range of `datetime`.
MAX_DURATION_SECONDS = 100 * 365 * 86400
# The allowed difference between created-at and creationTimestamp, for request latency and clock skew.
_MAX_CREATED_AT_SKEW_SECONDS = 60


def format_timestamp(timestamp: float) -> str:
    """Format `timestamp` as a Kubernetes MicroTime, which requires exactly six fractional digits."""
    return datetime.fromtimestamp(timestamp, UTC).isoformat(timespec="microseconds").replace("+00:00", "Z")


def format_timestamp_seconds(timestamp: float) -> str:
    """Format `timestamp` as a Kubernetes Time, truncated to seconds."""
    return datetime.fromtimestamp(timestamp, UTC).isoformat(timespec="seconds").replace("+00:00", "Z")


def parse_timestamp(text: str | None) -> float:
    """Return the RFC 3339 timestamp `text` as seconds since the epoch, or 0.0 if it is None or invalid."""
    try:
        return datetime.fromisoformat(text).timestamp() if text else 0.0
    except ValueError, OverflowError, TypeError:
        return 0.0


def resolve_creation_time(
    created_at_annotation: str | None, creation_timestamp: str | None
) -> tuple[float, bool]:
    """Return an object's creation time, and whether it comes from `created_at_annotation`.

    An annotation far from `creation_timestamp` is ignored, so editing it cannot advance a queue position.
    """
    annotated_at, created_at = parse_timestamp(created_at_annotation), parse_timestamp(creation_timestamp)
    if annotated_at and abs(annotated_at - created_at) <= _MAX_CREATED_AT_SKEW_SECONDS:
        return annotated_at, True
    return created_at, False


def estimate_event_time(reported: float, now: float) -> float:
    """Return the time of an event that Kubernetes `reported` with a resolution of one second.

    Return `now` if `reported` is unset or within the last 2 seconds, where `now` is more precise.
    """
    return reported if 0 < reported < now - 2 else now


def parse_duration(text: str) -> float:
    if _DURATION.fullmatch(text):
        seconds = sum(
            float(amount) * _SECONDS_PER_UNIT[unit] for amount, unit in _DURATION_TERM.findall(text)
        )
        if 0 < seconds <= MAX_DURATION_SECONDS:
            return seconds
    raise ValueError("a positive duration, such as 90s, 1h30m or 3d")


def format_duration(seconds: float) -> str:
    minutes, seconds = divmod(seconds, 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    terms = ((days, "d"), (hours, "h"), (minutes, "m"), (seconds, "s"))
    return "".join(f"{amount:g}{unit}" for amount, unit in terms if amount) or "0s"
