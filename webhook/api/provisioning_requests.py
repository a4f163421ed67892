"""ProvisioningRequests, and the fields common to all objects that muster creates for a group."""

import msgspec

from webhook.api import names
from webhook.api.gang import Gang
from webhook.api.meta import (
    CachedObject,
    Json,
    ObjectMeta,
    ObjectReference,
    get_count,
    get_field,
    get_identity_fields,
    get_true_conditions,
    iter_field_values,
)

API_VERSION = "autoscaling.x-k8s.io/v1"


class DependentObject(CachedObject, kw_only=True):
    """An object of a kind that muster creates for groups. `group` is None if muster does not manage it."""

    group: str | None = None
    owner: ObjectReference | None = None
    deleting: bool = False


class ProvisioningRequest(DependentObject, kw_only=True):
    pod_count: int = 0
    provisioned: bool = False
    progress_message: str = ""
    # Set once the request has failed, expired or been revoked, and can no longer start the gang.
    failure_message: str = ""
    # The failure also applies to pods that are already released.
    is_revoked: bool = False

    @property
    def is_usable(self) -> bool:
        return self.provisioned and not self.failure_message

    @property
    def reference(self) -> ObjectReference:
        return ObjectReference(API_VERSION, "ProvisioningRequest", self.name, self.uid, controller=True)


def parse_dependent_fields(obj: Json) -> Json:
    meta = msgspec.convert(obj["metadata"], ObjectMeta)
    labels = meta.labels or {}
    return get_identity_fields(meta) | {
        "group": labels.get(names.GROUP) if labels.get(names.MANAGED_BY) == "muster" else None,
        "owner": next(iter(meta.owner_references or ()), None),
        "deleting": meta.deletion_timestamp is not None,
    }


def parse_provisioning_request(obj: Json) -> ProvisioningRequest:
    conditions = get_true_conditions(obj)
    # Provisioned remains true after one of these conditions is set, so they take precedence.
    terminal_type = next(
        (name for name in ("Failed", "CapacityRevoked", "BookingExpired") if name in conditions), None
    )
    latest_condition = conditions[terminal_type] if terminal_type else {}
    for condition in iter_field_values(obj, "status.conditions.*"):
        latest_condition = (
            condition
            if not terminal_type and get_field(condition, "type") == "Provisioned"
            else latest_condition
        )
    detail = str(latest_condition.get("message") or latest_condition.get("reason") or "")[:300]
    return ProvisioningRequest(
        **parse_dependent_fields(obj),
        pod_count=sum(get_count(pod_set, "count", 0) for pod_set in iter_field_values(obj, "spec.podSets.*")),
        provisioned="Provisioned" in conditions,
        progress_message=detail,
        failure_message=f"The ProvisioningRequest ended with {terminal_type}: {detail}".removesuffix(": ")
        if terminal_type
        else "",
        is_revoked=terminal_type in ("Failed", "CapacityRevoked"),
    )


def build_request_name(gang: Gang) -> str:
    """Return a name that is unique to the attempt and the UID of `gang`, since group names are reused."""
    return f"{gang.name}-{names.compute_short_hash(gang.uid, 5)}-{gang.status.attempt + 1}"
