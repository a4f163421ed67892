"""The objects that each kind's controller creates before any pod is scheduled.

Pods are built as they reach admission, without the labels that the kind's own pod webhook adds.
"""

import copy
import hashlib
import uuid

from tests.kinds import manifests
from tests.kinds.manifests import JOBSET_EXCLUSIVE, JOBSET_NODE_SELECTOR, LWS_EXCLUSIVE, REPLICA_SPECS

LWS_PREFIX = "leaderworkerset.sigs.k8s.io/"


def build_owner_reference(owner, controller=True):
    meta = owner["metadata"]
    identity = {key: owner[key] for key in ("apiVersion", "kind")}
    return {**identity, "name": meta["name"], "uid": meta["uid"], "controller": controller}


def with_owner(owner, child, suffix=""):
    meta = owner["metadata"]
    child = copy.deepcopy(child)
    child["metadata"].update(
        name=meta["name"] + suffix,
        namespace=meta["namespace"],
        ownerReferences=[build_owner_reference(owner)],
    )
    return child


def with_metadata(obj, labels=None, annotations=None):
    obj = copy.deepcopy(obj)
    meta = obj.setdefault("metadata", {})
    meta["labels"] = {**meta.get("labels", {}), **(labels or {})}
    meta["annotations"] = {**meta.get("annotations", {}), **(annotations or {})}
    return obj


def build_prefixed_keys(prefix, **values):
    return {prefix + key.replace("_", "-"): str(value) for key, value in values.items()}


def build_child_pod(owner, template, suffix, labels=None, annotations=None):
    return with_owner(
        owner, {"apiVersion": "v1", "kind": "Pod", **with_metadata(template, labels, annotations)}, suffix
    )


def build_child_job(owner, template, suffix, labels=None):
    job = manifests.build_manifest("batch/v1", "Job", labels=labels, template=with_metadata(template, labels))
    job["spec"]["template"]["spec"]["restartPolicy"] = "Never"
    return with_owner(owner, job, suffix)


def build_job_pods(job):
    spec, meta = job["spec"], job["metadata"]
    parallelism = spec.get("parallelism", 1)
    count = min(parallelism, spec.get("completions", parallelism))
    annotations = meta.get("annotations", {})
    if JOBSET_EXCLUSIVE in annotations and JOBSET_NODE_SELECTOR not in annotations:
        count = 1  # JobSet's webhook rejects the other pods until the first is bound.
    labels = build_prefixed_keys("batch.kubernetes.io/", job_name=meta["name"], controller_uid=meta["uid"])
    return [build_child_pod(job, spec["template"], f"-{index}-x7k2p", labels) for index in range(count)]


def build_set_pods(owner):
    spec = owner["spec"]
    ordered = owner["kind"] == "StatefulSet" and spec.get("podManagementPolicy") != "Parallel"
    first = spec.get("ordinals", {}).get("start", 0)
    ordinals = range(first, first + (1 if ordered else spec["replicas"]))
    key = "apps.kubernetes.io/pod-index"
    return [build_child_pod(owner, spec["template"], f"-{index}", {key: str(index)}) for index in ordinals]


def build_deployment_replicasets(deployment):
    return [
        with_owner(
            deployment, manifests.build_manifest("apps/v1", "ReplicaSet", **deployment["spec"]), "-5d4f8"
        )
    ]


def build_jobset_jobs(jobset, entries=None):
    """Build the Jobs of the `replicatedJobs` items in `entries`, by default those of the first stage."""
    spec, meta = jobset["spec"], jobset["metadata"]
    if entries is None:
        in_order = spec.get("startupPolicy", {}).get("startupPolicyOrder") == "InOrder"
        entries = [job for job in spec["replicatedJobs"][: 1 if in_order else None] if "dependsOn" not in job]
    placement = {
        key: value for key, value in meta.get("annotations", {}).items() if key.startswith("alpha.jobset.")
    }
    jobs = []
    for entry in entries:
        for index in range(entry.get("replicas", 1)):
            labels = build_prefixed_keys(
                "jobset.sigs.k8s.io/",
                jobset_name=meta["name"],
                jobset_uid=meta["uid"],
                replicatedjob_name=entry["name"],
                job_index=index,
                restart_attempt=jobset.get("status", {}).get("restarts", 0),
            )
            job_annotations = entry["template"].get("metadata", {}).get("annotations", {})
            annotations = labels | placement | job_annotations
            job = {
                "apiVersion": "batch/v1",
                "kind": "Job",
                **with_metadata(entry["template"], labels, annotations),
            }
            job["spec"]["template"] = with_metadata(job["spec"]["template"], labels, annotations)
            jobs.append(with_owner(jobset, job, f"-{entry['name']}-{index}"))
    return jobs


def build_trainjob_jobset(trainjob):
    nodes = manifests.build_replicated_job("node", 1, trainjob["spec"]["trainer"]["numNodes"])
    return [with_owner(trainjob, manifests.build_jobset(nodes))]


def build_lws_statefulset(lws, owner, replicas, labels, selected, annotations, **spec):
    group, meta = lws["spec"]["leaderWorkerTemplate"], lws["metadata"]
    exclusive = {key: value for key, value in meta.get("annotations", {}).items() if key == LWS_EXCLUSIVE}
    annotations = {LWS_PREFIX + "size": str(group.get("size", 1)), **exclusive, **annotations}
    template = group.get("leaderTemplate" if owner is lws else "workerTemplate", group["workerTemplate"])
    statefulset = manifests.build_manifest(
        "apps/v1",
        "StatefulSet",
        labels={**meta.get("labels", {}), **labels},
        annotations=meta.get("annotations"),
        replicas=replicas,
        serviceName=meta["name"],
        podManagementPolicy="Parallel",
        selector={"matchLabels": {LWS_PREFIX + key: labels[LWS_PREFIX + key] for key in selected}},
        template=with_metadata(template, labels, annotations),
        **spec,
    )
    return with_owner(owner, statefulset)


def build_lws_leaders(lws, revision="7c9d5b"):
    labels = build_prefixed_keys(
        LWS_PREFIX, name=lws["metadata"]["name"], worker_index=0, template_revision_hash=revision
    )
    return [
        build_lws_statefulset(lws, lws, lws["spec"].get("replicas", 1), labels, ["name", "worker-index"], {})
    ]


def build_lws_workers(lws, leader):
    """Return the workers' StatefulSet of `leader` in a list, or [] if LWS would not create one yet."""
    size, name = lws["spec"]["leaderWorkerTemplate"].get("size", 1), leader["metadata"]["name"]
    conditions = leader.get("status", {}).get("conditions", [])
    is_ready = any((condition["type"], condition["status"]) == ("Ready", "True") for condition in conditions)
    waits_for_ready = lws["spec"].get("startupPolicy") == "LeaderReady" and not is_ready
    if size == 1 or waits_for_ready or LWS_EXCLUSIVE in lws["metadata"].get("annotations", {}):
        return []
    labels = build_prefixed_keys(
        LWS_PREFIX,
        name=lws["metadata"]["name"],
        group_index=name.rpartition("-")[2],
        group_key=hashlib.sha1(f"{leader['metadata']['namespace']}/{name}".encode()).hexdigest(),
        template_revision_hash=leader["metadata"]["labels"][LWS_PREFIX + "template-revision-hash"],
    )
    selected, annotations = ["name", "group-index", "group-key"], {LWS_PREFIX + "leader-name": name}
    return [
        build_lws_statefulset(lws, leader, size - 1, labels, selected, annotations, ordinals={"start": 1})
    ]


def build_kubeflow_pods(job):
    operator = job["kind"].lower() + "-controller"
    common = build_prefixed_keys(
        "training.kubeflow.org/", job_name=job["metadata"]["name"], operator_name=operator
    )
    return [
        build_child_pod(
            job,
            role["template"],
            f"-{name.lower()}-{index}",
            common
            | build_prefixed_keys("training.kubeflow.org/", replica_type=name.lower(), replica_index=index),
        )
        for name, role in job["spec"][REPLICA_SPECS[job["kind"]]].items()
        for index in range(role.get("replicas", 1))
    ]


def build_mpi_labels(job, role, **extra_labels):
    name = job["metadata"]["name"]
    return build_prefixed_keys(
        "training.kubeflow.org/", job_name=name, job_role=role, operator_name="mpi-operator", **extra_labels
    )


def build_mpi_launcher(job):
    template = job["spec"]["mpiReplicaSpecs"]["Launcher"]["template"]
    return build_child_job(job, template, "-launcher", build_mpi_labels(job, "launcher"))


def build_mpi_children(job):
    worker = job["spec"]["mpiReplicaSpecs"].get("Worker", {})
    workers = [
        build_child_pod(
            job, worker["template"], f"-worker-{index}", build_mpi_labels(job, "worker", replica_index=index)
        )
        for index in range(worker.get("replicas", 0))
    ]
    waits = workers and job["spec"].get("launcherCreationPolicy") == "WaitForWorkersReady"
    return workers if waits else [*workers, build_mpi_launcher(job)]


def build_ray_labels(cluster, node_type, group="headgroup"):
    name = cluster["metadata"]["name"]
    return build_prefixed_keys("ray.io/", cluster=name, node_type=node_type, group=group, is_ray_node="yes")


def build_ray_pods(cluster):
    pods = [
        build_child_pod(
            cluster, cluster["spec"]["headGroupSpec"]["template"], "-head", build_ray_labels(cluster, "head")
        )
    ]
    for group in cluster["spec"]["workerGroupSpecs"]:
        replicas = min(max(group.get("replicas", 0), group["minReplicas"]), group["maxReplicas"])
        count = 0 if group.get("suspend") else replicas * group.get("numOfHosts", 1)
        name = group["groupName"]
        labels = build_ray_labels(cluster, "worker", name)
        pods += [
            build_child_pod(cluster, group["template"], f"-{name}-worker-{index}", labels)
            for index in range(count)
        ]
    return pods


def build_child_raycluster(owner):
    spec, meta = owner["spec"], owner["metadata"]
    origin = build_prefixed_keys(
        "ray.io/", originated_from_cr_name=meta["name"], originated_from_crd=owner["kind"]
    )
    config = spec.get("rayClusterSpec") or spec["rayClusterConfig"]
    cluster = manifests.build_manifest("ray.io/v1", "RayCluster", labels=origin, **config)
    return [with_owner(owner, with_metadata(cluster, meta.get("labels"), meta.get("annotations")), "-w8z4q")]


def build_ray_submitter(rayjob):
    """Build the submitter Job, which KubeRay creates once the cluster is ready."""
    return build_child_job(rayjob, manifests.build_template(), "")


def build_ray_cleanup_job(cluster):
    """Build the Job that KubeRay creates when a cluster that stores its state in Redis is deleted."""
    template = cluster["spec"]["headGroupSpec"]["template"]
    return build_child_job(cluster, template, "-redis-cleanup", build_ray_labels(cluster, "redis-cleanup"))


def build_spark_pod(application, owner, role, suffix):
    labels = build_prefixed_keys(
        "sparkoperator.k8s.io/", app_name=application["metadata"]["name"], submission_id="a1"
    )
    labels |= build_prefixed_keys("spark-", role=role, app_selector="spark-5f2c")
    return build_child_pod(owner, manifests.build_batch_template(), suffix, labels)


def build_spark_executor(application, driver):
    """Build an executor pod, which `driver` creates once it is running."""
    executor = build_spark_pod(application, driver, "executor", "-exec-1")
    executor["metadata"]["ownerReferences"].append(build_owner_reference(application, controller=False))
    return executor


def build_workflow_pods(workflow):
    name = workflow["metadata"]["name"]
    labels = build_prefixed_keys("workflows.argoproj.io/", workflow=name, completed="false")
    annotations = build_prefixed_keys("workflows.argoproj.io/", node_id=name, node_name=name)
    return [build_child_pod(workflow, manifests.build_batch_template(), "-main-1", labels, annotations)]


def build_simulation_pods(simulation):
    return [
        build_child_pod(simulation, role["template"], f"-{role['name']}-{index}")
        for role in simulation["spec"]["roles"]
        for index in range(role["replicas"])
    ]


BUILT_IN_CONTROLLERS = {
    "Job": build_job_pods,
    "Deployment": build_deployment_replicasets,
    "ReplicaSet": build_set_pods,
    "StatefulSet": build_set_pods,
}
OPERATORS = {
    "JobSet": build_jobset_jobs,
    "TrainJob": build_trainjob_jobset,
    "LeaderWorkerSet": build_lws_leaders,
    **dict.fromkeys(REPLICA_SPECS, build_kubeflow_pods),
    "MPIJob": build_mpi_children,
    "RayCluster": build_ray_pods,
    "RayJob": build_child_raycluster,
    "RayService": build_child_raycluster,
    "SparkApplication": lambda application: [build_spark_pod(application, application, "driver", "-driver")],
    "Workflow": build_workflow_pods,
    "Simulation": build_simulation_pods,
}


def with_server_fields(obj):
    """Return a copy of `obj` with the namespace and UID that an API server would assign."""
    obj = copy.deepcopy(obj)
    obj["metadata"].setdefault("namespace", "team")
    obj["metadata"].setdefault("uid", str(uuid.uuid4()))
    return obj


def build_object_tree(obj, root=None):
    """Return `obj` and the descendants that exist before any pod is scheduled, owners first."""
    obj = with_server_fields(obj)
    root = root or obj
    if obj["kind"] != "Pod":
        children = (BUILT_IN_CONTROLLERS | OPERATORS)[obj["kind"]](obj)
    else:
        children = (
            build_lws_workers(root, obj)
            if LWS_PREFIX + "worker-index" in obj["metadata"].get("labels", {})
            else []
        )
    return [obj, *(*build_object_tree(child, root) for child in children)]
