"""Minimal fakes of the Kubernetes components that act on a `FakeApi`. Each `sync_all` is one pass."""

from collections import Counter, defaultdict
from math import inf

from sandbox.manifests import GPU, build_owner_reference
from tests.support.fake_api import (
    ObjectId,
    find_true_condition,
    format_time,
    get_finalizers,
    is_finished,
    is_terminating,
    matches_selector,
    parse_time,
)
from webhook.api.quantity import parse_quantity

JOB_FINALIZER = "batch.kubernetes.io/job-tracking"
PREEMPTION_BY_SCHEDULER = "PreemptionByScheduler"
_DEFAULT_BACKOFF_LIMIT = 6
_SIGKILL_EXIT_CODE, _SIGTERM_EXIT_CODE = 137, 143


def get_uid(obj):
    return obj["metadata"]["uid"]


def get_owner_uid(obj):
    references = obj["metadata"].get("ownerReferences", ())
    return next((reference["uid"] for reference in references if reference.get("controller")), None)


def get_node_name(pod):
    return pod["spec"].get("nodeName", "")


def get_nominated_node(pod):
    return pod["status"].get("nominatedNodeName", "")


def get_priority(pod):
    return pod["spec"].get("priority", 0)


def has_job_finalizer(pod):
    return JOB_FINALIZER in get_finalizers(pod)


def is_active(pod):
    return not (is_finished(pod) or is_terminating(pod))


def is_job_finished(job):
    return bool(find_true_condition(job, "Complete") or find_true_condition(job, "Failed"))


def compute_requests(pod):
    """Return the sum of the containers' requests, in the units of `parse_quantity`."""
    requests = Counter(pods=1)
    for container in pod["spec"]["containers"]:
        resources = container.get("resources", {})
        for name, text in (resources.get("limits", {}) | resources.get("requests", {})).items():
            requests[name] += parse_quantity(name, text)
    return requests


def list_owned_pods(api, owner):
    return [pod for pod in api.list_objects("v1", "pods") if get_owner_uid(pod) == get_uid(owner)]


def build_owned_pod(owner, labels=None):
    """Return a pod from the template of the stored object `owner`, with the additional `labels`."""
    template = owner["spec"]["template"]
    metadata = template["metadata"] | {
        "generateName": f"{owner['metadata']['name']}-",
        "namespace": owner["metadata"]["namespace"],
        "labels": template["metadata"].get("labels", {}) | (labels or {}),
        "ownerReferences": [build_owner_reference(owner)],
    }
    if owner["kind"] == "Job":
        metadata["finalizers"] = [JOB_FINALIZER]
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": template["spec"]}


def _scale_pods(api, owner, desired_count, delete_pod):
    """Create or delete pods until `owner` has `desired_count` active ones. Unbound pods are deleted first."""
    pods = sorted(filter(is_active, list_owned_pods(api, owner)), key=lambda pod: not get_node_name(pod))
    for pod in pods[desired_count:]:
        delete_pod(pod)
    for _ in range(desired_count - len(pods)):
        api.create_object(build_owned_pod(owner))


class FakeJobController:
    """Counts each pod that ends, or that anyone else deletes, while it has `JOB_FINALIZER`.

    Replacements have no backoff delay. A deleted pod that has stopped loses the finalizer at once, so that it
    is removed without a sync, and is counted at the next one.
    """

    def __init__(self, api):
        self._api = api
        # By Job UID: the pods that were removed since its last sync, in their last state.
        self._removed_pods = defaultdict(list)
        api.change_hooks.append(self._release_removed_pod)

    def sync_all(self):
        for job in self._api.list_objects("batch/v1", "jobs"):
            self.sync_job(job)

    def sync_job(self, job):
        job = self._api.get_object(job)
        if is_job_finished(job):
            return
        spec, now = job["spec"], format_time(self._api.clock())
        pods = [*self._removed_pods.pop(get_uid(job), ()), *list_owned_pods(self._api, job)]
        status = self._count_ended_pods(job, pods)
        desired_count, condition = 0, {"status": "True", "lastTransitionTime": now}
        completions = spec.get("completions")
        if completions is None:
            # A work queue creates no pod after a success, and is complete when its last pod has ended.
            active_count = sum(map(is_active, list_owned_pods(self._api, job)))
            completions = status["succeeded"] + active_count if status["succeeded"] else spec["parallelism"]
        if reason := self._find_failure_reason(job, pods, status["failed"]):
            _scale_pods(self._api, job, 0, self._delete_pod)
            has_stopped = all(map(is_finished, list_owned_pods(self._api, job)))
            status["conditions"] = [
                condition | {"type": condition_type, "reason": reason}
                for condition_type in ("FailureTarget", "Failed")[: 1 + has_stopped]
                if not find_true_condition(job, condition_type)
            ]
        elif status["succeeded"] >= completions:
            status["conditions"] = [condition | {"type": "Complete"}]
        elif spec.get("suspend"):
            status["startTime"] = None
        else:
            status["startTime"] = job.get("status", {}).get("startTime") or now
            desired_count = min(spec["parallelism"], completions - status["succeeded"])
            if _should_await_stopped_pods(job):
                stopping_pods = [pod for pod in list_owned_pods(self._api, job) if not is_finished(pod)]
                desired_count = max(0, desired_count - sum(map(is_terminating, stopping_pods)))
        self._api.patch_status(job, **status)
        _scale_pods(self._api, job, desired_count, self._delete_pod)

    def _count_ended_pods(self, job, pods):
        """Return the new `succeeded` and `failed` of `job`, and remove the counted pods' finalizers."""
        counts = {field: job.get("status", {}).get(field, 0) for field in ("succeeded", "failed")}
        for pod in filter(has_job_finalizer, pods):
            is_deleted = is_terminating(pod) and not _should_await_stopped_pods(job)
            if is_finished(pod) or is_deleted or _is_deleted_and_stopped(pod):
                if pod["status"]["phase"] == "Succeeded":
                    counts["succeeded"] += 1
                else:
                    counts["failed"] += _find_failure_action(job, pod) != "Ignore"
                self._remove_finalizer(pod)
        return counts

    def _find_failure_reason(self, job, pods, failed_count):
        spec, started_at = job["spec"], job.get("status", {}).get("startTime")
        if condition := find_true_condition(job, "FailureTarget"):
            return condition["reason"]
        # A FailJob rule also applies to pods without the finalizer.
        if any(_find_failure_action(job, pod) == "FailJob" for pod in pods):
            return "PodFailurePolicy"
        if failed_count > spec.get("backoffLimit", _DEFAULT_BACKOFF_LIMIT):
            return "BackoffLimitExceeded"
        run_seconds = self._api.clock() - parse_time(started_at) if started_at else -inf
        if not spec.get("suspend") and run_seconds >= spec.get("activeDeadlineSeconds", inf):
            return "DeadlineExceeded"
        return None

    def _delete_pod(self, pod):
        self._remove_finalizer(pod)
        self._api.delete_object(pod)

    def _remove_finalizer(self, pod):
        if self._api.find_object(pod):
            patch = {"metadata": {"$deleteFromPrimitiveList/finalizers": [JOB_FINALIZER]}}
            self._api.patch_object(pod, patch, is_strategic=True)

    def _release_removed_pod(self, change):
        if change.target.plural != "pods" or not (pod := change.new):
            # Only a FailJob rule can apply to a pod that is removed without the finalizer.
            if change.target.plural == "pods" and change.old["status"]["phase"] == "Failed":
                self._removed_pods[get_owner_uid(change.old)].append(change.old)
            return
        if has_job_finalizer(pod) and _is_deleted_and_stopped(pod):
            name = pod["metadata"]["ownerReferences"][0]["name"]
            job = self._api.find_object(ObjectId("batch/v1", "jobs", change.target.namespace, name))
            # A test that removes a suspended Job's active pod acts in place of this controller.
            if job and not (job["spec"].get("suspend") and is_active(change.old)):
                self._removed_pods[get_uid(job)].append(pod)
            self._remove_finalizer(pod)


def _is_deleted_and_stopped(pod):
    return pod["metadata"].get("deletionGracePeriodSeconds") == 0


def _should_await_stopped_pods(job):
    return "podFailurePolicy" in job["spec"] or job["spec"].get("podReplacementPolicy") == "Failed"


def _find_failure_action(job, pod):
    """Return the action of the first `podFailurePolicy` rule that matches `pod`, if it has failed."""
    if pod["status"]["phase"] != "Failed":
        return None
    states = (container["state"] for container in pod["status"].get("containerStatuses", ()))
    exit_codes = {state["terminated"]["exitCode"] for state in states if "terminated" in state} - {0}
    for rule in job["spec"].get("podFailurePolicy", {}).get("rules", ()):
        if term := rule.get("onExitCodes"):
            is_match = any((code in term["values"]) == (term["operator"] == "In") for code in exit_codes)
        else:
            is_match = any(find_true_condition(pod, pattern["type"]) for pattern in rule["onPodConditions"])
        if is_match:
            return rule["action"]
    return None


class FakeReplicaSetController:
    def __init__(self, api):
        self._api = api

    def sync_all(self):
        for replica_set in self._api.list_objects("apps/v1", "replicasets"):
            _scale_pods(self._api, replica_set, replica_set["spec"]["replicas"], self._api.delete_object)


class FakeDisruptionController:
    """Maintains the status of each PodDisruptionBudget that has an integer `minAvailable`."""

    def __init__(self, api):
        self._api = api

    def sync_all(self):
        for pdb in self._api.list_objects("policy/v1", "poddisruptionbudgets"):
            if (desired_count := pdb["spec"].get("minAvailable")) is None:
                continue
            healthy_count = sum(
                matches_selector(pdb["spec"]["selector"], pod["metadata"].get("labels", {}))
                for pod in self._api.list_objects("v1", "pods", pdb["metadata"]["namespace"])
                if is_active(pod) and find_true_condition(pod, "Ready")
            )
            self._api.patch_status(
                pdb,
                currentHealthy=healthy_count,
                desiredHealthy=desired_count,
                disruptionsAllowed=max(0, healthy_count - desired_count),
            )


class FakeKubeScheduler:
    """Filters by requests, nominations, node selectors, node affinity, volumes and NoSchedule taints.

    It preempts as the DefaultPreemption plugin does, but ignores budgets. It has no tolerations.
    """

    def __init__(self, api):
        self._api = api
        # Pods that fit on no node, as if for a constraint that muster does not model.
        self.unschedulable_uids = set()

    def sync_all(self):
        """Bind each pending pod to its nominated node if it fits there, or else to the emptiest node."""
        pods = [
            pod
            for pod in self._api.list_objects("v1", "pods")
            if is_active(pod) and not (get_node_name(pod) or pod["spec"].get("schedulingGates"))
        ]
        free = self.compute_free_resources() if pods else {}
        for pod in sorted(pods, key=get_priority, reverse=True):
            self._schedule_pod(self._api.get_object(pod), free)

    def compute_free_resources(self):
        """Return a Counter of the unallocated resources of each node, by name."""
        free = {
            node["metadata"]["name"]: Counter(
                {name: parse_quantity(name, text) for name, text in node["status"]["allocatable"].items()}
            )
            for node in self._api.list_objects("v1", "nodes")
        }
        for pod in self._api.list_objects("v1", "pods"):
            if get_node_name(pod) in free and not is_finished(pod):
                free[get_node_name(pod)].subtract(compute_requests(pod))
        return free

    def mark_unschedulable(self, pod, message):
        condition = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": message}
        return self._api.patch_status(pod, conditions=[condition])

    def list_matching_nodes(self, pod):
        """Return the names of the nodes that `pod` could use if they were empty."""
        affinity = pod["spec"].get("affinity", {}).get("nodeAffinity", {})
        selectors = [affinity.get("requiredDuringSchedulingIgnoredDuringExecution")]
        for volume in pod["spec"].get("volumes", ()):
            if source := volume.get("persistentVolumeClaim"):
                selectors.append(self._find_claim_selector(pod["metadata"]["namespace"], source["claimName"]))
        return [
            node["metadata"]["name"]
            for node in self._api.list_objects("v1", "nodes")
            if get_uid(pod) not in self.unschedulable_uids
            and pod["spec"].get("nodeSelector", {}).items() <= node["metadata"]["labels"].items()
            and not node["spec"].get("unschedulable")
            and not any(taint["effect"] == "NoSchedule" for taint in node["spec"]["taints"])
            and all(_matches_node_selector(selector, node) for selector in selectors if selector)
        ]

    def _find_claim_selector(self, namespace, name):
        """Return the NodeSelector of the claim's volume, or None if it may be used on any node."""
        no_nodes = {"nodeSelectorTerms": []}
        claim = self._api.find_object(ObjectId("v1", "persistentvolumeclaims", namespace, name))
        if claim is None or is_terminating(claim):
            return no_nodes
        if volume_name := claim["spec"].get("volumeName"):
            volume = self._api.find_object(ObjectId("v1", "persistentvolumes", name=volume_name))
            return volume["spec"].get("nodeAffinity", {}).get("required") if volume else no_nodes
        class_id = ObjectId("storage.k8s.io/v1", "storageclasses", name=claim["spec"].get("storageClassName"))
        binding_mode = (self._api.find_object(class_id) or {}).get("volumeBindingMode")
        return None if binding_mode == "WaitForFirstConsumer" else no_nodes

    def _schedule_pod(self, pod, free):
        """Bind `pod` and subtract its requests from `free`, or else preempt for it."""
        requests = compute_requests(pod)
        # By node: what is left once it has `pod` and the nominated pods of no lower priority, gated or not.
        remaining = {name: free[name].copy() for name in self.list_matching_nodes(pod)}
        for resources in remaining.values():
            resources.subtract(requests)
        for nominee in self._list_nominated_pods(remaining):
            if get_uid(nominee) != get_uid(pod) and get_priority(nominee) >= get_priority(pod):
                remaining[get_nominated_node(nominee)].subtract(compute_requests(nominee))
        node_names = [name for name, resources in remaining.items() if _has_no_deficit(resources, requests)]
        if not node_names:
            self.mark_unschedulable(pod, "no node fits")
            self._preempt_pods(pod, remaining)
            return
        if (node_name := get_nominated_node(pod)) not in node_names:
            node_name = max(node_names, key=lambda name: free[name][GPU])
        self._api.bind_pod(pod, node_name)
        free[node_name].subtract(requests)

    def _list_nominated_pods(self, node_names):
        return [
            pod
            for pod in self._api.list_objects("v1", "pods")
            if get_nominated_node(pod) in node_names and not get_node_name(pod) and is_active(pod)
        ]

    def _preempt_pods(self, pod, remaining):
        """Delete the victims on the best node of `remaining` and nominate it, or clear the nomination."""
        if pod["spec"].get("preemptionPolicy") == "Never":
            return
        candidates = {name: [] for name in remaining}
        for other in self._api.list_objects("v1", "pods"):
            is_candidate = get_priority(other) < get_priority(pod) and not is_finished(other)
            if is_candidate and get_node_name(other) in candidates:
                candidates[get_node_name(other)].append(other)
        if any(map(is_preempted_by_scheduler, candidates.get(get_nominated_node(pod), ()))):
            return
        victims_by_node = {
            name: victims
            for name, pods in candidates.items()
            if (victims := _select_victims(pods, remaining[name], compute_requests(pod)))
        }
        node_name = min(victims_by_node, key=lambda name: _rank_victims(victims_by_node[name]), default=None)
        self._api.patch_status(pod, nominatedNodeName=node_name)
        for victim in victims_by_node.get(node_name, ()):
            if not is_terminating(victim):
                self._api.disrupt_pod(victim, PREEMPTION_BY_SCHEDULER)
        for nominee in self._list_nominated_pods({node_name}):
            if get_priority(nominee) < get_priority(pod):
                self._api.patch_status(nominee, nominatedNodeName=None)


def is_preempted_by_scheduler(pod):
    condition = find_true_condition(pod, "DisruptionTarget")
    return is_terminating(pod) and bool(condition) and condition["reason"] == PREEMPTION_BY_SCHEDULER


def _has_no_deficit(remaining, requests):
    return all(remaining[name] >= 0 for name in requests)


def _select_victims(candidates, remaining, requests):
    """Remove all `candidates`, then reprieve each that fits: highest priority first, then the oldest."""
    remaining, victims = remaining.copy(), []
    for pod in candidates:
        remaining.update(compute_requests(pod))
    if not _has_no_deficit(remaining, requests):
        return []
    for pod in sorted(candidates, key=get_priority, reverse=True):
        remaining.subtract(compute_requests(pod))
        if not _has_no_deficit(remaining, requests):
            remaining.update(compute_requests(pod))
            victims.append(pod)
    return victims


def _rank_victims(victims):
    """kube-scheduler prefers the lowest maximum priority, then the fewest victims, then the lowest sum."""
    priorities = list(map(get_priority, victims))
    return max(priorities), len(victims), sum(priorities)


def _matches_node_selector(selector, node):
    metadata = node["metadata"]
    return any(
        matches_selector({"matchExpressions": term.get("matchExpressions", ())}, metadata["labels"])
        and matches_selector(
            {"matchExpressions": term.get("matchFields", ())}, {"metadata.name": metadata["name"]}
        )
        for term in selector["nodeSelectorTerms"]
    )


class FakeKubelet:
    """Enforces `activeDeadlineSeconds` and grace periods, and follows `sandbox.manifests.KUBELET_OPTIONS`.

    It ignores the options `wait_for` and `peers`, and restarts no container.
    """

    def __init__(self, api):
        self._api = api

    def sync_all(self):
        for pod in self._api.list_objects("v1", "pods"):
            if get_node_name(pod):
                self.sync_pod(pod)

    def sync_pod(self, pod):
        options, status = pod["metadata"].get("annotations", {}), pod["status"]
        age_seconds = self._api.clock() - parse_time(status["startTime"]) if "startTime" in status else 0
        init_seconds = float(options.get("sandbox/init-seconds", 0))
        if is_terminating(pod):
            self._terminate_pod(pod, options)
        elif is_finished(pod):
            return
        elif age_seconds >= pod["spec"].get("activeDeadlineSeconds", inf):
            self.finish_pod(pod, "Failed", _SIGTERM_EXIT_CODE, reason="DeadlineExceeded")
        elif status["phase"] == "Pending" and age_seconds < init_seconds:
            self._set_states(pod, {"running": {}}, {"waiting": {"reason": "PodInitializing"}})
        elif status["phase"] == "Pending":
            self.start_pod(pod, is_ready=options.get("sandbox/ready") != "false")
        elif age_seconds >= init_seconds + float(options.get("sandbox/run-seconds", inf)):
            exit_code = int(options.get("sandbox/exit-code", 0))
            self.finish_pod(pod, "Failed" if exit_code else "Succeeded", exit_code)

    def start_pod(self, pod, *, is_ready=True):
        conditions = [{"type": "Ready", "status": str(is_ready)}]
        init_state = {"terminated": {"exitCode": 0}}
        return self._set_states(pod, init_state, {"running": {}}, phase="Running", conditions=conditions)

    def finish_pod(self, pod, phase="Succeeded", exit_code=None, **status):
        """`exit_code` defaults to 0 if `phase` is Succeeded, and otherwise to 1."""
        state = {"terminated": {"exitCode": int(phase == "Failed") if exit_code is None else exit_code}}
        return self._api.patch_status(
            pod,
            phase=phase,
            conditions=[{"type": "Ready", "status": "False"}],
            containerStatuses=_build_container_statuses(pod, "containers", state),
            **status,
        )

    def _terminate_pod(self, pod, options):
        """A deleted pod reaches a terminal phase before it is removed."""
        grace_seconds = pod["metadata"]["deletionGracePeriodSeconds"]
        stop_seconds = float(options.get("sandbox/terminate-seconds", 0))
        deleted_at = parse_time(pod["metadata"]["deletionTimestamp"]) - grace_seconds
        if not is_finished(pod):
            if self._api.clock() < deleted_at + min(stop_seconds, grace_seconds):
                return
            exit_code = int(options.get("sandbox/terminate-exit-code", _SIGTERM_EXIT_CODE))
            exit_code = _SIGKILL_EXIT_CODE if stop_seconds > grace_seconds else exit_code
            self.finish_pod(pod, "Failed" if exit_code else "Succeeded", exit_code)
        self._api.delete_object(pod, grace_seconds=0)

    def _set_states(self, pod, init_state, state, **status):
        """Set the ContainerState of every init container and every container, and start `pod`'s clock."""
        return self._api.patch_status(
            pod,
            startTime=self._api.get_object(pod)["status"].get("startTime") or format_time(self._api.clock()),
            initContainerStatuses=_build_container_statuses(pod, "initContainers", init_state),
            containerStatuses=_build_container_statuses(pod, "containers", state),
            **status,
        )


def _build_container_statuses(pod, field, state):
    return [{"name": container["name"], "state": state} for container in pod["spec"].get(field, ())] or None
