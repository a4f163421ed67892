"""The `muster.dev/` settings: parsing, validation and precedence."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import lru_cache
from math import inf
from typing import Any

from webhook.api import names
from webhook.api.meta import MetadataValues
from webhook.api.times import parse_duration

# The value of `min-members: all`. Pod counts are int32, so it is always capped at the group's size.
ALL_MEMBERS = 2**31 - 1
# The maximum parallelism of an indexed Job.
MAX_GANG_SIZE = 100_000

type _Items = tuple[tuple[str, str], ...]


class TimeLimitAction(StrEnum):
    SUSPEND = "suspend"
    FAIL = "fail"
    REQUEUE = "requeue"


@dataclass(frozen=True, slots=True)
class Settings:
    """A group's effective settings. Field names are derived from the keys, and durations are in seconds."""

    group: str | None = None
    group_size: int | None = None
    min_members: int | None = None
    queue: bool | None = None
    wait_for_room: bool = True
    within: str = ""
    # The workload's own limit, and that of its namespace or the chart.
    time_limit: float | None = None
    default_time_limit: float = inf
    on_time_limit: TimeLimitAction | None = None
    recovery_timeout: float = 600
    gather_timeout: float = 300
    schedule_timeout: float = 300
    ready_timeout: float = 1800
    # Neither the workload nor its namespace sets `ready_timeout`.
    is_ready_timeout_default: bool = True
    requeue_backoff: float = 60
    requeue_limit: int | None = None
    provisioning_class: str | None = None
    provisioning_timeout: float | None = None
    parameters: tuple[tuple[str, str], ...] = ()


def _parse_count(text: str, *, expected: str, minimum: int, maximum: int = ALL_MEMBERS - 1) -> int:
    if text.isascii() and text.isdecimal() and len(text) <= 10 and minimum <= int(text) <= maximum:
        return int(text)
    raise ValueError(expected)


def _parse_group_size(text: str) -> int:
    expected = f"an integer from 1 to {MAX_GANG_SIZE}"
    return _parse_count(text, expected=expected, minimum=1, maximum=MAX_GANG_SIZE)


def _parse_min_members(text: str) -> int:
    if text == "all":
        return ALL_MEMBERS
    return _parse_count(text, expected="all or a positive integer", minimum=1)


def _parse_name(text: str, max_length: int) -> str:
    if names.is_object_name(text, max_length):
        return text
    raise ValueError(f"a name of at most {max_length} lower-case letters, digits, '-' and '.'")


def _parse_label_key(text: str) -> str:
    if names.is_label_key(text):
        return text
    raise ValueError("the key of a node label, such as topology.kubernetes.io/zone")


def _parse_boolean(text: str) -> bool:
    if text in ("true", "false"):
        return text == "true"
    raise ValueError("true or false")


def _parse_duration_or_never(text: str) -> float:
    try:
        return inf if text == "never" else parse_duration(text)
    except ValueError as error:
        raise ValueError(f"never or {error}") from None


def _parse_time_limit_action(text: str) -> TimeLimitAction:
    if text in TimeLimitAction:
        return TimeLimitAction(text)
    raise ValueError("suspend, fail or requeue")


# Each parser raises ValueError with a description of the expected format, for `find_value_error`.
_PARSERS: dict[str, Callable[[str], Any]] = {
    "group": lambda text: _parse_name(text, names.MAX_LABEL_LENGTH),
    "group-size": _parse_group_size,
    "min-members": _parse_min_members,
    "queue": _parse_boolean,
    "wait-for-room": _parse_boolean,
    "within": _parse_label_key,
    "time-limit": _parse_duration_or_never,
    "on-time-limit": _parse_time_limit_action,
    "recovery-timeout": _parse_duration_or_never,
    "gather-timeout": parse_duration,
    "schedule-timeout": parse_duration,
    "ready-timeout": parse_duration,
    "requeue-backoff": parse_duration,
    "requeue-limit": lambda text: _parse_count(text, expected="a non-negative integer", minimum=0),
    "provisioning-class": lambda text: _parse_name(text, names.MAX_NAME_LENGTH),
    "provisioning-timeout": parse_duration,
}
SETTING_PARSERS = {names.PREFIX + name: parser for name, parser in _PARSERS.items()}
VALIDATED_KEY_PARSERS = SETTING_PARSERS | {
    names.IGNORE: _parse_boolean,
    names.ENABLED: _parse_boolean,
    names.HOLD: _parse_boolean,
}
KNOWN_KEYS = (
    *VALIDATED_KEY_PARSERS,
    names.CREATED_AT,
    names.SUSPENDED_FOR,
    names.DEACTIVATED,
    names.RESUME,
    names.BACKFILL,
    names.EVICTING,
)


def find_value_error(key: str, text: str) -> str | None:
    """Return an error message if `text` is not a valid value for `key`."""
    try:
        VALIDATED_KEY_PARSERS[key](text)
    except ValueError as error:
        return f"{key} is {text[:80]!r}, but must be {error}"
    return None


def merge_settings(
    sources: list[MetadataValues],
    max_schedule_timeout: float,
    *,
    namespace_defaults: MetadataValues = frozendict(),
    chart_defaults: MetadataValues = frozendict(),
) -> Settings:
    """Take each setting from the first of `sources` with a valid value for it, and else from the defaults."""
    items = [*source.items() for source in sources]
    settings = _merge_cached_settings(
        _filter_settings(items),
        _filter_settings(namespace_defaults.items()),
        _filter_settings(chart_defaults.items()),
        max_schedule_timeout,
    )
    if settings.provisioning_class is None:
        return settings
    prefix, items = names.PARAMETER_PREFIX, [*items, *namespace_defaults.items(), *chart_defaults.items()]
    parameters = {key.removeprefix(prefix): text for key, text in reversed(items) if key.startswith(prefix)}
    return replace(settings, parameters=tuple(sorted(parameters.items())))


def _filter_settings(items: Iterable[tuple[str, str]]) -> _Items:
    return tuple([(key, text) for key, text in items if key in SETTING_PARSERS])


@lru_cache(maxsize=1024)
def _merge_cached_settings(
    own: _Items, namespace: _Items, chart: _Items, max_schedule_timeout: float
) -> Settings:
    own_values, namespace_values = _parse_items(own), _parse_items(namespace)
    defaults = _parse_items(chart) | namespace_values
    values = {"default_time_limit": defaults.pop("time_limit", inf)} | defaults | own_values
    settings = Settings(
        **values, is_ready_timeout_default="ready_timeout" not in own_values | namespace_values
    )
    return replace(settings, schedule_timeout=min(settings.schedule_timeout, max_schedule_timeout))


def _parse_items(items: _Items) -> dict[str, Any]:
    """Return the first valid value of each key, by the name of its `Settings` field."""
    return {
        key.removeprefix(names.PREFIX).replace("-", "_"): SETTING_PARSERS[key](text)
        for key, text in reversed(items)
        if not find_value_error(key, text)
    }
