"""CRDs for the third-party kinds that muster reads or writes.

Each is a minimal CRD that accepts any field, unless the directory `$MUSTER_TEST_CRDS` contains the upstream
CRD of the same name. Tests should therefore write objects that the upstream schema accepts.
"""

import functools
import os
from pathlib import Path
from typing import NamedTuple

import yaml

from sandbox.api import wait_until


class CustomKind(NamedTuple):
    group: str
    versions: tuple[str, ...]
    kind: str
    plural: str
    has_status: bool = True

    @property
    def name(self):
        return f"{self.plural}.{self.group}"


KINDS = (
    CustomKind("jobset.x-k8s.io", ("v1alpha2",), "JobSet", "jobsets"),
    CustomKind("trainer.kubeflow.org", ("v1alpha1",), "TrainJob", "trainjobs"),
    CustomKind("leaderworkerset.x-k8s.io", ("v1",), "LeaderWorkerSet", "leaderworkersets"),
    CustomKind("kubeflow.org", ("v1",), "PyTorchJob", "pytorchjobs"),
    CustomKind("kubeflow.org", ("v1",), "TFJob", "tfjobs"),
    CustomKind("kubeflow.org", ("v1",), "XGBoostJob", "xgboostjobs"),
    CustomKind("kubeflow.org", ("v1",), "JAXJob", "jaxjobs"),
    CustomKind("kubeflow.org", ("v2beta1",), "MPIJob", "mpijobs"),
    CustomKind("ray.io", ("v1",), "RayCluster", "rayclusters"),
    CustomKind("ray.io", ("v1",), "RayJob", "rayjobs"),
    CustomKind("ray.io", ("v1",), "RayService", "rayservices"),
    CustomKind("sparkoperator.k8s.io", ("v1beta2",), "SparkApplication", "sparkapplications"),
    CustomKind("argoproj.io", ("v1alpha1",), "Workflow", "workflows", has_status=False),
    CustomKind("scheduling.x-k8s.io", ("v1alpha1",), "PodGroup", "podgroups"),
    CustomKind("scheduling.volcano.sh", ("v1beta1",), "PodGroup", "podgroups", has_status=False),
    CustomKind("autoscaling.x-k8s.io", ("v1", "v1beta1"), "ProvisioningRequest", "provisioningrequests"),
)
KINDS_BY_NAME = {kind.name: kind for kind in KINDS}


def build_minimal_crd(kind):
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    version_fields = {
        "served": True,
        "schema": schema,
        "subresources": {"status": {}} if kind.has_status else {},
    }
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        # The API server rejects a group under k8s.io without this annotation.
        "metadata": {"name": kind.name, "annotations": {"api-approved.kubernetes.io": "unapproved, a test"}},
        "spec": {
            "group": kind.group,
            "scope": "Namespaced",
            "names": {"kind": kind.kind, "plural": kind.plural},
            "versions": [
                {"name": version, "storage": version == kind.versions[0], **version_fields}
                for version in kind.versions
            ],
        },
    }


def load_crd(kind, prefer="coscheduling"):
    """Return the CRD of `kind`. If several upstream files define it, use one whose name contains `prefer`."""
    directory = os.environ.get("MUSTER_TEST_CRDS")
    candidates = [
        (file_name, crd)
        for file_name, crd in (_load_upstream_crds(directory) if directory else [])
        if crd["metadata"]["name"] == kind.name
    ]
    return (
        min(candidates, key=lambda pair: prefer not in pair[0])[1] if candidates else build_minimal_crd(kind)
    )


def install_crds(api, kinds=KINDS, *, prefer="coscheduling"):
    """Create or update the CRDs of `kinds` (`CustomKind`s or CRD names), and wait until they are served.

    `prefer="fluence"` selects Fluence's PodGroup. If a test relies on garbage collection of a new kind,
    call `ControlPlane.restart_controller_manager` afterwards.
    """
    kinds = [KINDS_BY_NAME[kind] if isinstance(kind, str) else kind for kind in kinds]
    for kind in kinds:
        crd = load_crd(kind, prefer)
        if api.find_object(crd):
            api.patch(crd, [{"op": "replace", "path": "/spec", "value": crd["spec"]}], type="json")
        else:
            api.create(crd)
    for kind in kinds:
        wait_until(functools.partial(api.list_with_version, kind.name), description=kind.name)


@functools.cache
def _load_upstream_crds(directory):
    paths = sorted(path for path in Path(directory).iterdir() if path.suffix == ".yaml")
    return [
        (path.name, crd)
        for path in paths
        for crd in yaml.load_all(path.read_bytes(), yaml.CSafeLoader)
        if crd
    ]
