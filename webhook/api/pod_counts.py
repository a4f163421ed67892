"""Per-kind pod counts: a workload's size, and how many of its pods exist before any is scheduled."""

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from webhook.api.meta import Json, get_count, get_field, get_true_conditions, iter_field_values
from webhook.api.requirements import PodRequirements, compute_template_requirements


class PodSet(NamedTuple):
    """The pods of one role, which share a template."""

    name: str
    # Pods that are created at once, when the stage begins.
    initial_pod_count: int
    # Pods of this role that a quorum must include; pods of other roles cannot substitute for them.
    min_count: int = 0
    # Pod sets with the same startup dependencies share a stage. The first stage is "".
    stage: str = ""
    requirements: PodRequirements | None = None


class PodCounts(NamedTuple):
    size: int
    # Pods that are created before any pod is scheduled. A larger quorum would deadlock.
    initial_pod_count: int
    # The quorum if `min-members` is not set.
    default_quorum: int
    pod_sets: tuple[PodSet, ...] = ()

    def count_stage_pods(self, stage: str) -> int:
        """Return the number of pods that are created when `stage` begins."""
        if not stage:
            return self.initial_pod_count
        return sum(pod_set.initial_pod_count for pod_set in self.pod_sets if pod_set.stage == stage)

    def get_stage(self, role: str) -> str:
        """Return the stage of the pod set named `role`, or the first stage if there is no such pod set."""
        return next((pod_set.stage for pod_set in self.pod_sets if pod_set.name == role), "")


SINGLE_POD_COUNTS = PodCounts(size=1, initial_pod_count=1, default_quorum=1)
_INDEX_RANGE = re.compile(r"([0-9]{1,9})(?:-([0-9]{1,9}))?")

type PodCounter = Callable[[Json], PodCounts]


def _build_pod_counts(size: int, pod_sets: Sequence[PodSet]) -> PodCounts:
    return PodCounts(
        size=size,
        initial_pod_count=sum(pod_set.initial_pod_count for pod_set in pod_sets if not pod_set.stage),
        default_quorum=size,
        pod_sets=tuple(pod_sets),
    )


def _build_uniform_counts(size: int) -> PodCounts:
    return PodCounts(size=size, initial_pod_count=size, default_quorum=size)


def _compute_requirements_at(obj: Any, path: str = "template") -> PodRequirements | None:
    return compute_template_requirements(get_field(obj, path))


def _get_effective_parallelism(job: Any) -> int:
    parallelism = get_count(job, "spec.parallelism", 1)
    return min(parallelism, get_count(job, "spec.completions", parallelism))


def count_job_pods(obj: Json) -> PodCounts:
    parallelism = _get_effective_parallelism(obj)
    return PodCounts(size=parallelism, initial_pod_count=parallelism, default_quorum=1)


def count_remaining_job_pods(obj: Json) -> int:
    """Return how many pods the Job `obj` still runs concurrently.

    This is less than its parallelism once fewer completions than that remain.
    """
    if get_true_conditions(obj).keys() & {"FailureTarget", "SuccessCriteriaMet"}:
        return 0
    succeeded = get_count(obj, "status.succeeded", 0)
    if get_field(obj, "spec.completions") is None:
        return 0 if succeeded else _get_effective_parallelism(obj)
    failed_ranges = _INDEX_RANGE.findall(str(get_field(obj, "status.failedIndexes", "")))
    failed_count = sum(max(0, int(last or first) - int(first)) + 1 for first, last in failed_ranges)
    return max(
        0,
        min(
            _get_effective_parallelism(obj), get_count(obj, "spec.completions", 0) - succeeded - failed_count
        ),
    )


def count_replica_set_pods(obj: Json) -> PodCounts:
    replicas = get_count(obj, "spec.replicas", 1)
    return PodCounts(size=replicas, initial_pod_count=replicas, default_quorum=1)


def count_stateful_set_pods(obj: Json) -> PodCounts:
    replicas = get_count(obj, "spec.replicas", 1)
    is_parallel = get_field(obj, "spec.podManagementPolicy") == "Parallel"
    initial_pod_count = replicas if is_parallel else min(1, replicas)
    return PodCounts(size=replicas, initial_pod_count=initial_pod_count, default_quorum=1)


def _has_annotation(key: str, *objects: Any) -> bool:
    return any(
        isinstance(annotations, dict) and key in annotations
        for annotations in (get_field(obj, "metadata.annotations") for obj in objects)
    )


def count_job_set_pods(obj: Json) -> PodCounts:
    in_order = get_field(obj, "spec.startupPolicy.startupPolicyOrder") == "InOrder"
    size, pod_sets, stage_by_dependencies = 0, [], {frozenset[str](): ""}
    for replicated_job in iter_field_values(obj, "spec.replicatedJobs.*"):
        name, template = str(get_field(replicated_job, "name")), get_field(replicated_job, "template")
        job_count = get_count(replicated_job, "replicas", 1)
        parallelism = _get_effective_parallelism(template)
        # With exclusive placement, JobSet's webhook rejects a Job's other pods until the first is bound.
        leader_first = _has_annotation("alpha.jobset.sigs.k8s.io/exclusive-topology", obj, template)
        leader_first &= not _has_annotation("alpha.jobset.sigs.k8s.io/node-selector", obj, template)
        dependencies = frozenset(
            f"{get_field(dependency, 'name')} {get_field(dependency, 'status')}"
            for dependency in iter_field_values(replicated_job, "dependsOn.*")
        )
        pod_set = PodSet(
            name,
            initial_pod_count=job_count * (min(1, parallelism) if leader_first else parallelism),
            stage=name if in_order and size else stage_by_dependencies.setdefault(dependencies, name),
            requirements=_compute_requirements_at(template, "spec.template"),
        )
        pod_sets.append(pod_set)
        size += job_count * parallelism
    return _build_pod_counts(size, pod_sets)


def count_leader_worker_set_pods(obj: Json) -> PodCounts:
    leader_first = get_field(obj, "spec.startupPolicy") == "LeaderReady" or _has_annotation(
        "leaderworkerset.sigs.k8s.io/exclusive-topology", obj
    )
    group = get_field(obj, "spec.leaderWorkerTemplate")
    size = get_count(group, "size", 1)
    workers = PodSet(
        "worker",
        initial_pod_count=0,
        stage="worker" if leader_first else "",
        requirements=_compute_requirements_at(group, "workerTemplate"),
    )
    leader = PodSet(
        "leader",
        initial_pod_count=1,
        min_count=1,
        requirements=_compute_requirements_at(group, "leaderTemplate") or workers.requirements,
    )
    return resize_leader_worker_group(_build_pod_counts(size, [leader, workers]), size)


def resize_leader_worker_group(counts: PodCounts, size: int) -> PodCounts:
    """Return a LeaderWorkerSet's `counts`, resized to one leader and `size - 1` workers."""
    leader, workers = counts.pod_sets
    leader = leader._replace(initial_pod_count=min(1, size))
    workers = workers._replace(initial_pod_count=max(0, size - 1))
    return _build_pod_counts(size, [leader, workers])


def _apply_min_available(obj: Json, counts: PodCounts, default_quorum: int) -> PodCounts:
    """Return `counts` with the Kubeflow job's `minAvailable` as its default quorum, else `default_quorum`."""
    return counts._replace(
        default_quorum=get_count(obj, "spec.runPolicy.schedulingPolicy.minAvailable", default_quorum)
    )


def build_kubeflow_counter(replica_specs_field: str) -> PodCounter:
    def count_pods(obj: Json) -> PodCounts:
        specs = get_field(obj, f"spec.{replica_specs_field}")
        pod_sets, elastic_count = [], 0
        for name, spec in specs.items() if isinstance(specs, dict) else ():
            role, replicas = name.lower(), get_count(spec, "replicas", 1)
            if role == "worker":
                max_replicas = get_count(obj, "spec.elasticPolicy.maxReplicas", replicas)
                min_replicas = get_count(obj, "spec.elasticPolicy.minReplicas", max_replicas)
                elastic_count = max(0, replicas - min_replicas)
            # A job can run with fewer workers, but not without its master, chief or parameter servers.
            min_count = 0 if role in ("worker", "evaluator") else replicas
            requirements = _compute_requirements_at(spec)
            pod_sets.append(
                PodSet(role, initial_pod_count=replicas, min_count=min_count, requirements=requirements)
            )
        size = sum(pod_set.initial_pod_count for pod_set in pod_sets)
        return _apply_min_available(obj, _build_pod_counts(size, pod_sets), size - elastic_count)

    return count_pods


def count_mpi_job_pods(obj: Json) -> PodCounts:
    specs = get_field(obj, "spec.mpiReplicaSpecs")
    worker_count = get_count(specs, "Worker.replicas", 0)
    workers_first = worker_count and get_field(obj, "spec.launcherCreationPolicy") == "WaitForWorkersReady"
    launcher = PodSet(
        "launcher",
        initial_pod_count=1,
        min_count=1,
        stage="launcher" if workers_first else "",
        requirements=_compute_requirements_at(specs, "Launcher.template"),
    )
    workers = PodSet(
        "worker",
        initial_pod_count=worker_count,
        requirements=_compute_requirements_at(specs, "Worker.template"),
    )
    size = worker_count + 1
    return _apply_min_available(obj, _build_pod_counts(size, [launcher, workers]), size)


def estimate_train_job_pods(obj: Json) -> PodCounts | None:
    node_count = get_count(obj, "spec.trainer.numNodes", 0)
    return _build_uniform_counts(node_count) if node_count else None


def count_ray_cluster_pods(obj: Json) -> PodCounts:
    head_requirements = _compute_requirements_at(obj, "spec.headGroupSpec.template")
    pod_sets = [PodSet("head", initial_pod_count=1, min_count=1, requirements=head_requirements)]
    for group in iter_field_values(obj, "spec.workerGroupSpecs.*"):
        if get_field(group, "suspend") is True:
            continue
        host_count, min_replicas = get_count(group, "numOfHosts", 1), get_count(group, "minReplicas", 0)
        desired_replicas = max(min_replicas, get_count(group, "replicas", 0))
        replicas = min(desired_replicas, get_count(group, "maxReplicas", desired_replicas))
        workers = PodSet(
            f"worker/{get_field(group, 'groupName')}",
            initial_pod_count=replicas * host_count,
            min_count=min(min_replicas, replicas) * host_count,
            requirements=_compute_requirements_at(group),
        )
        pod_sets.append(workers)
    counts = _build_pod_counts(sum(pod_set.initial_pod_count for pod_set in pod_sets), pod_sets)
    if get_field(obj, "spec.enableInTreeAutoscaling") is True:
        return counts._replace(default_quorum=sum(pod_set.min_count for pod_set in pod_sets))
    return counts


def count_spark_application_pods(obj: Json) -> PodCounts:
    executor_count = get_count(obj, "spec.executor.instances", 2)
    if get_field(obj, "spec.dynamicAllocation.enabled") is True:
        paths = (
            "executor.instances",
            "dynamicAllocation.initialExecutors",
            "dynamicAllocation.minExecutors",
        )
        executor_count = max(get_count(obj, f"spec.{path}", 0) for path in paths)
    return PodCounts(size=1 + executor_count, initial_pod_count=1, default_quorum=1)


def count_workflow_pods(_: Json) -> PodCounts:
    return SINGLE_POD_COUNTS


def build_path_counter(paths: tuple[str, ...]) -> PodCounter:
    """Return a counter for a custom kind, whose size is the sum of the values at `paths`."""
    return lambda obj: _build_uniform_counts(
        sum(get_count(value, "", 0) for path in paths for value in iter_field_values(obj, path))
    )
