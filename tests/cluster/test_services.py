"""Services with devices queue, and a running service neither stalls nor loses its capacity."""

import functools

import pytest

from sandbox import manifests
from sandbox.namespace import is_gated, is_running
from tests.cluster.gangs import (
    ALL_MEMBERS,
    assert_stays_gated,
    build_gang_job,
    get_name,
    get_node_names,
    get_uids,
    start_unqueued_job,
)
from tests.cluster.rollouts import run_rollout

# Less than the 30 s for which a restarting workload's capacity stays reserved.
RELEASE_TIMEOUT_SECONDS = 15
NO_SURGE = {"strategy": {"rollingUpdate": {"maxSurge": 0, "maxUnavailable": 1}}}
SURGE_ONLY = {"strategy": {"rollingUpdate": {"maxSurge": 1, "maxUnavailable": 0}}}
RECREATE = {"strategy": {"type": "Recreate"}}

build_deployment = functools.partial(manifests.build_deployment, "web", gpus=1, terminate_seconds=0.5)
build_statefulset = functools.partial(manifests.build_statefulset, "db", gpus=1, terminate_seconds=0.5)
parametrize_kinds = pytest.mark.parametrize(
    "build_service", [build_deployment, build_statefulset], ids=["Deployment", "StatefulSet"]
)


def start_service(namespace, manifest):
    service = namespace.create(manifest)
    namespace.wait_for_pods(service, manifest["spec"]["replicas"], is_running)
    return service


def submit_queued_job(namespace, name="waiting", size=1, **options):
    job = namespace.create(build_gang_job(name, size, **options))
    namespace.wait_for_pods(job, size, is_gated)
    namespace.wait_for_phase(job, "Queued")
    return job


def scale_service(namespace, service, replicas):
    namespace.api.patch(service, {"spec": {"replicas": replicas}})


def test_service_is_placed_outside_reservation(namespace):
    busy_node, reserved_node = namespace.add_nodes(2, gpus=2, labels={"model": "large"})
    (other_node,) = namespace.add_nodes(1, gpus=3)
    blocker = start_unqueued_job(namespace, 2, node_name=get_name(busy_node))
    # kube-scheduler prefers the node with the least allocated CPU, which is `reserved_node`.
    start_unqueued_job(namespace, 1, "other", node_name=get_name(other_node), cpu=24)
    gang = submit_queued_job(namespace, "gang", 2, gpus=2, node_selector={"model": "large"})
    service = start_service(namespace, build_statefulset(1, cpu=1))
    scale_service(namespace, service, 2)
    assert get_node_names(namespace.wait_for_pods(service, 2, is_running)) == {get_name(other_node)}
    namespace.finish_pods(blocker)
    assert get_name(reserved_node) in get_node_names(namespace.wait_for_pods(gang, 2, is_running))


@parametrize_kinds
def test_new_service_waits_in_queue_order(namespace, build_service):
    namespace.add_nodes(1, gpus=2)
    blocker = start_unqueued_job(namespace, 1)
    earlier = submit_queued_job(namespace, "earlier", 2)
    service = namespace.create(build_service(1))
    assert_stays_gated(namespace, service, 1, "behind")
    later = submit_queued_job(namespace, "later", 2)
    namespace.finish_pods(blocker)
    namespace.wait_for_pods(earlier, 2, is_running)
    namespace.finish_pods(earlier)
    namespace.wait_for_pods(service, 1, is_running)
    assert len(namespace.list_pods(later, is_gated)) == 2


SERVICES = {
    "deployment-no-surge": build_deployment(2, spec=NO_SURGE),
    "deployment-no-surge-one-replica": build_deployment(1, spec=NO_SURGE),
    "deployment-recreate": build_deployment(2, spec=RECREATE),
    "deployment-recreate-gang": build_deployment(2, spec=RECREATE, settings=ALL_MEMBERS),
    "statefulset": build_statefulset(2),
    "statefulset-one-replica": build_statefulset(1),
    "statefulset-gang": build_statefulset(2, policy="Parallel", settings=ALL_MEMBERS),
}


@pytest.mark.parametrize("manifest", SERVICES.values(), ids=SERVICES)
def test_service_keeps_capacity_in_replacement_and_rollout(namespace, manifest):
    replicas = manifest["spec"]["replicas"]
    namespace.add_nodes(1, gpus=replicas)
    service = start_service(namespace, manifest)
    waiting = submit_queued_job(namespace)
    deleted_pod = namespace.list_pods(service)[0]
    namespace.api.delete(deleted_pod)
    assert get_uids([deleted_pod]).isdisjoint(
        get_uids(namespace.wait_for_pods(service, replicas, is_running))
    )
    run_rollout(namespace, service, replicas)
    assert namespace.list_pods(waiting, is_gated)
    scale_service(namespace, service, replicas - 1)
    namespace.wait_for_pods(waiting, 1, is_running, RELEASE_TIMEOUT_SECONDS)


def test_ordered_statefulset_keeps_capacity_of_all_lost_pods(namespace):
    namespace.add_nodes(1, gpus=3)
    service = start_service(namespace, build_statefulset(3))
    waiting = submit_queued_job(namespace)
    for pod in namespace.list_pods(service):
        namespace.api.delete(pod)
    namespace.wait_for_pods(service, 3, is_running)
    assert namespace.list_pods(waiting, is_gated)


@parametrize_kinds
def test_scale_up_goes_before_earlier_job(namespace, build_service):
    namespace.add_nodes(1, gpus=2)
    service = start_service(namespace, build_service(1))
    blocker = start_unqueued_job(namespace, 1)
    waiting = submit_queued_job(namespace)
    scale_service(namespace, service, 2)
    namespace.wait_for_pods(service, 1, is_gated)
    namespace.finish_pods(blocker)
    namespace.wait_for_pods(service, 2, is_running)
    assert namespace.list_pods(waiting, is_gated)


def test_surge_uses_reserved_capacity_and_then_releases_it(namespace):
    namespace.add_nodes(1, gpus=4)
    service = start_service(namespace, build_deployment(2, spec=SURGE_ONLY))
    blocker = start_unqueued_job(namespace, 1)
    gang = submit_queued_job(namespace, "gang", 2)
    run_rollout(namespace, service, 2)
    namespace.finish_pods(blocker)
    namespace.wait_for_pods(gang, 2, is_running, RELEASE_TIMEOUT_SECONDS)


def test_rollout_to_fewer_gpus_releases_the_rest(namespace):
    namespace.add_nodes(1, gpus=2)
    service = start_service(namespace, build_deployment(1, gpus=2, spec=RECREATE))
    waiting = submit_queued_job(namespace)
    namespace.api.patch(service, {"spec": {"template": build_deployment(1)["spec"]["template"]}})
    namespace.wait_for_pods(waiting, 1, is_running, RELEASE_TIMEOUT_SECONDS)
    namespace.wait_for_pods(service, 1, is_running)


@parametrize_kinds
@pytest.mark.parametrize("propagation", ["Background", "Foreground"])
def test_deleted_service_releases_capacity(namespace, build_service, propagation):
    namespace.add_nodes(1, gpus=1)
    service = start_service(namespace, build_service(1))
    waiting = submit_queued_job(namespace)
    namespace.api.delete(service, propagation=propagation)
    namespace.wait_for_pods(waiting, 1, is_running, RELEASE_TIMEOUT_SECONDS)
