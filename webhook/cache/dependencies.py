"""The objects that a pod needs in order to be scheduled, and an index from each object to those pods."""

from collections.abc import Collection
from dataclasses import dataclass, field
from enum import StrEnum
from functools import lru_cache

from webhook.api.meta import Key
from webhook.api.names import compute_short_hash
from webhook.api.pods import DependencyProblem, UnreadyDependency
from webhook.api.requirements import NodeSelector


class DependencyKind(StrEnum):
    VOLUME_CLAIM = "PersistentVolumeClaim"
    VOLUME = "PersistentVolume"
    STORAGE_CLASS = "StorageClass"
    RESOURCE_CLAIM = "ResourceClaim"
    CLAIM_TEMPLATE = "ResourceClaimTemplate"
    DEVICE_CLASS = "DeviceClass"


# (kind, namespace, name)
type DependencyKey = tuple[DependencyKind, str, str]


@dataclass(slots=True)
class Resolution:
    """What the cached objects imply for one pod. The volume and device inventories each add to it."""

    # The kinds whose cache may be incomplete, so that an object's absence from it proves nothing.
    unlisted_kinds: Collection[DependencyKind]
    # A change to any of these objects, including its creation, may change the resolution.
    keys: list[DependencyKey] = field(default_factory=list)
    node_selectors: list[NodeSelector] = field(default_factory=list)
    pseudo_resources: list[str] = field(default_factory=list)
    # Identifies the state of each claim or template that outlives the pod.
    claim_states: list[str] = field(default_factory=list)
    unready_dependency: UnreadyDependency | None = None

    def add_key(self, kind: DependencyKind, key: Key) -> None:
        self.keys.append((kind, *key))

    def add_problem(self, kind: DependencyKind, name: str, problem: DependencyProblem) -> None:
        """Keep the first problem. Ignore a missing object of one of `unlisted_kinds`."""
        is_certain = problem is not DependencyProblem.NOT_FOUND or kind not in self.unlisted_kinds
        if is_certain and not self.unready_dependency:
            self.unready_dependency = UnreadyDependency(kind.value, name, problem)

    def compute_fingerprint(self) -> str:
        return _hash_text(" ".join(sorted(self.claim_states))) if self.claim_states else ""


class DependencyIndex:
    """A many-to-many index between pod UIDs and the keys of their dependencies."""

    def __init__(self) -> None:
        self._keys_by_uid: dict[str, tuple[DependencyKey, ...]] = {}
        # The inner dicts are ordered sets.
        self._uids_by_key: dict[DependencyKey, dict[str, None]] = {}

    def set_keys(self, uid: str, keys: Collection[DependencyKey]) -> None:
        """Replace the keys of the pod `uid`. Empty `keys` remove the pod."""
        old_keys, new_keys = self._keys_by_uid.get(uid, ()), tuple(dict.fromkeys(keys))
        if old_keys == new_keys:
            return
        for key in self._keys_by_uid.pop(uid, ()):
            del self._uids_by_key[key][uid]
            if not self._uids_by_key[key]:
                del self._uids_by_key[key]
        if new_keys:
            # The pods of one workload usually have equal keys, and share one tuple to save memory.
            peers = self._uids_by_key.get(new_keys[0])
            peer_keys = self._keys_by_uid[next(reversed(peers))] if peers else ()
            self._keys_by_uid[uid] = peer_keys if peer_keys == new_keys else new_keys
        for key in new_keys:
            self._uids_by_key.setdefault(key, {})[uid] = None

    def get_uids(self, kind: DependencyKind, key: Key) -> Collection[str]:
        """Return a view of the pods that depend on an object. Copy it before calling `set_keys`."""
        return self._uids_by_key.get((kind, *key), ())


@lru_cache(maxsize=256)
def _hash_text(text: str) -> str:
    """Cached so that the pods of one workload share the result."""
    return compute_short_hash(text)
