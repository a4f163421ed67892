"""Tracks each active preemption: the status that its preemptor should store, and its claim on each victim."""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from math import inf
from typing import NamedTuple
from zlib import crc32

from msgspec.structs import replace

from webhook.api.gang import EVICTED_PHASES, NO_PREEMPTION, Preemption, PreemptionStatus, Victim, VictimCause
from webhook.api.meta import Key
from webhook.api.nodes import Node
from webhook.api.pods import Pod
from webhook.api.times import format_timestamp
from webhook.cache.assumed import AssumedCache
from webhook.cache.store import Store
from webhook.gang import eviction, preemptions
from webhook.gang.preemptions import Stage
from webhook.gang.state import GroupState
from webhook.gang.usage import OVERDUE_SECONDS, UsageInputs
from webhook.scheduler.decisions import ChosenVictim, Wait
from webhook.scheduler.nodes import NodeIndex, iter_node_indices, merge_node_sets
from webhook.scheduler.snapshot import ClusterUsage
from webhook.scheduler.types import ActivePreemption, Entry, EntryKey


class VictimClaim(NamedTuple):
    preemptor_key: EntryKey
    cause: VictimCause
    # The preemption is stored and its pods are nominated, so the victim may be evicted.
    is_confirmed: bool


class PreemptionTracker:
    def __init__(
        self, *, store: Store, usage: ClusterUsage, assumed: AssumedCache, notify_group: Callable[[Key], None]
    ) -> None:
        """`notify_group` gets each group that must be rebuilt and reconciled."""
        self._store, self._usage, self._assumed, self._notify_group = store, usage, assumed, notify_group
        # By the UID of a Gang or a pod.
        self.claims: dict[str, VictimClaim] = {}
        self.claims_by_preemptor: dict[Key, dict[str, VictimClaim]] = {}
        # The groups with a failed preemption, whose entries depend on the nodes.
        self.failed_keys: set[Key] = set()
        self._node_index: NodeIndex | None = None
        self._node_digests: dict[int, int] = {}

    def get_status(self, key: Key) -> PreemptionStatus:
        """Return the group's `status.preemption` as it should be stored."""
        gang = self._store.gangs.get(key)
        return self._assumed.get(key).preemption or (gang.status.preemption if gang else NO_PREEMPTION)

    def find_victim_key(self, uid: str) -> Key | None:
        return self._store.gang_keys_by_uid.get(uid) or self._store.index.members.key_by_uid.get(uid)

    def update_group(
        self,
        state: GroupState,
        entries: list[Entry],
        admitted_uids: Container[str],
        inputs: UsageInputs,
        now: float,
    ) -> list[Entry]:
        """Drop the group's preemptions that are over, and return `entries` with those that are not."""
        key, assumptions = state.key, self._assumed.get(state.key)
        status = self.get_status(key)
        if status == NO_PREEMPTION and not (assumptions.preemption or key in self.claims_by_preemptor):
            self.failed_keys.discard(key)
            if assumptions.nominations or assumptions.preemption_deadline < inf:
                self._assumed.update(
                    key, nominations={}, confirmed_victims=frozenset(), preemption_deadline=inf
                )
            return entries
        # A change of the nodes counts even if it is reverted later, as a cordon is.
        fingerprints = (
            self._compute_fingerprint(entry, state) for entry in entries[:1] if not entry.incomplete
        )
        if status.failed_at and (
            preemptions.is_failure_obsolete(state, status)
            or any(preemptions.have_nodes_changed(status.failed_fingerprint, new) for new in fingerprints)
        ):
            status = PreemptionStatus(status.active)
        claims, waiting, nominations, deadline = (
            dict[str, VictimClaim](),
            dict[str, ActivePreemption](),
            dict[str, str](),
            inf,
        )
        for preemption, progress in preemptions.iter_progress(
            state, status.active, entries=entries, admitted_uids=admitted_uids, inputs=inputs, now=now
        ):
            if progress.stage in (Stage.ENDED, Stage.FAILED):
                status = self._remove_preemption(
                    status, preemption, now, is_failure=progress.stage is Stage.FAILED
                )
                continue
            deadline = min(deadline, progress.deadline)
            if progress.stage is Stage.WAITING:
                nominated = assumptions.nominations
                unadmitted_pods = (pod for pod in progress.pods if pod.uid not in admitted_uids)
                waiting[preemption.pod_uid] = preemptions.build_active_preemption(
                    preemption, unadmitted_pods, nominated
                )
                nominations |= {pod.uid: nominated[pod.uid] for pod in progress.pods if pod.uid in nominated}
            # An entry that was admitted on other capacity spares the victims that still run.
            claims |= {
                victim.uid: VictimClaim(
                    EntryKey(*key, preemption.pod_uid),
                    victim.cause,
                    victim.uid in assumptions.confirmed_victims,
                )
                for victim in preemption.victims
                if progress.stage is Stage.WAITING or self._is_stopped(victim.uid)
            }
        if status != self.get_status(key) or nominations != assumptions.nominations:
            self._notify_group(key)
        self._assumed.update(
            key,
            preemption=None if status == state.status.preemption else status,
            nominations=nominations,
            confirmed_victims=assumptions.confirmed_victims.intersection(claims),
            preemption_deadline=deadline,
        )
        self._set_claims(key, claims)
        (self.failed_keys.add if status.failed_at else self.failed_keys.discard)(key)
        return [
            self._attach_preemption(entry, waiting.get(entry.key.pod_uid), status, state) for entry in entries
        ]

    def _attach_preemption(
        self, entry: Entry, preemption: ActivePreemption | None, status: PreemptionStatus, state: GroupState
    ) -> Entry:
        if preemption:
            return replace(entry, preemption=preemption)
        if status.failed_at and status.failed_fingerprint == self._compute_fingerprint(entry, state):
            return replace(entry, can_preempt=False)
        return entry

    def apply_wait(self, entry: Entry, wait: Wait, nominations: Mapping[str, str], now: float) -> None:
        """Begin or extend the preemption of `entry`. `nominations` are its pods' nodes, by UID."""
        key, status = entry.group_key, self.get_status(entry.group_key)
        old, victims = _find_preemption(status, entry.key), tuple(self._iter_victims(wait.victims))
        # One that shares another entry's victims waits until those have passed their checks.
        if not (victims or old or any(claim.is_confirmed for claim in self.claims.values())):
            return
        if victims and old:
            new = replace(old, victims=old.victims + victims, retries=old.retries + 1)
        elif old is None:
            new = Preemption(
                pod_uid=entry.key.pod_uid,
                started_at=format_timestamp(now),
                nodes=tuple(dict.fromkeys(assignment.node_name for assignment in wait.assignments)),
                victims=victims,
                fingerprint=self._compute_fingerprint(entry, self._store.get_state(key)),
            )
        if victims or old is None:
            others = (other for other in status.active if other is not old)
            self._assume_status(key, replace(status, active=(*others, new)))
        if not nominations.items() <= (nominated := self._assumed.get(key).nominations).items():
            self._assumed.update(key, nominations={**nominated, **nominations})
            self._notify_group(key)

    def confirm_victims(self, key: Key, nominated_uids: Container[str]) -> bool:
        """Allow the evictions of the stored preemptions whose pods are among `nominated_uids`.

        Return whether any victim is newly confirmed.
        """
        confirmed = self._assumed.get(key).confirmed_victims
        victim_uids = {
            victim.uid
            for preemption in self._store.get_state(key).status.preemption.active
            if not preemption.pod_uid or preemption.pod_uid in nominated_uids
            for victim in preemption.victims
        }
        if not victim_uids <= confirmed:
            self._assumed.update(key, confirmed_victims=confirmed | victim_uids)
            self._notify_group(key)
        return not victim_uids <= confirmed

    def release_victims(self, key: Key) -> None:
        self._set_claims(key, {})

    def fail_preemption(self, entry_key: EntryKey, now: float) -> None:
        status = self.get_status(entry_key.group_key)
        if preemption := _find_preemption(status, entry_key):
            self._assume_status(
                entry_key.group_key, self._remove_preemption(status, preemption, now, is_failure=True)
            )

    def _remove_preemption(
        self, status: PreemptionStatus, preemption: Preemption, now: float, *, is_failure: bool
    ) -> PreemptionStatus:
        """A failure that has cost a victim is stored, so that the same entry does not cost another.

        If a victim's pod hangs past its grace period, the fault is its node's, so the entry may choose again.
        """
        active = tuple(other for other in status.active if other is not preemption)
        is_hung = is_failure and any(
            0 < pod.deleted_at <= now - OVERDUE_SECONDS and not pod.finished
            for victim in preemption.victims
            for pod in self._list_pods(victim.uid)
        )
        if (
            is_failure
            and not is_hung
            and any(self._has_lost_pods(victim.uid) for victim in preemption.victims)
        ):
            return PreemptionStatus(active, format_timestamp(now), preemption.fingerprint)
        return replace(status, active=active)

    def _assume_status(self, key: Key, status: PreemptionStatus) -> None:
        self._assumed.update(key, preemption=status)
        self._notify_group(key)

    def _is_stopped(self, uid: str) -> bool:
        if key := self._store.gang_keys_by_uid.get(uid):
            return self._store.gangs[key].status.phase in EVICTED_PHASES
        pod = self._store.pods.get(uid)
        return pod is None or pod.deleting

    def _list_pods(self, victim_uid: str) -> list[Pod]:
        if key := self._store.gang_keys_by_uid.get(victim_uid):
            return [pod for pod, _ in self._store.index.members.list_values(key)]
        return [self._store.pods[victim_uid]] if victim_uid in self._store.pods else []

    def _has_lost_pods(self, uid: str) -> bool:
        """A Gang records its eviction before its pods are deleted, which can still be refused."""
        key = self._store.gang_keys_by_uid.get(uid)
        state = self._store.get_state(key) if key else None
        is_intact = (
            state is not None and len(eviction.list_remaining_members(state)) == len(state.members) > 0
        )
        return self._is_stopped(uid) and not is_intact

    def _set_claims(self, key: Key, claims: dict[str, VictimClaim]) -> None:
        old_claims = self.claims_by_preemptor.pop(key, {})
        if claims:
            self.claims_by_preemptor[key] = claims
        for uid in old_claims.keys() - claims.keys():
            if self.claims.get(uid) == old_claims[uid]:
                del self.claims[uid]
        self.claims |= claims
        changed_uids = {uid for uid, _ in old_claims.items() ^ claims.items()}
        for victim_key in set(filter(None, map(self.find_victim_key, changed_uids))):
            self._notify_group(victim_key)

    def _iter_victims(self, victims: Iterable[ChosenVictim]) -> Iterator[Victim]:
        """A group that can return is evicted through its Gang. Of any other, each pod is listed."""
        for victim in victims:
            state = self._store.get_state(victim.group_key) if victim.is_whole_group else None
            if state and state.gang and eviction.can_evict(state):
                yield Victim(state.gang.uid, victim.cause)
            else:
                yield from (Victim(uid, victim.cause) for uid in victim.pod_uids)

    def _compute_fingerprint(self, entry: Entry, state: GroupState) -> str:
        capacity = self._usage.get_capacity()
        if (index := capacity.nodes) is not self._node_index:
            self._node_index, self._node_digests = index, {}
        nodes = merge_node_sets(map(capacity.get_usable_nodes, entry.main_requirements))
        if nodes not in self._node_digests:
            self._node_digests[nodes] = sum(
                _compute_digest(index.nodes[node]) for node in iter_node_indices(nodes)
            )
        pods = [self._store.pods[entry.key.pod_uid]] if entry.is_single_pod else state.quorum.gated_pods
        return preemptions.compute_fingerprint(
            entry, (pod.claims_fingerprint for pod in pods), self._node_digests[nodes]
        )


def _find_preemption(status: PreemptionStatus, entry_key: EntryKey) -> Preemption | None:
    return next((preemption for preemption in status.active if preemption.pod_uid == entry_key.pod_uid), None)


def _compute_digest(node: Node) -> int:
    fields = (
        node.name,
        sorted(node.labels.items()),
        sorted(map(repr, node.taints)),
        sorted(node.allocatable.items()),
    )
    return crc32(repr(fields).encode())
