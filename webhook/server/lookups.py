"""Admission's reads from the API server, with caching, request coalescing and timeouts."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import gevent
import msgspec
from cachetools import TTLCache
from gevent.util import wrap_errors

from webhook.admission.lister import LookupFailedError
from webhook.api import names
from webhook.api.kinds import Kind
from webhook.api.meta import Key, ObjectReference, PartialObjectMetadata
from webhook.api.namespaces import Namespace, parse_namespace
from webhook.api.policy import Policy
from webhook.api.workloads import Workload, find_missing_owner, parse_workload, resolve_owner_chain
from webhook.kube.client import ApiError, Client, Resource
from webhook.kube.informer import Informer
from webhook.kube.resources import NAMESPACES, POD_TEMPLATES
from webhook.server.metrics import AdmissionMetrics

# Well below the webhooks' timeouts of 5 s and 10 s.
_POD_LOOKUP_TIMEOUT_SECONDS = 1.5
_REQUEST_TIMEOUT_SECONDS = 4
_RETRY_DELAY_SECONDS = 0.05
# One read serves one burst of pods. The entry then expires, so that later pods see changes to their owner.
_CACHE_IDLE_TIMEOUT_SECONDS = 0.5
_CACHE_TTL_SECONDS = 10
_MAX_CACHE_ENTRIES = 4096


class _LookupResult[T](NamedTuple):
    value: T
    is_cacheable: bool


@dataclass(slots=True, kw_only=True)
class _Lookup:
    """A read in progress or completed. `greenlet` returns a `_LookupResult` or an exception."""

    greenlet: Any
    started_at: float
    used_at: float

    def is_reusable(self, now: float) -> bool:
        if not self.greenlet.ready():
            return True
        result = self.greenlet.value
        is_cacheable = isinstance(result, _LookupResult) and result.is_cacheable
        return is_cacheable and now < self.used_at + _CACHE_IDLE_TIMEOUT_SECONDS


class LiveLister:
    """The `Lister` of a live cluster. The caller must run the informer `namespaces`."""

    def __init__(self, client: Client, policy: Policy, metrics: AdmissionMetrics) -> None:
        self._client, self._policy, self._metrics = client, policy, metrics
        self._lookups: TTLCache[Key, _Lookup] = TTLCache(_MAX_CACHE_ENTRIES, _CACHE_TTL_SECONDS)
        self.namespaces: Informer[Namespace] = Informer(
            client,
            NAMESPACES,
            partial(parse_namespace, policy=policy),
            query={"labelSelector": f"{names.ENABLED}=true"},
        )

    def get_namespace_and_owners(
        self, namespace: str, owner: ObjectReference | None
    ) -> tuple[Namespace, Sequence[Workload]]:
        deadline = time.monotonic() + _POD_LOOKUP_TIMEOUT_SECONDS
        namespace_key = Key("", namespace)
        namespace_object = self.namespaces.by_key.get(namespace_key)
        # The API server sends reviews only for enabled namespaces, so the informer may be stale.
        if namespace_object is None or not namespace_object.enabled:
            read_namespace = partial(self._read_namespace, namespace)
            namespace_object = self._get_or_read(namespace_key, read_namespace, deadline)
        if owner is None or self._policy.find_kind(owner) is None:
            return namespace_object, ()
        read_owners = partial(self._read_owner_chain, namespace, owner)
        return namespace_object, self._get_or_read(Key(namespace, owner.uid), read_owners, deadline)

    def list_missing_templates(self, namespace: str, templates: Sequence[str]) -> list[str]:
        greenlets = [
            _spawn_read(partial(self._find_object, POD_TEMPLATES, namespace, name)) for name in templates
        ]
        gevent.joinall(greenlets, _REQUEST_TIMEOUT_SECONDS)
        gevent.killall([greenlet for greenlet in greenlets if not greenlet.ready()], block=False)
        responses = [_get_result(greenlet) for greenlet in greenlets]
        return [
            name
            for name, raw in zip(templates, responses, strict=True)
            if raw is None or msgspec.json.decode(raw, type=PartialObjectMetadata).metadata.deletion_timestamp
        ]

    def _get_or_read[T](self, key: Key, read: Callable[[], _LookupResult[T]], deadline: float) -> T:
        """Return the value for `key` from the cache or from `read`, which concurrent callers share.

        Raise LookupFailedError if the read fails or is incomplete at the monotonic time `deadline`.
        """
        now, lookup = time.monotonic(), self._lookups.get(key)
        if lookup is None or not lookup.is_reusable(now):
            lookup = self._lookups[key] = _Lookup(greenlet=_spawn_read(read), started_at=now, used_at=now)
        if not lookup.greenlet.ready():
            # Once a read has timed out, later reviews fail immediately instead of waiting for it again.
            lookup.greenlet.join(max(0, min(deadline, lookup.started_at + _POD_LOOKUP_TIMEOUT_SECONDS) - now))
        lookup.used_at = time.monotonic()
        try:
            result: _LookupResult[T] = _get_result(lookup.greenlet)
        except LookupFailedError:
            self._metrics.count_lookup("failed")
            raise
        self._metrics.count_lookup("read" if lookup.started_at == now else "cached")
        return result.value

    def _read_namespace(self, name: str) -> _LookupResult[Namespace]:
        raw = self._find_object(NAMESPACES, "", name)
        namespace = parse_namespace(raw, self._policy) if raw else Namespace(name=name)
        return _LookupResult(namespace, is_cacheable=raw is not None and namespace.enabled)

    def _read_owner_chain(self, namespace: str, owner: ObjectReference) -> _LookupResult[list[Workload]]:
        def find_workload(kind: Kind, reference: ObjectReference) -> Workload | None:
            raw = self._find_object(Resource.from_kind(kind), namespace, reference.name)
            workload = parse_workload(kind, msgspec.json.decode(raw)) if raw else None
            return workload if workload and workload.uid == reference.uid else None

        chain = resolve_owner_chain(owner, self._policy, find_workload)
        return _LookupResult(chain, is_cacheable=find_missing_owner(owner, chain, self._policy) is None)

    def _find_object(self, resource: Resource, namespace: str, name: str) -> bytes | None:
        try:
            return self._client.find_object(resource, namespace, name, _REQUEST_TIMEOUT_SECONDS)
        except ApiError as error:
            if error.is_permanent:
                raise
            # Retry once, so that one dropped connection or 429 does not admit a gang's pod without a gate.
            gevent.sleep(_RETRY_DELAY_SECONDS)
            return self._client.find_object(resource, namespace, name, _REQUEST_TIMEOUT_SECONDS)


def _spawn_read(read: Callable[[], object]) -> Any:
    """Run `read` in a greenlet that returns an expected exception as its value: gevent prints raised ones."""
    return gevent.spawn(wrap_errors((ApiError, ValueError), read))


def _get_result(greenlet: Any) -> Any:
    """Return the value of a greenlet from `_spawn_read`. Raise LookupFailedError unless it has succeeded."""
    if not greenlet.ready():
        raise LookupFailedError("the request to the API server timed out")
    if not greenlet.successful() or isinstance(greenlet.value, BaseException):
        raise LookupFailedError(str(greenlet.value or greenlet.exception))
    return greenlet.value
