"""A seeded mix of workloads. The names of a workload's objects and their descendants start with its key."""

import itertools
from dataclasses import dataclass
from functools import partial

from sandbox import crds, manifests
from sandbox.api import ApiError, wait_until

NODE_COUNT, GPUS_PER_NODE = 8, 4
RACK_LABEL, HIGH_PRIORITY_CLASS = "example.com/rack", "urgent"
PODGROUPS = "podgroups.scheduling.x-k8s.io"
CRD_NAMES = [PODGROUPS, "provisioningrequests.autoscaling.x-k8s.io"]
# Namespace settings, short enough that a gang affected by a fault is evicted and retried during the run.
SHORT_TIMEOUTS = {
    "gather-timeout": "15s",
    "schedule-timeout": "10s",
    "ready-timeout": "20s",
    "recovery-timeout": "5s",
    "requeue-backoff": "1s",
}
MIN_MEMBERS_ALL = {"min-members": "all"}
# A field selector for pods and Gangs.
NON_TERMINAL_SELECTOR = "status.phase!=Succeeded,status.phase!=Failed"
# Longer than an API server restart combined with an unresponsive webhook.
API_TIMEOUT_SECONDS = 120


@dataclass
class Workload:
    key: str
    type: str  # A key of `WORKLOAD_TYPES`.
    objects: list[dict]
    past_suspension_count: int = 0  # Summed over this workload's deleted Jobs.

    def create(self, api):
        for obj in self.objects:
            retry_until_success(partial(api.create, obj), ignored_code=409)

    def delete(self, api):
        for obj in self.objects:
            stored = retry_until_success(partial(api.get, obj), ignored_code=404)
            self.past_suspension_count += count_suspensions(stored) if stored else 0
            retry_until_success(partial(api.delete, obj), ignored_code=404)

    def wait_until_deleted(self, api):
        wait_until(
            lambda: not any(map(api.find_object, self.objects)),
            API_TIMEOUT_SECONDS,
            description=f"the deletion of workload {self.key}",
        )


def build_node(index):
    labels = {RACK_LABEL: f"rack-{index // 2}"}
    return manifests.build_node(f"node-{index}", gpus=GPUS_PER_NODE, labels=labels)


def prepare_cluster(api):
    """Create the CRDs, the PriorityClass and the namespace `api.namespace` that the workloads use."""
    crds.install_crds(api, CRD_NAMES)
    api.create(
        manifests.build_object("scheduling.k8s.io/v1", "PriorityClass", HIGH_PRIORITY_CLASS, value=1000)
    )
    api.create(manifests.build_namespace(api.namespace, settings=SHORT_TIMEOUTS))


def parse_workload_key(object_name):
    return object_name.partition("-")[0]


def count_suspensions(obj):
    """Return how often the Job `obj` was suspended, or 0 for another kind.

    Only suspend and resume change these Jobs' specs, and each increments `metadata.generation`.
    """
    return obj["metadata"]["generation"] // 2 if obj["kind"] == "Job" else 0


def set_setting(api, obj, key, value):
    """Set the annotation `muster.dev/<key>` on `obj`, if that exists. A `value` of None removes it."""
    patch = {"metadata": {"annotations": {f"muster.dev/{key}": value}}}
    retry_until_success(partial(api.patch, obj, patch), ignored_code=404)


def retry_until_success(send_request, ignored_code=None):
    """Retry `send_request` and return its result, or None if it fails with the HTTP status `ignored_code`."""

    def try_request():
        try:
            return send_request()
        except ApiError as error:
            if error.code != ignored_code:
                raise
        return None

    return wait_until(
        try_request, API_TIMEOUT_SECONDS, predicate=lambda _: True, description="the API server", interval=0.5
    )


def _build_job(name, size, rng, **options):
    return manifests.build_job(
        name, size, backoff_limit=0, gpus=1, run_seconds=rng.uniform(0.2, 1), **options
    )


def _build_gang(name, size, rng):
    return [_build_job(name, size, rng, settings=MIN_MEMBERS_ALL, wait_for=size)]


def _build_batched_gang(name, size, rng):
    return [_build_job(name, size, rng, settings=MIN_MEMBERS_ALL, completions=size + 1)]


def _build_job_array(name, size, rng):
    return [_build_job(name, size - 1, rng)]


def _build_long_running_job_array(name, size, rng):
    """Build a job array that runs long enough to be preempted, stops slowly and tolerates no failure."""
    options = {"run_seconds": rng.uniform(3, 7), "terminate_seconds": rng.uniform(1, 3)}
    return [manifests.build_job(name, size, backoff_limit=0, gpus=1, **options)]


def _build_unqueued_job(name, size, rng):
    return [_build_job(name, size - 1, rng, settings={"queue": False})]


def _build_single_pod_job(name, _size, rng):
    return [_build_job(name, 1, rng)]


def _build_high_priority_gang(name, size, rng):
    options = {"settings": MIN_MEMBERS_ALL, "priority_class": HIGH_PRIORITY_CLASS}
    return [_build_job(name, 2 * size, rng, wait_for=2 * size, **options)]


def _build_single_rack_gang(name, size, rng):
    settings = MIN_MEMBERS_ALL | {"within": RACK_LABEL}
    return [_build_job(name, size + 2, rng, settings=settings, wait_for=size + 2)]


def _build_long_running_gang(name, size, rng):
    """Build a Job that runs long enough to be drained or preempted, stops slowly and tolerates pod loss."""
    options = {"run_seconds": rng.uniform(3, 7), "terminate_seconds": rng.uniform(1, 3)}
    options |= {"settings": MIN_MEMBERS_ALL, "wait_for": size + 1}
    return [manifests.build_job(name, size + 1, backoff_limit=50, gpus=1, **options)]


def _build_time_limited_gang(name, size, _rng):
    settings = MIN_MEMBERS_ALL | {"time-limit": "2s"}
    return [manifests.build_job(name, size, backoff_limit=0, gpus=1, settings=settings)]


def _build_named_group(name, size, rng):
    settings = {"group": name, "group-size": size + 1}
    return [
        _build_job(f"{name}-{suffix}", pod_count, rng, settings=settings, wait_for=pod_count)
        for suffix, pod_count in (("a", 1), ("b", size))
    ]


def _build_bare_pod_group(name, size, rng):
    options = {"settings": {"group": name, "group-size": size}, "run_seconds": rng.uniform(0.2, 1)}
    return [manifests.build_pod(f"{name}-{index}", gpus=1, **options) for index in range(size)]


def _build_incomplete_group(name, size, rng):
    return _build_bare_pod_group(name, size, rng)[1:]


def _build_standalone_pod(name, _size, rng):
    return [manifests.build_pod(name, cpu="100m", run_seconds=rng.uniform(0.2, 1))]


def _build_deployment(name, size, rng):
    return [manifests.build_deployment(name, size, cpu="100m", settings=rng.choice([MIN_MEMBERS_ALL, {}]))]


def _build_statefulset(name, size, rng):
    policy = rng.choice(["Parallel", "OrderedReady"])
    settings = MIN_MEMBERS_ALL if policy == "Parallel" else {}
    return [manifests.build_statefulset(name, size, cpu="100m", policy=policy, settings=settings)]


def _build_unready_gang(name, size, rng):
    settings = MIN_MEMBERS_ALL | {"ready-timeout": "2s", "requeue-limit": rng.randint(1, 2)}
    return [manifests.build_job(name, size, backoff_limit=0, gpus=1, ready=False, settings=settings)]


def _build_provisioned_gang(name, size, rng):
    settings = MIN_MEMBERS_ALL | {"provisioning-class": "check-capacity.autoscaling.x-k8s.io"}
    return [_build_job(name, size, rng, settings=settings, wait_for=size)]


def _build_coscheduled_job(name, size, rng):
    # The sandbox does not run this scheduler, so the Job can terminate only through its deadline.
    spec = rng.choice([{}, {"activeDeadlineSeconds": 10}])
    return [_build_job(name, size, rng, scheduler="scheduler-plugins-scheduler", spec=spec)]


# Each type's builder and weight. The weights sum to 50.
WORKLOAD_TYPES = {
    "gang": (_build_gang, 5),
    "batched": (_build_batched_gang, 3),
    "array": (_build_job_array, 2),
    "longarray": (_build_long_running_job_array, 2),
    "unqueued": (_build_unqueued_job, 2),
    "single": (_build_single_pod_job, 4),
    "urgent": (_build_high_priority_gang, 2),
    "within": (_build_single_rack_gang, 2),
    "long": (_build_long_running_gang, 4),
    "limited": (_build_time_limited_gang, 1),
    "named": (_build_named_group, 3),
    "bare": (_build_bare_pod_group, 4),
    "incomplete": (_build_incomplete_group, 1),
    "standalone": (_build_standalone_pod, 2),
    "deployment": (_build_deployment, 3),
    "statefulset": (_build_statefulset, 3),
    "unready": (_build_unready_gang, 2),
    "provisioned": (_build_provisioned_gang, 3),
    "coscheduled": (_build_coscheduled_job, 2),
}


def generate_workloads(rng):
    """Yield workloads indefinitely, in shuffled batches that contain each type as often as its weight."""
    weighted_types = [name for name, (_, weight) in WORKLOAD_TYPES.items() for _ in range(weight)]
    keys = (f"w{number}" for number in itertools.count(1))
    while True:
        for workload_type in rng.sample(weighted_types, len(weighted_types)):
            key, (build_objects, _) = next(keys), WORKLOAD_TYPES[workload_type]
            yield Workload(
                key, workload_type, build_objects(f"{key}-{workload_type}", rng.randint(2, 4), rng)
            )
