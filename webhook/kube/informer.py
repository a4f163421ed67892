"""A cache of one resource, maintained by list and watch. It stores parsed objects, never their JSON."""

import logging
import random
import time
from collections.abc import Callable, Iterator
from enum import Enum

import gevent
import msgspec
from cachetools import FIFOCache
from gevent.event import Event
from gevent.util import wrap_errors
from msgspec import Raw, Struct

from webhook.api.meta import (
    CachedObject,
    Key,
    PartialObjectMetadata,
    get_identity_fields,
    parse_resource_version,
)
from webhook.kube.client import ApiError, Client, Page, Resource
from webhook.kube.time_slice import TimeSlice

log = logging.getLogger(__name__)

_WATCH_TIMEOUT_RANGE_SECONDS = (300, 600)
_MIN_BACKOFF_SECONDS = 0.2
_MAX_BACKOFF_SECONDS = 8
# Only a fallback: `retry_discovery` checks for a missing CRD as soon as it is needed.
_MAX_DISCOVERY_INTERVAL_SECONDS = 300
# Consecutive failures before an optional resource counts as unavailable. An API server that has just
# started responds 403 until it has loaded its RBAC roles.
_FAILURE_THRESHOLD = 5
# Enough for a tombstone to outlive any response that was in flight when its object was deleted.
_MAX_TOMBSTONES = 1024


class SyncState(Enum):
    """Each value completes a user-facing sentence whose subject is the resource."""

    UNKNOWN = "has not been listed yet"
    SYNCED = "is listed"
    NOT_INSTALLED = "is not installed"
    FORBIDDEN = "may not be read by muster"


class _VersionMeta(Struct, rename="camel", gc=False):
    uid: str = ""
    resource_version: str = ""


class _VersionedObject(Struct, gc=False):
    metadata: _VersionMeta


_decode_version = msgspec.json.Decoder(_VersionedObject).decode


def parse_identity(raw: bytes | Raw) -> CachedObject:
    return CachedObject(**get_identity_fields(msgspec.json.decode(raw, type=PartialObjectMetadata).metadata))


def prefetch_pages(pages: Iterator[Page]) -> Iterator[Page]:
    """Yield from `pages`, fetching the next page in a greenlet while the caller processes the current one."""
    # The greenlet returns an ApiError as its value, because gevent prints exceptions that escape one.
    fetch_page = wrap_errors(ApiError, lambda: next(pages, None))
    next_page = gevent.spawn(fetch_page)
    try:
        while (page := next_page.get()) is not None:
            if isinstance(page, ApiError):
                raise page
            next_page = gevent.spawn(fetch_page)
            yield page
    finally:
        next_page.kill(block=False)


class Informer[T: CachedObject]:
    def __init__(
        self,
        client: Client,
        resource: Resource,
        parse: Callable[[bytes | Raw], T],
        on_change: Callable[[T | None, T | None], None] = lambda _old, _new: None,
        *,
        namespace: str = "",
        query: dict[str, str] | None = None,
        optional: bool = False,
        index_by_key: bool = True,
        relist_interval_seconds: float | None = None,
        on_state_change: Callable[[], None] = lambda: None,
    ) -> None:
        """`on_change(old, new)` receives None as `old` for a creation, and as `new` for a deletion.

        An `optional` resource may be missing or forbidden. `by_key` stays empty unless `index_by_key` is set.
        """
        self.resource = resource
        self.state = SyncState.UNKNOWN
        # Objects for which `parse` or `on_change` raised.
        self.error_count = 0
        self.by_uid: dict[str, T] = {}
        self.by_key: dict[Key, T] = {}
        # Set after the first list, or once an optional resource is unavailable, so that a broken CRD blocks
        # no other kind.
        self.has_synced = Event()
        self._client = client
        self._parse = parse
        self._on_change = on_change
        self._on_state_change = on_state_change
        self._path = resource.build_path(namespace)
        self._query = query or {}
        self._optional = optional
        self._index_by_key = index_by_key
        self._relist_interval_seconds = relist_interval_seconds
        self._discovery_requested = Event()
        self._discovery_interval_seconds = _MAX_DISCOVERY_INTERVAL_SECONDS
        self._tombstones: FIFOCache[str, None] = FIFOCache(_MAX_TOMBSTONES)
        # The UIDs upserted during the current list, whose snapshot may predate them. None between lists.
        self._upserted_uids: set[str] | None = None

    def run(self) -> None:
        """List and watch, retrying with backoff. Never returns."""
        version, failure_count = "", 0
        while True:
            try:
                version = version or self._list_objects()
                started_at = time.monotonic()
                for latest_version in self._watch_objects(version):
                    version, failure_count = latest_version, 0
                version = "" if self._relist_interval_seconds else version
                gevent.sleep(max(0.0, started_at + _MIN_BACKOFF_SECONDS - time.monotonic()))
            except ApiError as error:
                failure_count += 1
                if error.code in (404, 410) or error.is_caused_by("ResourceVersionTooLarge"):
                    version = ""
                self._handle_error(error, failure_count)

    def retry_discovery(self) -> None:
        """If the resource is NOT_INSTALLED, list it again now, since its CRD may have been installed."""
        self._discovery_interval_seconds = 1
        self._discovery_requested.set()

    def upsert_object(self, raw: bytes | Raw) -> None:
        """Cache the object in the API response `raw` without waiting for its watch event."""
        if (obj := self._try_parse(raw)) and obj.uid not in self._tombstones:
            self._store_object(obj)
            if self._upserted_uids is not None:
                self._upserted_uids.add(obj.uid)

    def refresh_object(self, key: Key) -> None:
        """Read the object `key` from the API server, and update or remove its cached copy."""
        cached = self.by_key.get(key)
        raw = self._client.find_object(self.resource, *key)
        if raw:
            self.upsert_object(raw)
        elif cached:
            self._remove_object(cached.uid)

    def delete(self, obj: CachedObject) -> None:
        """Delete `obj` from the cluster and from the cache."""
        self._client.delete(self.resource, obj)
        self._mark_deleted(obj.uid)

    def _list_objects(self) -> str:
        """Replace the cache's contents with a list, and return the list's resourceVersion."""
        unlisted_uids, version, time_slice = set(self.by_uid), "", TimeSlice()
        self._upserted_uids = upserted_uids = set[str]()
        try:
            for page in prefetch_pages(self._client.list_pages(self._path, **self._query)):
                version = page.metadata.version
                for raw in page.items or ():
                    if obj := self._try_parse(raw):
                        unlisted_uids.discard(obj.uid)
                        if obj.uid not in upserted_uids:
                            self._store_object(obj, allow_older=True)
                    time_slice.yield_if_due()
        finally:
            self._upserted_uids = None
        for uid in unlisted_uids - upserted_uids:
            self._remove_object(uid)
        self._set_state(SyncState.SYNCED)
        return version

    def _watch_objects(self, version: str) -> Iterator[str]:
        """Apply the events after `version` to the cache, and yield the resourceVersion of each."""
        timeout_seconds = self._relist_interval_seconds or random.uniform(*_WATCH_TIMEOUT_RANGE_SECONDS)
        for event in self._client.watch(self._path, version, max(1, round(timeout_seconds)), **self._query):
            meta = _decode_version(event.object).metadata
            if event.type == "DELETED":
                self._mark_deleted(meta.uid)
            elif event.type != "BOOKMARK" and self._is_newer(meta) and (obj := self._try_parse(event.object)):
                self._store_object(obj)
            yield meta.resource_version
            # A busy stream never blocks, and would otherwise starve Lease renewal.
            gevent.sleep(0)

    def _is_newer(self, meta: _VersionMeta) -> bool:
        """Return whether `meta` is newer than the cache, which `upsert_object` often updates first."""
        cached = self.by_uid.get(meta.uid)
        return cached is None or cached.version < parse_resource_version(meta.resource_version)

    def _handle_error(self, error: ApiError, failure_count: int) -> None:
        """Update `state` after a failed list or watch, and sleep until the next attempt is due."""
        backoff_seconds = min(_MIN_BACKOFF_SECONDS * 2 ** min(failure_count - 1, 16), _MAX_BACKOFF_SECONDS)
        backoff_seconds *= random.uniform(1, 1.2)
        if error.code == 404 and self._optional and not self.by_uid:
            self._set_state(SyncState.NOT_INSTALLED)
            gevent.sleep(min(backoff_seconds, 0.5))
            self._discovery_interval_seconds = min(
                2 * self._discovery_interval_seconds, _MAX_DISCOVERY_INTERVAL_SECONDS
            )
            self._discovery_requested.wait(self._discovery_interval_seconds)
            self._discovery_requested.clear()
            return
        if error.code != 410:
            log.warning("cannot list or watch", extra={"resource": self.resource.plural, "cause": str(error)})
        if self._optional and failure_count >= _FAILURE_THRESHOLD and self.state is not SyncState.SYNCED:
            self._set_state(SyncState.FORBIDDEN if error.code == 403 else SyncState.UNKNOWN)
        gevent.sleep(max(backoff_seconds, error.retry_after_seconds))

    def _set_state(self, state: SyncState) -> None:
        self.has_synced.set()
        if state is not self.state:
            self.state = state
            self._on_state_change()

    def _try_parse(self, raw: bytes | Raw) -> T | None:
        try:
            return self._parse(raw)
        except Exception as error:
            # One unparsable object must not fail the list or the watch.
            self.error_count += 1
            log.warning("skipped an object", extra={"resource": self.resource.plural, "cause": str(error)})
            return None

    def _store_object(self, obj: T, *, allow_older: bool = False) -> None:
        """Cache `obj` in place of the object with its UID or key. Notify only if a parsed field changed."""
        previous = self.by_uid.get(obj.uid)
        if previous:
            if obj.version <= previous.version and not allow_older:
                return
            previous.version = obj.version
            if obj == previous:
                return
        elif self._index_by_key and (replaced := self.by_key.get(obj.key)):
            if obj.version < replaced.version and not allow_older:
                return
            self._remove_object(replaced.uid)
        self.by_uid[obj.uid] = obj
        if self._index_by_key:
            self.by_key[obj.key] = obj
        self._notify_change(previous, obj)

    def _mark_deleted(self, uid: str) -> None:
        self._tombstones[uid] = None
        self._remove_object(uid)

    def _remove_object(self, uid: str) -> None:
        if previous := self.by_uid.pop(uid, None):
            self.by_key.pop(previous.key, None)
            self._notify_change(previous, None)

    def _notify_change(self, old: T | None, new: T | None) -> None:
        try:
            self._on_change(old, new)
        except Exception:
            self.error_count += 1
            log.exception("cannot process an object", extra={"resource": self.resource.plural})
