"""Preemption of lower-priority work."""

import pytest

from sandbox import manifests
from sandbox.namespace import is_running
from sandbox.pod_recorder import PodRecorder
from tests.cluster.gangs import (
    MISSING_CLAIM_SPEC,
    assert_stays_gated,
    build_gang_job,
    get_requeue_count,
    get_uids,
    start_unqueued_job,
    wait_for_completion,
)
from tests.cluster.preemption import (
    assert_job_completes,
    assert_no_job_failures,
    build_job_array,
    build_urgent_job,
    ensure_priority_class,
    retain_pods,
    start_workload,
)

IGNORE_DISRUPTION_RULE = {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget"}]}
FAIL_ON_DISRUPTION_RULE = IGNORE_DISRUPTION_RULE | {"action": "FailJob"}


def build_exit_code_rule(operator, *exit_codes):
    return {"action": "FailJob", "onExitCodes": {"operator": operator, "values": exit_codes}}


def test_preemptible_pods_count_as_free_capacity(namespace, priority_class_factory):
    namespace.add_nodes(2, gpus=1)
    blocker = start_unqueued_job(namespace, 2)
    urgent = namespace.create(
        build_gang_job("urgent", 2, priority_class=priority_class_factory("PreemptLowerPriority"))
    )
    namespace.wait_for_pods(urgent, 2, is_running)
    assert namespace.list_pods(blocker, is_running) == []


def test_preempted_gang_is_requeued_without_failure(namespace, priority_class_factory):
    namespace.add_nodes(4, gpus=8)
    victim = namespace.create(
        build_gang_job("victim", 4, {"requeue-limit": 0}, gpus=8, backoff_limit=0, terminate_seconds=2)
    )
    namespace.wait_for_phase(victim, "Running")
    later = namespace.create(build_gang_job("later", 4, gpus=8))
    urgent = namespace.create(
        manifests.build_job("urgent", gpus=1, priority_class=priority_class_factory("PreemptLowerPriority"))
    )
    namespace.wait_for_pods(urgent, 1, is_running)
    namespace.wait_for_event(victim, "Evicted", "Preempted")
    assert get_requeue_count(assert_stays_gated(namespace, victim, 4)) == 0
    namespace.finish_pods(urgent)
    namespace.wait_for_pods(victim, 4, is_running)
    assert_stays_gated(namespace, later, 4)
    namespace.finish_pods(victim)
    assert "failed" not in wait_for_completion(namespace, victim)


def test_gang_does_not_preempt_until_its_pvc_is_bound(
    namespace, priority_class_factory, cluster_object_factory
):
    namespace.add_nodes(1, gpus=2)
    victim = namespace.create(build_gang_job("victim", 2))
    namespace.wait_for_phase(victim, "Running")
    high_priority = priority_class_factory("PreemptLowerPriority")
    preemptor = namespace.create(
        build_gang_job("preemptor", 2, pod_spec=MISSING_CLAIM_SPEC, priority_class=high_priority)
    )
    assert_stays_gated(namespace, preemptor, 2)
    assert len(namespace.list_pods(victim, is_running)) == 2
    storage, common_spec = {"storage": "1Gi"}, {"accessModes": ["ReadWriteMany"], "storageClassName": ""}
    volume_spec = common_spec | {"capacity": storage, "hostPath": {"path": "/data"}}
    cluster_object_factory(manifests.build_object("v1", "PersistentVolume", namespace.name, spec=volume_spec))
    claim_spec = common_spec | {"volumeName": namespace.name, "resources": {"requests": storage}}
    namespace.create(manifests.build_object("v1", "PersistentVolumeClaim", "missing", spec=claim_spec))
    namespace.wait_for_pods(preemptor, 2, is_running)


def test_inadmissible_gang_neither_preempts_nor_blocks(namespace, priority_class_factory):
    namespace.add_nodes(1, gpus=4)
    running_uids = get_uids(namespace.list_pods(start_unqueued_job(namespace, 2)))
    large = namespace.create(
        build_gang_job("large", 5, priority_class=priority_class_factory("PreemptLowerPriority"))
    )
    assert_stays_gated(
        namespace, large, 5, "Insufficient nvidia.com/gpu: requested 5, but matching nodes have 4"
    )
    namespace.wait_for_pods(namespace.create(build_gang_job("later", 2)), 2, is_running)
    assert running_uids <= get_uids(namespace.list_pods(predicate=is_running))


@pytest.mark.parametrize("is_enabled", [False, True], ids=["not-enabled", "queue-false"])
def test_pending_pods_of_other_namespace_cost_no_second_gang(namespace, is_enabled):
    namespace.add_nodes(4, gpus=8)
    for index in range(4):
        gang = build_gang_job(f"gang-{index}", 2, gpus=4, backoff_limit=0, terminate_seconds=1)
        start_workload(namespace, gang)
    other = namespace.create_sibling(enabled=is_enabled)
    deployment = other.create(manifests.build_deployment("web", 32, gpus=1, settings={"queue": False}))
    other.wait_for_pods(deployment, 32)
    with PodRecorder(namespace) as recorder:
        start_workload(namespace, build_urgent_job(namespace, gpus=8))
        stopped_counts = recorder.count_stopped_pods()
        assert (list(stopped_counts.values()), recorder.list_bindings()) == ([2], ["urgent"])
        recorder.assert_stopped_pods(stopped_counts)
    assert_no_job_failures(namespace)


@pytest.mark.parametrize(
    "build_victim", [build_job_array, manifests.build_deployment, manifests.build_statefulset]
)
def test_lowest_priority_is_preempted_whatever_its_kind(namespace, build_victim):
    namespace.add_nodes(3, gpus=8)
    low_priority, medium_priority = (ensure_priority_class(namespace, value) for value in (-10, 500))
    start_workload(namespace, build_gang_job("gang", 2, gpus=8, priority_class=medium_priority))
    start_workload(namespace, build_victim("victim", 8, gpus=1, priority_class=low_priority))
    with PodRecorder(namespace) as recorder:
        start_workload(namespace, build_urgent_job(namespace))
        recorder.assert_stopped_pods({"victim": 1})
        assert recorder.list_bindings() == ["urgent"]
    assert_no_job_failures(namespace)


def test_service_scale_up_suspends_whole_gang(namespace):
    namespace.add_nodes(4, gpus=8)
    priority_class = ensure_priority_class(namespace)
    service = start_workload(
        namespace, manifests.build_deployment("web", 1, gpus=8, priority_class=priority_class)
    )
    gang = start_workload(namespace, build_gang_job("gang", 3, gpus=8, backoff_limit=0))
    with PodRecorder(namespace) as recorder:
        namespace.api.patch(service, {"spec": {"replicas": 2}})
        namespace.wait_for_pods(service, 2, is_running)
        recorder.assert_stopped_pods({"gang": 3})
        assert recorder.list_bindings() == ["web"]
    namespace.api.patch(service, {"spec": {"replicas": 1}})
    assert_job_completes(namespace, gang)


@pytest.mark.parametrize(
    ("grace_period_seconds", "terminate_seconds", "expected_counts"),
    [(86400, 86400, {"victim": 1}), (30, 3, {})],
    ids=["24h", "30s"],
)
def test_terminating_pod_is_awaited_only_if_it_stops_soon(
    namespace, grace_period_seconds, terminate_seconds, expected_counts
):
    namespace.add_nodes(2, gpus=8)
    start_workload(namespace, manifests.build_job("victim", gpus=8, backoff_limit=0))
    spec = {"terminationGracePeriodSeconds": grace_period_seconds}
    slow_pod = start_workload(
        namespace, manifests.build_pod("slow", gpus=8, spec=spec, terminate_seconds=terminate_seconds)
    )
    urgent_manifest = build_urgent_job(namespace, 2, gpus=4)
    namespace.api.delete(slow_pod)
    with PodRecorder(namespace) as recorder:
        start_workload(namespace, urgent_manifest)
        recorder.assert_stopped_pods(expected_counts)
    assert_no_job_failures(namespace)
    if namespace.api.find_object(slow_pod):
        namespace.api.delete(slow_pod, grace_period_seconds=0)


def test_pod_that_takes_freed_capacity_is_next_victim(namespace):
    """A pod with `nodeName` bypasses kube-scheduler, so no nomination keeps it off the node."""
    namespace.add_nodes(2, gpus=8)
    medium_priority = ensure_priority_class(namespace, 500)
    start_workload(namespace, build_gang_job("bystander", 2, gpus=4, priority_class=medium_priority))
    victim = start_workload(namespace, build_gang_job("victim", 2, gpus=4, terminate_seconds=2))
    node_name = namespace.list_pods(victim)[0]["spec"]["nodeName"]
    with PodRecorder(namespace) as recorder:
        urgent = namespace.create(build_urgent_job(namespace, gpus=8))
        namespace.wait_for_pods(victim, 0, is_running)
        namespace.create(manifests.build_pod("prebound", gpus=1, node_name=node_name))
        namespace.wait_for_pods(urgent, 1, is_running)
        recorder.assert_stopped_pods({"victim": 2, "prebound": 1})
    assert_no_job_failures(namespace)


def test_victim_returns_when_preemptor_is_deleted(namespace):
    namespace.add_nodes(1, gpus=2)
    victim = start_workload(namespace, build_gang_job("victim", 2, backoff_limit=0, terminate_seconds=2))
    urgent = namespace.create(build_urgent_job(namespace, 2))
    namespace.wait_for_pods(victim, 0, is_running)
    namespace.api.delete(urgent)
    assert_job_completes(namespace, victim)


def test_pod_outside_scope_is_left_to_kube_scheduler(namespace):
    namespace.add_nodes(1, gpus=2)
    start_workload(namespace.create_sibling(enabled=False), manifests.build_deployment("web", 2, gpus=1))
    with PodRecorder(namespace) as recorder:
        start_workload(namespace, build_urgent_job(namespace))
        recorder.assert_stopped_pods({"web": 1}, 0.5)


@pytest.mark.parametrize(
    ("build_victim", "rule"),
    [
        (build_gang_job, build_exit_code_rule("NotIn", 42)),
        (build_job_array, build_exit_code_rule("In", 143)),
        (build_job_array, FAIL_ON_DISRUPTION_RULE),
    ],
    ids=["gang-NotIn", "array-In", "array-DisruptionTarget"],
)
def test_job_that_an_eviction_would_fail_is_not_preempted(namespace, build_victim, rule):
    namespace.add_nodes(1, gpus=2)
    spec = {"podFailurePolicy": {"rules": [rule]}}
    victim = start_workload(namespace, build_victim("victim", 2, spec=spec))
    with PodRecorder(namespace) as recorder:
        urgent = namespace.create(build_urgent_job(namespace, 2))
        namespace.wait_for_pods(urgent, 2)
        recorder.assert_stopped_pods({})
    assert_job_completes(namespace, victim)
    namespace.wait_for_pods(urgent, 2, is_running)


@pytest.mark.parametrize(
    ("build_victim", "rules"),
    [
        (build_gang_job, [IGNORE_DISRUPTION_RULE, build_exit_code_rule("NotIn", 42)]),
        (build_job_array, [IGNORE_DISRUPTION_RULE, build_exit_code_rule("NotIn", 42)]),
        (build_gang_job, [build_exit_code_rule("In", 42)]),
    ],
    ids=["gang-Ignore", "array-Ignore", "gang-other-exit-code"],
)
def test_job_with_tolerant_failure_policy_survives_preemption(namespace, build_victim, rules):
    namespace.add_nodes(1, gpus=2)
    spec = {"podFailurePolicy": {"rules": rules}}
    victim = start_workload(namespace, build_victim("victim", 2, backoff_limit=0, spec=spec))
    with PodRecorder(namespace) as recorder, retain_pods(namespace, namespace.list_pods(victim)):
        urgent = start_workload(namespace, build_urgent_job(namespace, 2))
        recorder.assert_stopped_pods({"victim": 2})
    namespace.finish_pods(urgent)
    assert_job_completes(namespace, victim)
