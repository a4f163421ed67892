"""Rollouts and scaling of Deployments and StatefulSets do not deadlock on scheduling gates."""

import functools

import pytest

from sandbox import manifests
from sandbox.api import wait_until
from sandbox.namespace import is_gated, is_running
from tests.cluster.gangs import (
    ALL_MEMBERS,
    assert_stays_gated,
    build_gang_job,
    get_release_order,
    is_unfinished,
    start_unqueued_job,
)
from tests.cluster.rollouts import run_rollout

build_parallel_statefulset = functools.partial(manifests.build_statefulset, policy="Parallel")


def update_template(namespace, workload, gpus):
    container = {
        "name": "main",
        "image": "other",
        "resources": {key: {manifests.GPU: gpus} for key in ("limits", "requests")},
    }
    namespace.api.patch(workload, {"spec": {"template": {"spec": {"containers": [container]}}}})


def list_images(namespace, workload, predicate=is_running):
    return [pod["spec"]["containers"][0]["image"] for pod in namespace.list_pods(workload, predicate)]


@pytest.mark.parametrize(
    ("gpus", "surge", "unavailable"),
    [(5, 1, 0), (4, 0, 1), (4, "25%", "25%")],
    ids=["surge", "full", "default"],
)
def test_deployment_rolls_out_and_scales(namespace, gpus, surge, unavailable):
    namespace.add_nodes(1, gpus=gpus)
    strategy = {"strategy": {"rollingUpdate": {"maxSurge": surge, "maxUnavailable": unavailable}}}
    deployment = namespace.create(
        manifests.build_deployment("web", 4, gpus=1, settings=ALL_MEMBERS, spec=strategy)
    )
    namespace.wait_for_pods(deployment, 4, is_running)
    assert len(get_release_order(namespace)) == 4
    run_rollout(namespace, deployment, 4)
    for replicas in (2, 4, 0, 3):
        namespace.api.patch(deployment, {"spec": {"replicas": replicas}})
        namespace.wait_for_pods(deployment, replicas, is_running)


@pytest.mark.parametrize(("policy", "quorum"), [("OrderedReady", 1), ("Parallel", 3)])
def test_statefulset_starts_rolls_out_and_scales(namespace, policy, quorum):
    namespace.add_nodes(1, gpus=4)
    workload = namespace.create(
        manifests.build_statefulset("db", 3, policy=policy, gpus=1, settings=ALL_MEMBERS)
    )
    namespace.wait_for_pods(workload, 3, is_running)
    assert namespace.wait_for_phase(workload, "Running")["spec"]["minMembers"] == quorum
    run_rollout(namespace, workload, 3)
    namespace.api.patch(workload, {"spec": {"replicas": 4}})
    namespace.wait_for_pods(workload, 4, is_running)


def test_rollout_of_running_deployment_bypasses_queue(namespace):
    namespace.add_nodes(1, gpus=10)
    start_unqueued_job(namespace, 2)
    deployment = namespace.create(manifests.build_deployment("web", 8, gpus=1, settings=ALL_MEMBERS))
    namespace.wait_for_phase(deployment, "Running")
    namespace.wait_for_pods(namespace.create(build_gang_job("waiting", 2)), 2, is_gated)
    update_template(namespace, deployment, 1)
    wait_until(lambda: list_images(namespace, deployment), 60, predicate=(["other"] * 8).__eq__)


@pytest.mark.parametrize(
    "build_workload",
    [manifests.build_deployment, build_parallel_statefulset],
    ids=["Deployment", "StatefulSet"],
)
def test_queued_service_stays_gated_and_uses_latest_template(namespace, build_workload):
    namespace.add_nodes(1, gpus=6)
    workload = namespace.create(build_workload("web", 8, gpus=2, settings=ALL_MEMBERS))
    assert_stays_gated(namespace, workload, 8, "Insufficient nvidia.com/gpu: requested 16")
    update_template(namespace, workload, 1)
    wait_until(lambda: list_images(namespace, workload, is_unfinished), predicate=(["other"] * 8).__eq__)
    assert_stays_gated(namespace, workload, 8, "Insufficient nvidia.com/gpu: requested 8")
    namespace.add_nodes(1, gpus=2)
    wait_until(lambda: list_images(namespace, workload), predicate=(["other"] * 8).__eq__)
