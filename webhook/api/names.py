"""muster's label and annotation keys, name validation, and generated group names."""

import re
from base64 import b32encode
from functools import lru_cache
from hashlib import blake2b

PREFIX = "muster.dev/"
ENABLED = PREFIX + "enabled"
IGNORE = PREFIX + "ignore"
GROUP = PREFIX + "group"
GROUP_SIZE = PREFIX + "group-size"
MIN_MEMBERS = PREFIX + "min-members"
CREATED_AT = PREFIX + "created-at"
GATE = PREFIX + "gang"
SUSPENDED_FOR = PREFIX + "suspended-for"
DEACTIVATED = PREFIX + "deactivated"
HOLD = PREFIX + "hold"
TIME_LIMIT = PREFIX + "time-limit"
ON_TIME_LIMIT = PREFIX + "on-time-limit"
READY_TIMEOUT = PREFIX + "ready-timeout"
# On an Inactive workload: the `status.evictedAt` of the deactivation that its user asks to undo.
RESUME = PREFIX + "resume"
# Written by muster on a pod: the terms of its backfill, and that its Job's finalizer was removed to evict it.
BACKFILL = PREFIX + "backfill"
EVICTING = PREFIX + "evicting"
JOB_FINALIZER = "batch.kubernetes.io/job-tracking"
PARAMETER_PREFIX = "provisioning." + PREFIX

MANAGED_BY = "app.kubernetes.io/managed-by"
MANAGED_BY_SELECTOR = f"{MANAGED_BY}=muster"

MAX_LABEL_LENGTH, MAX_NAME_LENGTH = 63, 253
_SUBDOMAIN = re.compile(r"[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*")
_LABEL_NAME = re.compile(r"[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?")
_INVALID_NAME_CHARACTERS = re.compile(r"[^a-z0-9]+")
_HASH_LENGTH, _CHECKSUM_LENGTH = 8, 4


def is_object_name(text: str, max_length: int = MAX_NAME_LENGTH) -> bool:
    return len(text) <= max_length and _SUBDOMAIN.fullmatch(text) is not None


def is_label_key(text: str) -> bool:
    prefix, slash, name = text.rpartition("/")
    return (not slash or is_object_name(prefix)) and _LABEL_NAME.fullmatch(name) is not None


def compute_short_hash(text: str, length: int = _HASH_LENGTH) -> str:
    return b32encode(blake2b(text.encode(), digest_size=5).digest()).decode().lower()[:length]


def derive_name(name: str, seed: str) -> str:
    """Return a group name built from `name`, a hash of `seed`, and a checksum of both.

    The result is a valid label value and object name. Pods and Gangs store it, so it must never change.
    """
    # Truncation affects no valid input, and bounds the cache's memory for unvalidated input.
    return _derive_cached_name(name[:MAX_NAME_LENGTH], seed[: 2 * MAX_NAME_LENGTH])


@lru_cache(maxsize=1024)
def _derive_cached_name(name: str, seed: str) -> str:
    stem = (
        _INVALID_NAME_CHARACTERS.sub("-", name.lower())[
            : MAX_LABEL_LENGTH - 1 - _HASH_LENGTH - _CHECKSUM_LENGTH
        ].strip("-")
        or "pod"
    )
    body = f"{stem}-{compute_short_hash(seed)}"
    return body + compute_short_hash(body, _CHECKSUM_LENGTH)


@lru_cache(maxsize=1024)
def is_derived(name: str) -> bool:
    """Return whether `name` ends in the checksum that `derive_name` appends.

    This distinguishes a group label that muster wrote from one that a user set.
    """
    return name[-_CHECKSUM_LENGTH:] == compute_short_hash(name[:-_CHECKSUM_LENGTH], _CHECKSUM_LENGTH)


def build_managed_labels(group: str) -> dict[str, str]:
    """Return the labels of every object that muster creates for `group`."""
    return {GROUP: group, MANAGED_BY: "muster"}
