"""`time-limit` and `on-time-limit`, the chart's default `ready-timeout`, and `activeDeadlineSeconds`."""

import contextlib
import copy
import time

import pytest

from sandbox import manifests
from sandbox.api import assert_consistently, wait_until
from sandbox.install import NAME
from sandbox.namespace import is_bound, is_gated, is_running
from tests.cluster.gangs import (
    assert_stays_gated,
    build_gang_job,
    build_member_pod,
    compute_elapsed_seconds,
    fail_pod_without_backoff,
    find_true_condition,
    get_group_name,
    get_name,
    get_requeue_count,
    get_uids,
    set_gpu_limit,
    start_unqueued_job,
    wait_for_eviction,
    wait_for_suspension,
)
from tests.cluster.limited import (
    GPU_COUNT,
    JOB_KINDS,
    SERVICE_KINDS,
    assert_no_retry_used,
    assert_pods_keep_running,
    assert_stays_inactive,
    build_past_schedule,
    create_cronjob,
    create_workload,
    patch_settings,
    run_scenarios,
    wait_for_running_pods,
)
from tests.kinds import children
from tests.kinds import manifests as kinds
from tests.kinds.cases import CASES
from tests.kinds.submit import submit_workload
from webhook.api.times import parse_duration, parse_timestamp

TIME_LIMIT_KEY = "muster.dev/time-limit"
# Long enough for a test to edit the limit before it expires.
EDITABLE_LIMIT_SECONDS = 4
EDITABLE_LIMIT = f"{EDITABLE_LIMIT_SECONDS}s"


def wait_for_failure(namespace, workload):
    """Wait until the Job or standalone pod `workload` has failed at its time limit."""

    def get_failure_reason():
        current = namespace.api.get(workload)
        return (find_true_condition(current, "Failed") or current["status"]).get("reason")

    assert wait_until(get_failure_reason) == "DeadlineExceeded"
    namespace.wait_for_gang(workload, phase="Failed", reason="TimeLimitExceeded")
    assert namespace.list_pods(workload, is_running) == []


def wait_for_stop(namespace, workload):
    """Wait for the default outcome of a time limit."""
    if workload["kind"] == "Pod":
        wait_for_failure(namespace, workload)
    else:
        assert_stays_inactive(namespace, workload, 0.5)
        assert_no_retry_used(namespace, workload)


def test_time_limit_excludes_queue_time_and_uses_no_retry(namespace):
    job = namespace.create(build_gang_job("limited", 2, {"time-limit": "2s"}, backoff_limit=0))
    assert_stays_gated(namespace, job, 2)
    time.sleep(2)
    namespace.add_nodes(1, gpus=2)
    started_at = namespace.wait_for_phase(job, "Running")["status"]["startedAt"]
    gang = wait_for_eviction(namespace, job, "TimeLimitExceeded", "Inactive")
    assert compute_elapsed_seconds(started_at, gang["status"]["evictedAt"]) > 1
    wait_for_suspension(namespace, job)
    namespace.wait_for_pods(job, 0)
    assert "failed" not in namespace.api.get(job)["status"]


def test_active_deadline_on_queued_job_warns_and_is_reported(namespace):
    warnings = []
    job = namespace.create(
        build_gang_job("expiring", 2, spec={"activeDeadlineSeconds": 1}), warnings=warnings
    )
    assert "muster.dev/time-limit" in "".join(warnings)
    assert (
        "were not running" in namespace.wait_for_phase(job, "Failed", "DeadlineExceeded")["status"]["message"]
    )


def test_suspend_stops_the_workload_without_a_failure(namespace):
    def run_scenario(namespace, kind):
        action = {"on-time-limit": "suspend"} if kind == "cronjob" else {}
        workload = create_workload(namespace, kind, {"time-limit": "1s"} | action)
        assert_stays_inactive(namespace, workload, 1.5)
        assert_no_retry_used(namespace, workload)

    run_scenarios(namespace, run_scenario, (*JOB_KINDS, "cronjob", *SERVICE_KINDS))


def test_fail_ends_the_workload_despite_its_retries(namespace):
    def run_scenario(namespace, kind):
        options = {} if kind == "pod" else {"backoff_limit": 6}
        settings = {"time-limit": "1s", "on-time-limit": "fail"}
        wait_for_failure(namespace, create_workload(namespace, kind, settings, **options))

    run_scenarios(namespace, run_scenario, (*JOB_KINDS, "cronjob", "pod"))


def test_fail_expires_the_deadline_of_an_operators_job(namespace):
    def run_scenario(namespace, kind):
        annotations = {TIME_LIMIT_KEY: "1s", "muster.dev/on-time-limit": "fail"}
        workload, *_ = submit_workload(
            namespace, children.with_metadata(CASES[kind].manifest, None, annotations)
        )

        def get_run_policy():
            spec = namespace.api.get(workload)["spec"]
            return spec.get("runPolicy", spec)

        run_policy = wait_until(get_run_policy, predicate=lambda policy: "activeDeadlineSeconds" in policy)
        assert (run_policy["activeDeadlineSeconds"], bool(run_policy.get("suspend"))) == (1, False)
        assert kind == "rayjob" or run_policy["cleanPodPolicy"] == "Running"

    run_scenarios(namespace, run_scenario, ("pytorch", "rayjob"))


def test_inherited_fail_suspends_a_service(namespace):
    namespace.add_nodes(gpus=GPU_COUNT)
    patch_settings(namespace, namespace.namespace_object, {"on-time-limit": "fail"})
    assert_stays_inactive(namespace, create_workload(namespace, "deployment", {"time-limit": "1s"}), 0.5)


def test_requeue_lets_a_later_job_run_first(namespace):
    def run_scenario(namespace, kind):
        workload = create_workload(namespace, kind, {"time-limit": "1h", "on-time-limit": "requeue"})
        first_pods = wait_for_running_pods(namespace, workload)
        later_job = namespace.create(manifests.build_job("later", gpus=GPU_COUNT))
        namespace.wait_for_phase(later_job, "Queued")
        patch_settings(namespace, workload, {"time-limit": "1s"})
        wait_for_running_pods(namespace, later_job)
        # A workload that kept its position would have started a second time by now.
        assert namespace.find_gang(workload)["status"].get("attempt", 0) <= 1

        patch_settings(namespace, workload, {"time-limit": "1h"})
        namespace.finish_pods(later_job)
        assert not get_uids(wait_for_running_pods(namespace, workload)) & get_uids(first_pods)
        assert_no_retry_used(namespace, workload)

    run_scenarios(namespace, run_scenario, (*JOB_KINDS, "cronjob", *SERVICE_KINDS))


def test_requeue_evicts_only_the_expired_pod_of_an_array(namespace):
    namespace.add_nodes(gpus=1)
    job = create_workload(namespace, "array", {"time-limit": EDITABLE_LIMIT, "on-time-limit": "requeue"})
    [older_pod] = namespace.wait_for_pods(job, 1, is_running)
    time.sleep(EDITABLE_LIMIT_SECONDS - 1.5)
    namespace.add_nodes(gpus=1)
    wait_until(lambda: not namespace.api.find_object(older_pod), description="the older pod to be evicted")
    patch_settings(namespace, job, {"time-limit": "1h"})
    pods = wait_for_running_pods(namespace, job)
    assert min(pod["metadata"]["creationTimestamp"] for pod in pods) <= older_pod["status"]["startTime"]
    assert_no_retry_used(namespace, job)


def test_cronjob_starts_its_next_run_after_an_overrun(namespace):
    namespace.add_nodes(gpus=GPU_COUNT)
    cronjob, first_job = create_cronjob(namespace, {"time-limit": "2s"})
    namespace.api.patch(cronjob, {"spec": {"schedule": build_past_schedule(5)}})
    wait_for_failure(namespace, first_job)
    [next_job] = wait_until(
        lambda: [job for job in namespace.api.list("Job") if get_name(job) != get_name(first_job)]
    )
    wait_for_running_pods(namespace, next_job)


def test_namespace_limit_does_not_apply_to_services(namespace):
    namespace.add_nodes(gpus=4 * GPU_COUNT)
    patch_settings(namespace, namespace.namespace_object, {"time-limit": "1s"})
    for kind in SERVICE_KINDS:
        create_workload(namespace, kind)
    namespace.create(manifests.build_deployment("no-device"))
    namespace.create(manifests.build_pod("always-restarted", restart_policy="Always"))
    submit_workload(namespace, CASES["ray"].manifest)
    service_pods = namespace.wait_for_pods(None, 2 * len(SERVICE_KINDS) + 2 + CASES["ray"].size, is_running)
    wait_for_stop(namespace, create_workload(namespace, "single"))
    assert_pods_keep_running(namespace, service_pods, 0.5)


def test_never_overrides_the_namespace_limit(namespace):
    def run_scenario(namespace, kind):
        patch_settings(namespace, namespace.namespace_object, {"time-limit": "1s"})
        workload = create_workload(namespace, kind, {"time-limit": "never"})
        assert_pods_keep_running(namespace, wait_for_running_pods(namespace, workload), 2)

    run_scenarios(namespace, run_scenario, (*JOB_KINDS, "pod"))


def test_new_namespace_limit_applies_only_to_new_attempts(namespace):
    def run_scenario(namespace, kind):
        workload = create_workload(namespace, kind)
        pods = wait_for_running_pods(namespace, workload)
        namespace.wait_for_phase(workload, "Running")
        patch_settings(namespace, namespace.namespace_object, {"time-limit": "1s"})
        new_job = namespace.create(manifests.build_job("new", gpus=1))
        assert_pods_keep_running(namespace, pods, 2)
        wait_for_stop(namespace, new_job)

    run_scenarios(namespace, run_scenario, (*JOB_KINDS, "pod"), gpus=GPU_COUNT + 1)


def test_removed_namespace_limit_still_ends_the_attempt(namespace):
    def run_scenario(namespace, kind):
        patch_settings(namespace, namespace.namespace_object, {"time-limit": "3s"})
        workload = create_workload(namespace, kind)
        namespace.wait_for_gang(workload, lambda gang: gang.get("status", {}).get("defaultTimeLimit"))
        patch_settings(namespace, namespace.namespace_object, {"time-limit": None})
        wait_for_stop(namespace, workload)

    run_scenarios(namespace, run_scenario, ("gang", "single"))


def test_edited_limit_applies_to_running_pods(namespace):
    raised_limits = {"gang": "3d", "single": "1h", "array": "never", "pod": "1h", "deployment": None}

    def run_scenario(namespace, kind):
        workload = create_workload(namespace, kind, {"time-limit": EDITABLE_LIMIT})
        pods = wait_for_running_pods(namespace, workload)
        patch_settings(namespace, workload, {"time-limit": raised_limits[kind]})
        assert_pods_keep_running(namespace, pods, EDITABLE_LIMIT_SECONDS + 0.5)
        patch_settings(namespace, workload, {"time-limit": "1s"})
        wait_for_stop(namespace, workload)

    run_scenarios(namespace, run_scenario, raised_limits)


def test_deadline_from_the_previous_release_uses_no_retry(namespace):
    def run_scenario(namespace, kind):
        job = create_workload(namespace, kind, {"time-limit": "5s"})
        # The previous release copied the limit to each pod that it ungated.
        for pod in wait_for_running_pods(namespace, job):
            namespace.api.patch(pod, {"spec": {"activeDeadlineSeconds": 5}})
        assert_stays_inactive(namespace, job, 1.5)
        assert_no_retry_used(namespace, job)

    run_scenarios(namespace, run_scenario, ("single", "array"))


def build_gpu_stage(**fields):
    stage = kinds.build_replicated_job("workers", 1, GPU_COUNT, **fields)
    set_gpu_limit(stage["template"]["spec"]["template"])
    return stage


def create_last_stage(namespace, jobset):
    [job] = children.build_jobset_jobs(jobset, jobset["spec"]["replicatedJobs"][-1:])
    return namespace.create(job)


def test_raised_limit_applies_to_every_jobset_stage(namespace):
    namespace.add_nodes(gpus=GPU_COUNT)
    workers = build_gpu_stage(dependsOn=[{"name": "leader", "status": "Ready"}])
    jobset, leader_job = submit_workload(
        namespace,
        kinds.build_jobset(
            kinds.build_replicated_job("leader"), workers, annotations={TIME_LIMIT_KEY: EDITABLE_LIMIT}
        ),
    )
    namespace.wait_for_phase(leader_job, "Running")
    create_last_stage(namespace, jobset)
    pods = namespace.wait_for_pods(jobset, 1 + GPU_COUNT, is_running)
    patch_settings(namespace, jobset, {"time-limit": "1h"})
    assert_pods_keep_running(namespace, pods, EDITABLE_LIMIT_SECONDS + 0.5)


def test_exclusive_jobset_is_suspended_and_no_pod_fails(namespace):
    namespace.add_nodes(gpus=GPU_COUNT)
    annotations = {kinds.JOBSET_EXCLUSIVE: "rack", TIME_LIMIT_KEY: "3s"}
    jobset, job = submit_workload(namespace, kinds.build_jobset(build_gpu_stage(), annotations=annotations))
    pods = wait_for_running_pods(namespace, job)
    wait_for_eviction(namespace, jobset, "TimeLimitExceeded", "Inactive")
    wait_until(lambda: namespace.api.get(jobset)["spec"].get("suspend"))
    # No JobSet controller runs here, so only a deadline could stop the pods.
    assert_pods_keep_running(namespace, pods, 1)


def test_clock_waits_for_the_stage_with_devices(namespace):
    namespace.add_nodes(gpus=GPU_COUNT)
    blocker = start_unqueued_job(namespace, GPU_COUNT)
    trainjob = namespace.create(kinds.build_trainjob(GPU_COUNT, annotations={TIME_LIMIT_KEY: "2s"}))
    workers = build_gpu_stage(dependsOn=[{"name": "initializer", "status": "Complete"}])
    jobset, initializer = submit_workload(
        namespace,
        children.with_owner(trainjob, kinds.build_jobset(kinds.build_replicated_job("initializer"), workers)),
    )
    [initializer_pod] = namespace.wait_for_pods(initializer, 1, is_running)
    assert_pods_keep_running(namespace, [initializer_pod], 1.5)
    namespace.finish_pods(initializer)
    worker_job = create_last_stage(namespace, jobset)
    assert_stays_gated(namespace, worker_job, GPU_COUNT)
    assert_consistently(lambda: not namespace.api.get(trainjob)["spec"].get("suspend"), 1)

    unblocked_at = time.time()
    namespace.finish_pods(blocker)
    wait_for_running_pods(namespace, worker_job)
    gang = wait_for_eviction(namespace, get_group_name(initializer_pod), "TimeLimitExceeded", "Inactive")
    assert parse_timestamp(gang["status"]["evictedAt"]) - unblocked_at > 1


def test_leader_ready_lws_stays_inactive(namespace):
    namespace.add_nodes(gpus=GPU_COUNT)
    manifest = kinds.build_leaderworkerset(
        1 + GPU_COUNT, startupPolicy="LeaderReady", annotations={TIME_LIMIT_KEY: "1s"}
    )
    templates = manifest["spec"]["leaderWorkerTemplate"]
    templates["leaderTemplate"] = copy.deepcopy(templates["workerTemplate"])
    set_gpu_limit(templates["workerTemplate"])
    lws = namespace.create(manifest)
    [leaders] = children.build_lws_leaders(lws)
    leaders["spec"]["template"]["spec"] = templates["leaderTemplate"]["spec"]
    [leader] = namespace.wait_for_pods(namespace.create(leaders), 1, is_running)
    [workers] = children.build_lws_workers(
        lws | {"spec": lws["spec"] | {"startupPolicy": "LeaderCreated"}}, leader
    )
    namespace.create(workers)

    group = get_group_name(leader)
    assert_stays_inactive(namespace, group, 0.5)
    # LWS re-creates the group when a worker is deleted. The new leader has no device, and is not gated.
    namespace.api.delete(leader, propagation="Foreground")
    new_leaders = namespace.wait_for_pods(
        group, 1, lambda pod: is_running(pod) and get_uids([pod]) != get_uids([leader])
    )
    wait_until(lambda: len(namespace.api.list("StatefulSet", namespace=namespace.name)) == 1)
    namespace.create(children.with_owner(new_leaders[0], workers))
    namespace.wait_for_pods(group, GPU_COUNT, is_gated)
    assert_stays_inactive(namespace, group, 2)
    assert_pods_keep_running(namespace, new_leaders, 0.1)


def test_ray_parent_overrides_the_copy_on_its_cluster(namespace):
    def run_scenario(namespace, kind):
        annotations = {"muster.dev/hold": "true", TIME_LIMIT_KEY: "1s"}
        parent, _, *pods = submit_workload(
            namespace, children.with_metadata(CASES[kind].manifest, None, annotations)
        )
        group = get_group_name(pods[0])
        namespace.wait_for_gang(group, onHold=True)
        patch_settings(namespace, parent, {"hold": None, "time-limit": "1h"})
        namespace.wait_for_phase(group, "Running")
        assert_consistently(
            lambda: namespace.find_gang(group)["status"]["phase"], 2, predicate="Running".__eq__
        )

    run_scenarios(namespace, run_scenario, ("rayjob", "rayservice"))


def create_reservation(namespace):
    """Return a gang that reserves `GPU_COUNT` idle GPUs for an hour, and the gang that it waits for."""
    blocker = namespace.create(build_gang_job("blocker", GPU_COUNT, {"time-limit": "1h"}))
    namespace.wait_for_phase(blocker, "Running")
    owner = namespace.create(build_gang_job("owner", 2 * GPU_COUNT))
    namespace.wait_for_gang(owner, lambda gang: gang.get("status", {}).get("reservedNodes"))
    return owner, blocker


def start_backfill(namespace, kind, **options):
    """Backfill a workload of `kind` on a short limit. Return it, the reservation's owner, and its blocker."""
    owner, blocker = create_reservation(namespace)
    workload = create_workload(namespace, kind, {"time-limit": EDITABLE_LIMIT}, **options)
    namespace.wait_for_phase(workload, "Running")
    wait_for_running_pods(namespace, workload)
    return workload, owner, blocker


def test_raised_limit_does_not_delay_the_reservations_owner(namespace):
    def run_scenario(namespace, kind):
        workload, owner, blocker = start_backfill(namespace, kind)
        patch_settings(namespace, workload, {"time-limit": "1000h"})
        pods = namespace.list_pods(workload, is_running)
        namespace.finish_pods(blocker)
        assert_pods_keep_running(namespace, pods, 0.5)
        namespace.wait_for_pods(owner, 2 * GPU_COUNT, is_running)
        assert_no_retry_used(namespace, workload)

    run_scenarios(namespace, run_scenario, (*JOB_KINDS, "pod"), gpus=2 * GPU_COUNT)


def test_replacement_pod_does_not_delay_the_reservations_owner(namespace):
    def run_scenario(namespace, kind):
        job, owner, blocker = start_backfill(namespace, kind, backoff_limit=1)
        failed_pod = namespace.list_pods(job, is_running)[0]
        fail_pod_without_backoff(namespace, failed_pod)
        patch_settings(namespace, job, {"time-limit": "1000h"})
        namespace.wait_for_pods(job, job["spec"]["parallelism"] + 1)
        namespace.finish_pods(blocker)
        namespace.wait_for_pods(owner, 2 * GPU_COUNT, is_running)
        assert namespace.api.get(job)["status"]["failed"] == 1

    run_scenarios(namespace, run_scenario, JOB_KINDS, gpus=2 * GPU_COUNT)


def test_paused_clock_does_not_delay_the_reservations_owner(namespace):
    namespace.add_nodes(gpus=2 * GPU_COUNT)
    job, owner, blocker = start_backfill(namespace, "gang", backoff_limit=1)
    # The Job controller replaces the pod after 10 s, and the gang's clock is paused until then.
    namespace.kubelet.fail_pod(namespace.list_pods(job, is_running)[0])
    namespace.finish_pods(blocker)
    namespace.wait_for_pods(owner, 2 * GPU_COUNT, is_running)
    assert "Preempted" in namespace.wait_for_event(job, "Evicted")["message"]


def test_slow_start_does_not_delay_the_reservations_owner(namespace):
    namespace.add_nodes(gpus=2 * GPU_COUNT)
    owner, blocker = create_reservation(namespace)
    # The second member is never bound, so the gang's clock never starts.
    for scheduler in (None, "absent"):
        namespace.create(build_member_pod("ring", 2, {"time-limit": "2s"}, scheduler=scheduler))
    namespace.wait_for_pods("ring", 1, is_running)
    namespace.finish_pods(blocker)
    namespace.wait_for_pods(owner, 2 * GPU_COUNT, is_running)


@pytest.fixture(scope="module")
def dedicated_installation(module_cluster_factory):
    cluster = module_cluster_factory()
    defaults = {"ready-timeout": "2s", "time-limit": "3d"}
    return cluster, cluster.install_muster({"defaults": defaults}, direct=True)


@pytest.fixture
def dedicated_namespace(dedicated_installation, muster_log):
    """A namespace whose muster has a default `ready-timeout` of 2 s, and may be restarted."""
    cluster, muster = dedicated_installation
    muster_log.watch_installation(muster)
    with contextlib.closing(cluster.create_namespace()) as namespace:
        yield namespace


def test_default_ready_timeout_evicts_only_for_a_waiting_job(dedicated_namespace):
    options_by_kind = {"initializing": {"init_seconds": 3600}, "unready": {"ready": False}}

    def run_scenario(namespace, kind):
        job = create_workload(namespace, "gang", **options_by_kind[kind])
        pod_uids = get_uids(namespace.wait_for_pods(job, 2, is_bound))
        assert_consistently(
            lambda: get_uids(namespace.list_pods(job, is_bound)), 3.5, predicate=pod_uids.__eq__
        )
        assert get_requeue_count(namespace.find_gang(job)) == 0

        wait_for_running_pods(namespace, namespace.create(manifests.build_job("waiting", gpus=GPU_COUNT)))
        wait_for_eviction(namespace, job, "PodsReadyTimeout")
        assert_no_retry_used(namespace, job)

    run_scenarios(dedicated_namespace, run_scenario, options_by_kind)


def test_own_ready_timeout_evicts_an_initializing_gang(namespace):
    namespace.add_nodes(gpus=GPU_COUNT)
    job = create_workload(namespace, "gang", {"ready-timeout": "1s"}, init_seconds=3600)
    wait_for_eviction(namespace, job, "PodsReadyTimeout")


def test_clocks_and_defaults_survive_a_change_of_leader(dedicated_namespace, dedicated_installation):
    namespace, (_, muster), limit_seconds = dedicated_namespace, dedicated_installation, 6
    namespace.add_nodes(gpus=4 * GPU_COUNT)
    default_job = namespace.create(manifests.build_job("default", gpus=GPU_COUNT))
    default_pods = wait_for_running_pods(namespace, default_job)
    submitted_at = time.time()
    jobs = [create_workload(namespace, kind, {"time-limit": f"{limit_seconds}s"}) for kind in JOB_KINDS]
    for job in jobs:
        namespace.wait_for_phase(job, "Running")
    time.sleep(1)

    muster.wait_for_leader().kill()
    # Release the Lease, so that the next replica does not wait for it to expire.
    muster.api.patch("Lease", {"spec": {"holderIdentity": ""}}, NAME)
    patch_settings(namespace, namespace.namespace_object, {"time-limit": "1s"})
    muster.start_replica()
    muster.wait_for_leader()
    elected_at = time.time()
    for job in jobs:
        gang = wait_for_eviction(namespace, job, "TimeLimitExceeded", "Inactive")
        # A clock that restarted would expire `limit_seconds` after the election.
        evicted_at = parse_timestamp(gang["status"]["evictedAt"])
        assert submitted_at + limit_seconds - 1 < evicted_at < elected_at + limit_seconds - 1
    assert_pods_keep_running(namespace, default_pods, 0.5)
    assert parse_duration(namespace.find_gang(default_job)["status"]["defaultTimeLimit"]) == 3 * 86400
