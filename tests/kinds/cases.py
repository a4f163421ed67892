"""Named workloads, with the expected size and quorum of their groups."""

from typing import NamedTuple

from tests.kinds.manifests import (
    JOBSET_EXCLUSIVE,
    JOBSET_NODE_SELECTOR,
    LWS_EXCLUSIVE,
    build_job,
    build_jobset,
    build_kubeflow_job,
    build_leaderworkerset,
    build_pod,
    build_ray_worker_group,
    build_raycluster,
    build_rayjob,
    build_rayservice,
    build_replicated_job,
    build_replicated_workload,
    build_spark_application,
    build_trainjob,
    build_workflow,
)


class Case(NamedTuple):
    manifest: dict
    size: int
    quorum: int
    group_count: int = 1


MIN_MEMBERS_ALL = {"muster.dev/min-members": "all"}
IN_ORDER = {"startupPolicyOrder": "InOrder"}
RACK = {JOBSET_EXCLUSIVE: "rack"}
DRIVER = build_replicated_job("driver", 1, 2)
WORKERS = build_replicated_job("workers", 2, 2)
AFTER_DRIVER = build_replicated_job("workers", 2, 2, dependsOn=[{"name": "driver", "status": "Ready"}])
MPI = {"Launcher": 1, "Worker": 3}

CASES = {
    "jobset": Case(build_jobset(DRIVER, WORKERS), 6, 6),
    "jobset-defaults": Case(build_jobset(build_replicated_job("a"), build_replicated_job("b")), 2, 2),
    "jobset-few-completions": Case(build_jobset(build_replicated_job("a", 2, 5, completions=2)), 4, 4),
    "jobset-min-members": Case(build_jobset(DRIVER, WORKERS, labels={"muster.dev/min-members": "3"}), 6, 3),
    "jobset-in-order": Case(build_jobset(DRIVER, WORKERS, startupPolicy=IN_ORDER), 6, 2),
    "jobset-in-order-all": Case(
        build_jobset(DRIVER, WORKERS, startupPolicy=IN_ORDER, labels=MIN_MEMBERS_ALL), 6, 2
    ),
    "jobset-depends-on": Case(build_jobset(DRIVER, AFTER_DRIVER, build_replicated_job("log")), 7, 3),
    "jobset-exclusive": Case(build_jobset(DRIVER, WORKERS, annotations=RACK), 6, 3),
    "jobset-exclusive-job": Case(
        build_jobset(DRIVER, build_replicated_job("workers", 2, 2, annotations=RACK)), 6, 4
    ),
    "jobset-exclusive-by-selector": Case(
        build_jobset(DRIVER, WORKERS, annotations={**RACK, JOBSET_NODE_SELECTOR: "true"}), 6, 6
    ),
    "trainjob": Case(build_trainjob(3), 3, 3),
    "lws": Case(build_leaderworkerset(3), 3, 3),
    "lws-defaults": Case(build_leaderworkerset(), 1, 1),
    "lws-replicas": Case(build_leaderworkerset(3, replicas=2), 3, 3, group_count=2),
    "lws-leader-ready": Case(
        build_leaderworkerset(3, startupPolicy="LeaderReady", labels=MIN_MEMBERS_ALL), 3, 1
    ),
    "lws-exclusive": Case(build_leaderworkerset(3, annotations={LWS_EXCLUSIVE: "rack"}), 3, 1),
    "pytorch": Case(build_kubeflow_job("PyTorchJob", {"Master": 1, "Worker": 3}), 4, 4),
    "pytorch-defaults": Case(build_kubeflow_job("PyTorchJob", {"Master": None, "Worker": None}), 2, 2),
    "pytorch-elastic": Case(
        build_kubeflow_job("PyTorchJob", {"Worker": 4}, elasticPolicy={"minReplicas": 2, "maxReplicas": 6}),
        4,
        2,
    ),
    "pytorch-elastic-few-workers": Case(
        build_kubeflow_job("PyTorchJob", {"Worker": 2}, elasticPolicy={"minReplicas": 3, "maxReplicas": 6}),
        2,
        2,
    ),
    "pytorch-elastic-no-bounds": Case(
        build_kubeflow_job("PyTorchJob", {"Worker": 3}, elasticPolicy={"rdzvBackend": "c10d"}), 3, 3
    ),
    "tensorflow": Case(build_kubeflow_job("TFJob", {"Chief": None, "PS": 1, "Worker": 2}), 4, 4),
    "xgboost": Case(build_kubeflow_job("XGBoostJob", {"Master": 1, "Worker": 2}), 3, 3),
    "jax": Case(build_kubeflow_job("JAXJob", {"Worker": 2}), 2, 2),
    "mpi": Case(build_kubeflow_job("MPIJob", MPI), 4, 4),
    "mpi-defaults": Case(build_kubeflow_job("MPIJob", {"Launcher": None, "Worker": None}), 1, 1),
    "mpi-wait-for-workers": Case(
        build_kubeflow_job("MPIJob", MPI, launcherCreationPolicy="WaitForWorkersReady"), 4, 3
    ),
    "ray": Case(build_raycluster(build_ray_worker_group("cpu", 2), build_ray_worker_group("gpu", 1)), 4, 4),
    "ray-hosts": Case(build_raycluster(build_ray_worker_group("tpu", 2, numOfHosts=2)), 5, 5),
    "ray-clamped": Case(
        build_raycluster(
            build_ray_worker_group("few", min_replicas=1), build_ray_worker_group("many", 9, max_replicas=2)
        ),
        4,
        4,
    ),
    "ray-suspended-group": Case(
        build_raycluster(build_ray_worker_group("a", 1), build_ray_worker_group("b", 3, suspend=True)), 2, 2
    ),
    "ray-autoscaling": Case(
        build_raycluster(
            build_ray_worker_group("tpu", 2, min_replicas=1, numOfHosts=2), enableInTreeAutoscaling=True
        ),
        5,
        3,
    ),
    "rayjob": Case(build_rayjob(build_ray_worker_group("cpu", 2), shutdownAfterJobFinishes=True), 3, 3),
    "rayservice": Case(build_rayservice(build_ray_worker_group("cpu", 2)), 3, 3),
    "spark": Case(build_spark_application(3), 4, 1),
    "spark-defaults-all": Case(build_spark_application(labels=MIN_MEMBERS_ALL), 3, 1),
    "argo": Case(build_workflow(), 1, 1),
    "argo-all": Case(build_workflow(labels=MIN_MEMBERS_ALL), 1, 1),
}

# Workloads modeled on Fluence's examples, with the sizes that its webhook assigns.
FLUENCE_POD_FIELDS = {"schedulerName": "fluence"}
FLUENCE_CASES = {
    "job": Case(build_job(pods=FLUENCE_POD_FIELDS), 1, 1),
    "sized-job": Case(build_job(3, FLUENCE_POD_FIELDS), 3, 3),
    "serial-job": Case(build_job(None, FLUENCE_POD_FIELDS, completions=4), 1, 1),
    "deployment": Case(build_replicated_workload("Deployment", 3, FLUENCE_POD_FIELDS), 3, 3),
    "replicaset": Case(build_replicated_workload("ReplicaSet", 3, FLUENCE_POD_FIELDS), 3, 3),
    # Its second pod is created only when the first is ready.
    "statefulset": Case(build_replicated_workload("StatefulSet", 3, FLUENCE_POD_FIELDS), 3, 1),
    "pod": Case(build_pod(**FLUENCE_POD_FIELDS), 1, 1),
}

# `build_template` arguments that identify a pod as managed by another queue or scheduler.
FOREIGN_MANAGER_TEMPLATES = {
    "kueue-podset": {"labels": {"kueue.x-k8s.io/podset": "main"}},
    "kueue-queue": {"labels": {"kueue.x-k8s.io/queue-name": "research"}},
    "kueue-managed": {"labels": {"kueue.x-k8s.io/managed": "true"}},
    "kueue-parent": {"annotations": {"kueue.x-k8s.io/pod-suspending-parent": "deployment"}},
    "kueue-gate": {"schedulingGates": [{"name": "kueue.x-k8s.io/admission"}]},
    "kai": {"schedulerName": "kai-scheduler"},
    "yunikorn": {"schedulerName": "yunikorn"},
    "operator-coscheduling": {"labels": {"scheduling.x-k8s.io/pod-group": "foreign-group"}},
    "operator-volcano": {
        "schedulerName": "volcano",
        "annotations": {"scheduling.k8s.io/group-name": "foreign-group"},
    },
}
# An API server older than 1.36 drops this field, so it is reviewed offline only.
NATIVE_GROUP_TEMPLATES = {"native": {"schedulingGroup": {"podGroupName": "foreign-group"}}}
