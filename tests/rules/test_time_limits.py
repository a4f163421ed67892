"""The enforcement of `time-limit`: where it applies, its clock, and each `on-time-limit` action."""

import pytest

from sandbox.manifests import build_cronjob, build_job, build_owner_reference
from tests.kinds import manifests
from tests.support.fake_api import ObjectId, parse_time
from tests.support.fake_cluster import DEFAULT_NAMESPACE, get_gang_id
from tests.support.fake_controllers import find_true_condition, is_active
from tests.support.scenarios import (
    ALL_MEMBERS,
    HOUR_SECONDS,
    build_priority_options,
    count_failures,
    count_stopped_pods,
    delete_node,
    finish_job,
    get_eviction_reason,
    get_workload,
    list_running_pods,
    patch_settings,
    run_steps,
    start_group,
    step_until_running,
    submit_array,
    submit_gang,
    submit_pod,
    submit_service,
    submit_single,
)
from webhook.api.gang import Reason

NAMESPACE_ID = ObjectId("v1", "namespaces", name=DEFAULT_NAMESPACE)
ONE_HOUR = {"time-limit": "1h"}
# Each takes the cluster and the workload's settings.
JOBS = {
    "gang": lambda cluster, settings: submit_gang(cluster, 2, settings),
    "single": submit_single,
    "array": lambda cluster, settings: submit_array(cluster, 2, settings),
}
SERVICES = {
    "service": lambda cluster, settings: submit_service(cluster, 2, settings),
    "service gang": lambda cluster, settings: submit_service(cluster, 2, ALL_MEMBERS | settings),
}
WORKLOADS = JOBS | SERVICES | {"pod": submit_pod}


def start_workload(cluster, kind, settings=None):
    return step_until_running(cluster, WORKLOADS[kind](cluster, settings or {}))


def set_namespace_settings(cluster, settings):
    cluster.set_namespace(DEFAULT_NAMESPACE)
    patch_settings(cluster, NAMESPACE_ID, settings)


def run_for(cluster, seconds):
    """Advance the clock, and then run every component for 3 s."""
    cluster.advance_clock(seconds)
    run_steps(cluster, 3)


def assert_stops_after(cluster, key, seconds):
    """Assert that no pod of the group stops in the next `seconds` - 15, and that all do 15 s after."""
    stopped_count, pod_count = count_stopped_pods(cluster)[key], len(list_running_pods(cluster, key))
    assert pod_count
    run_for(cluster, seconds - 15)
    assert count_stopped_pods(cluster)[key] == stopped_count
    run_for(cluster, 20)
    assert count_stopped_pods(cluster)[key] == stopped_count + pod_count


def start_inactive_workload(cluster, kind):
    key = start_workload(cluster, kind, ONE_HOUR)
    assert_stops_after(cluster, key, HOUR_SECONDS)
    assert cluster.sync_status(key).phase == "Inactive"
    return key


# Where a limit applies.


@pytest.mark.parametrize("kind", [*JOBS, "pod"])
@pytest.mark.parametrize("source", ["namespace", "chart"])
def test_default_limit_applies_to_work_that_completes(create_cluster, kind, source):
    cluster = create_cluster(**{"defaults": ONE_HOUR} if source == "chart" else {})
    set_namespace_settings(cluster, ONE_HOUR if source == "namespace" else {})
    assert_stops_after(cluster, start_workload(cluster, kind), HOUR_SECONDS)


def test_default_limit_outlives_a_deleted_gang(cluster):
    set_namespace_settings(cluster, ONE_HOUR)
    key = step_until_running(cluster, submit_gang(cluster, 2))
    run_for(cluster, 597)
    cluster.delete_gang(key)
    assert_stops_after(cluster, key, HOUR_SECONDS - 600)


def test_default_limit_does_not_apply_to_services(cluster):
    set_namespace_settings(cluster, ONE_HOUR)
    for kind in SERVICES:
        start_workload(cluster, kind)
    step_until_running(cluster, submit_service(cluster, 1, gpus=None))
    step_until_running(cluster, submit_pod(cluster, restart_policy="Always"))
    run_for(cluster, 100 * HOUR_SECONDS)
    assert not count_stopped_pods(cluster)


def test_never_overrides_the_default_limit(cluster):
    set_namespace_settings(cluster, ONE_HOUR)
    for kind in [*JOBS, "pod"]:
        start_workload(cluster, kind, {"time-limit": "never"})
    run_for(cluster, 100 * HOUR_SECONDS)
    assert not count_stopped_pods(cluster)


@pytest.mark.parametrize("kind", [*JOBS, "pod"])
def test_new_default_limit_spares_running_work(cluster, kind):
    running = start_workload(cluster, kind)
    run_for(cluster, 2 * HOUR_SECONDS)
    set_namespace_settings(cluster, ONE_HOUR)
    cluster.replace_leader()
    assert_stops_after(cluster, start_workload(cluster, kind), HOUR_SECONDS)
    assert running not in count_stopped_pods(cluster)


@pytest.mark.parametrize("new_limit", ["1m", "2d", None])
def test_default_limit_is_fixed_at_the_release(cluster, new_limit):
    set_namespace_settings(cluster, ONE_HOUR)
    key = start_workload(cluster, "gang")
    set_namespace_settings(cluster, {"time-limit": new_limit})
    assert_stops_after(cluster, key, HOUR_SECONDS)


@pytest.mark.parametrize("kind", ["gang", "single"])
def test_new_default_limit_applies_to_the_next_attempt(cluster, kind):
    key = start_workload(cluster, kind)
    set_namespace_settings(cluster, ONE_HOUR)
    finish_job(cluster, step_until_running(cluster, submit_gang(cluster, 8, **build_priority_options(1))))
    assert_stops_after(cluster, step_until_running(cluster, key), HOUR_SECONDS)


@pytest.mark.parametrize("kind", WORKLOADS)
@pytest.mark.parametrize(("old_limit", "new_limit"), [("20s", "1d"), ("2d", "1d")], ids=["raised", "lowered"])
def test_own_limit_can_be_edited_while_it_runs(cluster, kind, old_limit, new_limit):
    key = start_workload(cluster, kind, {"time-limit": old_limit})
    owner = cluster.list_pods(key)[0] if kind == "pod" else get_workload(cluster, key)
    patch_settings(cluster, owner, {"time-limit": new_limit})
    assert_stops_after(cluster, key, 24 * HOUR_SECONDS)


@pytest.mark.parametrize("kind", WORKLOADS)
def test_own_limit_can_be_removed_while_it_runs(cluster, kind):
    key = start_workload(cluster, kind, ONE_HOUR)
    owner = cluster.list_pods(key)[0] if kind == "pod" else get_workload(cluster, key)
    patch_settings(cluster, owner, {"time-limit": None})
    run_for(cluster, 2 * HOUR_SECONDS)
    assert not count_stopped_pods(cluster)


# The clock.


def test_limit_counts_from_the_start_and_deactivates_a_gang(cluster):
    key = submit_gang(cluster, 4, ONE_HOUR)
    cluster.advance_clock(2 * HOUR_SECONDS)
    start_group(cluster, key)
    assert cluster.sync_status(key, 3599).phase == "Running"
    status = cluster.sync_status(key, 2)
    assert (status.phase, get_eviction_reason(status)) == ("Inactive", Reason.TIME_LIMIT_EXCEEDED)
    assert cluster.find_gang(key).spec.active is False


def test_single_job_is_deactivated_with_no_pod_deadline(cluster):
    key = start_group(cluster, submit_single(cluster, ONE_HOUR))
    assert cluster.sync_status(key, 3599).phase == "Running"
    assert cluster.sync_status(key, 3).phase == "Inactive"
    cluster.reconcile(key)
    assert "activeDeadlineSeconds" not in cluster.list_pods(key)[0]["spec"]


def test_array_pods_have_separate_clocks(cluster):
    key = submit_array(cluster, 2, ONE_HOUR, completions=6, run_seconds=3000)
    run_steps(cluster, 30, 400)
    assert find_true_condition(get_workload(cluster, key), "Complete")


def test_clock_is_paused_while_the_gang_recovers(cluster):
    key = step_until_running(cluster, submit_gang(cluster, 2, ONE_HOUR, gpus=4))
    run_for(cluster, 1200)
    lost_pod = cluster.list_pods(key)[0]
    delete_node(cluster, lost_pod["spec"]["nodeName"])
    cluster.api.delete_object(lost_pod, grace_seconds=0)
    run_steps(cluster, 2)
    cluster.replace_leader()
    run_for(cluster, 5 * HOUR_SECONDS)
    assert cluster.sync_status(key).phase == "Recovering"
    cluster.add_node("replacement", gpus=4)
    step_until_running(cluster, key)
    cluster.replace_leader()
    assert_stops_after(cluster, key, 2400)


def test_clock_waits_for_the_devices(cluster):
    blocker = step_until_running(cluster, submit_gang(cluster, 8))
    settings = ONE_HOUR | {"group": "staged", "group-size": 2, "min-members": 1}
    key = step_until_running(cluster, submit_single(cluster, settings, gpus=None))
    assert submit_single(cluster, settings) == key
    run_for(cluster, 0)
    run_for(cluster, 5 * HOUR_SECONDS)
    assert not count_stopped_pods(cluster)
    finish_job(cluster, blocker)
    assert_stops_after(cluster, step_until_running(cluster, key), HOUR_SECONDS)


def test_clock_of_work_with_no_device_runs_while_it_is_on_nodes(cluster):
    key = step_until_running(cluster, submit_gang(cluster, 2, ONE_HOUR, gpus=None, cpu=1))
    assert_stops_after(cluster, key, HOUR_SECONDS)


@pytest.mark.parametrize("source", ["workload", "namespace"])
def test_clock_continues_from_a_status_of_release_0_1(cluster, source):
    set_namespace_settings(cluster, ONE_HOUR if source == "namespace" else {})
    key = start_workload(cluster, "gang", ONE_HOUR if source == "workload" else {})
    run_for(cluster, 1200)
    cluster.api.patch_status(get_gang_id(key), defaultTimeLimit=None, runningSince=None, runSeconds=None)
    cluster.replace_leader()
    assert_stops_after(cluster, key, 2400)


def test_job_is_suspended_before_a_pod_deadline_from_release_0_1(cluster):
    key = start_workload(cluster, "single", ONE_HOUR)
    (pod,) = cluster.list_pods(key)
    cluster.api.patch_object(pod, {"spec": {"activeDeadlineSeconds": HOUR_SECONDS}})
    cluster.advance_clock(parse_time(pod["status"]["startTime"]) + HOUR_SECONDS - 1.5 - cluster.now)
    run_steps(cluster)
    assert (cluster.sync_status(key).phase, count_failures(cluster, key)) == ("Inactive", 0)


# The actions.


@pytest.mark.parametrize("kind", JOBS | SERVICES)
def test_suspend_keeps_the_workload_stopped_and_spends_no_retry(cluster, kind):
    key = start_inactive_workload(cluster, kind)
    cluster.replace_leader()
    run_for(cluster, HOUR_SECONDS)
    assert get_eviction_reason(cluster.sync_status(key)) == Reason.TIME_LIMIT_EXCEEDED
    assert not list_running_pods(cluster, key)
    assert count_failures(cluster, key) == 0


@pytest.mark.parametrize("kind", JOBS | SERVICES)
def test_requeue_goes_to_the_back_with_a_new_clock(create_cluster, kind):
    cluster = create_cluster(node_count=1, gpus=2, order="arrival")
    key = start_workload(cluster, kind, ONE_HOUR | {"on-time-limit": "requeue", "requeue-limit": 0})
    waiting = submit_gang(cluster, 2)
    assert_stops_after(cluster, key, HOUR_SECONDS)
    finish_job(cluster, step_until_running(cluster, waiting))
    assert_stops_after(cluster, step_until_running(cluster, key), HOUR_SECONDS)
    assert count_failures(cluster, key) == 0


def test_requeue_evicts_only_the_expired_pod_of_an_array(cluster):
    key = start_workload(cluster, "array", ONE_HOUR | {"on-time-limit": "requeue"})
    run_for(cluster, 1800)
    cluster.api.patch_object(get_workload(cluster, key), {"spec": {"parallelism": 3, "completions": 3}})
    run_steps(cluster, 2)
    run_for(cluster, 1800)
    assert (count_stopped_pods(cluster), count_failures(cluster, key)) == ({key: 2}, 0)


@pytest.mark.parametrize("kind", JOBS)
@pytest.mark.parametrize("crash_after", range(3))
def test_fail_ends_the_job_as_failed(cluster, kind, crash_after):
    key = start_workload(cluster, kind, ONE_HOUR | {"on-time-limit": "fail"})
    run_for(cluster, HOUR_SECONDS - 10)
    assert "activeDeadlineSeconds" not in get_workload(cluster, key)["spec"]
    cluster.advance_clock(10)
    cluster.reconcile(key, crash_after=crash_after)
    run_steps(cluster)
    status = cluster.sync_status(key)
    assert (status.phase, status.reason) == ("Failed", Reason.TIME_LIMIT_EXCEEDED)
    assert find_true_condition(get_workload(cluster, key), "Failed")
    assert not any(map(is_active, cluster.list_pods(key)))


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize(
    ("settings", "phase"),
    [({}, "Failed"), ({"on-time-limit": "suspend"}, "Inactive")],
    ids=["default", "suspend"],
)
def test_job_of_a_cronjob_fails_by_default(cluster, size, settings, phase):
    cronjob = cluster.create_object(build_cronjob("nightly", size, gpus=1, settings=ONE_HOUR | settings))
    job = build_job("nightly-1", size, gpus=1, settings=ALL_MEMBERS)
    job["metadata"]["ownerReferences"] = [build_owner_reference(cronjob)]
    key = step_until_running(cluster, cluster.submit_workload(job))
    assert_stops_after(cluster, key, HOUR_SECONDS)
    run_steps(cluster, 3)
    assert cluster.sync_status(key).phase == phase


@pytest.mark.parametrize("kind", SERVICES)
def test_inherited_fail_suspends_a_kind_that_cannot_fail(cluster, kind):
    set_namespace_settings(cluster, {"on-time-limit": "fail"})
    start_inactive_workload(cluster, kind)


@pytest.mark.parametrize("action", ["suspend", "requeue", "fail"])
@pytest.mark.parametrize("kind", ["pod", "gang of pods", "workflow"])
def test_kubelet_stops_work_that_has_no_other_method(cluster, kind, action):
    set_namespace_settings(cluster, ONE_HOUR | {"on-time-limit": action})
    if kind == "gang of pods":
        key, _ = (submit_pod(cluster, {"group": "pods", "group-size": 2}) for _ in range(2))
    else:
        owner = cluster.create_object(manifests.build_workflow()) if kind == "workflow" else None
        key = submit_pod(cluster, owner=owner)
    step_until_running(cluster, key)
    assert not any("activeDeadlineSeconds" in pod["spec"] for pod in cluster.list_pods(key))
    assert_stops_after(cluster, key, HOUR_SECONDS)
    assert {pod["status"]["reason"] for pod in cluster.api.list_objects("v1", "pods")} == {"DeadlineExceeded"}


def test_service_pod_that_does_not_queue_is_replaced_at_its_limit(cluster):
    key = step_until_running(cluster, submit_service(cluster, 1, ONE_HOUR, gpus=None))
    assert_stops_after(cluster, key, HOUR_SECONDS)
    assert_stops_after(cluster, step_until_running(cluster, key), HOUR_SECONDS)


# An Inactive workload.


@pytest.mark.parametrize("kind", JOBS)
def test_inactive_job_stays_stopped_in_a_disabled_namespace(cluster, kind):
    key = start_inactive_workload(cluster, kind)
    for enabled in (False, True):
        cluster.set_namespace(DEFAULT_NAMESPACE, enabled=enabled)
        run_steps(cluster, 3)
        assert not list_running_pods(cluster, key)
    assert get_eviction_reason(cluster.sync_status(key)) == Reason.TIME_LIMIT_EXCEEDED


@pytest.mark.parametrize("kind", SERVICES)
def test_service_that_ran_in_a_disabled_namespace_is_not_stopped_again(cluster, kind):
    """Only the gate keeps a service stopped, and no pod stays gated in a disabled namespace."""
    key = start_inactive_workload(cluster, kind)
    cluster.set_namespace(DEFAULT_NAMESPACE, enabled=False)
    pods = list_running_pods(cluster, step_until_running(cluster, key))
    cluster.set_namespace(DEFAULT_NAMESPACE)
    run_steps(cluster)
    assert list_running_pods(cluster, key) == pods


@pytest.mark.parametrize("kind", JOBS | SERVICES)
def test_resume_queues_at_the_back_and_only_once(create_cluster, kind):
    cluster = create_cluster(node_count=1, gpus=2, order="arrival")
    key = start_inactive_workload(cluster, kind)
    running, waiting = step_until_running(cluster, submit_gang(cluster, 2)), submit_gang(cluster, 2)
    patch_settings(cluster, get_workload(cluster, key), {"resume": cluster.find_gang(key).status.evicted_at})
    run_steps(cluster)
    assert cluster.sync_status(key).phase == "Queued"
    finish_job(cluster, running)
    finish_job(cluster, step_until_running(cluster, waiting))
    assert_stops_after(cluster, step_until_running(cluster, key), HOUR_SECONDS)
    run_steps(cluster)
    assert cluster.sync_status(key).phase == "Inactive"


@pytest.mark.parametrize("value", ["2020-01-01T00:00:00Z", "2099-01-01T00:00:00Z", "true"])
def test_resume_with_another_time_is_ignored(cluster, value):
    key = start_inactive_workload(cluster, "gang")
    patch_settings(cluster, get_workload(cluster, key), {"resume": value})
    run_steps(cluster, 3)
    assert cluster.sync_status(key).phase == "Inactive"
