"""A preemption as one stored transaction, from the choice of its victims until the preemptor binds."""

from itertools import count

import pytest

from tests.support.fake_api import ObjectId
from tests.support.fake_cluster import is_gated
from tests.support.fake_controllers import get_node_name, get_uid, is_active
from tests.support.scenarios import (
    HOUR_SECONDS,
    build_priority_options,
    count_failures,
    count_stopped_pods,
    create_budget,
    create_foreign_pod,
    delete_node,
    delete_workload,
    finish_pods,
    get_eviction_reason,
    get_workload,
    list_running_pods,
    patch_settings,
    run_steps,
    set_suspended,
    start_preemption,
    step_until,
    step_until_running,
    submit_array,
    submit_gang,
    submit_service,
    submit_single,
)
from webhook.api.gang import NO_PREEMPTION, Reason

URGENT = build_priority_options(10)


def get_preemption(cluster, key):
    return cluster.find_gang(key).status.preemption


def list_nominations(cluster, key):
    return [pod["status"].get("nominatedNodeName") for pod in cluster.list_pods(key)]


def start_slow_and_fast_victims(cluster):
    return [
        step_until_running(cluster, submit_single(cluster, gpus=4, terminate_seconds=seconds))
        for seconds in (0, 20)
    ]


def test_victim_is_evicted_only_after_the_record_and_nominations(cluster):
    victim = step_until_running(cluster, submit_gang(cluster, 8))
    urgent = submit_gang(cluster, 2, gpus=4, **URGENT)
    cluster.reconcile(victim)
    assert cluster.find_gang(victim).status.phase == "Running"
    start_preemption(cluster, urgent)
    (preemption,) = get_preemption(cluster, urgent).active
    assert [chosen.uid for chosen in preemption.victims] == [cluster.find_gang(victim).uid]
    assert sorted(list_nominations(cluster, urgent)) == sorted(preemption.nodes) == ["node-0", "node-1"]
    assert all(map(is_gated, cluster.list_pods(urgent)))
    cluster.reconcile(victim)
    assert get_eviction_reason(cluster.find_gang(victim).status) == Reason.PREEMPTED
    step_until_running(cluster, urgent)
    assert get_preemption(cluster, urgent) == NO_PREEMPTION


@pytest.mark.parametrize("submit_victim", [submit_gang, submit_array, submit_service])
@pytest.mark.parametrize("submit_preemptor", [submit_gang, submit_array])
def test_preemption_survives_a_crash_after_every_write(create_cluster, submit_victim, submit_preemptor):
    for write_count in count():
        cluster = create_cluster(node_count=2, gpus=2)
        step_until_running(cluster, submit_gang(cluster, 2, **build_priority_options(5)))
        victim = step_until_running(cluster, submit_victim(cluster, 2, terminate_seconds=2))
        urgent, client = submit_preemptor(cluster, 2, **URGENT), cluster.client
        client.writes_until_crash = write_count
        step_until_running(cluster, urgent)
        run_steps(cluster, 2)
        assert count_stopped_pods(cluster) == {victim: 2}, write_count
        assert count_failures(cluster, victim) == 0, write_count
        assert cluster.sync_status(urgent).preemption == NO_PREEMPTION, write_count
        cluster.close()
        if not client.has_crashed:
            break


@pytest.mark.parametrize("autoscaler", [False, True])
@pytest.mark.parametrize("replaces_leader", [False, True])
def test_victims_stay_in_backoff_until_the_preemptor_binds(create_cluster, autoscaler, replaces_leader):
    cluster = create_cluster(autoscaler=autoscaler)
    victims = start_slow_and_fast_victims(cluster)
    urgent = start_preemption(cluster, submit_gang(cluster, 2, gpus=4, **URGENT))
    for _ in range(4):
        cluster.step(4)
        assert [cluster.find_gang(key).status.phase for key in victims] == ["Backoff", "Backoff"]
        if replaces_leader:
            cluster.replace_leader()
    step_until_running(cluster, urgent)
    run_steps(cluster)
    assert count_stopped_pods(cluster) == dict.fromkeys(victims, 1)
    assert not any(get_workload(cluster, key)["spec"]["suspend"] for key in victims)


def test_pending_pods_of_other_namespaces_do_not_take_the_capacity(cluster):
    keys = [step_until_running(cluster, submit_gang(cluster, 4)) for _ in range(2)]
    for _ in range(8):
        create_foreign_pod(cluster, gpus=1, restart_policy="Always")
    step_until_running(cluster, submit_single(cluster, gpus=4, **URGENT))
    assert count_stopped_pods(cluster) == {keys[1]: 4}


def test_later_entry_of_higher_priority_waits_for_a_stored_preemption(cluster):
    victim = step_until_running(cluster, submit_gang(cluster, 8, terminate_seconds=3))
    urgent = start_preemption(cluster, submit_gang(cluster, 8, **URGENT))
    cluster.step()
    submit_gang(cluster, 8, **build_priority_options(20, preemptionPolicy="Never"))
    step_until_running(cluster, urgent)
    assert count_stopped_pods(cluster) == {victim: 8}


def test_pod_that_bypasses_the_queue_is_the_next_victim(cluster):
    step_until_running(cluster, submit_single(cluster, gpus=None, cpu=32))
    victim = step_until_running(cluster, submit_single(cluster, gpus=None, cpu=32, terminate_seconds=3))
    urgent = start_preemption(cluster, submit_single(cluster, cpu=32, **URGENT))
    (node_name,) = list_nominations(cluster, urgent)
    cluster.step()
    intruder = submit_service(
        cluster, 1, gpus=None, cpu=1, node_selector={"kubernetes.io/hostname": node_name}
    )
    cluster.api.bind_pod(cluster.list_pods(intruder)[0], node_name)
    step_until_running(cluster, urgent)
    assert count_stopped_pods(cluster) == {victim: 1, intruder: 1}


WITHDRAWALS = {
    "suspended": lambda cluster, key: set_suspended(cluster, key, True),
    "deleted": delete_workload,
    "on hold": lambda cluster, key: patch_settings(cluster, get_workload(cluster, key), {"hold": "true"}),
    "deactivated": lambda cluster, key: cluster.patch_gang(key, active=False),
}


@pytest.mark.parametrize("withdrawal", WITHDRAWALS)
@pytest.mark.parametrize("submit_preemptor", [submit_gang, submit_array])
def test_victim_returns_when_its_preemptor_is_withdrawn(cluster, withdrawal, submit_preemptor):
    fast, slow = start_slow_and_fast_victims(cluster)
    urgent = start_preemption(cluster, submit_preemptor(cluster, 2, gpus=4, **URGENT))
    cluster.reconcile(fast)
    cluster.reconcile(slow)
    WITHDRAWALS[withdrawal](cluster, urgent)
    cluster.step()
    for key in (fast, slow):
        step_until_running(cluster, key)
    assert count_stopped_pods(cluster) == {fast: 1, slow: 1}
    if withdrawal != "deleted":
        assert get_preemption(cluster, urgent) == NO_PREEMPTION
        assert not any(list_nominations(cluster, urgent))


def test_preemptor_chooses_again_if_its_node_is_deleted_before_any_eviction(cluster):
    other, victim = (step_until_running(cluster, submit_gang(cluster, 4)) for _ in range(2))
    urgent = start_preemption(cluster, submit_single(cluster, gpus=4, **URGENT))
    delete_node(cluster, list_nominations(cluster, urgent)[0])
    step_until_running(cluster, urgent)
    assert count_stopped_pods(cluster) == {other: 4}
    assert list_running_pods(cluster, victim)


def fail_preemption(cluster):
    """A pod of higher priority takes the freed node. Return the other gang, victim and preemptor."""
    other, victim = (
        step_until_running(cluster, submit_gang(cluster, 4, terminate_seconds=2)) for _ in range(2)
    )
    urgent = start_preemption(cluster, submit_gang(cluster, 2, gpus=2, **URGENT))
    node_name = list_nominations(cluster, urgent)[0]
    cluster.reconcile(victim)
    cluster.step()
    create_foreign_pod(cluster, name="intruder", gpus=4, node_name=node_name, spec={"priority": 100})
    step_until(cluster, lambda: get_preemption(cluster, urgent).failed_fingerprint)
    return other, victim, urgent


def test_failed_preemption_evicts_nothing_more(cluster):
    _, victim, urgent = fail_preemption(cluster)
    for _ in range(3):
        run_steps(cluster, 2, HOUR_SECONDS)
        cluster.replace_leader()
    assert count_stopped_pods(cluster) == {victim: 4}
    assert cluster.sync_status(victim).phase == "Queued"
    assert not any(list_nominations(cluster, urgent))


def patch_node(cluster, patch, subresource=""):
    cluster.api.patch_object(ObjectId("v1", "nodes", name="node-0"), patch, subresource)


NODE_CHANGES = {
    "label": lambda cluster: patch_node(cluster, {"metadata": {"labels": {"zone": "a"}}}),
    "allocatable": lambda cluster: patch_node(cluster, {"status": {"allocatable": {"cpu": "64"}}}, "status"),
    "annotation": lambda cluster: patch_node(cluster, {"metadata": {"annotations": {"note": "a"}}}),
    "unusable node added": lambda cluster: cluster.add_node(
        "tainted", gpus=4, taints=[{"key": "reserved", "effect": "NoSchedule"}]
    ),
    "node without the device added": lambda cluster: cluster.add_node("cpu-only"),
}


@pytest.mark.parametrize(
    ("change", "is_reset"),
    [
        ("label", True),
        ("allocatable", True),
        ("annotation", False),
        ("unusable node added", False),
        ("node without the device added", False),
    ],
)
def test_failure_is_reset_only_by_a_change_of_usable_nodes(cluster, change, is_reset):
    other, *_ = fail_preemption(cluster)
    NODE_CHANGES[change](cluster)
    run_steps(cluster)
    assert (other in count_stopped_pods(cluster)) is is_reset


def test_failure_is_reset_by_a_change_of_the_pods(cluster):
    other, _, urgent = fail_preemption(cluster)
    cluster.api.patch_object(get_workload(cluster, urgent), {"spec": {"parallelism": 1}})
    step_until(cluster, lambda: other in count_stopped_pods(cluster))


def test_failure_is_cleared_once_the_group_is_scheduled(cluster):
    *_, urgent = fail_preemption(cluster)
    cluster.remove_pod(ObjectId("v1", "pods", "foreign", "intruder"))
    step_until_running(cluster, urgent)
    assert get_preemption(cluster, urgent) == NO_PREEMPTION


@pytest.mark.parametrize(("submit_preemptor", "size"), [(submit_gang, 2), (submit_array, 1)])
def test_unschedulable_preemptor_costs_one_round_of_evictions(cluster, submit_preemptor, size):
    keys = [step_until_running(cluster, submit_gang(cluster, 4)) for _ in range(2)]
    urgent = submit_preemptor(cluster, size, gpus=4 // size, **URGENT)
    for seconds in [1] * 6 + [5] * 6 + [200] * 20:
        cluster.job_controller.sync_all()
        cluster.kube_scheduler.unschedulable_uids |= set(map(get_uid, cluster.list_pods(urgent)))
        cluster.step(seconds)
    assert get_preemption(cluster, urgent).failed_fingerprint
    assert count_stopped_pods(cluster) == {keys[1]: 4}
    assert all(map(get_node_name, filter(is_active, cluster.list_pods(keys[1]))))


def test_victim_does_not_return_between_the_pods_of_an_array(cluster):
    victim = step_until_running(cluster, submit_gang(cluster, 8))
    urgent = step_until_running(cluster, submit_array(cluster, 1, completions=3, **URGENT))
    for _ in range(3):
        run_steps(cluster, 6)
        assert not list_running_pods(cluster, victim)
        finish_pods(cluster, list_running_pods(cluster, urgent))
        cluster.reconcile_all()
    step_until_running(cluster, victim)
    assert count_stopped_pods(cluster) == {victim: 8}


def test_preemptors_on_one_node_are_admitted_together(create_cluster):
    cluster = create_cluster(node_count=2, gpus=2)
    victims = [
        step_until_running(cluster, submit_single(cluster, terminate_seconds=seconds)) for seconds in (2, 15)
    ]
    step_until_running(cluster, submit_single(cluster, gpus=2, **build_priority_options(5)))
    urgent = submit_array(cluster, 2, **URGENT)
    run_steps(cluster, 10)
    assert all(map(is_gated, cluster.list_pods(urgent)))
    step_until(cluster, lambda: len(list_running_pods(cluster, urgent)) == 2)
    assert count_stopped_pods(cluster) == dict.fromkeys(victims, 1)


def test_nomination_does_not_displace_an_admitted_pod(create_cluster):
    cluster = create_cluster(node_count=2)
    step_until_running(cluster, submit_single(cluster, gpus=4, **build_priority_options(5)))
    victim = step_until_running(cluster, submit_gang(cluster, 2, terminate_seconds=5))
    urgent = submit_array(cluster, 2, gpus=2, **URGENT)
    step_until(cluster, lambda: len(list_running_pods(cluster, urgent)) == 2)
    assert count_stopped_pods(cluster) == {victim: 2}


def test_array_pods_that_share_a_victim_keep_its_capacity_from_pending_pods(cluster):
    for _ in range(2):
        step_until_running(cluster, submit_gang(cluster, 4))
    for _ in range(8):
        create_foreign_pod(cluster, gpus=1)
    urgent = submit_array(cluster, 4, **URGENT)
    step_until(cluster, lambda: len(list_running_pods(cluster, urgent)) == 4)
    assert list(count_stopped_pods(cluster).values()) == [4]


def test_preemptor_tries_again_after_a_brief_cordon(create_cluster):
    cluster = create_cluster(node_count=2, gpus=1)
    for seconds in (3, 20):
        step_until_running(cluster, submit_single(cluster, terminate_seconds=seconds))
    urgent = submit_gang(cluster, 2, **URGENT)
    run_steps(cluster, 3)
    for is_cordoned in (True, None):
        cluster.api.patch_object(
            ObjectId("v1", "nodes", name="node-1"), {"spec": {"unschedulable": is_cordoned}}
        )
        run_steps(cluster, 30)
    step_until_running(cluster, urgent)


@pytest.mark.parametrize("submit_workload", [submit_gang, submit_service])
def test_scale_up_does_not_take_the_capacity_of_another_workloads_lost_pod(create_cluster, submit_workload):
    cluster = create_cluster(node_count=1)
    key = step_until_running(cluster, submit_workload(cluster, 3))
    service = step_until_running(cluster, submit_service(cluster, 1))
    run_steps(cluster)
    cluster.api.patch_object(get_workload(cluster, service), {"spec": {"replicas": 2}})
    run_steps(cluster)
    cluster.remove_pod(cluster.list_pods(key)[0])
    cluster.reconcile_all()
    step_until(cluster, lambda: len(list_running_pods(cluster, key)) == 3)
    assert len(list_running_pods(cluster, service)) == 1


def test_pods_that_a_budget_keeps_past_their_limit_are_not_awaited(create_cluster):
    cluster = create_cluster(node_count=1, gpus=2)
    job = step_until_running(cluster, submit_single(cluster))
    labels = {"budget": "service"}
    service = step_until_running(
        cluster, submit_service(cluster, 1, {"time-limit": "20s"}, pod_labels=labels)
    )
    create_budget(cluster, labels, 0)
    step_until(cluster, lambda: cluster.find_gang(service).status.phase == "Inactive")
    submit_single(cluster, gpus=2, **URGENT)
    run_steps(cluster, 10)
    assert job not in count_stopped_pods(cluster)
