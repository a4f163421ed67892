"""Which entries may use reserved capacity, by their time limits and by estimated run times."""

import pytest

from tests.support.scenarios import (
    HOUR_SECONDS,
    advance_clock_to,
    bind_pods,
    count_stopped_pods,
    create_bound_pod,
    create_budget,
    delete_workload,
    finish_job,
    get_workload,
    list_admitted_nodes,
    list_running_pods,
    patch_settings,
    run_job,
    run_steps,
    start_group,
    step_until,
    step_until_running,
    submit_array,
    submit_gang,
    submit_pod,
    submit_single,
)


def create_reservation(cluster):
    """Half of the 8 GPUs are allocated for at most 1 h, and a queue head reserves all of them."""
    running = start_group(cluster, submit_gang(cluster, 4, {"time-limit": "1h"}))
    return running, submit_gang(cluster, 8)


@pytest.mark.parametrize(
    ("options", "is_backfilled"),
    [
        ({"settings": {"time-limit": "59m"}}, True),
        ({"settings": {"time-limit": "61m"}}, False),
        ({"pod_spec": {"activeDeadlineSeconds": 600}}, True),
        ({}, False),
    ],
)
def test_backfill_must_end_before_the_reservation_starts(cluster, options, is_backfilled):
    _, head = create_reservation(cluster)
    later = submit_single(cluster, **options)
    assert list_admitted_nodes(cluster, head) == []
    assert bool(list_admitted_nodes(cluster, later)) is is_backfilled


@pytest.mark.parametrize(
    ("run_seconds", "namespace", "is_backfilled"),
    [(60, "team", True), (2 * HOUR_SECONDS, "team", False), (60, "other", False)],
)
@pytest.mark.parametrize("size", [1, 2], ids=["single", "gang"])
def test_run_time_is_estimated_from_similar_jobs(cluster, size, run_seconds, namespace, is_backfilled):
    def submit_job(**options):
        return submit_single(cluster, **options) if size == 1 else submit_gang(cluster, size, **options)

    run_job(cluster, submit_job(namespace=namespace), run_seconds)
    create_reservation(cluster)
    assert bool(list_admitted_nodes(cluster, submit_job())) is is_backfilled


def test_run_between_two_cycles_is_recorded(cluster):
    key = submit_single(cluster)
    assert list_admitted_nodes(cluster, key)
    bind_pods(cluster, cluster.list_pods(key))
    cluster.advance_clock(0.1)
    finish_job(cluster, key)
    create_reservation(cluster)
    assert list_admitted_nodes(cluster, submit_single(cluster))


def test_new_job_shape_is_estimated_from_its_namespace(cluster):
    run_job(cluster, submit_gang(cluster, 3), 60)
    create_reservation(cluster)
    assert list_admitted_nodes(cluster, submit_single(cluster))


@pytest.mark.parametrize(("head_size", "is_backfilled"), [(2, True), (16, False)])
def test_larger_queue_head_requires_a_higher_percentile(create_cluster, head_size, is_backfilled):
    cluster = create_cluster(node_count=head_size, gpus=2)
    for run_seconds in [60] * 5 + [2 * HOUR_SECONDS] * 5:
        run_job(cluster, submit_single(cluster), run_seconds)
    start_group(cluster, submit_gang(cluster, 2 * head_size - 1, {"time-limit": "1h"}))
    submit_gang(cluster, head_size, gpus=2)
    assert bool(list_admitted_nodes(cluster, submit_single(cluster))) is is_backfilled


def test_backfill_does_not_postpone_the_reservation(cluster):
    for run_seconds in [60] * 6 + [2 * HOUR_SECONDS] * 4:
        run_job(cluster, submit_single(cluster), run_seconds)
    running, _ = create_reservation(cluster)
    cluster.run_cycle()
    cluster.advance_clock(HOUR_SECONDS - 120)
    start_group(cluster, submit_single(cluster))
    cluster.advance_clock(119)
    finish_job(cluster, running)
    assert not list_admitted_nodes(cluster, submit_single(cluster))


def test_estimate_is_not_enforced(cluster):
    run_job(cluster, submit_gang(cluster, 2), 60)
    key = start_group(cluster, submit_gang(cluster, 2))
    assert cluster.sync_status(key, 1000 * HOUR_SECONDS).phase == "Running"


def test_reservation_behind_an_unbounded_pod_expires(cluster):
    create_bound_pod(cluster, "node-0", 4)
    submit_gang(cluster, 8)
    deadline = cluster.now + 5 * HOUR_SECONDS
    later = submit_single(cluster)
    assert not list_admitted_nodes(cluster, later)
    while not list_admitted_nodes(cluster, later):
        assert cluster.manager.driver.next_cycle_at < deadline
        advance_clock_to(cluster, cluster.manager.driver.next_cycle_at)


@pytest.mark.parametrize(("policy", "is_admitted"), [({}, False), ({"passAfter": "1m"}, True)])
def test_reservation_expires_only_by_pass_after(create_cluster, policy, is_admitted):
    cluster = create_cluster(**policy)
    create_bound_pod(cluster, "node-0", 4, spec={"activeDeadlineSeconds": 3 * HOUR_SECONDS})
    large, small = submit_gang(cluster, 8), submit_gang(cluster, 2)
    cluster.sync_status(large)
    assert not list_admitted_nodes(cluster, small)
    cluster.advance_clock(2 * HOUR_SECONDS)
    assert bool(list_admitted_nodes(cluster, small)) is is_admitted


BACKFILLERS = {
    "gang": lambda cluster, settings, **options: submit_gang(cluster, 2, settings, **options),
    "single": submit_single,
    "array": lambda cluster, settings, **options: submit_array(cluster, 2, settings, **options),
    "pod": submit_pod,
}


def start_overrun(cluster, kind, new_limit="1000h", **options):
    """Backfill on a limit of 30 m, and then change it. Return that group and the reservation's owner."""
    running, head = create_reservation(cluster)
    key = step_until_running(cluster, BACKFILLERS[kind](cluster, {"time-limit": "30m"}, **options))
    owner = cluster.list_pods(key)[0] if kind == "pod" else get_workload(cluster, key)
    patch_settings(cluster, owner, {"time-limit": new_limit})
    finish_job(cluster, running)
    return key, head


@pytest.mark.parametrize("kind", BACKFILLERS)
@pytest.mark.parametrize("new_limit", ["1000h", "never", None])
def test_owner_preempts_backfilled_work_at_its_admitted_end(cluster, kind, new_limit):
    key, head = start_overrun(cluster, kind, new_limit)
    cluster.replace_leader()
    run_steps(cluster, 3, 590)
    cluster.step()
    assert not count_stopped_pods(cluster)
    cluster.advance_clock(30)
    step_until_running(cluster, head)
    assert set(count_stopped_pods(cluster)) == {key}


@pytest.mark.parametrize("kind", ["gang", "single"])
def test_budget_does_not_extend_a_backfill(cluster, kind):
    _, head = start_overrun(cluster, kind, pod_labels={"app": "backfill"})
    create_budget(cluster, {"app": "backfill"}, 0)
    cluster.advance_clock(1800)
    step_until_running(cluster, head)


@pytest.mark.parametrize("kind", ["gang", "single"])
def test_only_the_owner_preempts_an_overrun(cluster, kind):
    _, head = start_overrun(cluster, kind)
    delete_workload(cluster, head)
    submit_gang(cluster, 8)
    run_steps(cluster, 4, HOUR_SECONDS)
    assert not count_stopped_pods(cluster)


def test_replacement_pods_do_not_extend_a_backfill(cluster):
    key, head = start_overrun(cluster, "gang", "30m")
    cluster.advance_clock(1200)
    cluster.kubelet.finish_pod(cluster.list_pods(key)[0], "Failed")
    cluster.reconcile(key)
    cluster.advance_clock(25)
    step_until_running(cluster, key)
    cluster.advance_clock(575)
    step_until(cluster, lambda: list_running_pods(cluster, head), max_step_count=10)
