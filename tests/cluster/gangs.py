"""Manifest builders, waits and assertions for tests of gangs.

`target` is a stored workload, pod or Gang, or a group name, as in `NamespaceFixture`.
"""

import contextlib
import datetime
import json

from sandbox import manifests
from sandbox.api import ApiError, assert_consistently, wait_until
from sandbox.namespace import GROUP_LABEL, is_gated, is_running

ALL_MEMBERS = {"min-members": "all"}
# The gang is released even if it does not fit, and then reaches its schedule timeout.
SKIP_CAPACITY_CHECK = {"wait-for-room": False}
SUSPENDED_FOR_ANNOTATION = "muster.dev/suspended-for"
MISSING_CLAIM_SPEC = {"volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "missing"}}]}
# The timeout for a gang to start despite another. Far below any muster timeout that would free the capacity.
UNBLOCK_TIMEOUT_SECONDS = 20


def build_gang_job(name, size, settings=None, **options):
    """Return an all-or-nothing Job of `size` pods, with one GPU each unless `options` sets `gpus`."""
    return manifests.build_job(name, size, settings=ALL_MEMBERS | (settings or {}), **{"gpus": 1} | options)


def build_member_pod(group, size, settings=None, **options):
    """Return one bare pod of the named `group`, with one GPU unless `options` sets `gpus`."""
    settings = {"group": group, "group-size": size} | (settings or {})
    return manifests.build_pod(f"{group}-", settings=settings, **{"gpus": 1} | options)


def set_gpu_limit(template):
    template["spec"]["containers"][0]["resources"] = {"limits": {manifests.GPU: "1"}}


def start_unqueued_job(namespace, pod_count, name="blocker", **options):
    """Start a Job that bypasses the queue and uses one GPU per pod until `namespace.finish_pods`."""
    job = namespace.create(
        manifests.build_job(name, pod_count, **{"gpus": 1, "settings": {"queue": False}} | options)
    )
    namespace.wait_for_pods(job, pod_count, is_running)
    return job


def assert_stays_gated(namespace, target, pod_count, message=None, phase="Queued"):
    """Wait for `phase` and `message`, assert that `pod_count` pods stay gated, and return the Gang."""
    namespace.wait_for_pods(target, pod_count, is_gated)
    gang = namespace.wait_for_phase(target, phase, message)
    assert_consistently(
        lambda: list(map(is_gated, namespace.list_pods(target, is_unfinished))),
        0.5,
        predicate=([True] * pod_count).__eq__,
    )
    return gang


def is_unfinished(pod):
    return pod["status"]["phase"] in ("Pending", "Running") and "deletionTimestamp" not in pod["metadata"]


def find_true_condition(obj, condition_type):
    """Return the condition of `condition_type` if its status is "True", else None."""
    conditions = obj.get("status", {}).get("conditions", [])
    for condition in conditions:
        if condition["type"] == condition_type and condition["status"] == "True":
            return condition
    return None


def get_phase(gang):
    """Return `status.phase`, or None before the first status write."""
    return gang.get("status", {}).get("phase")


def get_requeue_count(gang, status_field="lastRequeueState"):
    return gang.get("status", {}).get(status_field, {}).get("count", 0)


def wait_for_completion(namespace, job, timeout=30):
    """Wait for the Complete condition of `job`, and return its status."""
    return wait_until(
        lambda: {"status": namespace.api.get(job)["status"]},
        timeout,
        predicate=lambda current: find_true_condition(current, "Complete"),
        description=f"the Job {get_name(job)} to complete",
    )["status"]


def wait_for_eviction(namespace, target, reason, phase="Backoff"):
    return namespace.wait_for_gang(
        target, lambda gang: (find_true_condition(gang, "Evicted") or {}).get("reason") == reason, phase=phase
    )


def wait_for_suspension(namespace, job, suspended=True):
    """Wait until both `spec.suspend` and the presence of muster's annotation on `job` equal `suspended`."""

    def get_state():
        current = namespace.api.get(job)
        return current["spec"]["suspend"], SUSPENDED_FOR_ANNOTATION in current["metadata"].get(
            "annotations", {}
        )

    wait_until(
        get_state, predicate=lambda state: state == (suspended, suspended), description=f"suspend={suspended}"
    )


def wait_for_outcomes(muster, namespace, count):
    """Wait for `count` attempts to be logged, and return their sorted (workload, outcome, devices)."""

    def list_attempt_logs():
        lines = map(json.loads, muster.wait_for_leader().read_logs().split("\n")[:-1])
        attempts = [line for line in lines if line["message"] == "attempt ended"]
        return [attempt for attempt in attempts if attempt["namespace"] == namespace.name]

    attempts = wait_until(list_attempt_logs, predicate=lambda attempts: len(attempts) >= count)
    return sorted((attempt["workload"], attempt["outcome"], attempt["devices"]) for attempt in attempts)


def set_gang_active(namespace, target, active=True):
    namespace.api.patch(namespace.find_gang(target), {"spec": {"active": active}})


def fail_pod_without_backoff(namespace, pod):
    """Fail `pod` with an old `finishedAt`, since the Job controller delays a replacement by 10 s from it."""
    state = {"terminated": {"exitCode": 1, "finishedAt": "2020-01-01T00:00:00Z"}}
    container = namespace.api.get(pod)["status"]["containerStatuses"][0] | {"state": state, "ready": False}
    namespace.api.patch_status(pod, {"phase": "Failed", "containerStatuses": [container]})


def get_name(obj):
    return obj["metadata"]["name"]


def get_group_name(pod):
    return pod["metadata"]["labels"][GROUP_LABEL]


def get_node_names(pods):
    return {pod["spec"]["nodeName"] for pod in pods}


def get_uids(objects):
    return {obj["metadata"]["uid"] for obj in objects}


def get_resource_version(obj):
    """Return `resourceVersion` as an int. All kinds share one etcd here, so it orders all writes."""
    return int(obj["metadata"]["resourceVersion"])


def compute_elapsed_seconds(earlier, later):
    return (datetime.datetime.fromisoformat(later) - datetime.datetime.fromisoformat(earlier)).total_seconds()


def list_object_versions(namespace, kind):
    """Return every version of the `kind` objects in `namespace`, up to the newest that still exists."""
    newest, versions = max(map(get_resource_version, namespace.api.list(kind))), []
    for _, obj in namespace.api.watch(
        kind, resource_version=get_resource_version(namespace.namespace_object), timeout=20
    ):
        versions.append(obj)
        if get_resource_version(obj) >= newest:
            return versions
    raise AssertionError(f"the watch of {kind} ended before resourceVersion {newest}")


def get_release_order(namespace):
    """Return the Job name (else the group name) of each ungated pod, in order of gate removal."""
    gated_uids, order = set(), []
    for pod in list_object_versions(namespace, "Pod"):
        uid, labels = pod["metadata"]["uid"], pod["metadata"].get("labels", {})
        if is_gated(pod):
            gated_uids.add(uid)
        elif uid in gated_uids:
            gated_uids.remove(uid)
            order.append(labels.get("job-name") or labels[GROUP_LABEL])
    return order


@contextlib.contextmanager
def reject_writes(namespace, operation, resource, match_expression="true", message="refused by the test"):
    """Reject each `operation` on `resource` in `namespace` for which the CEL `match_expression` is true."""
    api_version = "admissionregistration.k8s.io/v1"
    rule = {"apiGroups": ["*"], "apiVersions": ["*"]}
    constraints = {
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": namespace.name}},
        "resourceRules": [
            rule | {"operations": [operation], "resources": [resource]},
            rule | {"operations": ["CREATE"], "resources": ["secrets"]},
        ],
    }
    validation = {
        "expression": f"request.resource.resource != 'secrets' && !({match_expression})",
        "message": message,
    }
    specs = {
        "ValidatingAdmissionPolicy": {"matchConstraints": constraints, "validations": [validation]},
        "ValidatingAdmissionPolicyBinding": {"policyName": namespace.name, "validationActions": ["Deny"]},
    }

    def is_policy_active():
        """A policy takes effect asynchronously. It also rejects Secrets, so probe it with a dry run."""
        try:
            namespace.create(manifests.build_object("v1", "Secret", "probe"), dry_run=True)
        except ApiError:
            return True
        return False

    policy_objects = [
        namespace.create(manifests.build_object(api_version, kind, namespace.name, spec=spec))
        for kind, spec in specs.items()
    ]
    try:
        wait_until(is_policy_active, description="the admission policy to take effect")
        yield
    finally:
        for obj in policy_objects:
            namespace.api.delete(obj)
    wait_until(lambda: not is_policy_active(), description="the admission policy to be removed")
