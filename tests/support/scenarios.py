"""Common steps and queries of tests on a `FakeCluster`. `key` is always a group's key."""

from collections import Counter

from sandbox.manifests import build_job, build_object, build_pod, build_replicaset
from tests.support.fake_api import ObjectId
from tests.support.fake_cluster import is_gated
from tests.support.fake_controllers import get_node_name, get_owner_uid, get_uid, is_active
from webhook.api import names
from webhook.api.gang import CONDITION_EVICTED
from webhook.api.meta import Key
from webhook.kube.client import ApiError

ALL_MEMBERS = {"min-members": "all"}
HOUR_SECONDS = 3600


def submit_gang(cluster, size, settings=None, pod_count=None, **options):
    """Submit a Job whose quorum is all its pods. Each requests 1 GPU unless `options` has `gpus`."""
    manifest = build_job("job-", size, settings=ALL_MEMBERS | (settings or {}), **{"gpus": 1} | options)
    return cluster.submit_workload(manifest, pod_count)


def submit_single(cluster, settings=None, **options):
    """Submit a Job with one pod, which requests 1 GPU unless `options` has `gpus`."""
    return cluster.submit_workload(build_job("single-", 1, settings=settings, **{"gpus": 1} | options))


def submit_array(cluster, size, settings=None, **options):
    """Submit a Job whose pods queue one by one. Each requests 1 GPU unless `options` has `gpus`."""
    return cluster.submit_workload(build_job("array-", size, settings=settings, **{"gpus": 1} | options))


def submit_service(cluster, size, settings=None, **options):
    """Submit a ReplicaSet. Each pod requests 1 GPU unless `options` has `gpus`."""
    return cluster.submit_workload(
        build_replicaset("service-", size, settings=settings, **{"gpus": 1} | options)
    )


def submit_pod(cluster, settings=None, **options):
    """Submit a standalone pod, which requests 1 GPU unless `options` has `gpus`."""
    return cluster.get_group_key(cluster.create_object(build_pod(settings=settings, **{"gpus": 1} | options)))


def create_budget(cluster, labels, allowed_count):
    """Create a PodDisruptionBudget of the pods with `labels`, whose status no controller maintains."""
    spec, status = {"selector": {"matchLabels": labels}}, {"disruptionsAllowed": allowed_count}
    return cluster.create_object(
        build_object("policy/v1", "PodDisruptionBudget", "budget-", spec=spec, status=status)
    )


def patch_settings(cluster, obj, settings):
    """Set the `muster.dev/<key>` annotations of `obj`. A value of None removes one."""
    annotations = {names.PREFIX + key: value for key, value in settings.items()}
    cluster.api.patch_object(obj, {"metadata": {"annotations": annotations}})


def create_bound_pod(cluster, node_name, gpus, **options):
    return cluster.create_object(build_pod(gpus=gpus, node_name=node_name, **options))


def create_foreign_pod(cluster, **options):
    """Create a pod in a namespace that is outside muster's scope."""
    cluster.set_namespace("foreign", enabled=False)
    return cluster.create_object(build_pod(namespace="foreign", **options))


def build_priority_options(priority, **pod_spec):
    return {"pod_spec": {"priority": priority, **pod_spec}}


def advance_clock_to(cluster, timestamp):
    assert timestamp >= cluster.now
    cluster.advance_clock(timestamp - cluster.now)


def list_node_names(cluster):
    return [node["metadata"]["name"] for node in cluster.api.list_objects("v1", "nodes")]


def delete_node(cluster, name):
    cluster.api.delete_object(ObjectId("v1", "nodes", name=name))


def list_workloads(cluster, key):
    return [
        cluster.api.get_object(ObjectId(workload.kind.api_version, workload.kind.plural, *workload.key))
        for workload in cluster.get_state(key).workloads
    ]


def get_workload(cluster, key):
    (workload,) = list_workloads(cluster, key)
    return workload


def set_suspended(cluster, key, is_suspended):
    """Suspend or resume the group's Job, as its user would."""
    cluster.api.patch_object(get_workload(cluster, key), {"spec": {"suspend": is_suspended}})


def delete_workload(cluster, key):
    """Delete the group's workload, and its pods as the garbage collector would."""
    cluster.api.delete_object(get_workload(cluster, key))
    remove_pods(cluster, cluster.list_pods(key))


def set_condition(cluster, workload, condition_type, **fields):
    cluster.api.patch_status(workload, conditions=[{"type": condition_type, "status": "True", **fields}])


def ungate_pods(cluster, pods):
    """Remove muster's gate without an admission: as a user would, or a leader that then crashed."""
    patch = {"spec": {"schedulingGates": [{"name": names.GATE, "$patch": "delete"}]}}
    for pod in pods:
        cluster.api.patch_object(pod, patch, is_strategic=True)


def bind_pods(cluster, pods, node_name="node-0"):
    """Ungate and bind `pods`, whatever muster has decided."""
    ungate_pods(cluster, pods)
    for pod in pods:
        cluster.api.bind_pod(pod, node_name)


def start_pods(cluster, pods):
    for pod in pods:
        cluster.kubelet.start_pod(pod)


def finish_pods(cluster, pods, phase="Succeeded"):
    for pod in pods:
        cluster.kubelet.finish_pod(pod, phase)


def remove_pods(cluster, pods):
    for pod in pods:
        cluster.remove_pod(pod)


def replace_pods(cluster, key, pods=None):
    """Remove `pods`, by default all of the group's, and create a replacement for each."""
    owner_by_uid = {get_uid(workload): workload for workload in list_workloads(cluster, key)}
    for pod in cluster.list_pods(key) if pods is None else pods:
        cluster.remove_pod(pod)
        cluster.create_pods(owner_by_uid[get_owner_uid(pod)])


def release_gang(cluster, manifest):
    """Submit `manifest`, and reconcile it so that its pods are ungated. Return its group's key."""
    key = cluster.submit_workload(manifest)
    assert cluster.sync_status(key).phase == "Starting"
    cluster.reconcile(key)
    return key


def start_group(cluster, key):
    """Reconcile the group, and run its admitted pods on the nodes of their admission. Return `key`."""
    status = cluster.sync_status(key)
    admissions = get_admissions(cluster, key)
    assert admissions, status.message
    cluster.reconcile(key)
    for pod in cluster.list_pods(key):
        if not (is_gated(pod) or get_node_name(pod)):
            cluster.api.bind_pod(pod, admissions[get_uid(pod)].node_name)
            cluster.kubelet.start_pod(pod)
    cluster.sync_status(key)
    return key


def run_steps(cluster, step_count=5, seconds=1):
    for _ in range(step_count):
        cluster.step(seconds)


def step_until(cluster, predicate, max_step_count=30):
    """Run steps of 1 s until `predicate()` is true."""
    for _ in range(max_step_count):
        if predicate():
            return
        cluster.step()
    statuses = [gang.status for gang in cluster.manager.store.gangs.values()]
    assert predicate(), [(status.phase, status.reason, status.message) for status in statuses]


def step_until_running(cluster, key):
    """Run steps until the group has pods, all of them run, and its Gang shows that. Return `key`."""

    def is_running():
        active_count = sum(map(is_active, cluster.list_pods(key)))
        return 0 < active_count == len(list_running_pods(cluster, key))

    step_until(cluster, is_running)
    cluster.reconcile(key)
    cluster.sync_status(key)
    return key


def list_running_pods(cluster, key):
    return [pod for pod in cluster.list_pods(key) if is_active(pod) and pod["status"]["phase"] == "Running"]


def count_stopped_pods(cluster):
    """Return how many bound pods have been deleted or have failed so far, by group."""
    return Counter(
        Key(target.namespace, old["metadata"].get("labels", {}).get(names.GROUP, ""))
        for target, _, old, new in cluster.api.changes
        if target.plural == "pods" and old and get_node_name(old) and is_active(old)
        if new is None or not (is_active(new) or new["status"]["phase"] == "Succeeded")
    )


def count_failures(cluster, key):
    """Return how many pods the group's Job has counted against its `backoffLimit`."""
    return get_workload(cluster, key).get("status", {}).get("failed", 0)


def finish_job(cluster, key):
    finish_pods(cluster, cluster.list_pods(key))
    set_condition(cluster, get_workload(cluster, key), "Complete")


def run_job(cluster, key, duration_seconds):
    start_group(cluster, key)
    cluster.advance_clock(duration_seconds)
    finish_job(cluster, key)
    cluster.run_cycle()


def start_preemption(cluster, key):
    """Reconcile the preemptor, which stores its preemption and so allows the eviction of its victims."""
    cluster.reconcile(key)
    assert cluster.find_gang(key).status.preemption.active
    return key


def enforce_eviction(cluster, key):
    """Reconcile the evicted group, which suspends its Job, and remove its pods."""
    cluster.reconcile(key)
    assert get_workload(cluster, key)["spec"]["suspend"]
    remove_pods(cluster, cluster.list_pods(key))


def reject_pod_patches(cluster, namespace, code, message):
    """Reject muster's patches of the pods in `namespace`. Return the hook in `api.request_hooks`."""

    def reject_request(request):
        target = request.target
        if (request.method, target.plural, target.namespace) == ("PATCH", "pods", namespace):
            raise ApiError(code, message)

    cluster.api.request_hooks.append(reject_request)
    return reject_request


def list_reconcile_writes(cluster, key, plural):
    """Reconcile the group, and return the write requests that this sent to the resource `plural`."""
    request_count = len(cluster.api.requests)
    cluster.reconcile(key)
    requests = cluster.api.requests[request_count:]
    return [request for request in requests if request.is_write and request.target.plural == plural]


def list_evicted_pods(cluster, key):
    """Reconcile the group, and return the sorted names of the pods that this evicted or deleted."""
    requests = list_reconcile_writes(cluster, key, "pods")
    return sorted(request.target.name for request in requests if request.method != "PATCH")


def get_admissions(cluster, key):
    """Run a cycle, and return the `PodAdmission` of each admitted pod that is not bound yet, by UID."""
    cluster.run_cycle()
    return cluster.manager.driver.sync_group(key).admissions


def list_admitted_nodes(cluster, key):
    """Run a cycle, and return the sorted node names of the group's admitted pods."""
    return sorted(admission.node_name for admission in get_admissions(cluster, key).values())


def find_wait(cluster, key):
    """Run a cycle, and return the group's `Wait`, or None."""
    cluster.run_cycle()
    return cluster.manager.driver.build_context(key).wait


def get_reserved_nodes(cluster):
    """Run a cycle, and return the node names of the unexpired reservations, by group."""
    nodes_by_group = {}
    for entry_key, reservation in cluster.run_cycle().reservations.items():
        if cluster.now < reservation.expires_at:
            nodes_by_group.setdefault(entry_key.group_key, set()).update(reservation.node_names)
    return nodes_by_group


def get_eviction_reason(status):
    """Return the reason of the true Evicted condition, which `status.reason` must equal."""
    reason = status.find_true_condition(CONDITION_EVICTED).reason
    assert status.reason == reason
    return reason
