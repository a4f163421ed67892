"""Builders of valid objects, so that a test states only the fields that matter to it.

    build_job("train", 8, gpus=1, settings={"min-members": "all"}, run_seconds=0.5, wait_for=8)

`build_pod` and every workload builder accept:
    namespace, labels, annotations   the object's metadata
    settings                         its `muster.dev/<key>` annotations
    spec                             extra fields of its spec
and any keyword of `build_template_spec`, which configures its pods.
"""

POOL_LABEL = "sandbox/pool"
GPU = "nvidia.com/gpu"
KUBELET_OPTIONS = (
    "init_seconds",
    "run_seconds",
    "wait_for",
    "peers",
    "exit_code",
    "ready",
    "terminate_seconds",
    "terminate_exit_code",
)


def build_object(
    api_version, kind, name, *, namespace=None, labels=None, annotations=None, settings=None, **body
):
    """Return an object with the top-level fields `body`. A `name` that ends in "-" is a `generateName`."""
    annotations = (annotations or {}) | _build_setting_annotations(settings)
    metadata = {"generateName" if name.endswith("-") else "name": name}
    metadata |= _drop_none(namespace=namespace, labels=labels or None, annotations=annotations or None)
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata, **body}


def build_owner_reference(owner):
    """Return a controller reference to the stored object `owner`."""
    identity = {key: owner["metadata"][key] for key in ("name", "uid")}
    return {"apiVersion": owner["apiVersion"], "kind": owner["kind"], "controller": True, **identity}


def build_template_spec(
    *,
    gpus=None,
    cpu=None,
    memory=None,
    node_name=None,
    node_selector=None,
    scheduler=None,
    priority_class=None,
    gates=(),
    restart_policy="Never",
    pod_labels=None,
    pod_annotations=None,
    pod_settings=None,
    pod_spec=None,
    **kubelet_options,
):
    """Return a PodTemplateSpec. `sandbox.kubelet` documents the `kubelet_options`."""
    if unknown_keywords := set(kubelet_options) - set(KUBELET_OPTIONS):
        raise TypeError(f"unknown keywords: {sorted(unknown_keywords)}")
    annotations = {
        f"sandbox/{key.replace('_', '-')}": _format_annotation_value(value)
        for key, value in kubelet_options.items()
    }
    annotations |= (pod_annotations or {}) | _build_setting_annotations(pod_settings)
    limits = {GPU: str(gpus)} if gpus else {}
    requests = {key: str(value) for key, value in _drop_none(cpu=cpu, memory=memory).items()} | limits
    resources = _drop_none(requests=requests or None, limits=limits or None)
    spec = _drop_none(
        containers=[{"name": "main", "image": "busybox", "resources": resources}],
        initContainers=[{"name": "init", "image": "busybox"}] if "init_seconds" in kubelet_options else None,
        restartPolicy=restart_policy,
        nodeName=node_name,
        nodeSelector=node_selector,
        schedulerName=scheduler,
        priorityClassName=priority_class,
        schedulingGates=[{"name": gate} for gate in gates] or None,
    )
    metadata = _drop_none(labels=pod_labels or None, annotations=annotations or None)
    return {"metadata": metadata, "spec": spec | (pod_spec or {})}


def build_pod(name="pod-", *, owner=None, spec=None, **options):
    """Return a pod. `owner` is the stored object that controls it."""
    metadata = _pop_metadata(options)
    template_spec = build_template_spec(**options)
    for key in ("labels", "annotations"):
        metadata[key] = template_spec["metadata"].get(key, {}) | (metadata.get(key) or {})
    pod = build_object("v1", "Pod", name, **metadata, spec=template_spec["spec"] | (spec or {}))
    if owner:
        pod["metadata"]["ownerReferences"] = [build_owner_reference(owner)]
    return pod


def build_job(
    name="job", parallelism=1, *, completions=None, backoff_limit=None, suspend=None, spec=None, **options
):
    """Return a Job. `completions` defaults to `parallelism`."""
    metadata = _pop_metadata(options)
    body = _drop_none(
        parallelism=parallelism,
        completions=parallelism if completions is None else completions,
        backoffLimit=backoff_limit,
        suspend=suspend,
        template=build_template_spec(**options),
    )
    return build_object("batch/v1", "Job", name, **metadata, spec=body | (spec or {}))


def build_cronjob(name="cronjob", parallelism=1, *, schedule="* * * * *", spec=None, **options):
    """Return a CronJob. `options` are those of `build_job`."""
    metadata = _pop_metadata(options)
    body = {"schedule": schedule, "jobTemplate": {"spec": build_job(name, parallelism, **options)["spec"]}}
    return build_object("batch/v1", "CronJob", name, **metadata, spec=body | (spec or {}))


def build_deployment(name="deployment", replicas=1, **options):
    return _build_replicated_workload("Deployment", name, replicas, **options)


def build_replicaset(name="replicaset", replicas=1, **options):
    return _build_replicated_workload("ReplicaSet", name, replicas, **options)


def build_statefulset(name="statefulset", replicas=1, *, policy="OrderedReady", spec=None, **options):
    spec = {"serviceName": name, "podManagementPolicy": policy} | (spec or {})
    return _build_replicated_workload("StatefulSet", name, replicas, spec=spec, **options)


def build_pod_template(name="template", **options):
    metadata = _pop_metadata(options)
    return build_object("v1", "PodTemplate", name, **metadata, template=build_template_spec(**options))


def build_provisioning_request(name, templates, *, version="v1", count=1, **metadata):
    """Return a ProvisioningRequest with one pod set per PodTemplate name in `templates`."""
    spec = {
        "provisioningClassName": "check-capacity.autoscaling.x-k8s.io",
        "podSets": [
            {"podTemplateRef": {"name": template_name}, "count": count} for template_name in templates
        ],
    }
    return build_object(f"autoscaling.x-k8s.io/{version}", "ProvisioningRequest", name, **metadata, spec=spec)


def build_namespace(name, *, enabled=True, pool=None, labels=None, annotations=None, settings=None):
    """Return a namespace. If `pool` is set, the API server adds that pool's node selector to its pods."""
    labels = ({"muster.dev/enabled": "true"} if enabled else {}) | (labels or {})
    selector = {"scheduler.alpha.kubernetes.io/node-selector": f"{POOL_LABEL}={pool}"} if pool else {}
    annotations = selector | (annotations or {})
    return build_object("v1", "Namespace", name, labels=labels, annotations=annotations, settings=settings)


def build_node(
    name, *, gpus=0, cpu=32, memory="128Gi", pods=110, pool=None, labels=None, taints=(), resources=None
):
    """Return a Ready node. `taints` are Taint dicts, and `resources` are extra allocatable resources."""
    capacity = (
        {"cpu": cpu, "memory": memory, "pods": pods} | ({GPU: gpus} if gpus else {}) | (resources or {})
    )
    capacity = {key: str(value) for key, value in capacity.items()}
    labels = {"kubernetes.io/hostname": name} | ({POOL_LABEL: pool} if pool else {}) | (labels or {})
    status = {
        "capacity": capacity,
        "allocatable": capacity,
        "conditions": [{"type": "Ready", "status": "True"}],
    }
    return build_object("v1", "Node", name, labels=labels, spec={"taints": list(taints)}, status=status)


def _build_replicated_workload(kind, name, replicas, *, spec=None, pod_labels=None, **options):
    """Return an apps/v1 workload of `kind` whose pods are labelled `app=<name>`."""
    metadata = _pop_metadata(options)
    selector = {"app": name[:63].rstrip("-.")}
    template_spec = build_template_spec(
        restart_policy="Always", pod_labels=selector | (pod_labels or {}), **options
    )
    body = {"replicas": replicas, "selector": {"matchLabels": selector}, "template": template_spec}
    return build_object("apps/v1", kind, name, **metadata, spec=body | (spec or {}))


def _pop_metadata(options):
    return {
        key: options.pop(key) for key in ("namespace", "labels", "annotations", "settings") if key in options
    }


def _build_setting_annotations(settings):
    return {f"muster.dev/{key}": _format_annotation_value(value) for key, value in (settings or {}).items()}


def _format_annotation_value(value):
    return str(value).lower() if isinstance(value, bool) else str(value)


def _drop_none(**fields):
    return {key: value for key, value in fields.items() if value is not None}
