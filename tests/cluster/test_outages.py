"""Behaviour when muster is down, or its requests to the API server fail or stall."""

import contextlib
import json
import types

import pytest

from sandbox import crds, manifests
from sandbox.api import ApiError, assert_consistently, wait_until
from sandbox.apiproxy import ApiProxy
from sandbox.install import NAME
from sandbox.namespace import (
    CREATED_AT_KEY,
    GROUP_LABEL,
    GROUP_SIZE_KEY,
    get_muster_metadata,
    is_gated,
    is_running,
)

LARGE_JOB_POD_COUNT = 510  # Exceeds one page of a list.
NON_LEASE_WRITE_PATTERN = r"^(POST|PUT|PATCH|DELETE) (?!.*/leases)"


@pytest.fixture(scope="module")
def environment(module_cluster_factory):
    """One replica behind a proxy, installed after workloads were created in two namespaces."""
    # With the watch cache disabled, compacting etcd expires a resource version.
    cluster = module_cluster_factory(apiserver_flags=["--watch-cache=false"])
    crds.install_crds(cluster.api, ["provisioningrequests.autoscaling.x-k8s.io"])
    running_namespace, large_namespace = cluster.create_namespace(), cluster.create_namespace()
    running_namespace.add_nodes()
    running_namespace.create(manifests.build_job("train", 3, settings={"min-members": "all"}))
    running_namespace.create(manifests.build_deployment("web", 2))
    running_namespace.create(manifests.build_pod("standalone"))
    running_namespace.wait_for_pods(None, 6, is_running)
    # The foreign gate keeps these pods out of kube-scheduler's queue, which saves CPU time.
    large_namespace.create(manifests.build_job("large", LARGE_JOB_POD_COUNT, gates=["example.com/gate"]))
    large_namespace.wait_for_pods(None, LARGE_JOB_POD_COUNT)
    with ApiProxy(cluster.control_plane) as proxy:
        muster = cluster.install_muster({"sweepInterval": "2s", "drain": "1s"}, server=proxy.url)
        yield types.SimpleNamespace(
            cluster=cluster,
            muster=muster,
            proxy=proxy,
            running_namespace=running_namespace,
            large_namespace=large_namespace,
        )


@pytest.fixture
def muster(environment, muster_log):
    muster_log.watch_installation(environment.muster)
    return environment.muster


@pytest.fixture
def proxy(environment, muster):
    return environment.proxy


@pytest.fixture
def namespace(environment, muster):
    with contextlib.closing(environment.cluster.create_namespace()) as namespace:
        yield namespace


def has_group_metadata(pod):
    return {GROUP_LABEL, GROUP_SIZE_KEY, CREATED_AT_KEY} <= get_muster_metadata(pod).keys()


def test_pods_that_predate_the_install_are_labelled_not_evicted(environment, muster):
    pods = environment.running_namespace.wait_for_pods(None, 6, has_group_metadata)
    assert sorted(get_muster_metadata(pod)[GROUP_SIZE_KEY] for pod in pods) == ["1", "2", "2", "3", "3", "3"]
    for kind, name, size in [("Job", "train", 3), ("Deployment", "web", 2), ("Pod", "standalone", 1)]:
        gang = environment.running_namespace.wait_for_gang(
            environment.running_namespace.api.get(kind, name), phase="Running", ready=size
        )
        assert gang["spec"]["size"] == size
    assert len(environment.running_namespace.list_gangs()) == 3


def test_lists_are_paged_and_watches_have_timeouts(environment, proxy):
    environment.large_namespace.wait_for_gang(
        environment.large_namespace.api.get("Job", "large"), pods=LARGE_JOB_POD_COUNT
    )
    assert proxy.list_requests(r"GET /api/v1/pods\?.*continue=\w")
    watches = [request.request_line.lower() for request in proxy.list_requests("watch=")]
    assert watches
    assert [
        line for line in watches if "allowwatchbookmarks=true" not in line or "timeoutseconds=" not in line
    ] == []


@pytest.mark.parametrize("fault", ["fail_requests", "stall_requests"])
def test_pod_with_unreadable_owner_is_admitted_and_labelled_later(namespace, proxy, fault):
    with getattr(proxy, fault)(r"GET .*/statefulsets"):
        statefulset = namespace.create(manifests.build_statefulset("db", 2, policy="Parallel"))
        pods = namespace.wait_for_pods(statefulset, 2)
        # The timestamp shows that muster responded before the API server's webhook timeout.
        assert [get_muster_metadata(pod).keys() for pod in pods] == [{CREATED_AT_KEY}] * 2

    labelled_pods = namespace.wait_for_pods(statefulset, 2, has_group_metadata)
    assert [get_muster_metadata(pod)[GROUP_SIZE_KEY] for pod in labelled_pods] == ["2", "2"]
    assert [get_muster_metadata(pod)[CREATED_AT_KEY] for pod in labelled_pods] == [
        get_muster_metadata(pod)[CREATED_AT_KEY] for pod in pods
    ]
    assert namespace.wait_for_gang(statefulset, pods=2)["spec"]["size"] == 2
    assert len(namespace.list_gangs()) == 1


def test_owner_missing_from_the_cache_is_read_from_the_api(namespace, proxy):
    with proxy.stall_requests(r"/jobs\?"):
        job = namespace.create(manifests.build_job("train", 4, suspend=True, settings={"min-members": "all"}))
        pod = namespace.create(manifests.build_pod(owner=job), dry_run=True)
    assert (get_muster_metadata(pod)[GROUP_SIZE_KEY], is_gated(pod)) == ("4", True)


@pytest.mark.parametrize("fault", ["fail_requests", "stall_requests"])
def test_api_failure_is_not_reported_as_a_missing_template(namespace, proxy, fault):
    namespace.create(manifests.build_pod_template("worker"))
    request = manifests.build_provisioning_request("r", ["worker"])
    with getattr(proxy, fault)(f"{namespace.name}/podtemplates"), pytest.raises(ApiError) as raised:
        namespace.create(request)
    assert raised.value.code >= 500
    for phrase in ("not found", "first", "deadline exceeded"):
        assert phrase not in raised.value.message
    namespace.create(request)


def test_changes_during_an_expired_watch_are_not_lost(environment, namespace, proxy):
    deleted_pod = namespace.create(manifests.build_pod("deleted"))
    namespace.wait_for_gang(deleted_pod, pods=1)
    start_index = len(proxy.recorded_requests)
    with proxy.stall_requests(r"GET /api/v1/pods\?"):
        wait_until(lambda: proxy.list_requests(r"/pods\?.*watch=", start_index), description="the next watch")
        namespace.api.delete(deleted_pod)
        new_pod = namespace.create(manifests.build_pod("new"))
        namespace.api.patch(new_pod, {"metadata": {"labels": {"seen": "no"}}})
        environment.cluster.control_plane.compact_etcd()

    wait_until(
        lambda: [gang["metadata"]["name"] for gang in namespace.list_gangs()],
        predicate=lambda names: names == [get_muster_metadata(new_pod)[GROUP_LABEL]],
    )
    assert any(request.expired for request in proxy.list_requests(r"/pods\?.*watch=", start_index))


def test_failed_write_is_retried_and_counted(namespace, proxy, muster):
    replica = muster.wait_for_leader()
    initial_retry_count = replica.fetch_metric("muster_workqueue_retries_total")
    with proxy.fail_requests(r"POST .*/gangs"):
        job = namespace.create(manifests.build_job())
        wait_until(lambda: replica.fetch_metric("muster_workqueue_retries_total") >= initial_retry_count + 3)
    namespace.wait_for_gang(job, pods=1)


def test_resync_deletes_only_managed_orphans(namespace, proxy):
    foreign_template = namespace.create(
        manifests.build_pod_template("foreign", labels={GROUP_LABEL: "deleted"})
    )
    labels = {GROUP_LABEL: "deleted", "app.kubernetes.io/managed-by": "muster"}
    orphans = [
        namespace.create(manifests.build_pod_template("managed", labels=labels)),
        namespace.create(manifests.build_provisioning_request("managed", ["foreign"], labels=labels)),
    ]
    wait_until(
        lambda: not any(map(namespace.api.find_object, orphans)),
        description="the resync to delete the orphans",
    )

    assert namespace.api.find_object(foreign_template)
    delete_requests = proxy.list_requests(f"DELETE .*/{namespace.name}/")
    precondition_uids = {json.loads(request.body)["preconditions"]["uid"] for request in delete_requests}
    assert precondition_uids == {orphan["metadata"]["uid"] for orphan in orphans}


def test_leader_that_cannot_renew_stops_writing_but_admits_pods(namespace, proxy, muster):
    replica = muster.wait_for_leader()
    with proxy.stall_requests("/leases"):
        # The leader must step down within the Lease's 15 s, after which another replica could acquire it.
        wait_until(
            lambda: replica.fetch_metric("muster_leader") == 0, 15, description="the leader to step down"
        )
        start_index = len(proxy.recorded_requests)
        pod = namespace.create(manifests.build_pod())
        assert_consistently(
            lambda: proxy.list_requests(NON_LEASE_WRITE_PATTERN, start_index),
            1.5,
            predicate=lambda writes: not writes,
        )
        assert has_group_metadata(pod)
        assert replica.is_ready()
        # Release the Lease, to avoid waiting for it to expire.
        muster.api.patch("Lease", {"spec": {"holderIdentity": ""}}, NAME)
    namespace.wait_for_gang(pod, pods=1)


def test_replica_is_not_ready_until_it_reaches_the_api_server(environment, muster):
    with ApiProxy(environment.cluster.control_plane) as replica_proxy:
        with replica_proxy.fail_requests(""):
            replica = muster.start_replica(wait=False, server=replica_proxy.url)
            wait_until(
                lambda: replica_proxy.list_requests("/secrets"), description="the replica's first requests"
            )
            assert_consistently(lambda: replica.alive and not replica.is_ready(), 0.5)
        replica.wait_until_ready()
        assert replica.stop() == 0


def test_restart_labels_missed_pods_and_rewrites_nothing_else(environment, namespace, proxy, muster):
    environment.large_namespace.wait_for_pods(None, LARGE_JOB_POD_COUNT, has_group_metadata, timeout=60)
    environment.running_namespace.wait_for_pods(None, 6, has_group_metadata)
    namespace.add_nodes()
    namespace.create(manifests.build_pod_template("worker"))
    replica = muster.wait_for_leader()
    replica.stop()

    job = namespace.create(manifests.build_job("train", 2, settings={"min-members": "all"}))
    assert not any(map(get_muster_metadata, namespace.wait_for_pods(job, 2, is_running)))
    with pytest.raises(ApiError, match="failed calling webhook"):
        namespace.create(manifests.build_provisioning_request("r", ["worker"]))

    start_index = len(proxy.recorded_requests)
    replica.start()
    namespace.wait_for_pods(job, 2, has_group_metadata)
    namespace.wait_for_gang(job, phase="Running", ready=2)
    wait_until(lambda: replica.fetch_metric("muster_caught_up"))
    namespace_pattern = f"{environment.running_namespace.name}|{environment.large_namespace.name}"
    unexpected_writes = f"{NON_LEASE_WRITE_PATTERN}.*({namespace_pattern}|secrets|webhookconfigurations)"
    assert_consistently(
        lambda: proxy.list_requests(unexpected_writes, start_index), 3, predicate=lambda writes: not writes
    )
