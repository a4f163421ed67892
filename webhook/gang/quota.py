"""Divides a ResourceQuota among incomplete gangs, whose gated pods could otherwise deadlock on it."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from math import inf

from msgspec import Struct

from webhook.api.gang import Phase
from webhook.api.meta import Key
from webhook.api.requirements import PodRequirements
from webhook.api.resource_quotas import ResourceQuota
from webhook.api.times import parse_timestamp
from webhook.gang import eviction
from webhook.gang.state import GroupState

# By the name of a ResourceQuota and one of its keys.
type QuotaAmounts = Counter[tuple[str, str]]


class QuotaRequest(Struct, frozen=True, kw_only=True):
    key: Key
    created_at: float
    # The charge for the whole quorum, and for the pods that exist.
    required: QuotaAmounts
    used: QuotaAmounts
    can_release: bool
    # When it was evicted to release its quota, or 0.
    released_at: float
    # The inputs from which `required` was computed.
    fingerprint: object


class QuotaShortage(Struct, frozen=True, kw_only=True):
    quota_name: str
    quota_key: str
    required: int
    hard_limit: int


class QuotaDecision(Struct, frozen=True):
    shortage: QuotaShortage | None = None
    # When another gang last released quota for this one, or inf if that is still to happen.
    freed_at: float = 0


def build_quota_request(
    state: GroupState, quotas: Sequence[ResourceQuota], previous: QuotaRequest | None
) -> QuotaRequest | None:
    """Return None unless the group is an incomplete gang or was evicted to wait for quota."""
    status = state.status
    is_waiting = state.is_gang_scheduled and status.phase == Phase.BACKOFF and status.waits_for_quota
    if not (quotas and state.parents and (is_waiting or eviction.can_evict_incomplete(state))):
        return None
    newest_pod = state.members[-1].pod if state.members else None
    priority_class = newest_pod.priority_class if newest_pod else state.parents[0].template_priority_class
    has_deadline = newest_pod is not None and newest_pod.active_deadline_seconds < inf

    def compute_charge(pod_counts: Mapping[PodRequirements | None, int]) -> QuotaAmounts:
        total: QuotaAmounts = Counter()
        for quota in quotas:
            for requirements, count in pod_counts.items():
                charge = (
                    quota.compute_charge(requirements, priority_class, has_deadline) if requirements else {}
                )
                total.update({(quota.name, key): amount * count for key, amount in charge.items()})
        return total

    required = compute_charge(
        Counter(pod.requirements for pod, _ in state.live_members) + state.quorum.missing_pods
    )
    fingerprint = (
        state.quorum.required_count,
        [(owner.template_requirements, owner.pod_counts) for owner in state.sizing_owners],
        [quota.scopes for quota in quotas],
    )
    if previous and previous.fingerprint == fingerprint:
        # After the eviction only the template is left, which lacks the requests that admission adds.
        required |= previous.required
    return QuotaRequest(
        key=state.key,
        created_at=state.created_at,
        required=required,
        used=compute_charge(Counter(pod.requirements for pod, _ in state.members if not pod.finished)),
        can_release=eviction.can_stay_evicted(state),
        released_at=parse_timestamp(status.evicted_at) if is_waiting else 0,
        fingerprint=fingerprint,
    )


def allocate_quotas(
    requests: Iterable[QuotaRequest], quotas: Sequence[ResourceQuota]
) -> dict[Key, QuotaDecision]:
    """Grant each request in full or not at all, oldest first. Quota that a later gang can release is free."""
    requests = sorted(requests, key=lambda request: (request.created_at, request.key))
    hard = {(quota.name, key): amount for quota in quotas for key, amount in quota.hard.items()}
    available = Counter(hard)
    available.subtract({(quota.name, key): amount for quota in quotas for key, amount in quota.used.items()})
    for request in requests:
        available.update(request.used if request.can_release else {})
    freed_at, shortages = 0.0, dict[Key, QuotaShortage | None]()
    for request in requests:
        required = Counter({key: amount for key, amount in request.required.items() if key in hard})
        retained: QuotaAmounts = Counter() if request.can_release else request.used
        short_keys = [key for key in required if required[key] > hard[key]] or [
            key for key in required if required[key] > available[key] + retained[key]
        ]
        shortages[request.key] = None
        if short_keys:
            name, key = short_keys[0]
            shortages[request.key] = QuotaShortage(
                quota_name=name, quota_key=key, required=required[name, key], hard_limit=hard[name, key]
            )
        else:
            available.subtract(required - retained)
        if request.can_release and (request.released_at or (short_keys and request.used)):
            freed_at = max(freed_at, request.released_at or inf)
    return {key: QuotaDecision(shortage, 0 if shortage else freed_at) for key, shortage in shortages.items()}
