"""Deactivation and reactivation through the Gang's `spec.active`."""

from sandbox import manifests
from sandbox.api import assert_consistently, wait_until
from sandbox.namespace import is_bound, is_running
from tests.cluster.gangs import (
    ALL_MEMBERS,
    SUSPENDED_FOR_ANNOTATION,
    assert_stays_gated,
    build_gang_job,
    get_requeue_count,
    set_gang_active,
    start_unqueued_job,
    wait_for_completion,
    wait_for_eviction,
    wait_for_suspension,
)
from tests.cluster.limited import (
    JOB_KINDS,
    assert_no_retry_used,
    assert_stays_inactive,
    create_workload,
    patch_settings,
    run_scenarios,
    wait_for_running_pods,
)


def test_running_gang_is_deactivated_and_reactivated(namespace):
    namespace.add_nodes(1, gpus=2)
    job = namespace.create(build_gang_job("deactivated", 2, backoff_limit=0))
    namespace.wait_for_phase(job, "Running")
    set_gang_active(namespace, job, False)
    assert get_requeue_count(wait_for_eviction(namespace, job, "Deactivated", "Inactive")) == 0
    wait_for_suspension(namespace, job)
    namespace.wait_for_pods(job, 0)

    blocker = start_unqueued_job(namespace, 1)
    set_gang_active(namespace, job)
    assert_stays_gated(namespace, job, 2, "Insufficient nvidia.com/gpu: requested 2, free 1")
    namespace.finish_pods(blocker)
    namespace.wait_for_pods(job, 2, is_running)
    namespace.finish_pods(job)
    assert wait_for_completion(namespace, job).get("failed", 0) == 0


def test_job_suspended_by_user_is_never_resumed(namespace):
    namespace.add_nodes(1, gpus=2)
    job = namespace.create(
        build_gang_job("user-suspended", 2, {"ready-timeout": "3s", "requeue-backoff": "1s"}, ready=False)
    )
    namespace.wait_for_pods(job, 2, is_bound)
    namespace.api.patch(job, {"spec": {"suspend": True}})
    namespace.wait_for_phase(job, "Suspended")
    set_gang_active(namespace, job, False)
    namespace.wait_for_phase(job, "Inactive")
    set_gang_active(namespace, job)
    namespace.wait_for_phase(job, "Suspended")
    assert_consistently(lambda: namespace.api.get(job)["spec"]["suspend"], 2)
    assert SUSPENDED_FOR_ANNOTATION not in namespace.api.get(job)["metadata"]["annotations"]
    assert get_requeue_count(namespace.find_gang(job)) == 0


def test_expired_job_stays_stopped_while_namespace_is_disabled(namespace):
    def set_enabled(namespace, value):
        namespace.api.patch(
            namespace.namespace_object, {"metadata": {"labels": {"muster.dev/enabled": value}}}
        )

    def run_scenario(namespace, kind):
        job = create_workload(namespace, kind, {"time-limit": "1s"})
        assert_stays_inactive(namespace, job, 0)
        set_enabled(namespace, None)
        assert_consistently(lambda: namespace.api.get(job)["spec"]["suspend"], 1.5)
        set_enabled(namespace, "true")
        assert_stays_inactive(namespace, job, 1.5)

        patch_settings(namespace, job, {"time-limit": "1h"})
        set_gang_active(namespace, job)
        wait_for_running_pods(namespace, job)
        assert_no_retry_used(namespace, job)

    run_scenarios(namespace, run_scenario, JOB_KINDS)


def test_deactivation_survives_crd_recreation(cluster_factory, muster_log):
    muster_log.allow_pattern("is being terminated|create not allowed")
    cluster = cluster_factory()
    muster = cluster.install_muster(direct=True)
    namespace = cluster.create_namespace()
    namespace.add_nodes(1, gpus=4)
    workloads = [
        namespace.create(build_gang_job("job", 2)),
        namespace.create(manifests.build_deployment("web", 2, gpus=1, settings=ALL_MEMBERS)),
    ]
    for workload in workloads:
        set_gang_active(namespace, namespace.wait_for_phase(workload, "Running"), False)
    wait_until(
        lambda: (
            [
                pod["metadata"].get("annotations", {}).get("muster.dev/deactivated")
                for pod in namespace.list_pods()
            ]
            == ["true"] * 2
        )
    )
    crd = cluster.api.delete("CustomResourceDefinition", "gangs.muster.dev")
    wait_until(lambda: not cluster.api.find_object(crd))
    muster.upgrade_release()
    for workload in workloads:
        assert namespace.wait_for_phase(workload, "Inactive")["spec"]["active"] is False
    assert namespace.list_pods(predicate=is_bound) == []
    wait_for_suspension(namespace, workloads[0])
