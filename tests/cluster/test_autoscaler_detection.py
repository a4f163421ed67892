"""With `autoscaler: auto`, muster releases work that does not fit once it detects an autoscaler."""

import pytest

from sandbox import crds, manifests
from sandbox.namespace import is_gated
from tests.cluster.gangs import assert_stays_gated, build_gang_job

STATUS_CONFIGMAP = "cluster-autoscaler-status"


def create_cluster_autoscaler_status(api):
    api.create(manifests.build_object("v1", "ConfigMap", STATUS_CONFIGMAP, namespace="kube-system"))


def install_karpenter_crd(api):
    crds.install_crds(api, [crds.CustomKind("karpenter.sh", ("v1",), "NodePool", "nodepools")])


@pytest.mark.parametrize(
    "install_autoscaler",
    [create_cluster_autoscaler_status, install_karpenter_crd],
    ids=["cluster-autoscaler", "karpenter"],
)
def test_detected_autoscaler_releases_unschedulable_work(cluster_factory, install_autoscaler):
    """Each case has a new cluster: muster polls only while work is queued, and retains the last result."""
    cluster = cluster_factory()
    cluster.install_muster(direct=True)
    namespace = cluster.create_namespace()
    # The ConfigMap counts only in kube-system, because a tenant could create it elsewhere.
    namespace.create(manifests.build_object("v1", "ConfigMap", STATUS_CONFIGMAP))
    gang_job = namespace.create(build_gang_job("gang", 2))
    single_job = namespace.create(manifests.build_job("single", gpus=1))
    assert_stays_gated(namespace, gang_job, 2, "no node matches")
    assert_stays_gated(namespace, single_job, 1, "no node matches")

    install_autoscaler(cluster.api)
    namespace.wait_for_pods(None, 0, is_gated)
    later_job = namespace.create(manifests.build_job("later", gpus=1))
    namespace.wait_for_pods(later_job, 1, lambda pod: not is_gated(pod))
