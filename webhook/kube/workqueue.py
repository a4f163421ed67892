"""A deduplicating, delaying, rate-limited queue of keys, after client-go's workqueue.

A key is processed by at most one worker at a time. Namespaces are served round-robin, so that the backlog of
one does not delay the others.
"""

import heapq
import time
from collections import OrderedDict
from collections.abc import Callable
from math import inf
from typing import NamedTuple

from gevent.event import Event

from webhook.api.meta import Key

_MIN_BACKOFF_SECONDS = 0.02
_MAX_BACKOFF_SECONDS = 30
# The rate limit on the retries of all keys together, which protects an overloaded API server.
_RETRIES_PER_SECOND = 50
_RETRY_BURST = 200


class TokenBucket:
    def __init__(self, per_second: float, burst: float, now: float) -> None:
        self._per_second, self._burst = per_second, burst
        self._tokens, self._updated_at = burst, now

    def reserve_token(self, now: float) -> float:
        """Consume a token, and return the seconds until it is available."""
        self._update_tokens(now)
        self._tokens -= 1
        return max(0.0, -self._tokens / self._per_second)

    def try_acquire(self, now: float) -> bool:
        """Consume a token if one is available at `now`, and return whether one was."""
        self._update_tokens(now)
        return self._tokens >= 1 and not self.reserve_token(now)

    def _update_tokens(self, now: float) -> None:
        self._tokens = min(self._burst, self._tokens + (now - self._updated_at) * self._per_second)
        self._updated_at = now


class _Timer(NamedTuple):
    due_at: float
    key: Key


class WorkQueue:
    def __init__(
        self, clock: Callable[[], float] = time.monotonic, max_active_per_namespace: float = inf
    ) -> None:
        self.retry_count = 0
        self._clock, self._max_active_per_namespace = clock, max_active_per_namespace
        # The ready keys by namespace. The order of the namespaces is the round-robin order.
        self._ready: dict[str, OrderedDict[Key, None]] = {}
        self._processing: set[Key] = set()
        # Keys that were added while being processed, and whether any of those additions was urgent.
        self._dirty: dict[Key, bool] = {}
        self._due_times: dict[Key, float] = {}
        # A heap. A timer is obsolete if it disagrees with `_due_times`.
        self._timers: list[_Timer] = []
        self._failure_counts: dict[Key, int] = {}
        self._retry_bucket = TokenBucket(_RETRIES_PER_SECOND, _RETRY_BURST, clock())
        self._wakeup = Event()

    def add(self, key: Key, urgent: bool = False) -> None:
        """Enqueue `key`, at the front of its namespace's queue if `urgent`."""
        if key in self._processing:
            self._dirty[key] = urgent or self._dirty.get(key, False)
            return
        namespace = key.namespace
        ready_keys = self._ready.setdefault(namespace, OrderedDict())
        ready_keys[key] = None
        if urgent:
            ready_keys.move_to_end(key, last=False)
        self._wakeup.set()

    def add_after(self, key: Key, delay_seconds: float) -> None:
        """Enqueue `key` after `delay_seconds`, unless it is already due earlier."""
        due_at = self._clock() + delay_seconds
        if due_at < self._due_times.get(key, inf):
            self._due_times[key] = due_at
            heapq.heappush(self._timers, _Timer(due_at, key))
            if len(self._timers) > 2 * len(self._due_times) + 64:
                # Drop the obsolete timers. A sorted list is a valid heap.
                self._timers = sorted(_Timer(due_at, key) for key, due_at in self._due_times.items())
            if self._timers[0].due_at == due_at:
                self._wakeup.set()

    def add_rate_limited(self, key: Key, min_delay_seconds: float = 0) -> None:
        """Enqueue `key` after at least `min_delay_seconds`, with a backoff that doubles until `forget`."""
        failure_count = self._failure_counts.get(key, 0)
        self._failure_counts[key] = failure_count + 1
        self.retry_count += 1
        backoff_seconds = max(
            _MIN_BACKOFF_SECONDS * 2 ** min(failure_count, 16),
            self._retry_bucket.reserve_token(self._clock()),
        )
        self.add_after(key, max(min(backoff_seconds, _MAX_BACKOFF_SECONDS), min_delay_seconds))

    def forget(self, key: Key) -> None:
        self._failure_counts.pop(key, None)

    def get_nowait(self) -> Key | None:
        """Dequeue the next ready key, or return None. The caller must pass the key to `done`."""
        now = self._clock()
        while self._timers and self._timers[0].due_at <= now:
            due_at, key = heapq.heappop(self._timers)
            if self._due_times.get(key) == due_at:
                del self._due_times[key]
                self.add(key)
        active_namespaces = [key.namespace for key in self._processing]
        for namespace in self._ready:
            if active_namespaces.count(namespace) < self._max_active_per_namespace:
                return self._pop_key(namespace)
        return None

    def get(self) -> Key:
        """Dequeue the next key, blocking until one is ready. The caller must pass the key to `done`."""
        while (key := self.get_nowait()) is None:
            self._wakeup.clear()
            self._wakeup.wait(max(0.001, self._timers[0].due_at - self._clock()) if self._timers else None)
        return key

    def done(self, key: Key) -> None:
        """Mark `key` as processed, and enqueue it again if it was added meanwhile."""
        self._processing.discard(key)
        namespace = key.namespace
        if namespace in self._ready:
            self._wakeup.set()
        if key in self._dirty:
            self.add(key, self._dirty.pop(key))

    def __len__(self) -> int:
        return sum(map(len, self._ready.values()))

    def _pop_key(self, namespace: str) -> Key:
        """Start processing the first key of `namespace`, which moves to the end of the round-robin order."""
        ready_keys = self._ready.pop(namespace)
        key, _ = ready_keys.popitem(last=False)
        if ready_keys:
            self._ready[namespace] = ready_keys
        self._processing.add(key)
        return key
