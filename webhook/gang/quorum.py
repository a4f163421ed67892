"""How many pods a group needs at once, which pods make up that quorum, and which are missing."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from math import inf
from typing import NamedTuple

from msgspec import Struct

from webhook.api.gang import GangStatus
from webhook.api.groups import Group
from webhook.api.kinds import JOB, SUCCEEDED
from webhook.api.pod_counts import PodSet
from webhook.api.pods import Pod
from webhook.api.requirements import PodRequirements
from webhook.api.times import parse_timestamp

# The UID of a sizing owner, and the name of one of its pod sets.
type _PodSetKey = tuple[str, str]
# Pods that do not exist yet, by their predicted requirements. None: no template predicts them.
type MissingPods = Counter[PodRequirements | None]


class Member(NamedTuple):
    pod: Pod
    group: Group

    @property
    def submitted_at(self) -> float:
        """The creation time of the pod's run-to-completion workload, or else of the pod."""
        workload = self.group.workload
        return workload.created_at if workload and workload.kind.run_to_completion else self.pod.created_at

    @property
    def is_terminal(self) -> bool:
        """Whether the pod's owner has finished or, if it has no owner, the pod."""
        return self.group.terminal_phase is not None if self.group.owners else self.pod.finished


class Quorum(Struct, frozen=True, kw_only=True):
    """Counts are summed over the stages that have begun."""

    # The quorum as requested, the pods that the owners will run at once, and the lesser of the two.
    min_members: int
    expected_count: int
    required_count: int
    # `required_count` less the members that have succeeded.
    required_live_count: int
    # Succeeded members that no Job has subtracted from `expected_count`. They count as present.
    retained_success_count: int
    # Whether each of the latest stages has a succeeded member.
    has_successes: bool
    unbound_pods: list[Pod]
    missing_pods: MissingPods

    @property
    def present_count(self) -> int:
        return self.required_count - self.missing_pods.total()

    @property
    def unscheduled_count(self) -> int:
        return len(self.unbound_pods) + self.missing_pods.total()

    @property
    def gated_pods(self) -> list[Pod]:
        return [pod for pod in self.unbound_pods if pod.gated]


def compute_quorum(
    *,
    group: Group,
    groups: Sequence[Group],
    members: Sequence[Member],
    live_members: Sequence[Member],
    pod_count_by_stage: Mapping[str, int],
    released_status: GangStatus | None,
) -> Quorum:
    """`released_status` is the Gang's status if the quorum has been released, and otherwise None."""
    parents = {peer.owners[0].uid: (peer.stage, peer.owners[0]) for peer in groups if peer.owners}
    completed, retained, succeeded_in_attempt = (defaultdict[str, int](int) for _ in range(3))
    for stage, parent in parents.values():
        completed[stage] += parent.completed_count
    # `bound_at` is truncated to seconds.
    attempt_began_at = parse_timestamp(released_status.gathering_at) - 1 if released_status else inf
    for pod, peer in members:
        if pod.phase == SUCCEEDED:
            kind = peer.owners[0].kind if peer.owners else None
            retained[peer.stage] += kind is None or (kind.run_to_completion and kind is not JOB)
            succeeded_in_attempt[peer.stage] += pod.bound_at >= attempt_began_at
    successful_stages = {*retained, *(stage for stage, parent in parents.values() if parent.has_successes)}
    later_stages = pod_count_by_stage.keys() - {""}
    min_members = expected_count = required_count = 0
    live_count_by_stage = {}
    for stage, pod_count in pod_count_by_stage.items():
        quorum = group.compute_quorum(pod_count)
        expected = max(0 if later_stages or released_status else 1, pod_count - completed[stage])
        min_members += quorum
        expected_count += expected
        required_count += min(quorum, expected)
        if released_status:
            quorum = min(quorum, released_status.released_quorum or quorum)
        live_count_by_stage[stage] = max(
            0, min(min(quorum, expected) - retained[stage], quorum - succeeded_in_attempt[stage])
        )
    unbound_pods, missing_pods = _select_pods(live_count_by_stage, live_members, members, groups)
    return Quorum(
        min_members=min_members,
        expected_count=expected_count,
        required_count=required_count,
        required_live_count=sum(live_count_by_stage.values()),
        retained_success_count=sum(retained.values()),
        has_successes=successful_stages >= (later_stages or {""}),
        unbound_pods=unbound_pods,
        missing_pods=missing_pods,
    )


def _select_pods(
    count_by_stage: Mapping[str, int],
    live_members: Sequence[Member],
    members: Sequence[Member],
    groups: Sequence[Group],
) -> tuple[list[Pod], MissingPods]:
    """Return the quorum's unbound pods and its missing pods."""
    selected: list[Pod] = []
    missing_pods: MissingPods = Counter()
    has_mandatory_pods = any(pod_set.min_count for group in groups for pod_set in group.pod_counts.pod_sets)
    for stage, count in count_by_stage.items():
        candidates = [member for member in live_members if member.group.stage == stage]
        if count == len(candidates) and not has_mandatory_pods:
            selected += [pod for pod, _ in candidates]
        elif count > 0:
            selected += _select_stage(count, candidates, _get_pod_sets(stage, members, groups), missing_pods)
    return [pod for pod in selected if not pod.node], missing_pods


def _select_stage(
    count: int, candidates: list[Member], pod_sets: dict[_PodSetKey, PodSet], missing_pods: MissingPods
) -> list[Pod]:
    """Select `count` pods, each pod set's `min_count` first, and add any shortfall to `missing_pods`."""
    pods_by_set: dict[_PodSetKey, list[Pod]] = defaultdict(list)
    for pod, group in candidates:
        pods_by_set[_get_owner_uid(group), group.role].append(pod)
    selected: list[Pod] = []
    uncreated = {key: pod_set.initial_pod_count - len(pods_by_set[key]) for key, pod_set in pod_sets.items()}

    def add_missing(key: _PodSetKey, pod_count: int) -> int:
        if pod_count > 0:
            missing_pods[pod_sets[key].requirements] += pod_count
            uncreated[key] -= pod_count
        return max(0, pod_count)

    for key, pod_set in pod_sets.items():
        if (min_count := min(pod_set.min_count, count)) > 0:
            pods = sorted(pods_by_set[key], key=_get_selection_order)
            selected += pods[:min_count]
            pods_by_set[key] = pods[min_count:]
            add_missing(key, min_count - len(pods))
            count -= min_count
    optional_pods = sorted((*pods for pods in pods_by_set.values()), key=_get_selection_order)[:count]
    count -= len(optional_pods)
    for key in pod_sets:
        count -= add_missing(key, min(count, uncreated[key]))
    if count:
        missing_pods[next((pod_set.requirements for pod_set in reversed(pod_sets.values())), None)] += count
    return selected + optional_pods


def _get_selection_order(pod: Pod) -> tuple[bool, bool, int, int, float]:
    """Prefer bound pods, then ungated pods, then the smallest, then the oldest."""
    requirements = pod.requirements
    size = requirements.requests[requirements.primary_resource]
    return not pod.node, pod.gated, requirements.has_device, size, pod.created_at


def _get_owner_uid(group: Group) -> str:
    return group.sizing_owner.uid if group.sizing_owner else ""


def _get_pod_sets(stage: str, members: Sequence[Member], groups: Iterable[Group]) -> dict[_PodSetKey, PodSet]:
    """Return the pod sets of `stage`, with succeeded members subtracted from each `min_count`."""
    pod_sets: dict[_PodSetKey, PodSet] = {}
    for group in groups:
        owner = group.sizing_owner
        default = PodSet(
            name="",
            initial_pod_count=group.pod_counts.initial_pod_count - owner.completed_count if owner else 0,
            requirements=owner.template_requirements if owner else None,
        )
        for pod_set in group.pod_counts.pod_sets or [default]:
            if pod_set.stage == stage:
                pod_sets[_get_owner_uid(group), pod_set.name] = pod_set
    # A pod predicts its successor better than the template, which lacks what admission adds.
    observed = {
        (_get_owner_uid(group), group.role): pod.requirements.without_claim_constraints
        for pod, group in members
    }
    successes = Counter(
        (_get_owner_uid(group), group.role) for pod, group in members if pod.phase == SUCCEEDED
    )
    return {
        key: pod_set._replace(
            min_count=pod_set.min_count - successes[key], requirements=observed.get(key, pod_set.requirements)
        )
        for key, pod_set in pod_sets.items()
    }
