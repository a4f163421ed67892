"""Queueing of pods that are admitted individually, including job arrays."""

import pytest

from sandbox import manifests
from sandbox.api import wait_until
from sandbox.namespace import is_gated
from tests.cluster.gangs import assert_stays_gated


@pytest.mark.parametrize(
    ("manifest", "is_queued"),
    [
        pytest.param(manifests.build_job(gpus=1), True, id="job"),
        pytest.param(manifests.build_pod(gpus=1), True, id="bare-pod"),
        pytest.param(manifests.build_job(gpus=1, settings={"queue": False}), False, id="opted-out"),
        pytest.param(manifests.build_job(cpu=1), False, id="no-device"),
        pytest.param(manifests.build_job(cpu=1, settings={"queue": True}), True, id="opted-in"),
        pytest.param(manifests.build_deployment(gpus=1), True, id="deployment"),
        pytest.param(
            manifests.build_deployment(gpus=1, settings={"queue": False}), False, id="deployment-opted-out"
        ),
    ],
)
def test_pod_is_queued_by_kind_resources_and_setting(namespace, manifest, is_queued):
    workload = namespace.create(manifest)
    if is_queued:
        assert_stays_gated(namespace, workload, 1, "The pod cannot start: no node matches")
    assert [is_gated(pod) for pod in namespace.wait_for_pods(workload, 1)] == [is_queued]
    namespace.add_nodes(1, gpus=1)
    namespace.wait_for_phase(workload, "Running")


def test_job_array_has_one_gang_and_starts_incrementally(namespace):
    namespace.add_nodes(1, gpus=4)
    job_array = namespace.create(manifests.build_job("array", 10, gpus=1))
    namespace.wait_for_gang(
        job_array,
        phase="Running",
        ready=4,
        gated=6,
        message="Insufficient nvidia.com/gpu: requested 1, free 0",
    )
    wait_until(
        lambda: (
            namespace.finish_pods(job_array) or namespace.api.get(job_array)["status"].get("succeeded") == 10
        )
    )
    assert len(namespace.list_gangs()) == 1


def test_disabling_namespace_ungates_single_pods(namespace):
    job = namespace.create(manifests.build_job(gpus=1))
    assert_stays_gated(namespace, job, 1)
    namespace.api.patch(namespace.namespace_object, {"metadata": {"labels": {"muster.dev/enabled": None}}})
    namespace.wait_for_pods(job, 0, is_gated)
