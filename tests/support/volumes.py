"""Manifests of PersistentVolumeClaims, PersistentVolumes and StorageClasses, and of pods' volumes."""

from sandbox.manifests import build_object

HOSTNAME_LABEL = "kubernetes.io/hostname"
ZONE_LABEL = "topology.kubernetes.io/zone"
NO_PROVISIONER = "kubernetes.io/no-provisioner"


def build_claim_spec(*, storage_class="", volume_name="", access_mode="ReadWriteOnce"):
    spec = {"accessModes": [access_mode], "resources": {"requests": {"storage": "1Gi"}}}
    return spec | {"storageClassName": storage_class} | ({"volumeName": volume_name} if volume_name else {})


def build_claim(name="data", *, annotations=None, **options):
    """`options` are those of `build_claim_spec`."""
    spec = build_claim_spec(**options)
    return build_object("v1", "PersistentVolumeClaim", name, annotations=annotations, spec=spec)


def build_volume(name, *terms, storage_class="", access_mode="ReadWriteOnce", labels=None, **spec):
    """Return a PersistentVolume whose node affinity has `terms`, if there are any."""
    spec |= {"accessModes": [access_mode], "capacity": {"storage": "1Gi"}, "storageClassName": storage_class}
    spec |= {"hostPath": {"path": "/data"}}
    if terms:
        spec["nodeAffinity"] = {"required": {"nodeSelectorTerms": list(terms)}}
    return build_object("v1", "PersistentVolume", name, labels=labels, spec=spec)


def build_storage_class(name, *, mode="WaitForFirstConsumer", provisioner="csi.example.com", zones=()):
    body = {"provisioner": provisioner, "volumeBindingMode": mode}
    if zones:
        body["allowedTopologies"] = [{"matchLabelExpressions": [{"key": ZONE_LABEL, "values": list(zones)}]}]
    return build_object("storage.k8s.io/v1", "StorageClass", name, **body)


def build_label_term(label, *values):
    return {"matchExpressions": [{"key": label, "operator": "In", "values": list(values)}]}


def build_name_term(node_name):
    return {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node_name]}]}


def build_volumes_spec(*claim_names):
    """Return the pod spec fields that use the PersistentVolumeClaims `claim_names`."""
    return {"volumes": [{"name": name, "persistentVolumeClaim": {"claimName": name}} for name in claim_names]}


def build_ephemeral_spec(storage_class=""):
    """Return the pod spec fields of a generic ephemeral volume named "scratch"."""
    template = {"spec": build_claim_spec(storage_class=storage_class)}
    return {"volumes": [{"name": "scratch", "ephemeral": {"volumeClaimTemplate": template}}]}
