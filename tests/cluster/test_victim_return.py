"""No victim gets its capacity back before its preemptor is bound, with or without an autoscaler."""

import contextlib
from functools import partial

import pytest

from sandbox import manifests
from sandbox.pod_recorder import PodRecorder
from tests.cluster.preemption import (
    assert_no_job_failures,
    build_job_array,
    build_urgent_job,
    start_workload,
)

# By test ID: the builder of a victim that fills one node, and its pod count.
VICTIMS = {
    "job": (partial(manifests.build_job, backoff_limit=0), 1),
    "array": (build_job_array, 2),
    "deployment": (manifests.build_deployment, 2),
    "queue-false-deployment": (partial(manifests.build_deployment, settings={"queue": False}), 2),
}


@pytest.fixture(scope="module")
def autoscaled_cluster(module_cluster_factory):
    cluster = module_cluster_factory()
    return cluster, cluster.install_muster({"autoscaler": True}, direct=True)


@pytest.fixture
def autoscaled_namespace(autoscaled_cluster, muster_log):
    cluster, muster = autoscaled_cluster
    muster_log.watch_installation(muster)
    with contextlib.closing(cluster.create_namespace()) as namespace:
        yield namespace


def assert_preemptor_binds_first(namespace, victim_kind):
    """The first victim stops 2 s before the second, so its node is idle while its replacements exist."""
    build_victim, pod_count = VICTIMS[victim_kind]
    for name, terminate_seconds in (("fast", 1), ("slow", 3)):
        namespace.add_nodes(1, gpus=8)
        manifest = build_victim(name, pod_count, gpus=8 // pod_count, terminate_seconds=terminate_seconds)
        start_workload(namespace, manifest)
    with PodRecorder(namespace) as recorder:
        start_workload(namespace, build_urgent_job(namespace, 2, gpus=8))
        recorder.assert_stopped_pods({"fast": pod_count, "slow": pod_count})
        assert recorder.list_bindings() == ["urgent"] * 2
    assert_no_job_failures(namespace)


@pytest.mark.parametrize("victim_kind", VICTIMS)
def test_preemptor_binds_first_without_autoscaler(namespace, victim_kind):
    assert_preemptor_binds_first(namespace, victim_kind)


@pytest.mark.parametrize("victim_kind", VICTIMS)
def test_preemptor_binds_first_with_autoscaler(autoscaled_namespace, victim_kind):
    assert_preemptor_binds_first(autoscaled_namespace, victim_kind)
