"""State that the scheduler driver derives from many groups over time: run times, successes and quotas."""

from typing import NamedTuple

from webhook.api.meta import Key
from webhook.api.pods import Pod
from webhook.api.resource_quotas import ResourceQuota
from webhook.api.times import parse_timestamp
from webhook.cache.index import Index
from webhook.gang import entries
from webhook.gang.quota import QuotaDecision, QuotaRequest, allocate_quotas, build_quota_request
from webhook.gang.state import GroupState
from webhook.scheduler.estimates import RuntimeHistory, build_runtime_keys
from webhook.scheduler.types import (
    Entry,
    EntryKey,
    IncompleteGang,
    PlacementRequest,
    PodSetRequest,
    RuntimeKeys,
)

# The Job controller batches pod events for 1 s, and is slower when it is busy.
_SUCCESSOR_SECONDS = 5


class RuntimeTracker:
    """Records only work that this leader saw running, because the end time comes from its own clock."""

    def __init__(self, history: RuntimeHistory) -> None:
        self._history = history
        self._keys_by_running_group: dict[Key, RuntimeKeys] = {}

    def record_finished_pod(self, pod: Pod, state: GroupState | None, now: float) -> None:
        if pod.deleting or (state and state.is_gang_scheduled):
            return
        own_key, *wider_keys = build_runtime_keys(
            state.key if state else Key(pod.namespace, ""), 1, pod.requirements
        )
        # A job array counts once under the wider keys, when it ends, so that it does not displace all else.
        keys = (own_key,) if state and state.size > 1 else tuple(wider_keys)
        self._history.record_runtime(keys, now - pod.bound_at)

    def update_group(self, state: GroupState, now: float) -> None:
        keys, started_at = (
            self._keys_by_running_group.pop(state.key, None),
            parse_timestamp(state.status.started_at),
        )
        if started_at and state.members and not state.terminal_phase:
            pod_count = state.quorum.min_members if state.is_gang_scheduled else 1
            self._keys_by_running_group[state.key] = keys or build_runtime_keys(
                state.key, pod_count, state.main_requirements
            )
        elif keys and state.terminal_phase and state.is_gang_scheduled:
            _, *wider_keys = keys
            self._history.record_runtime(tuple(wider_keys), now - started_at)
        elif keys:
            self._history.merge_narrowest_key(keys)


class _Successes(NamedTuple):
    total_count: int
    recent_count: int = 0
    last_at: float = 0


class SuccessorTracker:
    """Keeps work of lower priority off a Job's capacity between one pod's success and the next pod."""

    def __init__(self) -> None:
        self._successes: dict[Key, _Successes] = {}

    def update_group(self, state: GroupState, now: float) -> Entry | None:
        """Return an incomplete entry for the pods that the Job controller is about to create."""
        old, live_count = self._successes.pop(state.key, None), len(state.live_members)
        remaining_count = sum(parent.completions for parent in state.parents) - state.succeeded_count
        if not state.members or remaining_count <= live_count or not entries.can_queue(state):
            return None
        new = old or _Successes(state.succeeded_count)
        if (added_count := state.succeeded_count - new.total_count) > 0:
            recent_count = new.recent_count if now < new.last_at + _SUCCESSOR_SECONDS else 0
            new = _Successes(state.succeeded_count, recent_count + added_count, now)
        self._successes[state.key] = new._replace(total_count=state.succeeded_count)
        pod, group = state.members[-1]
        pod_count = min(new.recent_count, min(state.size, remaining_count) - live_count)
        has_quorum_entry = state.is_gang and state.quorum.unscheduled_count
        if pod_count <= 0 or state.gated_pods or has_quorum_entry or not group.should_gate(pod.grouping):
            return None
        return Entry(
            key=EntryKey(*state.key, ""),
            request=PlacementRequest((PodSetRequest(pod.requirements, pod_count),)),
            # Those pods will queue by their own creation time, behind every entry of their priority.
            created_at=new.last_at + _SUCCESSOR_SECONDS,
            priority=state.get_priority(pod.requirements),
            incomplete=IncompleteGang(0, new.last_at + _SUCCESSOR_SECONDS),
        )


class QuotaTracker:
    def __init__(self, quotas: Index[str, ResourceQuota]) -> None:
        self._quotas = quotas
        # Both by namespace.
        self._requests: dict[str, dict[Key, QuotaRequest]] = {}
        self._decisions: dict[str, dict[Key, QuotaDecision]] = {}

    def get_decision(self, key: Key) -> QuotaDecision:
        return self._decisions.get(key.namespace, {}).get(key) or QuotaDecision()

    def update_group(self, state: GroupState) -> bool:
        """Return whether the group's request changed."""
        namespace = state.key.namespace
        requests = self._requests.pop(namespace, {})
        old = requests.pop(state.key, None)
        if new := build_quota_request(state, self._quotas.list_values(namespace), old):
            requests[state.key] = new
        if requests:
            self._requests[namespace] = requests
        return new != old

    def update_decisions(self, namespace: str) -> list[Key]:
        """Return the groups whose decision changed."""
        old = self._decisions.pop(namespace, {})
        new = allocate_quotas(self._requests.get(namespace, {}).values(), self._quotas.list_values(namespace))
        if new:
            self._decisions[namespace] = new
        return [key for key in old.keys() | new.keys() if old.get(key) != new.get(key)]
