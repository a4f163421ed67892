"""Gangs that release 0.1 stored keep their phase, their state and their order, and are not evicted."""

import pytest

from sandbox.manifests import build_object
from tests.support.fake_api import format_time
from tests.support.fake_controllers import get_uid
from tests.support.scenarios import (
    HOUR_SECONDS,
    bind_pods,
    finish_pods,
    get_workload,
    list_reconcile_writes,
    set_condition,
    start_pods,
    submit_gang,
)
from webhook.api import names
from webhook.api.times import format_timestamp

PHASES = [
    "Gathering",
    "Provisioning",
    "Queued",
    "Starting",
    "Running",
    "Backoff",
    "Inactive",
    "Suspended",
    "Succeeded",
    "Failed",
]
RETAINED_FIELDS = [
    "attempt",
    "released_at",
    "evicted_at",
    "requeue_state",
    "last_requeue_state",
    "provisioning_at",
]


def build_0_1_status(phase, now):
    """Return the fields that release 0.1 wrote in `phase`, for a gang of 2 that was submitted at `now`."""

    def build_condition(condition_type, reason):
        return {
            "type": condition_type,
            "status": "True",
            "reason": reason,
            "message": "m",
            "lastTransitionTime": format_time(now),
            "observedGeneration": 1,
        }

    timestamp = format_timestamp(now)
    released = {"queuedAt": timestamp, "releasedAt": timestamp, "releasedQuorum": 2}
    running = released | {"scheduledAt": timestamp, "conditions": [build_condition("Started", "QuorumReady")]}
    requeue_state = {"count": 1, "requeueAt": format_timestamp(now + 600)}
    return {"phase": phase} | {
        "Gathering": {"gatheringAt": timestamp},
        "Provisioning": {"provisioningAt": timestamp},
        "Queued": {"queuedAt": timestamp},
        "Starting": released,
        "Running": running,
        "Backoff": {
            "attempt": 1,
            "evictedAt": timestamp,
            "requeueState": requeue_state,
            "lastRequeueState": requeue_state | {"reason": "ScheduleTimeout"},
            "conditions": [build_condition("Evicted", "ScheduleTimeout")],
        },
        "Inactive": {
            "attempt": 1,
            "evictedAt": timestamp,
            "conditions": [build_condition("Evicted", "Deactivated")],
        },
        "Suspended": {"attempt": 1},
        "Succeeded": running,
        "Failed": released,
    }[phase]


def create_0_1_gang(cluster, phase):
    """Create a Job, its pods and its Gang as they were in `phase` under release 0.1. Return the key."""
    pod_count = {"Gathering": 1, "Backoff": 0, "Inactive": 0, "Suspended": 0}.get(phase, 2)
    key = submit_gang(cluster, 2, {"provisioning-class": "any"} if phase == "Provisioning" else {}, pod_count)
    job, pods = get_workload(cluster, key), cluster.list_pods(key)
    if phase in ("Starting", "Running", "Succeeded", "Failed"):
        bind_pods(cluster, pods)
    if phase == "Running":
        start_pods(cluster, pods)
    elif phase in ("Succeeded", "Failed"):
        finish_pods(cluster, pods, phase)
        set_condition(cluster, job, phase)
    elif not pods:
        annotations = {} if phase == "Suspended" else {names.SUSPENDED_FOR: key.name}
        cluster.api.patch_object(job, {"metadata": {"annotations": annotations}, "spec": {"suspend": True}})
    reference = {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "name": job["metadata"]["name"],
        "uid": get_uid(job),
    }
    status = build_0_1_status(phase, cluster.now) | {"workloads": [reference]}
    cluster.create_object(build_object("muster.dev/v1alpha1", "Gang", key.name, spec={}, status=status))
    # A separate write gives the Gang generation 2.
    created_at = job["metadata"]["annotations"][names.CREATED_AT]
    cluster.patch_gang(key, size=2, minMembers=2, createdAt=created_at, active=phase != "Inactive")
    return key


@pytest.mark.parametrize("phase", PHASES)
def test_phase_and_state_are_retained(create_cluster, phase):
    cluster = create_cluster(node_count=1, gpus=2 if phase in ("Starting", "Running") else 1)
    key = create_0_1_gang(cluster, phase)
    old = cluster.find_gang(key)
    submit_gang(cluster, 2)
    cluster.replace_leader()
    cluster.sync_status(key, 60)
    new = cluster.find_gang(key)
    assert (new.status.phase, new.spec, new.uid) == (phase, old.spec, old.uid)
    for field in RETAINED_FIELDS:
        assert getattr(new.status, field) == getattr(old.status, field)
    assert all(request.body["spec"]["suspend"] for request in list_reconcile_writes(cluster, key, "jobs"))


def test_order_is_retained_if_only_the_spec_has_it(create_cluster):
    cluster = create_cluster(node_count=1, gpus=2)
    _, first, second = (create_0_1_gang(cluster, phase) for phase in ("Running", "Queued", "Queued"))
    # As for a service whose first pod has since been replaced.
    cluster.patch_gang(second, createdAt=format_timestamp(cluster.now - HOUR_SECONDS))
    cluster.replace_leader()
    assert [cluster.sync_status(key).position for key in (first, second)] == [2, 1]


def test_derived_names_are_unchanged():
    assert names.derive_name("train", "6f9619ff-8b86-d011-b42d-00c04fc964ff") == "train-34ixnrecmolz"
