"""Queueing for devices that are allocated through Dynamic Resource Allocation."""

from sandbox import manifests
from sandbox.manifests import GPU
from sandbox.namespace import is_running
from sandbox.pod_recorder import PodRecorder
from tests.cluster.dra import create_claim_template, create_device_class, create_resource_slice
from tests.cluster.gangs import assert_stays_gated, build_gang_job, get_name
from tests.cluster.preemption import (
    assert_job_completes,
    build_job_array,
    build_urgent_job,
    start_workload,
)


def test_gangs_with_claims_queue_for_devices(namespace, cluster_object_factory):
    create_device_class(namespace, cluster_object_factory)
    for node in namespace.add_nodes(2):
        create_resource_slice(namespace, cluster_object_factory, get_name(node), 4, mig_count=4)
    spec = create_claim_template(namespace, 2)
    first, second = (
        namespace.create(build_gang_job(name, 3, gpus=None, pod_spec=spec)) for name in ("first", "second")
    )
    namespace.wait_for_pods(first, 3, is_running)
    assert_stays_gated(
        namespace,
        second,
        3,
        f"Insufficient deviceclass.resource.kubernetes.io/{namespace.name}: requested 6, free 2",
    )
    namespace.finish_pods(first)
    namespace.wait_for_pods(second, 3, is_running, timeout=60)


def test_gangs_queue_for_dra_backed_extended_resource(cluster_factory):
    cluster = cluster_factory(feature_gates="DRAExtendedResource=true")
    cluster.install_muster(direct=True)
    namespace = cluster.create_namespace()
    create_device_class(namespace, namespace.create, extendedResourceName=GPU)
    for node in namespace.add_nodes(2):
        create_resource_slice(namespace, namespace.create, get_name(node), 2)
    first, second = (namespace.create(build_gang_job(name, 3)) for name in ("first", "second"))
    namespace.wait_for_pods(first, 3, is_running)
    assert_stays_gated(namespace, second, 3, f"Insufficient {GPU}: requested 3, free 1")


def add_node_with_devices(namespace, create_object, device_count):
    """Add a node with `device_count` devices, and return the builder options of a pod that claims one."""
    create_device_class(namespace, create_object)
    [node] = namespace.add_nodes()
    create_resource_slice(namespace, create_object, get_name(node), device_count)
    return {"gpus": None, "pod_spec": create_claim_template(namespace, 1)}


def test_gang_preempts_array_and_job_for_their_claims(namespace, cluster_object_factory):
    options = add_node_with_devices(namespace, cluster_object_factory, 3)
    array = start_workload(namespace, build_job_array("array", 2, **options))
    job = start_workload(namespace, manifests.build_job("single", backoff_limit=0, **options))
    with PodRecorder(namespace) as recorder:
        urgent = start_workload(namespace, build_urgent_job(namespace, 3, **options))
        recorder.assert_stopped_pods({"array": 2, "single": 1})
        assert recorder.list_bindings() == ["urgent"] * 3
    namespace.finish_pods(urgent)
    assert_job_completes(namespace, array)
    assert_job_completes(namespace, job)


def test_nothing_is_evicted_if_pod_outside_scope_holds_a_claim(namespace, cluster_object_factory):
    """kube-scheduler does not preempt for claims, so the other namespace's device cannot be freed."""
    options = add_node_with_devices(namespace, cluster_object_factory, 2)
    other = namespace.create_sibling(enabled=False)
    other.create(namespace.api.get("ResourceClaimTemplate", "gpus") | {"metadata": {"name": "gpus"}})
    start_workload(other, manifests.build_pod("foreign", **options))
    start_workload(namespace, manifests.build_job("single", **options))
    with PodRecorder(namespace) as recorder:
        assert_stays_gated(namespace, namespace.create(build_urgent_job(namespace, 2, **options)), 2)
        recorder.assert_stopped_pods({})
