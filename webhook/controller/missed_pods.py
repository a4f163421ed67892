"""Counts pods that were created without muster's review, which `failurePolicy: Ignore` reports nowhere."""

import logging
from collections.abc import Callable

import msgspec
from msgspec import Raw

from webhook.api.meta import CachedObject, PartialObjectMetadata, get_identity_fields
from webhook.api.namespaces import Namespace
from webhook.api.pods import Pod
from webhook.api.times import parse_timestamp
from webhook.cache.store import Store

log = logging.getLogger(__name__)


class Registration(CachedObject, kw_only=True):
    """The MutatingWebhookConfiguration."""

    created_at: float


def parse_registration(raw: bytes | Raw) -> Registration:
    metadata = msgspec.json.decode(raw, type=PartialObjectMetadata).metadata
    return Registration(
        **get_identity_fields(metadata), created_at=parse_timestamp(metadata.creation_timestamp)
    )


class MissedPodCounter:
    """A pod that predates the registration, or the enabling of its namespace, is not counted."""

    def __init__(self, store: Store, clock: Callable[[], float]) -> None:
        self.count = 0
        self._store, self._clock, self._registered_at = store, clock, clock()
        self._enabled_at: dict[str, float] = {}
        # Until the controller has labelled them.
        self._counted_uids: set[str] = set()

    def on_registration_event(self, _old: Registration | None, new: Registration | None) -> None:
        if new:
            self._registered_at = new.created_at

    def on_namespace_event(self, old: Namespace | None, new: Namespace | None) -> None:
        if old and new and new.enabled and not old.enabled:
            self._enabled_at[new.name] = self._clock()
        elif old and not new:
            self._enabled_at.pop(old.name, None)

    def on_pod_event(self, old: Pod | None, new: Pod | None) -> None:
        """A pod may be grouped only after its owner is cached, so every event is checked."""
        pod = old or new
        assert pod
        if new and not _is_labelled(pod) and pod.uid not in self._counted_uids and self._was_review_due(pod):
            self.count += 1
            self._counted_uids.add(pod.uid)
            log.warning("a pod missed the webhook", extra={"pod": str(pod.key)})
        if new is None or _is_labelled(new):
            self._counted_uids.discard(pod.uid)

    def _was_review_due(self, pod: Pod) -> bool:
        namespace = self._store.namespaces.get(pod.namespace)
        is_managed = bool(namespace and namespace.enabled) and pod.uid in self._store.index.members.key_by_uid
        return is_managed and pod.created_at > max(
            self._registered_at, self._enabled_at.get(pod.namespace, 0)
        )


def _is_labelled(pod: Pod) -> bool:
    return pod.has_created_at_annotation and pod.size_label is not None
