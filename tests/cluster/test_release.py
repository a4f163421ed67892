"""All-or-nothing release: scheduling gates are removed only when the whole gang is admitted."""

import concurrent.futures
import json

import pytest

from sandbox.api import assert_consistently, wait_until
from sandbox.namespace import SCHEDULING_GATE, is_bound, is_running
from tests.cluster.gangs import (
    assert_stays_gated,
    build_gang_job,
    build_member_pod,
    get_name,
    get_release_order,
    list_object_versions,
    start_unqueued_job,
    wait_for_completion,
)

FOREIGN_GATE = "example.com/other"


def test_contending_jobs_finish_in_submission_order(namespace, muster):
    namespace.add_nodes(2, gpus=4)
    # The names are in descending order, so only `createdAt` can produce this release order.
    names = [f"job-{index:02}" for index in range(12, 0, -1)]
    jobs = [namespace.create(build_gang_job(name, 6, run_seconds=0.1, wait_for=6)) for name in names]
    for job in jobs:
        assert wait_for_completion(namespace, job, 60)["succeeded"] == 6
    assert get_release_order(namespace) == [name for name in names for _ in range(6)]

    audit_events = namespace.control_plane.list_audit_events(muster.user)
    targets = [
        event["objectRef"]
        for event in audit_events
        if event["verb"] == "patch" and "dryRun" not in event["requestURI"]
    ]
    patched_pods = [
        target
        for target in targets
        if (target.get("namespace"), target["resource"]) == (namespace.name, "pods")
    ]
    ungated, nominated = (
        [target["name"] for target in patched_pods if target.get("subresource") == subresource]
        for subresource in (None, "status")
    )
    assert sorted(ungated) == sorted(map(get_name, namespace.list_pods()))
    assert len(nominated) == len(set(nominated))


def test_queued_gang_never_has_bound_pod(namespace):
    namespace.add_nodes(2, gpus=4)
    jobs = [namespace.create(build_gang_job(f"job-{index}", 6)) for index in range(3)]
    for index, job in enumerate(jobs):
        namespace.wait_for_pods(job, 6, is_running)
        for later in jobs[index + 1 :]:
            assert_stays_gated(namespace, later, 6)
        # Finishing 3 pods leaves 5 GPUs free, and the next gang needs 6.
        for pod in namespace.list_pods(job)[:3]:
            namespace.kubelet.finish_pod(pod)
        assert_consistently(
            lambda: len(namespace.list_pods(predicate=is_running)), 0.5, predicate=lambda count: count == 3
        )
        namespace.finish_pods(job)
    assert not any(
        "Unschedulable" in json.dumps(pod["status"]) for pod in list_object_versions(namespace, "Pod")
    )


def test_gang_with_foreign_gate_is_not_admitted(namespace):
    namespace.add_nodes(1, gpus=2)
    gated_job = namespace.create(build_gang_job("foreign-gate", 2, gates=[FOREIGN_GATE]))
    later = namespace.create(build_gang_job("later", 2, run_seconds=0.1))
    wait_for_completion(namespace, later)
    namespace.wait_for_gang(gated_job, message="scheduling gate")
    first, second = namespace.list_pods(gated_job)
    assert {gate["name"] for gate in first["spec"]["schedulingGates"]} == {FOREIGN_GATE, SCHEDULING_GATE}

    remove_gate_patch = {"spec": {"schedulingGates": [{"name": FOREIGN_GATE, "$patch": "delete"}]}}
    namespace.api.patch(first, remove_gate_patch, type="strategic")
    assert_consistently(lambda: namespace.list_pods(gated_job, is_bound) == [], 1)
    assert {"name": FOREIGN_GATE} in namespace.api.get(second)["spec"]["schedulingGates"]
    namespace.api.patch(second, remove_gate_patch, type="strategic")
    namespace.wait_for_pods(gated_job, 2, is_running)


@pytest.mark.parametrize("size", [2, 3], ids=["busy", "never-fits"])
def test_gang_is_released_when_capacity_check_is_disabled(namespace, size):
    namespace.add_nodes(1, gpus=2)
    start_unqueued_job(namespace, 2)
    job = namespace.create(build_gang_job("unchecked", size, {"wait-for-room": False}))
    namespace.wait_for_pods(job, size, lambda pod: "Unschedulable" in json.dumps(pod["status"]))
    namespace.wait_for_phase(job, "Starting")
    namespace.add_nodes(1, gpus=size)
    namespace.wait_for_phase(job, "Running")


def test_400_distinct_gangs_start_when_nodes_are_untainted(cluster_factory):
    cluster = cluster_factory()
    cluster.install_muster(direct=True)
    namespace = cluster.create_namespace()
    nodes = namespace.add_nodes(110, cpu=512, taints=[{"key": "closed", "effect": "NoSchedule"}])
    with concurrent.futures.ThreadPoolExecutor(8) as executor:
        list(
            executor.map(
                namespace.create,
                [
                    build_member_pod(f"g{index // 2}", 2, gpus=None, cpu=f"{100 + index // 2}m")
                    for index in range(800)
                ],
            )
        )
        list(executor.map(lambda node: namespace.api.patch(node, {"spec": {"taints": None}}), nodes))
    wait_until(
        lambda: not namespace.api.list("Pod", fields="spec.nodeName="),
        75,
        description="every pod to be bound",
        interval=2,
    )
