"""The Gang object of a group, from its creation to its deletion."""

import pytest

from sandbox import manifests
from sandbox.api import assert_consistently, wait_until
from sandbox.namespace import CREATED_AT_KEY, GROUP_LABEL, get_muster_metadata, is_running


def get_uid(obj):
    return obj["metadata"]["uid"]


def test_gang_tracks_a_job_from_creation_to_deletion(namespace):
    resource_version = namespace.api.list_with_version("Gang")[1]
    job = namespace.create(manifests.build_job("train", 3))
    _, initial_gang = next(namespace.api.watch("Gang", resource_version=resource_version, timeout=30))
    assert initial_gang["spec"] == {
        "size": 3,
        "minMembers": 1,
        "createdAt": get_muster_metadata(job)[CREATED_AT_KEY],
        "active": True,
    }

    assert namespace.wait_for_gang(job, pods=3, scheduled=0, phase="Starting")["status"]["message"]
    namespace.add_nodes()
    namespace.wait_for_gang(job, phase="Running", pods=3, scheduled=3, ready=3, gated=0)
    header, row = (line.split() for line in namespace.run_kubectl("get", "gangs").stdout.splitlines())
    assert header == [
        "NAME",
        "PHASE",
        "SIZE",
        "MIN",
        "READY",
        "POSITION",
        "DEVICES",
        "EST-START",
        "AGE",
        "MESSAGE",
    ]
    assert row[:5] == [
        get_muster_metadata(namespace.list_pods(job)[0])[GROUP_LABEL],
        "Running",
        "3",
        "1",
        "3",
    ]

    namespace.finish_pods(job)
    final_gang = namespace.wait_for_gang(job, phase="Succeeded", succeeded=3, pods=0)
    assert (get_uid(final_gang), final_gang["spec"]) == (get_uid(initial_gang), initial_gang["spec"])
    namespace.api.delete(job)
    wait_until(lambda: not namespace.list_gangs(), description="the Gang to be deleted with its Job")


def test_created_at_falls_back_to_the_timestamp_of_the_first_pod(namespace):
    namespace.add_nodes()
    statefulset = namespace.create(manifests.build_statefulset("db", 3))
    gang = namespace.wait_for_gang(statefulset, phase="Running", ready=3)
    assert gang["spec"]["createdAt"] == get_muster_metadata(namespace.api.get("Pod", "db-0"))[CREATED_AT_KEY]

    namespace.api.delete("Pod", "db-0")
    namespace.run_kubectl("scale", "statefulset/db", "--replicas=2")
    scaled_gang = namespace.wait_for_gang(
        statefulset, lambda gang: gang["spec"]["size"] == 2, pods=2, ready=2
    )
    assert (get_uid(scaled_gang), scaled_gang["spec"]["createdAt"]) == (
        get_uid(gang),
        gang["spec"]["createdAt"],
    )


@pytest.mark.parametrize(("backoff_limit", "phase"), [(6, "Running"), (0, "Failed")])
def test_backoff_limit_decides_if_a_failed_pod_fails_the_gang(namespace, backoff_limit, phase):
    namespace.add_nodes()
    job = namespace.create(manifests.build_job("train", 2, backoff_limit=backoff_limit))
    namespace.wait_for_gang(job, ready=2)
    namespace.kubelet.fail_pod(namespace.list_pods(job)[0])
    namespace.wait_for_gang(job, lambda gang: gang["status"].get("failed"), phase=phase)


def test_gang_is_not_failed_while_its_job_retries(namespace):
    namespace.add_nodes()
    job = namespace.create(manifests.build_job("train", 1, exit_code=1))
    assert namespace.wait_for_gang(job, failed=1)["status"]["phase"] not in ("Failed", "Succeeded")


def test_gang_is_suspended_while_the_user_suspends_its_job(namespace):
    namespace.add_nodes()
    job = namespace.create(manifests.build_job("train", 2))
    namespace.wait_for_phase(job, "Running")
    namespace.api.patch(job, {"spec": {"suspend": True}})
    namespace.wait_for_gang(job, phase="Suspended", pods=0)
    namespace.api.patch(job, {"spec": {"suspend": False}})
    namespace.wait_for_gang(job, phase="Running", ready=2)


def test_deployment_gang_outlives_its_pods_but_not_its_owner(namespace):
    deployment = namespace.create(manifests.build_deployment("web", 2))
    gang = namespace.wait_for_gang(deployment, pods=2)
    namespace.run_kubectl("scale", "deployment/web", "--replicas=0")
    assert get_uid(
        namespace.wait_for_gang(gang, lambda current_gang: current_gang["spec"]["size"] == 0, pods=0)
    ) == get_uid(gang)
    namespace.api.delete(deployment)
    wait_until(lambda: not namespace.list_gangs(), description="the Gang to be deleted with its Deployment")


def test_deleted_gang_is_recreated_without_evicting_pods(namespace):
    namespace.add_nodes()
    job = namespace.create(manifests.build_job("train", 2, settings={"min-members": "all"}))
    old_gang = namespace.wait_for_gang(job, phase="Running", ready=2)
    pod_uids = set(map(get_uid, namespace.list_pods(job)))
    namespace.api.delete(old_gang)

    new_gang = namespace.wait_for_gang(
        job, lambda gang: get_uid(gang) != get_uid(old_gang), phase="Running", ready=2
    )
    assert new_gang["spec"] == old_gang["spec"]
    assert set(map(get_uid, namespace.list_pods(job, is_running))) == pod_uids


def test_named_gang_is_shared_until_its_last_pod_is_deleted(namespace):
    namespace.add_nodes()
    settings = {"group": "team", "group-size": 3}
    head = namespace.create(manifests.build_job("head", 1, settings=settings))
    workers = namespace.create(manifests.build_job("workers", 2, settings=settings))
    gang = namespace.wait_for_gang("team", phase="Running", ready=3)
    assert len(namespace.list_gangs()) == 1

    namespace.api.delete(head)
    assert get_uid(namespace.wait_for_gang("team", pods=2)) == get_uid(gang)
    namespace.api.delete(workers)
    wait_until(lambda: not namespace.list_gangs(), description="the Gang to be deleted after its last pod")


def test_reused_group_name_creates_a_new_gang(namespace):
    namespace.add_nodes()
    pods = [
        namespace.create(manifests.build_pod(settings={"group": "team", "group-size": 2})) for _ in range(2)
    ]
    old_gang = namespace.wait_for_phase("team", "Running")
    namespace.finish_pods()
    namespace.wait_for_phase("team", "Succeeded")
    for pod in pods:
        namespace.api.delete(pod)

    pod = namespace.create(manifests.build_pod(settings={"group": "team", "group-size": 3}))
    new_gang = namespace.wait_for_gang(
        "team", phase="Gathering", message="1 of 3 pods exist", gated=1, succeeded=0
    )
    assert (new_gang["spec"]["size"], new_gang["spec"]["createdAt"]) == (
        3,
        get_muster_metadata(pod)[CREATED_AT_KEY],
    )
    assert new_gang["spec"]["createdAt"] > old_gang["spec"]["createdAt"]


def test_same_group_name_in_two_namespaces_gives_two_gangs(namespace):
    namespaces = [namespace, namespace.create_sibling()]
    for team_namespace in namespaces:
        team_namespace.create(manifests.build_pod(settings={"group": "team", "group-size": 2}))
    for team_namespace in namespaces:
        assert team_namespace.wait_for_phase("team", "Gathering", "1 of 2 pods exist")["status"]["gated"] == 1


def test_unrelated_changes_cause_no_write(namespace, control_plane, muster):
    def list_writes():
        return [
            (event["verb"], event["requestURI"])
            for event in control_plane.list_audit_events(muster.user)
            if namespace.name in event["requestURI"] and event["verb"] not in ("get", "list", "watch")
        ]

    [node] = namespace.add_nodes()
    job = namespace.create(manifests.build_job("train", 2, settings={"min-members": "all"}))
    gang = namespace.wait_for_gang(job, phase="Running", ready=2)
    initial_writes = list_writes()
    assert initial_writes

    for obj in (job, node, gang, namespace.namespace_object, *namespace.list_pods()):
        namespace.api.patch(obj, {"metadata": {"annotations": {"example.com/note": "hello"}}})
    assert_consistently(list_writes, 3, predicate=lambda current_writes: current_writes == initial_writes)
