"""A two-way index: each UID has one key and one value."""

from collections.abc import Callable, Hashable


class Index[K: Hashable, V]:
    def __init__(self, on_change: Callable[[K], None] = lambda _: None) -> None:
        self.by_key: dict[K, dict[str, V]] = {}
        self.key_by_uid: dict[str, K] = {}
        self._on_change = on_change

    def add(self, uid: str, key: K, value: V) -> None:
        if self.key_by_uid.get(uid) != key:
            self.remove(uid)
            # All UIDs under a key share one key object, to save memory.
            peers = self.by_key.get(key)
            self.key_by_uid[uid] = self.key_by_uid[next(reversed(peers))] if peers else key
        self.by_key.setdefault(key, {})[uid] = value
        self._on_change(key)

    def remove(self, uid: str) -> None:
        if (key := self.key_by_uid.pop(uid, None)) is not None:
            del self.by_key[key][uid]
            if not self.by_key[key]:
                del self.by_key[key]
            self._on_change(key)

    def get(self, uid: str) -> V | None:
        return self.by_key[self.key_by_uid[uid]][uid] if uid in self.key_by_uid else None

    def list_values(self, key: K) -> list[V]:
        return list(self.by_key.get(key, {}).values())
