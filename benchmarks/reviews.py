"""AdmissionReviews for a pod of an indexed Job, in the API server's format and of any size."""

import itertools
import json

NAMESPACE = "bench"
JOB_NAME = "finetune"
JOB_UID = "5d0c2f6e-7b1a-4c39-9e54-0a8f3b6d1c27"
GROUP_SIZE = 4
COMPLETION_INDEX_KEY = "batch.kubernetes.io/job-completion-index"
# The keys that identify an item in each list that server-side apply merges.
MERGE_KEYS = {
    "containers": ["name"],
    "env": ["name"],
    "ownerReferences": ["uid"],
    "ports": ["containerPort", "protocol"],
    "volumeMounts": ["mountPath"],
    "volumes": ["name"],
}


def encode_compact_json(value):
    return json.dumps(value, separators=(",", ":"))


def build_field_set(value, name=None):
    """Return the managedFields entry for `value` in the field `name`. These are nearly half of a review."""
    if isinstance(value, dict):
        return {f"f:{key}": build_field_set(item, key) for key, item in value.items()}
    if name not in MERGE_KEYS:
        return {}
    return {
        "k:" + encode_compact_json({key: item[key] for key in MERGE_KEYS[name]}): {
            ".": {},
            **build_field_set(item),
        }
        for item in value
    }


def build_container(name, port, env_count):
    pod_name = {"name": "POD_NAME", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}
    options = [{"name": f"OPTION_{index}", "value": f"choice-{index}"} for index in range(env_count)]
    resources = {"cpu": "4", "memory": "32Gi", "nvidia.com/gpu": "2"}
    return {
        "name": name,
        "image": f"example.com/{name}:1.0",
        "command": ["python", "-m", name],
        "ports": [{"containerPort": port, "protocol": "TCP"}],
        "env": [pod_name, *options],
        "resources": {"limits": resources, "requests": dict(resources)},
        "volumeMounts": [{"name": "scratch", "mountPath": "/scratch"}, {"name": "in", "mountPath": "/in"}],
        "terminationMessagePath": "/dev/termination-log",
        "terminationMessagePolicy": "File",
        "imagePullPolicy": "IfNotPresent",
    }


def build_pod_spec(env_count):
    return {
        "volumes": [
            {"name": "scratch", "emptyDir": {"medium": "Memory"}},
            {"name": "in", "persistentVolumeClaim": {"claimName": "corpus"}},
        ],
        "containers": [build_container("worker", 23456, env_count), build_container("exporter", 9400, 3)],
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": 30,
        "dnsPolicy": "ClusterFirst",
        "securityContext": {},
        "schedulerName": "default-scheduler",
    }


def add_admission_plugin_fields(spec):
    """Add to the pod `spec` the fields that built-in admission plugins set before webhooks run."""
    sources = [
        {"serviceAccountToken": {"expirationSeconds": 3607, "path": "token"}},
        {"configMap": {"name": "kube-root-ca.crt", "items": [{"key": "ca.crt", "path": "ca.crt"}]}},
        {"downwardAPI": {"items": [{"path": "namespace", "fieldRef": {"fieldPath": "metadata.namespace"}}]}},
    ]
    spec["volumes"].append({"name": "kube-api-access", "projected": {"sources": sources, "defaultMode": 420}})
    for container in spec["containers"]:
        path = "/var/run/secrets/kubernetes.io/serviceaccount"
        container["volumeMounts"].append({"name": "kube-api-access", "readOnly": True, "mountPath": path})
    toleration = {"operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 300}
    taints = ["not-ready", "unreachable"]
    spec["tolerations"] = [{"key": f"node.kubernetes.io/{taint}", **toleration} for taint in taints]
    spec.update(serviceAccountName="default", priority=0, preemptionPolicy="PreemptLowerPriority")


def build_pod(env_count):
    job_labels = {"controller-uid": JOB_UID, "job-name": JOB_NAME}
    prefixed_labels = {f"batch.kubernetes.io/{key}": value for key, value in job_labels.items()}
    owner = {"apiVersion": "batch/v1", "kind": "Job", "name": JOB_NAME, "uid": JOB_UID}
    metadata = {
        "generateName": f"{JOB_NAME}-0-",
        "namespace": NAMESPACE,
        "labels": {"app": JOB_NAME, COMPLETION_INDEX_KEY: "0", **job_labels, **prefixed_labels},
        "annotations": {COMPLETION_INDEX_KEY: "0"},
        "ownerReferences": [{**owner, "controller": True, "blockOwnerDeletion": True}],
        "finalizers": ["batch.kubernetes.io/job-tracking"],
    }
    spec = {**build_pod_spec(env_count), "hostname": f"{JOB_NAME}-0", "enableServiceLinks": True}
    fields = build_field_set({"metadata": metadata, "spec": spec})
    manager = {"manager": "kube-controller-manager", "operation": "Update", "apiVersion": "v1"}
    entry = {**manager, "time": "2027-01-01T00:00:00Z", "fieldsType": "FieldsV1", "fieldsV1": fields}
    metadata["managedFields"] = [entry]
    add_admission_plugin_fields(spec)
    return {"kind": "Pod", "apiVersion": "v1", "metadata": metadata, "spec": spec, "status": {}}


def build_review(env_count):
    kind = {"group": "", "version": "v1", "kind": "Pod"}
    resource = {"group": "", "version": "v1", "resource": "pods"}
    request = {
        "uid": "c41e9a70-2d5b-4f86-b3a1-6e7d80f92b45",
        "kind": kind,
        "resource": resource,
        "requestKind": kind,
        "requestResource": resource,
        "namespace": NAMESPACE,
        "operation": "CREATE",
        "userInfo": {"username": "system:serviceaccount:kube-system:job-controller"},
        "object": build_pod(env_count),
        "oldObject": None,
        "dryRun": False,
        "options": {"kind": "CreateOptions", "apiVersion": "meta.k8s.io/v1"},
    }
    return {"kind": "AdmissionReview", "apiVersion": "admission.k8s.io/v1", "request": request}


def encode_review_of_size(size):
    """Return the smallest review of at least `size` bytes, padded with environment variables."""
    bodies = (encode_compact_json(build_review(env_count)).encode() for env_count in itertools.count())
    return next(body for body in bodies if len(body) >= size)


def build_lookup_objects():
    """Return the pod's Namespace and owning Job, for `muster serve --objects`."""
    namespace = {"name": NAMESPACE, "labels": {"muster.dev/enabled": "true"}}
    template = {"metadata": {"labels": {"app": JOB_NAME}}, "spec": build_pod_spec(3)}
    counts = {"parallelism": GROUP_SIZE, "completions": GROUP_SIZE, "completionMode": "Indexed"}
    return [
        {"apiVersion": "v1", "kind": "Namespace", "metadata": namespace},
        {
            "apiVersion": "batch/v1",
            "kind": "Job",
            "metadata": {"name": JOB_NAME, "namespace": NAMESPACE, "uid": JOB_UID},
            "spec": {**counts, "template": template},
        },
    ]
