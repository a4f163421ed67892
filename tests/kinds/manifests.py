"""Builders of valid workload manifests. Extra keyword arguments become fields of `spec`."""

JOBSET_EXCLUSIVE = "alpha.jobset.sigs.k8s.io/exclusive-topology"
JOBSET_NODE_SELECTOR = "alpha.jobset.sigs.k8s.io/node-selector"
LWS_EXCLUSIVE = "leaderworkerset.sigs.k8s.io/exclusive-topology"
REPLICA_SPECS = {
    "PyTorchJob": "pytorchReplicaSpecs",
    "TFJob": "tfReplicaSpecs",
    "XGBoostJob": "xgbReplicaSpecs",
    "JAXJob": "jaxReplicaSpecs",
    "MPIJob": "mpiReplicaSpecs",
}
# The entry in the chart's `kinds` value for the custom kind of `build_simulation`.
SIMULATION_KIND = {
    "apiVersion": "example.com/v1",
    "kind": "Simulation",
    "plural": "simulations",
    "replicas": ["spec.roles.*.replicas"],
    "suspend": "spec.paused",
    "templates": ["spec.roles.*.template"],
    "runToCompletion": True,
}


def drop_none(**fields):
    return {key: value for key, value in fields.items() if value is not None}


def build_manifest(api_version, kind, name=None, labels=None, annotations=None, **spec):
    metadata = drop_none(name=name or kind.lower(), labels=labels, annotations=annotations)
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata, "spec": drop_none(**spec)}


def build_template(labels=None, annotations=None, container="main", **spec):
    return {
        "metadata": drop_none(labels=labels, annotations=annotations),
        "spec": {"containers": [{"name": container, "image": "example"}], **spec},
    }


def build_batch_template(**fields):
    return build_template(restartPolicy="Never", **fields)


def build_pod(name="pod", labels=None, annotations=None, **spec):
    return build_manifest("v1", "Pod", name, labels, annotations, **build_batch_template(**spec)["spec"])


def build_job(parallelism=None, pods=None, **spec):
    """Build a Job. `pods` contains the template's labels, annotations and spec fields."""
    spec.setdefault("completions", parallelism)
    pods = build_batch_template(**pods or {})
    return build_manifest("batch/v1", "Job", parallelism=parallelism, template=pods, **spec)


def build_replicated_workload(kind, replicas, pods=None, **spec):
    """Build a Deployment, ReplicaSet or StatefulSet, according to `kind`."""
    app = {"app": spec.get("name", kind.lower())}
    pods = build_template(labels=app, **pods or {})
    return build_manifest(
        "apps/v1", kind, replicas=replicas, selector={"matchLabels": app}, template=pods, **spec
    )


def build_replicated_job(name, replicas=None, parallelism=None, completions=None, annotations=None, **fields):
    spec = drop_none(parallelism=parallelism, completions=completions or parallelism)
    return {
        **drop_none(name=name, replicas=replicas, **fields),
        "template": {
            "metadata": drop_none(annotations=annotations),
            "spec": {**spec, "completionMode": "Indexed", "template": build_batch_template()},
        },
    }


def build_jobset(*jobs, **spec):
    return build_manifest("jobset.x-k8s.io/v1alpha2", "JobSet", replicatedJobs=list(jobs), **spec)


def build_trainjob(nodes, **spec):
    return build_manifest(
        "trainer.kubeflow.org/v1alpha1",
        "TrainJob",
        runtimeRef={"name": "torch-distributed"},
        trainer={"numNodes": nodes},
        **spec,
    )


def build_leaderworkerset(size=None, **spec):
    group = drop_none(size=size, workerTemplate=build_template())
    return build_manifest(
        "leaderworkerset.x-k8s.io/v1", "LeaderWorkerSet", leaderWorkerTemplate=group, **spec
    )


def build_kubeflow_job(kind, roles, pods=None, **spec):
    """Build a Kubeflow job. `roles` maps each replica type to its count, or to None to omit `replicas`."""
    container = {"TFJob": "tensorflow"}.get(kind, kind.removesuffix("Job").lower())
    spec[REPLICA_SPECS[kind]] = {
        role: drop_none(replicas=count, template=build_batch_template(container=container, **pods or {}))
        for role, count in roles.items()
    }
    return build_manifest("kubeflow.org/v2beta1" if kind == "MPIJob" else "kubeflow.org/v1", kind, **spec)


def build_ray_worker_group(name, replicas=None, min_replicas=0, max_replicas=10, **fields):
    counts = drop_none(replicas=replicas, minReplicas=min_replicas, maxReplicas=max_replicas)
    return {"groupName": name, **counts, "rayStartParams": {}, "template": build_template(), **fields}


def build_raycluster(*workers, **spec):
    head = {"rayStartParams": {}, "template": build_template()}
    return build_manifest(
        "ray.io/v1", "RayCluster", headGroupSpec=head, workerGroupSpecs=list(workers), **spec
    )


def build_rayjob(*workers, **spec):
    cluster = build_raycluster(*workers)["spec"]
    return build_manifest("ray.io/v1", "RayJob", entrypoint="python main.py", rayClusterSpec=cluster, **spec)


def build_rayservice(*workers, **spec):
    return build_manifest(
        "ray.io/v1", "RayService", rayClusterConfig=build_raycluster(*workers)["spec"], **spec
    )


def build_spark_application(executors=None, **spec):
    return build_manifest(
        "sparkoperator.k8s.io/v1beta2",
        "SparkApplication",
        type="Python",
        mode="cluster",
        sparkVersion="4.0.0",
        mainApplicationFile="local:///main.py",
        driver={"cores": 1},
        executor=drop_none(cores=1, instances=executors),
        **spec,
    )


def build_workflow(**spec):
    steps = [{"name": "main", "container": {"image": "example"}}]
    return build_manifest("argoproj.io/v1alpha1", "Workflow", entrypoint="main", templates=steps, **spec)


def build_simulation(roles, **spec):
    roles = [
        {"name": role, "replicas": count, "template": build_batch_template()} for role, count in roles.items()
    ]
    return build_manifest("example.com/v1", "Simulation", roles=roles, **spec)
