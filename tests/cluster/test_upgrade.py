"""An upgrade from the previous release preserves Gangs in every phase."""

import pytest

from sandbox import crds, manifests, previous
from sandbox.api import assert_consistently
from sandbox.autoscaler import FakeAutoscaler
from sandbox.binaries import ROOT
from sandbox.namespace import get_muster_metadata, is_running
from tests.cluster.gangs import (
    assert_stays_gated,
    build_gang_job,
    build_member_pod,
    get_release_order,
    get_uids,
    set_gang_active,
    wait_for_completion,
)


@pytest.mark.skipif(not previous.is_available(), reason="this checkout lacks the previous release's commit")
def test_upgrade_preserves_phases_pods_and_queue_order(cluster_factory):
    cluster = cluster_factory()
    crds.install_crds(cluster.api, ["provisioningrequests.autoscaling.x-k8s.io"])
    muster = cluster.install_muster({"drain": "1s"}, source=previous.extract_source())
    namespace = cluster.create_namespace()
    namespace.add_nodes(1, gpus=2)

    def create_in_phase(phase, manifest):
        workload = namespace.create(manifest)
        namespace.wait_for_phase(workload, phase)
        return workload

    def get_persistent_state():
        fields = ("phase", "attempt", "releasedAt", "requeueState", "lastRequeueState")
        gangs = map(namespace.find_gang, [*workloads.values(), *queued_jobs])
        return [
            (gang["metadata"]["uid"], gang["spec"], {field: gang["status"].get(field) for field in fields})
            for gang in gangs
        ]

    def get_pod_metadata():
        return {pod["metadata"]["uid"]: get_muster_metadata(pod) for pod in namespace.list_pods()}

    short_timeout = {"ready-timeout": "1s", "requeue-backoff": "1h"}
    no_requeue = short_timeout | {"requeue-limit": 0}
    provisioning = {"provisioning-class": "check-capacity.autoscaling.x-k8s.io"}
    workloads = {
        phase: create_in_phase(phase, manifest)
        for phase, manifest in {
            "Succeeded": build_gang_job("succeeded", 2, gpus=0, run_seconds=0.1),
            "Failed": build_gang_job("failed", 2, gpus=0, exit_code=1, backoff_limit=0),
            "Suspended": build_gang_job("suspended", 2, gpus=0, suspend=True),
            "Starting": build_gang_job("starting", 2, gpus=0, ready=False),
            "Backoff": build_gang_job("backoff", 2, short_timeout, gpus=0, ready=False),
            "Inactive": build_gang_job("inactive", 2, no_requeue, gpus=0, ready=False),
            "Provisioning": build_gang_job("provisioning", 2, provisioning, gpus=0),
            "Gathering": build_member_pod("gathering", 2, gpus=0),
            "Running": build_gang_job("running", 2),
        }.items()
    }
    # The names are in descending order, so only `createdAt` can produce this queue order.
    queued_jobs = [create_in_phase("Queued", build_gang_job(name, 2, run_seconds=0.1)) for name in "cba"]
    single = namespace.create(manifests.build_job("single", cpu="100m"))
    namespace.wait_for_pods(single, 1, is_running)
    for phase in ("Backoff", "Inactive"):
        namespace.wait_for_pods(workloads[phase], 0)
    # Deactivation takes two writes: `status.phase` first, then `spec.active`.
    namespace.wait_for_gang(workloads["Inactive"], lambda gang: gang["spec"]["active"] is False)
    expected_state, expected_pod_metadata = get_persistent_state(), get_pod_metadata()
    assert [status["phase"] for _, _, status in expected_state] == [*workloads, *["Queued"] * 3]
    secret = muster.api.get("Secret", "muster-tls")["data"]

    muster.source = ROOT
    muster.upgrade_release()
    for position, job in enumerate(queued_jobs, 1):
        namespace.wait_for_gang(job, position=position)
    assert_consistently(get_persistent_state, 2, predicate=expected_state.__eq__)
    assert get_pod_metadata() == expected_pod_metadata
    assert muster.api.get("Secret", "muster-tls")["data"] == secret

    assert_stays_gated(namespace, queued_jobs[0], 2)
    running_uids = get_uids(namespace.list_pods(workloads["Running"]))
    namespace.finish_pods(workloads["Running"])
    for job in queued_jobs:
        assert "failed" not in wait_for_completion(namespace, job)
    assert get_uids(namespace.list_pods(workloads["Running"])) == running_uids
    assert get_release_order(namespace)[-6:] == ["c", "c", "b", "b", "a", "a"]

    namespace.create(build_member_pod("gathering", 2, gpus=0))
    namespace.wait_for_phase("gathering", "Running")
    set_gang_active(namespace, workloads["Inactive"])
    namespace.wait_for_pods(workloads["Inactive"], 2)
    with FakeAutoscaler(cluster.api):
        namespace.wait_for_phase(workloads["Provisioning"], "Running")
