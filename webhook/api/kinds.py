"""The table of workload kinds. All per-kind behavior is a field of `Kind`."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

from webhook.api import pod_counts
from webhook.api.meta import Json, get_count, get_field, get_true_conditions
from webhook.api.pod_counts import PodCounter, PodCounts
from webhook.api.pods import PodGroupingFields

SUCCEEDED, FAILED = "Succeeded", "Failed"
RESTART_ATTEMPT_LABEL = "jobset.sigs.k8s.io/restart-attempt"
DEPLOYMENT_REVISION_ANNOTATION = "deployment.kubernetes.io/revision"


def _find_phase_from_conditions(obj: Json) -> str | None:
    conditions = get_true_conditions(obj)
    if "Failed" in conditions:
        return FAILED
    return SUCCEEDED if conditions.keys() & {"Complete", "Completed", "Succeeded"} else None


def _build_phase_finder(path: str, succeeded_state: str, *failed_states: str) -> Callable[[Json], str | None]:
    phase_by_state = {succeeded_state: SUCCEEDED} | dict.fromkeys(failed_states, FAILED)
    return lambda obj: phase_by_state.get(str(get_field(obj, path)))


def _find_ray_job_phase(obj: Json) -> str | None:
    state = get_field(obj, "status.jobDeploymentStatus")
    if state == "Complete":
        return SUCCEEDED if get_field(obj, "status.jobStatus", "SUCCEEDED") == "SUCCEEDED" else FAILED
    return FAILED if state in ("Failed", "ValidationFailed") else None


def _should_ray_job_shut_down(obj: Json) -> bool:
    """Return whether the RayJob `obj` deletes its RayCluster when it finishes.

    KubeRay permanently fails any other RayJob that is suspended.
    """
    return get_field(obj, "spec.shutdownAfterJobFinishes") is True and not get_field(
        obj, "spec.clusterSelector"
    )


def _get_default_partition(_: Sequence[PodGroupingFields]) -> str | None:
    return ""


def _get_job_set_partition(pod_chain: Sequence[PodGroupingFields]) -> str | None:
    return pod_chain[0].metadata_values.get(RESTART_ATTEMPT_LABEL, "0")


def _find_leader_worker_partition(pod_chain: Sequence[PodGroupingFields]) -> str | None:
    # LWS's webhook adds the index labels and may run after muster's, so use the leader's name, which contains
    # the index.
    leader = pod_chain[-1]
    revision = leader.metadata_values.get("leaderworkerset.sigs.k8s.io/template-revision-hash", "")
    return f"{leader.name}/{revision}" if leader.name else None


def _find_ray_partition(pod_chain: Sequence[PodGroupingFields]) -> str | None:
    return None if pod_chain[0].metadata_values.get("ray.io/node-type") == "redis-cleanup" else ""


def _build_role_getter(key: str) -> Callable[[Sequence[PodGroupingFields]], str]:
    return lambda pod_chain: pod_chain[0].metadata_values.get(key, "")


def _get_ray_role(pod_chain: Sequence[PodGroupingFields]) -> str:
    values = pod_chain[0].metadata_values
    return "head" if values.get("ray.io/node-type") == "head" else f"worker/{values.get('ray.io/group')}"


def _get_mpi_role(pod_chain: Sequence[PodGroupingFields]) -> str:
    owner = pod_chain[0].owner
    return "launcher" if owner and owner.kind == "Job" else "worker"


def _get_stateful_set_revision(obj: Json) -> str:
    """Return `status.updateRevision` if the controller updates every pod to it, and "" otherwise.

    A rolling update waits for each pod to be ready before it replaces the next.
    """
    partition = get_count(obj, "spec.updateStrategy.rollingUpdate.partition", 0)
    updates_all_pods = get_field(obj, "spec.updateStrategy.type") != "OnDelete" and not partition
    return str(get_field(obj, "status.updateRevision", "")) if updates_all_pods else ""


def _get_deployment_revision(obj: Json) -> str:
    return str(get_field(obj, "metadata.annotations", {}).get(DEPLOYMENT_REVISION_ANNOTATION, ""))


class ChildTemplate(NamedTuple):
    """The workload that a parent creates, and the path of that workload's spec in the parent."""

    kind: Kind
    spec_path: str


@dataclass(frozen=True, slots=True, eq=False)
class Kind:
    """How to read one kind of workload.

    A callable takes either the workload's JSON or a pod chain: a pod followed by the pods that own it.
    """

    api_version: str
    kind: str
    plural: str
    _: KW_ONLY
    # Set if the kind's pods form a group. Other kinds supply only settings, suspension and a terminal phase.
    count_pods: PodCounter | None = None
    # Used for previews if the actual count is in a child object that the manifest does not contain.
    estimate_pods: Callable[[Json], PodCounts | None] = lambda _: None
    # Each path lists the kinds between a member pod and this kind, nearest first. Other pods are not members.
    owner_paths: tuple[tuple[str, ...], ...] = ((),)
    # Identifies which of the workload's groups a pod belongs to. None if the pod is not a member.
    find_partition: Callable[[Sequence[PodGroupingFields]], str | None] = _get_default_partition
    # Returns the name of the pod's `PodSet`.
    get_role: Callable[[Sequence[PodGroupingFields]], str] = lambda _: ""
    # Returns the workload's latest revision.
    get_revision: Callable[[Json], str] = lambda _: ""
    # The label or annotation that holds the revision of a pod or its ReplicaSet.
    revision_key: str = ""
    # The workload replaces its child on every resume, so the group is named after it and outlives the child.
    owns_group: bool = False
    # A pod label or annotation whose value overrides the size from `count_pods`.
    size_key: str = ""
    template_paths: tuple[str, ...] = ()
    suspend_path: str | None = None
    can_suspend: Callable[[Json], bool] = lambda _: True
    # The workload has a terminal phase, and gets the created-at annotation at admission.
    run_to_completion: bool = False
    # The workload runs until it is deleted, regardless of `run_to_completion` and its pods' restartPolicy.
    is_service: bool = False
    # Returns whether the pods terminate when the workload finishes.
    terminates_pods: Callable[[Json], bool] = lambda _: True
    # The path of the workload's deadline, in seconds after `status.startTime`.
    deadline_path: str = ""
    # For a service that creates a new group per rollout, returns whether it is already serving.
    is_serving: Callable[[Json], bool] = lambda _: False
    # Idle pods fail their readiness probes, so a running pod counts as ready.
    ready_when_running: bool = False
    find_terminal_phase: Callable[[Json], str | None] = _find_phase_from_conditions
    count_remaining_pods: Callable[[Json], int] | None = None
    # The quorum is always 1, regardless of `min-members`.
    never_gang_scheduled: bool = False
    # Each child is an independent run, with its own terminal phase and Events.
    creates_independent_runs: bool = False
    # The controller copies the workload's annotations to its children, and does not keep the copies current.
    copies_metadata: bool = False
    # A merge patch that makes a running workload end as Failed, with no retry, and stops its pods.
    failure_patch: Json | None = None
    child: ChildTemplate | None = None


_TEMPLATE_PATHS = ("spec.template",)
_EXPIRED_DEADLINE_PATCH = {"spec": {"activeDeadlineSeconds": 1}}
_KUBEFLOW_DEADLINE_PATH = "spec.runPolicy.activeDeadlineSeconds"

JOB = Kind(
    "batch/v1",
    "Job",
    "jobs",
    count_pods=pod_counts.count_job_pods,
    template_paths=_TEMPLATE_PATHS,
    suspend_path="spec.suspend",
    run_to_completion=True,
    count_remaining_pods=pod_counts.count_remaining_job_pods,
    failure_patch=_EXPIRED_DEADLINE_PATCH,
    deadline_path="spec.activeDeadlineSeconds",
)
REPLICA_SET = Kind(
    "apps/v1",
    "ReplicaSet",
    "replicasets",
    count_pods=pod_counts.count_replica_set_pods,
    template_paths=_TEMPLATE_PATHS,
)
DEPLOYMENT = Kind(
    "apps/v1",
    "Deployment",
    "deployments",
    owner_paths=(("ReplicaSet",),),
    child=ChildTemplate(REPLICA_SET, "spec"),
    copies_metadata=True,
    get_revision=_get_deployment_revision,
    revision_key=DEPLOYMENT_REVISION_ANNOTATION,
)
STATEFUL_SET = Kind(
    "apps/v1",
    "StatefulSet",
    "statefulsets",
    count_pods=pod_counts.count_stateful_set_pods,
    template_paths=_TEMPLATE_PATHS,
    get_revision=_get_stateful_set_revision,
    revision_key="controller-revision-hash",
)
# Pods occur in owner chains: an LWS leader owns its workers' StatefulSet, and a Spark driver its executors.
POD = Kind("v1", "Pod", "pods", owner_paths=())
_RAY_CLUSTER = Kind(
    "ray.io/v1",
    "RayCluster",
    "rayclusters",
    count_pods=pod_counts.count_ray_cluster_pods,
    find_partition=_find_ray_partition,
    get_role=_get_ray_role,
    suspend_path="spec.suspend",
    run_to_completion=True,
    is_service=True,
    template_paths=("spec.headGroupSpec.template", "spec.workerGroupSpecs.*.template"),
)


def _build_kubeflow_kind(kind: str, replica_specs_field: str) -> Kind:
    return Kind(
        "kubeflow.org/v1",
        kind,
        kind.lower() + "s",
        count_pods=pod_counts.build_kubeflow_counter(replica_specs_field),
        template_paths=(f"spec.{replica_specs_field}.*.template",),
        suspend_path="spec.runPolicy.suspend",
        run_to_completion=True,
        get_role=_build_role_getter("training.kubeflow.org/replica-type"),
        # Under the default cleanPodPolicy, the pods of a failed job keep running.
        failure_patch={"spec": {"runPolicy": {"activeDeadlineSeconds": 1, "cleanPodPolicy": "Running"}}},
        deadline_path=_KUBEFLOW_DEADLINE_PATH,
    )


BUILT_IN_KINDS = (
    POD,
    JOB,
    REPLICA_SET,
    DEPLOYMENT,
    STATEFUL_SET,
    Kind(
        "batch/v1",
        "CronJob",
        "cronjobs",
        owner_paths=(("Job",),),
        creates_independent_runs=True,
        child=ChildTemplate(JOB, "spec.jobTemplate.spec"),
    ),
    Kind(
        "jobset.x-k8s.io/v1alpha2",
        "JobSet",
        "jobsets",
        count_pods=pod_counts.count_job_set_pods,
        owner_paths=(("Job",),),
        find_partition=_get_job_set_partition,
        suspend_path="spec.suspend",
        run_to_completion=True,
        get_role=_build_role_getter("jobset.sigs.k8s.io/replicatedjob-name"),
        get_revision=lambda obj: str(get_count(obj, "status.restarts", 0)),
        revision_key=RESTART_ATTEMPT_LABEL,
        template_paths=("spec.replicatedJobs.*.template.spec.template",),
    ),
    Kind(
        "trainer.kubeflow.org/v1alpha1",
        "TrainJob",
        "trainjobs",
        owner_paths=(("Job", "JobSet"),),
        estimate_pods=pod_counts.estimate_train_job_pods,
        suspend_path="spec.suspend",
        run_to_completion=True,
    ),
    Kind(
        "leaderworkerset.x-k8s.io/v1",
        "LeaderWorkerSet",
        "leaderworkersets",
        count_pods=pod_counts.count_leader_worker_set_pods,
        owner_paths=(("StatefulSet",), ("StatefulSet", "Pod", "StatefulSet")),
        find_partition=_find_leader_worker_partition,
        copies_metadata=True,
        size_key="leaderworkerset.sigs.k8s.io/size",
        get_role=lambda pod_chain: "worker" if len(pod_chain) > 1 else "leader",
        is_serving=lambda obj: get_count(obj, "status.readyReplicas", 0) > 0,
        template_paths=(
            "spec.leaderWorkerTemplate.leaderTemplate",
            "spec.leaderWorkerTemplate.workerTemplate",
        ),
    ),
    _build_kubeflow_kind("PyTorchJob", "pytorchReplicaSpecs"),
    _build_kubeflow_kind("TFJob", "tfReplicaSpecs"),
    _build_kubeflow_kind("XGBoostJob", "xgbReplicaSpecs"),
    _build_kubeflow_kind("JAXJob", "jaxReplicaSpecs"),
    Kind(
        "kubeflow.org/v2beta1",
        "MPIJob",
        "mpijobs",
        count_pods=pod_counts.count_mpi_job_pods,
        owner_paths=((), ("Job",)),
        suspend_path="spec.runPolicy.suspend",
        run_to_completion=True,
        get_role=_get_mpi_role,
        deadline_path=_KUBEFLOW_DEADLINE_PATH,
        template_paths=("spec.mpiReplicaSpecs.Worker.template", "spec.mpiReplicaSpecs.Launcher.template"),
    ),
    _RAY_CLUSTER,
    Kind(
        "ray.io/v1",
        "RayJob",
        "rayjobs",
        owner_paths=(("RayCluster",),),
        suspend_path="spec.suspend",
        run_to_completion=True,
        find_terminal_phase=_find_ray_job_phase,
        can_suspend=_should_ray_job_shut_down,
        terminates_pods=_should_ray_job_shut_down,
        owns_group=True,
        copies_metadata=True,
        failure_patch=_EXPIRED_DEADLINE_PATCH,
        child=ChildTemplate(_RAY_CLUSTER, "spec.rayClusterSpec"),
        deadline_path="spec.activeDeadlineSeconds",
    ),
    Kind(
        "ray.io/v1",
        "RayService",
        "rayservices",
        owner_paths=(("RayCluster",),),
        child=ChildTemplate(_RAY_CLUSTER, "spec.rayClusterConfig"),
        is_service=True,
        ready_when_running=True,
        copies_metadata=True,
        is_serving=lambda obj: "Ready" in get_true_conditions(obj),
    ),
    Kind(
        "sparkoperator.k8s.io/v1beta2",
        "SparkApplication",
        "sparkapplications",
        count_pods=pod_counts.count_spark_application_pods,
        owner_paths=((), ("Pod",)),
        run_to_completion=True,
        never_gang_scheduled=True,
        find_terminal_phase=_build_phase_finder("status.applicationState.state", "COMPLETED", "FAILED"),
    ),
    Kind(
        "argoproj.io/v1alpha1",
        "Workflow",
        "workflows",
        count_pods=pod_counts.count_workflow_pods,
        run_to_completion=True,
        never_gang_scheduled=True,
        find_terminal_phase=_build_phase_finder("status.phase", "Succeeded", "Failed", "Error"),
    ),
)
