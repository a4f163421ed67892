"""The state that persists between scheduling cycles. The controller and the replay both drive it."""

from webhook.api.policy import Policy
from webhook.scheduler.accounting import UsageAccounts
from webhook.scheduler.cycle import AbortCheck, CycleInputs, run_scheduling_cycle
from webhook.scheduler.decisions import CycleResult
from webhook.scheduler.estimates import RuntimeHistory
from webhook.scheduler.snapshot import ClusterUsage
from webhook.scheduler.types import BoundPod, Entry, EntryKey, PendingPod


class Scheduler:
    """The caller maintains `entries`, the nodes, the pods and `history`, and applies the decisions."""

    def __init__(self, policy: Policy) -> None:
        self.entries: dict[EntryKey, Entry] = {}
        self.usage = ClusterUsage(policy.topology_levels)
        self.history = RuntimeHistory()
        self.accounts = UsageAccounts(policy.fair_half_life) if policy.order == "fair" else None
        self.has_autoscaler = policy.autoscaler is True
        # The result of the last cycle that was not aborted.
        self.last_result = CycleResult()
        self._pending_pods: dict[str, PendingPod] = {}
        self._reservation_timeout_seconds = policy.pass_after

    def has_pod(self, uid: str) -> bool:
        return uid in self._pending_pods or uid in self.usage.bound_pods

    def set_pod(self, uid: str, pod: BoundPod | PendingPod | None, now: float) -> bool:
        """Add or replace the pod with `uid`, or remove it if `pod` is None. Return whether it changed."""
        previous = self._pending_pods.get(uid) or self.usage.bound_pods.get(uid)
        if previous == pod:
            return False
        self.usage.set_bound_pod(uid, pod if isinstance(pod, BoundPod) else None)
        if isinstance(pod, PendingPod):
            self._pending_pods[uid] = pod
        else:
            self._pending_pods.pop(uid, None)
        self._update_account(previous, -1, now)
        self._update_account(pod, 1, now)
        return True

    def run_cycle(self, now: float, should_abort: AbortCheck = lambda _: False) -> CycleResult | None:
        """Run a cycle and store its result in `last_result`. If it is aborted, return None and store nothing.

        See `run_scheduling_cycle` for `should_abort`. It may change entries, pods and nodes, since the cycle
        works on copies of them.
        """
        if all(entry.incomplete for entry in self.entries.values()):
            self.last_result = CycleResult()
            return self.last_result
        snapshot, shares = self.usage.build_snapshot(now), None
        if self.accounts:
            self.accounts.prune_accounts(now)
            shares = self.accounts.compute_shares(snapshot.nodes.capacity, now)
        inputs = CycleInputs(
            entries=list(self.entries.values()),
            pending_pods=list(self._pending_pods.values()),
            snapshot=snapshot,
            previous_reservations=self.last_result.reservations,
            history=self.history,
            shares=shares,
            has_autoscaler=self.has_autoscaler,
            reservation_timeout_seconds=self._reservation_timeout_seconds,
        )
        if result := run_scheduling_cycle(inputs, now, should_abort):
            self.last_result = result
        return result

    def _update_account(self, pod: BoundPod | PendingPod | None, count_delta: int, now: float) -> None:
        if self.accounts and pod and not (isinstance(pod, PendingPod) and pod.is_unschedulable):
            namespace = pod.run.group_key.namespace
            self.accounts.add_allocation(namespace, pod.requirements.requests, count_delta, now)
