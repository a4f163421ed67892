"""Builders and assertions for tests of preemption, which check what happened to pods, not muster's status."""

import contextlib

from sandbox import manifests
from sandbox.api import ApiError, wait_until
from sandbox.namespace import is_running
from tests.cluster.gangs import find_true_condition, get_name, wait_for_completion

JOB_TRACKING_FINALIZER = "batch.kubernetes.io/job-tracking"
EVICTING_ANNOTATION = "muster.dev/evicting"


def ensure_priority_class(namespace, value=1000):
    """Return the name of a PriorityClass with `value`, which all tests on the control plane share."""
    name = f"priority-{value}"
    try:
        namespace.create(manifests.build_object("scheduling.k8s.io/v1", "PriorityClass", name, value=value))
    except ApiError as error:
        if error.code != 409:
            raise
    wait_until(lambda: namespace.create(manifests.build_pod(priority_class=name), dry_run=True))
    return name


def start_workload(namespace, manifest):
    """Create `manifest`, wait until all its pods run, and return the stored object."""
    workload = namespace.create(manifest)
    pod_count = workload["spec"].get("parallelism") or workload["spec"].get("replicas", 1)
    namespace.wait_for_pods(workload, pod_count, is_running)
    return workload


def build_urgent_job(namespace, size=1, *, name="urgent", settings=None, **options):
    """Return an all-or-nothing Job of priority 1000, with one GPU per pod unless `options` sets `gpus`."""
    options = {"gpus": 1, "priority_class": ensure_priority_class(namespace)} | options
    return manifests.build_job(name, size, settings={"min-members": "all"} | (settings or {}), **options)


def build_job_array(name, parallelism, **options):
    """Return a job array that a single counted failure would fail."""
    return manifests.build_job(name, parallelism, **{"gpus": 1, "backoff_limit": 0} | options)


def create_pdb(namespace, app, min_available):
    spec = {"minAvailable": min_available, "selector": {"matchLabels": {"app": app}}}
    pdb = namespace.create(manifests.build_object("policy/v1", "PodDisruptionBudget", "keep", spec=spec))
    wait_until(lambda: namespace.api.get(pdb)["status"].get("observedGeneration"))
    return pdb


def assert_no_job_failures(namespace):
    for job in namespace.api.list("Job"):
        status = job["status"]
        failed_count = status.get("failed") or len(
            status.get("uncountedTerminatedPods", {}).get("failed", [])
        )
        has_failure = failed_count or find_true_condition(job, "FailureTarget")
        assert not has_failure, f"the Job {get_name(job)} has a failure: {status}"


def assert_job_completes(namespace, job):
    """Wait until all the pods of `job` run, finish them, and assert that each success is counted."""
    pod_count = job["spec"]["completions"]
    namespace.wait_for_pods(job, pod_count, is_running)
    namespace.finish_pods(job)
    status = wait_for_completion(namespace, job)
    assert (status["succeeded"], status.get("failed", 0)) == (pod_count, 0)


def is_tracked(pod):
    """Return whether the Job controller counts `pod`, and no eviction of it is in progress."""
    metadata = pod["metadata"]
    has_finalizer = JOB_TRACKING_FINALIZER in metadata.get("finalizers", [])
    return has_finalizer and EVICTING_ANNOTATION not in metadata.get("annotations", {})


@contextlib.contextmanager
def retain_pods(namespace, pods):
    """Keep the objects of `pods` after they stop, as a real kubelet does while it tears them down."""
    finalizers = ["example.com/retain"]
    for pod in pods:
        namespace.api.patch(pod, {"metadata": {"finalizers": finalizers}}, type="strategic")
    try:
        yield
    finally:
        for pod in pods:
            patch = {"metadata": {"$deleteFromPrimitiveList/finalizers": finalizers}}
            namespace.api.patch(pod, patch, type="strategic")
