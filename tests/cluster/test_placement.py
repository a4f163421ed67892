"""Node selection and nomination for released pods."""

import json

from sandbox import manifests
from sandbox.namespace import is_gated, is_running
from tests.cluster.gangs import build_gang_job, get_node_names, list_object_versions, reject_writes


def test_gangs_released_together_use_disjoint_capacity(namespace):
    # Without nominations, kube-scheduler would spread "narrow" and leave no idle node for "wide".
    nodes = namespace.add_nodes(3, gpus=4, taints=[{"key": "closed", "effect": "NoSchedule"}])
    namespace.wait_for_pods(namespace.create(build_gang_job("narrow", 4, cpu=4)), 4, is_gated)
    namespace.wait_for_pods(namespace.create(build_gang_job("wide", 2, gpus=4)), 2, is_gated)
    for node in nodes:
        namespace.api.patch(node, {"spec": {"taints": None}})
    namespace.wait_for_pods(None, 6, is_running)
    assert not any(
        "Unschedulable" in json.dumps(pod["status"]) for pod in list_object_versions(namespace, "Pod")
    )


def test_single_pod_jobs_are_bin_packed(namespace):
    namespace.add_nodes(24, gpus=8)
    for index in range(24):
        namespace.create(manifests.build_job(f"job-{index}", gpus=1))
    assert len(get_node_names(namespace.wait_for_pods(None, 24, is_running))) == 3


def test_pods_start_when_nomination_is_rejected(namespace):
    namespace.add_nodes(3, gpus=4)
    with reject_writes(namespace, "UPDATE", "pods/status", "request.userInfo.username.endsWith(':muster')"):
        namespace.wait_for_pods(namespace.create(build_gang_job("not-nominated", 3)), 3, is_running)
