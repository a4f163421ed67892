"""A workload keeps its capacity in the gaps between its pods, so no other is started and evicted again."""

import pytest

from sandbox import manifests
from sandbox.api import wait_until
from sandbox.namespace import is_running
from tests.cluster.gangs import ALL_MEMBERS, build_gang_job, get_uids, wait_for_completion


def start_workload(namespace, manifest):
    workload = namespace.create(manifest)
    namespace.wait_for_phase(workload, "Running")
    return workload


def run_rollout(namespace, deployment, revision="2"):
    old_uids = get_uids(namespace.wait_for_pods(deployment, 2, is_running))
    namespace.api.patch(
        deployment, {"spec": {"template": {"metadata": {"annotations": {"revision": revision}}}}}
    )
    wait_until(lambda: len(get_uids(namespace.list_pods(deployment, is_running)) - old_uids) == 2, 60)


def count_evictions(namespace, victim):
    return namespace.wait_for_phase(victim, "Running")["status"].get("attempt", 0)


def test_recreate_rollout_and_rollback_of_a_gang_go_before_a_queued_job(namespace):
    namespace.add_nodes(2, gpus=1)
    deployment = start_workload(
        namespace,
        manifests.build_deployment(
            "web",
            2,
            gpus=1,
            terminate_seconds=2,
            settings=ALL_MEMBERS,
            spec={"strategy": {"type": "Recreate"}},
        ),
    )
    waiting = namespace.create(manifests.build_job("waiting", gpus=1))
    namespace.wait_for_phase(waiting, "Queued")
    for revision in ("2", "3", "2"):
        run_rollout(namespace, deployment, revision)
    assert not namespace.list_pods(waiting, is_running)


def test_surge_rollout_evicts_its_victim_once(namespace, priority_class_factory):
    namespace.add_nodes(3, gpus=1)
    deployment = start_workload(
        namespace,
        manifests.build_deployment(
            "web",
            2,
            gpus=1,
            priority_class=priority_class_factory("PreemptLowerPriority"),
            spec={"minReadySeconds": 2},
        ),
    )
    victim = start_workload(namespace, manifests.build_job("victim", gpus=1))
    run_rollout(namespace, deployment)
    assert count_evictions(namespace, victim) == 1


@pytest.mark.parametrize("parallelism", [1, 2], ids=["job array", "gang"])
def test_job_with_several_batches_evicts_its_victim_once(namespace, priority_class_factory, parallelism):
    namespace.add_nodes(1, gpus=2)
    victim = start_workload(namespace, build_gang_job("victim", 2))
    urgent = build_gang_job(
        "urgent",
        parallelism,
        completions=3 * parallelism,
        run_seconds=3,
        priority_class=priority_class_factory("PreemptLowerPriority"),
    )
    wait_for_completion(namespace, namespace.create(urgent), 60)
    assert count_evictions(namespace, victim) == 1
