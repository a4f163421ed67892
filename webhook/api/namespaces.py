"""Namespaces: whether muster is enabled in one, and the default settings for its pods."""

import msgspec
from msgspec import Raw

from webhook.api import names
from webhook.api.meta import CachedObject, MetadataValues, PartialObjectMetadata, get_identity_fields
from webhook.api.policy import Policy


class Namespace(CachedObject, kw_only=True):
    enabled: bool = True
    metadata_values: MetadataValues = {}
    deleting: bool = False


def parse_namespace(raw: bytes | Raw, policy: Policy) -> Namespace:
    meta = msgspec.json.decode(raw, type=PartialObjectMetadata).metadata
    labels = meta.labels or {}
    return Namespace(
        **get_identity_fields(meta),
        enabled=labels.get(names.ENABLED) == "true"
        and meta.name not in policy.exempt_namespaces
        and policy.namespace_selector.matches_labels(labels),
        metadata_values=meta.extract_values(),
        deleting=meta.deletion_timestamp is not None,
    )
