"""A Gang's phase through suspension, deactivation, failure, deletion and uninstallation."""

from sandbox.manifests import build_job, build_object
from tests.support.fake_api import format_time
from tests.support.fake_cluster import is_gated
from tests.support.scenarios import (
    ALL_MEMBERS,
    advance_clock_to,
    bind_pods,
    create_bound_pod,
    enforce_eviction,
    finish_job,
    finish_pods,
    get_workload,
    list_reconcile_writes,
    release_gang,
    remove_pods,
    replace_pods,
    set_condition,
    set_suspended,
    start_group,
    start_pods,
    submit_gang,
)
from webhook.api import names
from webhook.api.gang import Reason
from webhook.api.times import parse_timestamp


def test_suspend_and_resume_between_reconciles_is_a_new_attempt(cluster):
    key = start_group(cluster, cluster.submit_workload(build_job("job", 2, settings=ALL_MEMBERS)))
    cluster.advance_clock(0.1)
    for is_suspended in (True, False):
        set_suspended(cluster, key, is_suspended)
    cluster.api.patch_status(get_workload(cluster, key), startTime=format_time(cluster.now))
    replace_pods(cluster, key)
    assert cluster.sync_status(key).attempt == 1


def test_resumed_job_needs_only_its_remaining_pods(cluster):
    key = cluster.submit_workload(build_job("job", 4, completions=5, settings=ALL_MEMBERS), pod_count=2)
    cluster.api.patch_status(get_workload(cluster, key), succeeded=3)
    assert cluster.sync_status(key).released_quorum == 2


def test_resumed_gang_with_successes_waits_for_its_quorum(cluster):
    key = start_group(cluster, submit_gang(cluster, 8, completions=99))
    first_pod, *other_pods = cluster.list_pods(key)
    cluster.kubelet.finish_pod(first_pod)
    cluster.api.patch_status(get_workload(cluster, key), succeeded=1)
    set_suspended(cluster, key, True)
    cluster.sync_status(key)
    remove_pods(cluster, other_pods)
    create_bound_pod(cluster, "node-0", 1, restart_policy="Always")
    set_suspended(cluster, key, False)
    cluster.create_pods(get_workload(cluster, key), 8)
    assert cluster.sync_status(key, 10**6).phase == "Queued"
    cluster.reconcile(key)
    assert sum(map(is_gated, cluster.list_pods(key))) == 8


def test_gang_fails_with_its_job_and_not_with_its_pods(cluster):
    key = release_gang(cluster, build_job("job", 2, settings=ALL_MEMBERS))
    bind_pods(cluster, cluster.list_pods(key))
    finish_pods(cluster, cluster.list_pods(key), "Failed")
    assert cluster.sync_status(key).phase == "Starting"
    set_condition(cluster, get_workload(cluster, key), "Failed")
    assert cluster.sync_status(key).phase == "Failed"


def test_failed_gang_shows_the_cause_from_its_job(cluster):
    key = submit_gang(cluster, 9)
    job = get_workload(cluster, key)
    set_condition(cluster, job, "Failed", reason="DeadlineExceeded", message="Job was active too long")
    status = cluster.sync_status(key)
    assert status.reason == Reason.WORKLOAD_FAILED
    assert status.message == "DeadlineExceeded: Job was active too long; its pods were not running"


def test_finished_gang_keeps_its_finish_time(cluster):
    key = start_group(cluster, submit_gang(cluster, 2))
    finish_job(cluster, key)
    assert cluster.sync_status(key).finished_at == cluster.sync_status(key, 100).finished_at != ""


def test_late_first_status_has_the_time_of_binding(cluster):
    key = cluster.submit_workload(build_job("job", gpus=1))
    bound_at = int(cluster.now) + 5
    advance_clock_to(cluster, bound_at)
    bind_pods(cluster, cluster.list_pods(key))
    start_pods(cluster, cluster.list_pods(key))
    status = cluster.sync_status(key, 20)
    assert status.phase == "Running"
    assert parse_timestamp(status.released_at) == parse_timestamp(status.started_at) == bound_at


def test_running_group_stays_released_if_its_gang_is_deleted(cluster):
    key = start_group(cluster, cluster.submit_workload(build_job("job", 4, settings=ALL_MEMBERS)))
    cluster.delete_gang(key)
    remove_pods(cluster, cluster.list_pods(key)[:2])
    assert cluster.sync_status(key).released_at
    assert cluster.sync_status(key, 10**6).find_true_condition("Evicted") is None


def test_group_stays_inactive_if_its_gang_is_deleted(cluster):
    key = start_group(cluster, submit_gang(cluster, 4))
    cluster.patch_gang(key, active=False)
    enforce_eviction(cluster, key)
    cluster.delete_gang(key)
    cluster.replace_leader()
    assert list_reconcile_writes(cluster, key, "jobs") == []
    assert (cluster.sync_status(key).phase, cluster.find_gang(key).spec.active) == ("Inactive", False)
    cluster.patch_gang(key, active=True)
    cluster.reconcile(key)
    annotations = get_workload(cluster, key)["metadata"]["annotations"]
    assert not {names.DEACTIVATED, names.SUSPENDED_FOR} & annotations.keys()


def test_uninstalling_ungates_pods_and_resumes_workloads(cluster):
    registration = cluster.api.create_object(
        build_object("admissionregistration.k8s.io/v1", "MutatingWebhookConfiguration", "muster")
    )
    key = release_gang(cluster, build_job("job", 2, settings=ALL_MEMBERS))
    cluster.sync_status(key, 301)
    enforce_eviction(cluster, key)
    cluster.create_pods(get_workload(cluster, key), 2)
    assert list_reconcile_writes(cluster, key, "jobs") == []
    assert list(map(is_gated, cluster.list_pods(key))) == [True, True]
    cluster.api.delete_object(registration)
    assert [request.body["spec"] for request in list_reconcile_writes(cluster, key, "jobs")] == [
        {"suspend": False}
    ]
    assert list(map(is_gated, cluster.list_pods(key))) == [False, False]


def test_gang_starts_after_its_provisioning_class_is_removed(cluster):
    key = submit_gang(cluster, 2, {"provisioning-class": "check-capacity.autoscaling.x-k8s.io"})
    assert cluster.sync_status(key).phase == "Provisioning"

    annotations = {names.PREFIX + "provisioning-class": None}
    cluster.api.patch_object(get_workload(cluster, key), {"metadata": {"annotations": annotations}})

    status = cluster.sync_status(key)
    assert (status.phase, status.provisioning_at) == ("Starting", "")


def test_job_array_with_a_foreign_gate_has_a_reason(cluster):
    pod_spec = {"schedulingGates": [{"name": "example.com/gate"}]}
    key = cluster.submit_workload(build_job("array-", 3, gpus=1, pod_spec=pod_spec))

    status = cluster.sync_status(key)

    assert (status.phase, status.reason) == ("Queued", Reason.SCHEDULING_GATED)
    assert "example.com/gate" in status.message
