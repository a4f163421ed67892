"""Which running work may be evicted, by which method, and what protects it."""

import pytest

from sandbox.manifests import build_object
from tests.kinds import manifests
from tests.support.fake_controllers import find_true_condition, get_uid, is_active, is_job_finished
from tests.support.scenarios import (
    ALL_MEMBERS,
    HOUR_SECONDS,
    bind_pods,
    build_priority_options,
    count_failures,
    count_stopped_pods,
    create_budget,
    create_foreign_pod,
    delete_workload,
    finish_job,
    get_eviction_reason,
    get_workload,
    list_admitted_nodes,
    list_running_pods,
    run_steps,
    start_preemption,
    step_until,
    step_until_running,
    submit_array,
    submit_gang,
    submit_pod,
    submit_service,
    submit_single,
)
from webhook.api import names
from webhook.api.gang import CONDITION_READY_OVERDUE, Reason
from webhook.api.policy import parse_policy
from webhook.controller import uninstall
from webhook.kube.client import ApiError

URGENT = build_priority_options(10)
PROTECTED = {"budget": "shared"}
FAIL_ON_SIGNAL = {"action": "FailJob", "onExitCodes": {"operator": "NotIn", "values": [0]}}
FAIL_ON_DISRUPTION = {"action": "FailJob", "onPodConditions": [{"type": "DisruptionTarget"}]}
IGNORE_DISRUPTION = FAIL_ON_DISRUPTION | {"action": "Ignore"}


def build_failure_policy(*rules):
    return {"podFailurePolicy": {"rules": list(rules)}}


# The choice of victims.


@pytest.mark.parametrize("submit_victim", [submit_array, submit_service])
def test_one_pod_of_the_lowest_priority_goes_before_a_gang(cluster, submit_victim):
    step_until_running(cluster, submit_gang(cluster, 2, gpus=2, **build_priority_options(500)))
    victim = step_until_running(cluster, submit_victim(cluster, 4, **build_priority_options(-10)))
    step_until_running(cluster, submit_single(cluster, **build_priority_options(1000)))
    assert count_stopped_pods(cluster) == {victim: 1}
    assert count_failures(cluster, victim) == 0


def test_standalone_pod_is_evicted_for_a_higher_priority(cluster):
    keys = [step_until_running(cluster, submit_pod(cluster, gpus=4)) for _ in range(2)]
    step_until_running(cluster, submit_single(cluster, **URGENT))
    assert count_stopped_pods(cluster) == {keys[1]: 1}


def test_service_gang_is_evicted_as_a_whole(cluster):
    service = step_until_running(cluster, submit_service(cluster, 4, ALL_MEMBERS, gpus=2))
    step_until_running(cluster, submit_single(cluster, **URGENT))
    run_steps(cluster)
    assert count_stopped_pods(cluster) == {service: 4}
    assert not list_running_pods(cluster, service)


def test_victims_on_a_shared_node_lose_the_least_work_together(create_cluster):
    cluster = create_cluster(node_count=2, gpus=8)
    for _ in range(8):
        submit_single(cluster, node_selector={"kubernetes.io/hostname": "node-0"})
    run_steps(cluster, 2, 1300)
    large_keys = [submit_single(cluster, gpus=4) for _ in range(2)]
    # Each small job would lose 1 GPU-hour, and each large one 1.1.
    run_steps(cluster, 2, 500)
    step_until_running(cluster, submit_single(cluster, gpus=8, **URGENT))
    assert count_stopped_pods(cluster) == dict.fromkeys(large_keys, 1)


@pytest.mark.parametrize(("grace_seconds", "is_awaited"), [(300, True), (24 * HOUR_SECONDS, False)])
def test_terminating_pod_is_awaited_only_for_a_short_grace_period(cluster, grace_seconds, is_awaited):
    pod = create_foreign_pod(cluster, gpus=4, node_name="node-0", terminate_seconds=grace_seconds)
    running = step_until_running(cluster, submit_gang(cluster, 4))
    cluster.api.delete_object(pod, grace_seconds=grace_seconds)
    urgent = submit_gang(cluster, 4, **URGENT)
    run_steps(cluster)
    assert count_stopped_pods(cluster)[running] == (0 if is_awaited else 4)
    assert bool(list_running_pods(cluster, urgent)) is not is_awaited


def test_short_work_uses_an_idle_node_during_a_long_grace_period(cluster):
    pod = create_foreign_pod(cluster, gpus=4, node_name="node-0")
    cluster.api.delete_object(pod, grace_seconds=24 * HOUR_SECONDS)
    submit_gang(cluster, 8, **URGENT)
    assert list_admitted_nodes(cluster, submit_single(cluster, {"time-limit": "1h"})) == ["node-1"]


# A job array's pod.


def list_untracked_pods(cluster, key):
    """Return the active pods whose completion the Job controller would not count."""
    return [
        pod
        for pod in filter(is_active, cluster.list_pods(key))
        if names.JOB_FINALIZER not in pod["metadata"].get("finalizers", ())
        or names.EVICTING in pod["metadata"].get("annotations", {})
    ]


@pytest.fixture
def array(cluster):
    """A running job array that fills the cluster, and that one counted failure would fail."""
    key = submit_array(cluster, 2, gpus=4, backoff_limit=0, pod_labels=PROTECTED)
    return step_until_running(cluster, key)


def interrupt_eviction(cluster, array):
    """Return the preemptor, for which the leader has untracked a pod of `array` but not evicted it."""
    urgent = start_preemption(cluster, submit_single(cluster, **URGENT))
    cluster.reconcile(array, crash_after=1)
    assert len(list_untracked_pods(cluster, array)) == 1
    return urgent


def assert_array_completes(cluster, array):
    assert list_untracked_pods(cluster, array) == []
    for pod in list_running_pods(cluster, array):
        cluster.kubelet.finish_pod(pod)
    cluster.step()
    assert find_true_condition(get_workload(cluster, array), "Complete")


def test_array_eviction_is_finished_after_a_crash(cluster, array):
    urgent = step_until_running(cluster, interrupt_eviction(cluster, array))
    assert count_stopped_pods(cluster) == {array: 1}
    finish_job(cluster, urgent)
    step_until_running(cluster, array)
    assert_array_completes(cluster, array)


def test_array_eviction_is_undone_if_unneeded_after_a_crash(cluster, array):
    urgent = interrupt_eviction(cluster, array)
    delete_workload(cluster, urgent)
    run_steps(cluster, 2)
    assert not count_stopped_pods(cluster)
    assert_array_completes(cluster, array)


def test_array_eviction_is_undone_if_a_budget_refuses_after_a_crash(cluster, array):
    interrupt_eviction(cluster, array)
    create_budget(cluster, PROTECTED, 0)
    run_steps(cluster, 3)
    assert not count_stopped_pods(cluster)
    assert_array_completes(cluster, array)


@pytest.mark.parametrize("is_stored", [False, True], ids=["before the record", "after the record"])
def test_array_pod_stays_tracked_if_a_budget_refuses_first(cluster, array, is_stored):
    urgent = submit_single(cluster, **URGENT)
    if is_stored:
        start_preemption(cluster, urgent)
    pods, budget = cluster.list_pods(array), create_budget(cluster, PROTECTED, 0)
    run_steps(cluster, 5, 6)
    assert cluster.list_pods(array) == pods
    cluster.api.patch_status(budget, disruptionsAllowed=1)
    step_until_running(cluster, urgent)
    assert (count_stopped_pods(cluster), count_failures(cluster, array)) == ({array: 1}, 0)


def test_array_pod_is_tracked_again_if_a_budget_refuses_between_the_steps(cluster, array):
    budget = create_budget(cluster, PROTECTED, 1)

    def exhaust_budget(request):
        if request.subresource == "eviction" and request.is_write:
            cluster.api.patch_status(budget, disruptionsAllowed=0)

    cluster.api.request_hooks.append(exhaust_budget)
    start_preemption(cluster, submit_single(cluster, **URGENT))
    cluster.reconcile(array)
    assert cluster.api.get_object(budget)["status"]["disruptionsAllowed"] == 0
    assert not count_stopped_pods(cluster)
    assert_array_completes(cluster, array)


def test_array_pod_is_tracked_again_if_evictions_keep_failing(cluster, array):
    def reject_eviction(request):
        if request.subresource == "eviction" and request.is_write:
            raise ApiError(503, "unavailable")

    cluster.api.request_hooks.append(reject_eviction)
    start_preemption(cluster, submit_single(cluster, **URGENT))
    cluster.reconcile(array)
    # The eviction may still take effect, so the finalizer is not restored at once.
    step_until(cluster, lambda: not list_untracked_pods(cluster, array), max_step_count=10)
    assert_array_completes(cluster, array)


def test_array_pod_that_succeeds_before_its_eviction_is_counted(cluster, array):
    def finish_pod(request):
        if request.subresource == "eviction":
            cluster.kubelet.finish_pod(cluster.api.get_object(request.target))

    urgent = start_preemption(cluster, submit_single(cluster, **URGENT))
    cluster.api.request_hooks.append(finish_pod)
    step_until_running(cluster, urgent)
    assert_array_completes(cluster, array)


@pytest.mark.parametrize(
    "labels", [{"batch.kubernetes.io/job-name": "array"}, {}], ids=["generated selector", "manual selector"]
)
def test_uninstall_restores_the_finalizer(cluster, labels, monkeypatch):
    array = step_until_running(cluster, submit_array(cluster, 2, gpus=4, pod_labels=labels))
    interrupt_eviction(cluster, array)
    monkeypatch.setattr(uninstall, "_QUIET_PERIOD_SECONDS", 0)
    lines = []
    uninstall.uninstall_muster(cluster.client, "muster", parse_policy(), lines.append)
    assert "Job finalizers restored: 1" in lines
    assert list_untracked_pods(cluster, array) == []


# PodDisruptionBudgets.


@pytest.mark.parametrize("submit_victim", [submit_gang, submit_array, submit_service])
@pytest.mark.parametrize(("allowed_count", "stopped_count"), [(3, 0), (4, 4)])
def test_budget_is_checked_for_all_victims_together(cluster, submit_victim, allowed_count, stopped_count):
    for _ in range(2):
        step_until_running(cluster, submit_victim(cluster, 2, gpus=2, pod_labels=PROTECTED))
    create_budget(cluster, PROTECTED, allowed_count)
    submit_gang(cluster, 2, gpus=4, **URGENT)
    run_steps(cluster, 6, 4)
    assert count_stopped_pods(cluster).total() == stopped_count


@pytest.mark.parametrize("submit_victim", [submit_single, submit_pod])
def test_budget_is_shared_by_concurrent_preemptions(cluster, submit_victim):
    for _ in range(2):
        step_until_running(cluster, submit_victim(cluster, gpus=4, pod_labels=PROTECTED))
    spec = {"selector": {"matchLabels": PROTECTED}, "minAvailable": 1}
    cluster.create_object(build_object("policy/v1", "PodDisruptionBudget", "budget", spec=spec))
    cluster.step()
    for _ in range(2):
        submit_single(cluster, gpus=4, **URGENT)
    run_steps(cluster, 6, 4)
    assert count_stopped_pods(cluster).total() == 1


def test_budget_is_free_again_once_a_preemptor_is_withdrawn(cluster):
    for _ in range(2):
        step_until_running(cluster, submit_single(cluster, gpus=4, pod_labels=PROTECTED))
    create_budget(cluster, PROTECTED, 1)
    withdrawn = submit_single(cluster, gpus=4, node_selector={"kubernetes.io/hostname": "node-0"}, **URGENT)
    delete_workload(cluster, start_preemption(cluster, withdrawn))
    urgent = submit_single(cluster, gpus=4, node_selector={"kubernetes.io/hostname": "node-1"}, **URGENT)
    step_until_running(cluster, urgent)
    assert count_stopped_pods(cluster).total() == 1


def test_costlier_victim_is_chosen_if_a_budget_protects_the_cheapest(cluster):
    costlier = step_until_running(cluster, submit_gang(cluster, 4, **build_priority_options(5)))
    step_until_running(cluster, submit_gang(cluster, 4, pod_labels=PROTECTED))
    create_budget(cluster, PROTECTED, 0)
    step_until_running(cluster, submit_single(cluster, **URGENT))
    assert count_stopped_pods(cluster) == {costlier: 4}


def test_budget_that_allows_some_pods_is_combined_with_another_victim(create_cluster):
    cluster = create_cluster(node_count=1)
    service = step_until_running(cluster, submit_service(cluster, 3, pod_labels=PROTECTED))
    job = step_until_running(cluster, submit_single(cluster, **build_priority_options(5)))
    create_budget(cluster, PROTECTED, 1)
    step_until_running(cluster, submit_single(cluster, gpus=2, **URGENT))
    assert count_stopped_pods(cluster) == {service: 1, job: 1}


@pytest.mark.parametrize("submit_victim", [submit_gang, submit_service])
def test_victim_that_a_policy_protects_does_not_shield_others(cluster, submit_victim):
    other = step_until_running(cluster, submit_gang(cluster, 4, **build_priority_options(5)))
    cluster.set_namespace("guarded")
    step_until_running(cluster, submit_victim(cluster, 4, {"min-members": "all"}, namespace="guarded"))

    def reject_request(request):
        target = request.target
        if request.method != "GET" and target.namespace == "guarded" and target.plural != "gangs":
            raise ApiError(403, "denied by a policy")

    cluster.api.request_hooks.append(reject_request)
    step_until_running(cluster, submit_single(cluster, gpus=4, **URGENT))
    assert count_stopped_pods(cluster) == {other: 4}


@pytest.mark.parametrize("submit_job", [submit_gang, submit_array])
def test_work_queue_job_with_a_success_is_not_preempted(cluster, submit_job):
    key = step_until_running(cluster, submit_job(cluster, 8, spec={"completions": None}))
    cluster.kubelet.finish_pod(cluster.list_pods(key)[0], "Succeeded")
    submit_single(cluster, gpus=4, **URGENT)
    # Before the Job's status shows the success.
    cluster.reconcile_all()
    cluster.reconcile_all()
    run_steps(cluster)
    assert len(list_running_pods(cluster, key)) == 7


@pytest.mark.parametrize("action", ["suspend", "requeue"])
def test_work_queue_job_with_a_success_fails_at_its_limit(cluster, action):
    settings = {"time-limit": "10s", "on-time-limit": action}
    key = step_until_running(cluster, submit_array(cluster, 3, settings, spec={"completions": None}))
    cluster.kubelet.finish_pod(cluster.list_pods(key)[0], "Succeeded")
    step_until(cluster, lambda: cluster.find_gang(key).status.phase == "Failed")
    assert cluster.find_gang(key).status.reason == Reason.TIME_LIMIT_EXCEEDED


def test_victim_that_hangs_does_not_shield_others(cluster):
    step_until_running(
        cluster,
        submit_gang(cluster, 4, terminate_seconds=9000, pod_spec={"terminationGracePeriodSeconds": 5}),
    )
    other = step_until_running(cluster, submit_gang(cluster, 4, **build_priority_options(5)))
    urgent = submit_single(cluster, gpus=4, **URGENT)
    run_steps(cluster, 10)
    assert other not in count_stopped_pods(cluster)
    cluster.advance_clock(30)
    step_until_running(cluster, urgent)


def test_array_loses_as_many_pods_as_its_budget_allows(cluster):
    array = step_until_running(cluster, submit_array(cluster, 8, pod_labels=PROTECTED))
    create_budget(cluster, PROTECTED, 1)
    urgent = submit_array(cluster, 2, **URGENT)
    step_until(cluster, lambda: list_running_pods(cluster, urgent))
    run_steps(cluster, 3, 6)
    assert count_stopped_pods(cluster) == {array: 1}


@pytest.mark.parametrize("settings", [{}, {"requeue-limit": 0}], ids=["backoff", "requeue limit"])
def test_budget_blocks_an_eviction_for_a_timeout(cluster, settings):
    key = submit_gang(cluster, 2, {"ready-timeout": "1m"} | settings, ready=False, pod_labels=PROTECTED)
    step_until_running(cluster, key)
    cluster.kubelet.start_pod(cluster.list_pods(key)[0])
    budget = create_budget(cluster, PROTECTED, 0)
    run_steps(cluster, 5, 60)
    assert not count_stopped_pods(cluster)
    cluster.api.delete_object(budget)
    step_until(cluster, lambda: count_stopped_pods(cluster))


def test_budget_blocks_an_eviction_for_a_provisioning_timeout(cluster):
    key = submit_gang(cluster, 2, {"provisioning-class": "queued"}, pod_labels=PROTECTED)
    assert cluster.sync_status(key).phase == "Provisioning"
    pod = cluster.list_pods(key)[0]
    bind_pods(cluster, [pod])
    cluster.kubelet.start_pod(pod)
    budget = create_budget(cluster, PROTECTED, 0)
    run_steps(cluster, 4, 100 * HOUR_SECONDS)
    status = cluster.sync_status(key)
    assert (status.phase, status.ready) == ("Provisioning", 1)
    cluster.api.delete_object(budget)
    cluster.advance_clock(10)
    assert get_eviction_reason(cluster.sync_status(key)) == Reason.PROVISIONING_FAILED


@pytest.mark.parametrize("cause", ["time limit", "deactivation"])
def test_budget_does_not_block_what_the_user_requested(cluster, cause):
    settings = {"time-limit": "1m"} if cause == "time limit" else {}
    key = step_until_running(cluster, submit_gang(cluster, 2, settings, pod_labels=PROTECTED))
    create_budget(cluster, PROTECTED, 0)
    if cause == "deactivation":
        cluster.patch_gang(key, active=False)
    run_steps(cluster, 3, 70)
    assert count_stopped_pods(cluster) == {key: 2}


# Workloads that an eviction would fail.


@pytest.mark.parametrize("submit_job", [submit_gang, submit_array])
@pytest.mark.parametrize("rule", [FAIL_ON_SIGNAL, FAIL_ON_DISRUPTION], ids=["exit code", "condition"])
@pytest.mark.parametrize("autoscaler", [False, True])
def test_job_that_a_termination_would_fail_is_not_preempted(create_cluster, submit_job, rule, autoscaler):
    cluster = create_cluster(autoscaler=autoscaler)
    step_until_running(cluster, submit_job(cluster, 2, gpus=4, spec=build_failure_policy(rule)))
    submit_single(cluster, **URGENT)
    run_steps(cluster)
    assert not count_stopped_pods(cluster)


@pytest.mark.parametrize("owner_kind", ["Workflow", "Unknown"])
@pytest.mark.parametrize("waits_for_capacity", [True, False])
def test_pod_with_no_harmless_method_is_not_preempted(create_cluster, owner_kind, waits_for_capacity):
    cluster = create_cluster(node_count=1)
    unknown = build_object("example.com/v1", "Unknown", "owner")
    owner = cluster.create_object(manifests.build_workflow() if owner_kind == "Workflow" else unknown)
    step_until_running(cluster, submit_pod(cluster, gpus=4, owner=owner))
    submit_single(cluster, {"wait-for-room": waits_for_capacity}, **URGENT)
    run_steps(cluster)
    assert not count_stopped_pods(cluster)


@pytest.mark.parametrize("submit_job", [submit_gang, submit_array])
@pytest.mark.parametrize("crash_after", range(4))
def test_job_that_ignores_disruptions_survives_its_eviction(cluster, submit_job, crash_after):
    policy = build_failure_policy(IGNORE_DISRUPTION, FAIL_ON_SIGNAL)
    key = step_until_running(cluster, submit_job(cluster, 2, gpus=4, spec=policy))
    urgent = start_preemption(cluster, submit_gang(cluster, 2, gpus=4, **URGENT))
    cluster.reconcile(key, crash_after=crash_after)
    if get_workload(cluster, key)["spec"].get("suspend"):
        assert all(find_true_condition(pod, "DisruptionTarget") for pod in cluster.list_pods(key))
    step_until_running(cluster, urgent)
    finish_job(cluster, urgent)
    step_until_running(cluster, key)
    assert count_failures(cluster, key) == 0


def test_kube_scheduler_is_not_given_a_choice_of_a_victim_in_scope(cluster):
    create_foreign_pod(cluster, gpus=4, node_name="node-0", spec={"priority": 5})
    key = step_until_running(cluster, submit_gang(cluster, 4, spec=build_failure_policy(FAIL_ON_SIGNAL)))
    submit_single(cluster, **URGENT)
    run_steps(cluster)
    assert key not in count_stopped_pods(cluster)


@pytest.mark.parametrize("cause", ["ready overdue", "own ready timeout", "schedule timeout"])
def test_no_timeout_fails_a_job_through_its_failure_policy(cluster, cause):
    options = {"spec": build_failure_policy(FAIL_ON_SIGNAL)}
    if cause == "schedule timeout":
        key = submit_gang(cluster, 2, **options)
        cluster.kube_scheduler.unschedulable_uids.add(get_uid(cluster.list_pods(key)[0]))
    else:
        settings = {"ready-timeout": "30m"} if cause == "own ready timeout" else {}
        key = submit_gang(cluster, 2, settings, ready=False, **options)
        submit_gang(cluster, 8)
    run_steps(cluster, 10, 400)
    assert not is_job_finished(get_workload(cluster, key))


def test_gang_that_awaits_a_scale_up_fails_no_job(create_cluster):
    cluster = create_cluster(autoscaler=True)
    key = step_until_running(cluster, submit_gang(cluster, 2, gpus=4, backoff_limit=0))
    submit_gang(cluster, 3, gpus=4, **URGENT)
    run_steps(cluster)
    assert count_failures(cluster, key) == 0


# The default ready timeout.


def start_initializing_gang(cluster, settings=None):
    """Start a gang that fills the cluster, and whose init containers run for 2 h."""
    key = submit_gang(cluster, 2, settings, gpus=4, init_seconds=2 * HOUR_SECONDS)
    run_steps(cluster, 3)
    return key


def complete_init_container(cluster, pod):
    """Report the state between a pod's init container and its first container."""
    cluster.api.patch_status(pod, initContainerStatuses=[{"name": "init", "state": {"terminated": {}}}])


def test_long_init_container_finishes_if_nothing_waits(cluster):
    key = start_initializing_gang(cluster)
    run_steps(cluster, 2, HOUR_SECONDS)
    assert cluster.find_gang(key).status.find_true_condition(CONDITION_READY_OVERDUE)
    complete_init_container(cluster, cluster.list_pods(key)[0])
    assert cluster.sync_status(key).phase == "Starting"
    step_until_running(cluster, key)
    assert not cluster.find_gang(key).status.find_true_condition(CONDITION_READY_OVERDUE)
    submit_single(cluster)
    run_steps(cluster)
    assert not count_stopped_pods(cluster)


@pytest.mark.parametrize(
    ("waiting_reason", "phase"), [("PodInitializing", "Starting"), ("ImagePullBackOff", "Backoff")]
)
def test_gap_after_an_init_container_at_the_timeout(cluster, waiting_reason, phase):
    key = start_initializing_gang(cluster)
    pod = cluster.list_pods(key)[0]
    complete_init_container(cluster, pod)
    waiting = {"name": "main", "state": {"waiting": {"reason": waiting_reason}}}
    cluster.api.patch_status(pod, containerStatuses=[waiting])
    assert cluster.sync_status(key, 1800).phase == phase


def test_overdue_gang_is_evicted_for_a_waiting_entry(cluster):
    key = start_initializing_gang(cluster)
    waiting = submit_single(cluster)
    run_steps(cluster, 2, 600)
    assert not count_stopped_pods(cluster)
    cluster.advance_clock(600)
    step_until_running(cluster, waiting)
    assert cluster.find_gang(key).status.last_requeue_state.reason == Reason.PODS_READY_TIMEOUT


def test_own_ready_timeout_evicts_although_nothing_waits(cluster):
    key = start_initializing_gang(cluster, {"ready-timeout": "30m"})
    assert get_eviction_reason(cluster.sync_status(key, 1800)) == Reason.PODS_READY_TIMEOUT


def test_default_ready_timeout_evicts_a_gang_whose_containers_never_start(cluster):
    key = start_initializing_gang(cluster)
    waiting = {"name": "init", "state": {"waiting": {"reason": "ImagePullBackOff"}}}
    cluster.api.patch_status(cluster.list_pods(key)[0], initContainerStatuses=[waiting])
    assert get_eviction_reason(cluster.sync_status(key, 1800)) == Reason.PODS_READY_TIMEOUT


# Events and the clock.


def test_gang_that_is_preempted_twice_has_two_events(cluster):
    key = submit_gang(cluster, 2, gpus=4)
    for _ in range(2):
        step_until_running(cluster, key)
        finish_job(cluster, step_until_running(cluster, submit_single(cluster, **URGENT)))
    assert len(cluster.list_events(get_workload(cluster, key), "Evicted")) == 2


@pytest.mark.parametrize("is_suspended", [False, True], ids=["before the suspension", "after it"])
def test_victim_returns_after_the_clock_steps_back(cluster, is_suspended):
    key = step_until_running(cluster, submit_gang(cluster, 2, gpus=4))
    urgent = start_preemption(cluster, submit_single(cluster, run_seconds=1, **URGENT))
    assert cluster.sync_status(key).phase == "Backoff"
    if is_suspended:
        cluster.step()
    cluster.advance_clock(-HOUR_SECONDS)
    step_until(cluster, lambda: is_job_finished(get_workload(cluster, urgent)))
    step_until_running(cluster, key)
