"""The invariants that must hold once fault injection has stopped and the cluster has converged.

Every gang fits on the idle cluster. An unfinished workload is therefore valid only if it exceeded its requeue
limit or time limit, its group is incomplete, its pods belong to another scheduler, or the fake kubelet waits
for a peer that a fault has deleted.
"""

import collections
import time
from datetime import datetime
from enum import Enum, auto
from typing import NamedTuple

from benchmarks import usage
from benchmarks.campaign.workloads import PODGROUPS, RACK_LABEL, count_suspensions, parse_workload_key
from sandbox.contention import find_terminal_condition
from sandbox.namespace import GROUP_LABEL, is_gated, is_running

WORKLOAD_KINDS = ("Job", "Deployment", "ReplicaSet", "StatefulSet", "Pod")
# The kinds that muster creates.
MANAGED_KINDS = ("Gang", PODGROUPS, "PodTemplate", "ProvisioningRequest")

ALL_FINISHED = "every workload finished, or its Gang has a valid reason"
NONE_BLOCKED = "no pod is gated or owner suspended without a valid reason"
NO_JOB_FAILURES = "muster caused no Job failure"
NO_LEAKS = "no Gang, PodGroup, PodTemplate or ProvisioningRequest leaked"
NO_EXTRA_REQUEUES = "no requeue count exceeds the number of evictions"
SINGLE_DOMAIN = "every gang with `within` ran in one rack"
NO_IDLE_CAPACITY = "no entry stayed queued while it fit on idle, unreserved capacity"
NO_PARTIAL_GANGS = "no gang stayed partially scheduled while blocking another"
NO_WASTED_PREEMPTIONS = "every preemption was followed by the preemptor's start"
NO_UNNEEDED_VICTIMS = "every victim was needed, whole and of the lowest priority"
NO_EARLY_RETURNS = "no victim returned before its preemptor was bound"
INVARIANTS = (
    ALL_FINISHED,
    NONE_BLOCKED,
    NO_JOB_FAILURES,
    NO_LEAKS,
    NO_EXTRA_REQUEUES,
    SINGLE_DOMAIN,
    NO_IDLE_CAPACITY,
    NO_PARTIAL_GANGS,
    NO_WASTED_PREEMPTIONS,
    NO_UNNEEDED_VICTIMS,
    NO_EARLY_RETURNS,
)
# The reason of the Evicted condition for each workload type that becomes inactive. A Gang that was deleted
# is re-created with the reason `Deactivated` instead.
DEACTIVATION_REASONS = {"unready": "RequeueLimitExceeded", "limited": "TimeLimitExceeded"}
# The workload types whose Jobs muster preempts pod by pod, through the eviction API.
EVICTABLE_TYPES = ("array", "longarray", "unqueued")


class UnfinishedCause(Enum):
    INACTIVE = auto()
    FOREIGN_SCHEDULER = auto()
    INCOMPLETE = auto()
    DELETED_PEER = auto()


class Violation(NamedTuple):
    invariant: str
    key: str
    detail: str
    objects: list[dict]


def wait_for_convergence(find_violations, timeout_seconds):
    """Poll `find_violations` until it returns none twice in a row, and return [].

    If it still returns violations after `timeout_seconds`, return those.
    """
    deadline, success_count = time.monotonic() + timeout_seconds, 0
    while success_count < 2:
        time.sleep(2)
        violations = find_violations()
        if violations and time.monotonic() > deadline:
            return violations
        success_count = 0 if violations else success_count + 1
    return []


def find_state_violations(api, workloads):
    """Return the violations in the current cluster state, which further reconciles may resolve."""
    index = _index_objects(api)
    return [
        Violation(invariant, workload.key, detail, _flatten_objects(index[workload.key]))
        for workload in workloads
        for invariant, detail in _check_state(workload, index[workload.key])
    ]


def find_leaks(api):
    """Return a violation for each workload that still has managed objects. Call after deleting them all."""
    return [
        Violation(NO_LEAKS, key, "has managed objects after its deletion", _flatten_objects(objects))
        for key, objects in _index_objects(api, MANAGED_KINDS).items()
    ]


def find_history_violations(api, workloads, muster, campaign_user):
    """Return the violations that are permanent, using the pod deletions in the audit log."""
    index, violations = _index_objects(api), []
    muster_deletions = _index_pod_deletions(muster.control_plane, muster.user)
    injected_deletions = _index_pod_deletions(muster.control_plane, campaign_user)
    events = api.list("Event", fields="reason=Preempted")
    preempted_keys = {parse_workload_key(event["involvedObject"]["name"]) for event in events}
    for workload in workloads:
        objects, deletions = index[workload.key], muster_deletions[workload.key]
        # kube-scheduler preempts for a pod that bypassed the webhook, or that lost its node to a fault after
        # its release. Neither can happen in `trials`, which make no such exception.
        jobs = [] if workload.key in preempted_keys else objects["Job"]
        errors = [*_check_job_failure(job, injected_deletions[workload.key]) for job in jobs]
        errors += _check_domain(objects)
        if deletions and workload.objects[0]["kind"] == "Job" and workload.type not in EVICTABLE_TYPES:
            errors.append((NO_JOB_FAILURES, f"muster deleted the pods {[name for name, _ in deletions]}"))
        errors += _check_requeue_count(workload, objects, len(deletions))
        violations += [
            Violation(invariant, workload.key, detail, _flatten_objects(objects))
            for invariant, detail in errors
        ]
    return violations


def _index_objects(api, kinds=WORKLOAD_KINDS + MANAGED_KINDS):
    """Return {workload key: {kind: objects}}. Below, `objects` is one workload's value in this index."""
    index = collections.defaultdict(lambda: collections.defaultdict(list))
    for kind in kinds:
        for obj in api.list(kind):
            metadata = obj["metadata"]
            metadata.pop("managedFields", None)
            group_name = metadata.get("labels", {}).get(GROUP_LABEL) if kind in MANAGED_KINDS else None
            index[parse_workload_key(group_name or metadata["name"])][kind].append(obj)
    return index


def _index_pod_deletions(control_plane, user):
    """Return {workload key: [(pod name, timestamp)]} for the pods that `user` deleted or evicted."""
    deletions = collections.defaultdict(list)
    for event in control_plane.list_audit_events(user):
        target = event.get("objectRef", {})
        is_deletion = event["verb"] == "delete" or target.get("subresource") == "eviction"
        if is_deletion and target.get("resource") == "pods" and event["responseStatus"]["code"] < 300:
            pod_name = target["name"]
            deletions[parse_workload_key(pod_name)].append((pod_name, usage.parse_request_time(event)))
    return deletions


def _check_job_failure(job, injected_deletions):
    name, terminal_condition = job["metadata"]["name"], find_terminal_condition(job) or {}
    has_failed = _get_status(job).get("failed") or terminal_condition.get("type") == "Failed"
    created_at = datetime.fromisoformat(job["metadata"]["creationTimestamp"]).timestamp()
    has_node_fault = any(
        pod_name.rpartition("-")[0] == name and deleted_at >= created_at
        for pod_name, deleted_at in injected_deletions
    )
    # Check the spec, not the reason: if the Job controller's write is lost, an exceeded deadline is reported
    # with a different reason.
    if has_failed and not has_node_fault and "activeDeadlineSeconds" not in job["spec"]:
        yield NO_JOB_FAILURES, f"Job {name} failed, but none of its pods was on a deleted or drained node"


def _check_domain(objects):
    node_selectors = (pod["spec"].get("nodeSelector", {}) for pod in objects["Pod"] if _has_succeeded(pod))
    racks = {selector[RACK_LABEL] for selector in node_selectors if RACK_LABEL in selector}
    if len(racks) > 1:
        yield SINGLE_DOMAIN, f"ran in the racks {sorted(racks)}"


def _check_requeue_count(workload, objects, deleted_pod_count):
    suspension_count = workload.past_suspension_count + sum(map(count_suspensions, objects["Job"]))
    # An owner without a suspend field is evicted by deleting at least one pod.
    eviction_count = suspension_count + deleted_pod_count
    for gang in objects["Gang"]:
        status = _get_status(gang)
        requeue_count = max(
            status.get(key, {}).get("count", 0) for key in ("requeueState", "lastRequeueState")
        )
        # A node deletion can fail a Job after its last requeue is persisted but before it is suspended.
        missed_suspension_count = int(_has_finished_job(objects) and bool(_list_eviction_reasons(gang)))
        if requeue_count > eviction_count + missed_suspension_count:
            yield (
                NO_EXTRA_REQUEUES,
                f"has a requeue count of {requeue_count} after {eviction_count} evictions",
            )


def _check_state(workload, objects):
    statuses = [_get_status(gang) for gang in objects["Gang"]]
    is_done, phases = _is_done(workload, objects), [status.get("phase") for status in statuses]
    cause = None if is_done else _find_unfinished_cause(workload, objects)
    if not (is_done or cause):
        details = [(status.get("reason"), status.get("message")) for status in statuses]
        yield ALL_FINISHED, f"is unfinished, with the Gang phases {phases}: {details}"
    elif is_done and any(phase not in _get_final_phases(workload) for phase in phases):
        yield ALL_FINISHED, f"is done, but has the Gang phases {phases}"
    elif is_done and not phases and (objects["Deployment"] or objects["StatefulSet"]):
        yield ALL_FINISHED, "is running, but has no Gang"
    if any(map(is_gated, _list_active_pods(objects))) and cause is not UnfinishedCause.INCOMPLETE:
        yield NONE_BLOCKED, "has gated pods"
    is_suspended = any(
        job["spec"].get("suspend") and not find_terminal_condition(job) for job in objects["Job"]
    )
    if is_suspended and cause is not UnfinishedCause.INACTIVE:
        yield NONE_BLOCKED, "is suspended"
    yield from _check_managed_objects(objects, is_done)


def _get_final_phases(workload):
    if workload.type in ("deployment", "statefulset"):
        return ["Running"]
    # More bare pods could still join a group in which only some members ran while muster was down.
    return ["Succeeded", "Failed", *(["Gathering"] if workload.type in ("bare", "incomplete") else [])]


def _is_done(workload, objects):
    """Return whether `workload` has finished or, for a Deployment or StatefulSet, runs all its replicas."""
    if owners := objects["Deployment"] + objects["StatefulSet"]:
        return sum(map(is_running, objects["Pod"])) == len(objects["Pod"]) == owners[0]["spec"]["replicas"]
    return (
        len(objects["Job"]) == sum(obj["kind"] == "Job" for obj in workload.objects)
        and all(map(find_terminal_condition, objects["Job"]))
        and not _list_active_pods(objects)
    )


def _find_unfinished_cause(workload, objects):
    """Return why `workload` is unfinished, or None unless its Gang reports that cause correctly."""
    if len(objects["Gang"]) != 1:
        return None
    [gang], active_pods = objects["Gang"], _list_active_pods(objects)
    status = _get_status(gang)
    if workload.type in DEACTIVATION_REASONS:
        is_inactive = (
            not gang["spec"].get("active", True)
            and objects["Job"][0]["spec"]["suspend"]
            and not active_pods
            and status["phase"] == "Inactive"
            and _list_eviction_reasons(gang) in ([DEACTIVATION_REASONS[workload.type]], ["Deactivated"])
        )
        return UnfinishedCause.INACTIVE if is_inactive else None
    if workload.type == "coscheduled":
        parallelism = workload.objects[0]["spec"]["parallelism"]
        min_members = [pod_group["spec"]["minMember"] for pod_group in objects[PODGROUPS]]
        is_delegated = (
            min_members == [parallelism] and len(active_pods) == parallelism and status.get("reason")
        )
        return UnfinishedCause.FOREIGN_SCHEDULER if is_delegated else None
    if workload.type == "long" and _is_waiting_for_deleted_peer(objects):
        return UnfinishedCause.DELETED_PEER
    # A group is incomplete by design, or because a node deletion removed a bare pod or failed a Job.
    can_be_incomplete = workload.type in ("incomplete", "bare") or _has_finished_job(objects)
    # A bare pod that succeeded while muster was down still counts towards the quorum.
    succeeded_count = 0 if objects["Job"] else sum(map(_has_succeeded, objects["Pod"]))
    is_incomplete = (
        can_be_incomplete
        and status.get("reason") == "WaitingForPods"
        and status.get("pods") == len(active_pods)
        and (objects["Job"] or status.get("succeeded") == succeeded_count)
        and len(active_pods) + succeeded_count < gang["spec"]["minMembers"]
    )
    return UnfinishedCause.INCOMPLETE if is_incomplete else None


def _is_waiting_for_deleted_peer(objects):
    """A node fault can delete a pod as it succeeds. The Job counts it, but `sandbox/wait-for` does not."""
    running_count = sum(map(is_running, objects["Pod"]))
    return any(
        sum(map(_has_succeeded, objects["Pod"]))
        < _get_status(job).get("succeeded", 0)
        == job["spec"]["completions"] - running_count
        for job in objects["Job"]
    )


def _check_managed_objects(objects, is_done):
    if len(objects["Gang"]) > 1:
        yield NO_LEAKS, f"has {len(objects['Gang'])} Gangs"
    if objects["Gang"] and not any(objects[kind] for kind in WORKLOAD_KINDS):
        yield NO_LEAKS, "has a Gang but no pod or owner"
    if is_done and objects[PODGROUPS]:
        yield NO_LEAKS, "is finished but has a PodGroup"
    requests = objects["ProvisioningRequest"]
    if len(requests) > 1:
        yield NO_LEAKS, "has a superseded ProvisioningRequest"
    referenced_names = {
        pod_set["podTemplateRef"]["name"] for request in requests for pod_set in request["spec"]["podSets"]
    }
    if any(template["metadata"]["name"] not in referenced_names for template in objects["PodTemplate"]):
        yield NO_LEAKS, "has a PodTemplate that no ProvisioningRequest references"


def _list_eviction_reasons(gang):
    return [
        condition["reason"]
        for condition in _get_status(gang).get("conditions", [])
        if (condition["type"], condition["status"]) == ("Evicted", "True")
    ]


def _list_active_pods(objects):
    return [pod for pod in objects["Pod"] if pod["status"]["phase"] not in ("Succeeded", "Failed")]


def _has_finished_job(objects):
    return any(map(find_terminal_condition, objects["Job"]))


def _has_succeeded(pod):
    return pod["status"]["phase"] == "Succeeded"


def _get_status(obj):
    return obj.get("status", {})


def _flatten_objects(objects):
    return [*kind_objects for kind_objects in objects.values()]
