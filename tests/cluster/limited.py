"""Workloads that differ in how muster stops them, and a runner that tests several of them at once."""

from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from functools import partial

from sandbox import manifests
from sandbox.api import assert_consistently, wait_until
from sandbox.namespace import is_bound, is_running
from tests.cluster.gangs import ALL_MEMBERS, get_uids

# Every workload here requests this many GPUs in total.
GPU_COUNT = 2
JOB_KINDS = ("gang", "single", "array")
SERVICE_KINDS = ("deployment", "deployment-gang", "statefulset")
_build_job = partial(manifests.build_job, backoff_limit=0)
_BUILDERS = {
    "gang": partial(_build_job, parallelism=2, gpus=1),
    "single": partial(_build_job, gpus=2),
    "array": partial(_build_job, parallelism=2, completions=4, gpus=1),
    "pod": partial(manifests.build_pod, gpus=2),
    "deployment": partial(manifests.build_deployment, replicas=2, gpus=1),
    "deployment-gang": partial(manifests.build_deployment, replicas=2, gpus=1),
    "statefulset": partial(manifests.build_statefulset, replicas=2, policy="Parallel", gpus=1),
}


def run_scenarios(namespace, run_scenario, kinds, gpus=GPU_COUNT):
    """Call `run_scenario(sibling, kind)` for all `kinds` concurrently, since they mostly wait for timers.

    Each sibling namespace has its own node with `gpus`. The error has a note for each kind that failed.
    """
    siblings = {kind: namespace.create_sibling(share_nodes=False) for kind in kinds}
    for sibling in siblings.values():
        sibling.add_nodes(gpus=gpus)
    with ThreadPoolExecutor(len(kinds)) as pool:
        futures = {kind: pool.submit(run_scenario, sibling, kind) for kind, sibling in siblings.items()}
    if errors := {kind: error for kind, future in futures.items() if (error := future.exception())}:
        for kind, error in errors.items():
            error.add_note(f"kind: {kind}")
        raise ExceptionGroup(f"the scenario failed for {', '.join(errors)}", list(errors.values()))


def create_workload(namespace, kind, settings=None, **options):
    """Create and return a workload of `kind`. For "cronjob", return the CronJob's first Job."""
    if kind == "cronjob":
        return create_cronjob(namespace, settings, **options)[1]
    settings = (ALL_MEMBERS if kind.endswith("gang") else {}) | (settings or {})
    return namespace.create(_BUILDERS[kind](kind, settings=settings, **options))


def create_cronjob(namespace, settings, **options):
    """Return a `Forbid` CronJob that was due 10 minutes ago, and the Job that it creates for that time."""
    spec = {"concurrencyPolicy": "Forbid", "timeZone": "Etc/UTC"}
    cronjob = namespace.create(
        manifests.build_cronjob(
            schedule=build_past_schedule(10), spec=spec, settings=settings, gpus=GPU_COUNT, **options
        )
    )
    last_run_time = datetime.now(UTC) - timedelta(minutes=30)
    namespace.api.patch_status(cronjob, {"lastScheduleTime": last_run_time.strftime("%Y-%m-%dT%H:%M:%SZ")})
    [job] = wait_until(lambda: namespace.api.list("Job"), description="the CronJob's first Job")
    return cronjob, job


def build_past_schedule(minutes_ago):
    return f"{(datetime.now(UTC) - timedelta(minutes=minutes_ago)).minute} * * * *"


def wait_for_running_pods(namespace, workload):
    """Wait until the running pods of `workload` use `GPU_COUNT` GPUs, and return them."""

    def count_gpus(pods):
        return sum(int(pod["spec"]["containers"][0]["resources"]["limits"][manifests.GPU]) for pod in pods)

    return wait_until(
        lambda: namespace.list_pods(workload, is_running),
        predicate=lambda pods: count_gpus(pods) == GPU_COUNT,
        description=f"the pods of {workload['metadata']['name']} to run",
    )


def patch_settings(namespace, obj, settings):
    """Merge `settings` into the annotations of `obj`. A value of None removes its key."""
    annotations = {f"muster.dev/{key}": value for key, value in settings.items()}
    namespace.api.patch(obj, {"metadata": {"annotations": annotations}})


def assert_pods_keep_running(namespace, pods, duration_seconds):
    """Also assert that none has a deadline, which could not be removed again."""

    def list_unlimited_pods():
        running_pods = namespace.list_pods(predicate=is_running)
        return [pod for pod in running_pods if "activeDeadlineSeconds" not in pod["spec"]]

    assert_consistently(
        lambda: get_uids(pods) - get_uids(list_unlimited_pods()),
        duration_seconds,
        predicate=lambda stopped_uids: not stopped_uids,
        description="no pod stops or gets activeDeadlineSeconds",
    )


def assert_stays_inactive(namespace, workload, duration_seconds):
    """Wait until `workload` is Inactive at its time limit and holds no GPU, and assert that this lasts."""
    expected_status = {"phase": "Inactive", "reason": "TimeLimitExceeded"}
    gang = namespace.wait_for_gang(workload, lambda gang: not gang["spec"]["active"], **expected_status)
    namespace.wait_for_pods(workload, 0, has_allocated_gpu)

    def get_state():
        status = namespace.api.get(gang)["status"]
        return (
            status["phase"],
            status["reason"],
            status["evictedAt"],
            namespace.list_pods(workload, has_allocated_gpu),
        )

    expected = (*expected_status.values(), gang["status"]["evictedAt"], [])
    assert_consistently(get_state, duration_seconds, predicate=expected.__eq__)


def has_allocated_gpu(pod):
    return is_bound(pod) and manifests.GPU in pod["spec"]["containers"][0]["resources"].get("limits", {})


def assert_no_retry_used(namespace, workload):
    if workload["kind"] == "Job":
        status = namespace.api.get(workload)["status"]
        assert not status.get("failed"), status
        assert not status.get("uncountedTerminatedPods", {}).get("failed"), status
