"""Which groups are evicted for an entry of higher priority, and when none is."""

import pytest

from sandbox.manifests import build_job, build_object
from tests.support.scenarios import (
    HOUR_SECONDS,
    bind_pods,
    build_priority_options,
    create_bound_pod,
    enforce_eviction,
    find_wait,
    finish_job,
    get_eviction_reason,
    get_workload,
    list_admitted_nodes,
    list_evicted_pods,
    list_node_names,
    set_suspended,
    start_group,
    start_preemption,
    submit_gang,
    submit_single,
)
from webhook.api import names
from webhook.api.gang import Reason
from webhook.scheduler.decisions import WaitReason

URGENT = build_priority_options(10)


def list_phases(cluster, keys):
    """Every group is reconciled first, since a victim is evicted only after its preemptor's reconcile."""
    cluster.reconcile_all()
    return [cluster.sync_status(key).phase for key in keys]


def test_smallest_victim_is_evicted_and_keeps_its_position(create_cluster):
    cluster = create_cluster(node_count=4, gpus=8)
    large = start_group(cluster, submit_gang(cluster, 3, gpus=8))
    small = start_group(cluster, submit_gang(cluster, 2, {"requeue-limit": 0}, gpus=4))
    later, urgent = submit_gang(cluster, 2, gpus=4), submit_single(cluster, **URGENT)
    assert find_wait(cluster, urgent).reason is WaitReason.PREEMPTING
    start_preemption(cluster, urgent)
    status = cluster.sync_status(small)
    assert (get_eviction_reason(status), status.last_requeue_state) == (Reason.PREEMPTED, None)
    assert cluster.sync_status(large).phase == "Running"
    cluster.replace_leader()
    assert find_wait(cluster, urgent).victims == ()
    assert cluster.sync_status(large).phase == "Running"
    enforce_eviction(cluster, small)
    start_group(cluster, urgent)
    assert cluster.sync_status(small).phase == "Gathering"
    cluster.reconcile(small)
    cluster.create_pods(get_workload(cluster, small), 2)
    assert [find_wait(cluster, key).position for key in (small, later)] == [1, 2]


def test_victim_is_the_gang_that_loses_least_work(cluster):
    older = start_group(cluster, submit_gang(cluster, 4))
    cluster.advance_clock(HOUR_SECONDS)
    newer = start_group(cluster, submit_gang(cluster, 4))
    cluster.advance_clock(60)
    start_preemption(cluster, submit_single(cluster, **URGENT))
    assert list_phases(cluster, [older, newer]) == ["Running", "Backoff"]


def test_one_victim_serves_several_preemptors(cluster):
    keys = [start_group(cluster, submit_gang(cluster, 4)) for _ in range(2)]
    for _ in range(4):
        submit_single(cluster, **URGENT)
    assert sorted(list_phases(cluster, keys)) == ["Backoff", "Running"]


@pytest.mark.parametrize(
    "options",
    [
        pytest.param(build_priority_options(10, preemptionPolicy="Never"), id="preemptionPolicy is Never"),
        pytest.param(build_priority_options(0), id="equal priority"),
        pytest.param(URGENT | {"size": 8}, id="it would still not fit"),
    ],
)
def test_no_eviction_unless_it_admits_the_preemptor(cluster, options):
    create_bound_pod(cluster, "node-0", 4, spec={"priority": 100})
    running = start_group(cluster, submit_gang(cluster, 4))
    submit_gang(cluster, **{"size": 2} | options)
    assert list_phases(cluster, [running]) == ["Running"]


def test_no_eviction_for_capacity_that_an_earlier_entry_needs(cluster):
    create_bound_pod(cluster, "node-0", 4, spec={"priority": 100})
    running = start_group(cluster, submit_gang(cluster, 4))
    submit_gang(cluster, 8, **build_priority_options(20))
    submit_gang(cluster, 4, **URGENT)
    assert list_phases(cluster, [running]) == ["Running"]


def test_inadmissible_gang_preempts_nothing(cluster):
    running = start_group(cluster, submit_gang(cluster, 8))
    too_large = submit_gang(cluster, 9, **build_priority_options(1000))
    assert find_wait(cluster, too_large).reason is WaitReason.TOO_LARGE
    assert list_phases(cluster, [running]) == ["Running"]


def test_array_pod_is_evicted_instead_of_a_gang_with_a_pdb(cluster):
    array = start_group(cluster, cluster.submit_workload(build_job("array", 4, gpus=1)))
    protected = start_group(cluster, submit_gang(cluster, 4))
    spec = {"selector": {"matchLabels": {names.GROUP: protected.name}}}
    cluster.create_object(
        build_object("policy/v1", "PodDisruptionBudget", "pdb", spec=spec, status={"disruptionsAllowed": 0})
    )
    urgent = submit_single(cluster, **URGENT)
    start_preemption(cluster, urgent)
    assert len(list_evicted_pods(cluster, array)) == 1
    assert list_admitted_nodes(cluster, urgent) == []
    assert list_phases(cluster, [array, protected]) == ["Running", "Running"]


def test_no_preemption_after_an_unmodeled_schedule_timeout(cluster):
    urgent = submit_gang(cluster, 8, **build_priority_options(10, schedulerName="absent"))
    cluster.reconcile(urgent)
    assert get_eviction_reason(cluster.sync_status(urgent, 301)) == Reason.SCHEDULE_TIMEOUT
    enforce_eviction(cluster, urgent)
    other = start_group(cluster, submit_gang(cluster, 8))
    cluster.advance_clock(HOUR_SECONDS)
    cluster.reconcile(urgent)
    cluster.create_pods(get_workload(cluster, urgent), 8)
    assert find_wait(cluster, urgent).reason is WaitReason.INSUFFICIENT_CAPACITY
    assert list_phases(cluster, [other]) == ["Running"]


@pytest.mark.parametrize("change", ["other capacity is freed", "the preemptor is suspended"])
@pytest.mark.parametrize("is_stored", [False, True], ids=["assumed", "stored"])
def test_preemption_is_cancelled_if_unneeded(cluster, change, is_stored):
    running = [start_group(cluster, submit_gang(cluster, 4)) for _ in range(2)]
    urgent = submit_gang(cluster, 4, **build_priority_options(1))
    (victim,) = (chosen.group_key for chosen in find_wait(cluster, urgent).victims)
    (other,) = set(running) - {victim}
    if is_stored:
        start_preemption(cluster, urgent)
    if change == "the preemptor is suspended":
        set_suspended(cluster, urgent, True)
    else:
        finish_job(cluster, other)
        assert list_admitted_nodes(cluster, urgent)
    assert cluster.sync_status(victim).phase == "Running"
    assert list_phases(cluster, [victim]) == ["Running"]


def test_partial_gang_is_evicted_only_if_its_nodes_are_needed(cluster):
    partial = submit_gang(cluster, 9, {"wait-for-room": False})
    cluster.reconcile(partial)
    cluster.kube_scheduler.sync_all()
    status = cluster.sync_status(partial, 100)
    assert (status.phase, status.scheduled) == ("Starting", 8)
    start_preemption(cluster, submit_gang(cluster, 2, namespace="other"))
    status = cluster.sync_status(partial)
    assert (status.phase, get_eviction_reason(status)) == ("Backoff", Reason.SCHEDULE_TIMEOUT)
    assert "unschedulable: no node fits" in status.message


def test_newer_of_two_gangs_that_bypassed_the_gate_is_evicted(cluster):
    keys = [submit_gang(cluster, 6) for _ in range(2)]
    for key, node_name in zip(keys, list_node_names(cluster), strict=True):
        bind_pods(cluster, cluster.list_pods(key)[:3], node_name)
    create_bound_pod(cluster, "node-0", 1, restart_policy="Always")
    assert [status.phase for status in cluster.sync_statuses(keys)] == ["Queued", "Queued"]
    cluster.advance_clock(6)
    assert list_phases(cluster, keys) == ["Queued", "Backoff"]
