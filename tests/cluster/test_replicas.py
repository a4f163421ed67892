"""Two replicas with `failurePolicy: Fail` through rotation, upgrades, failover and crashes."""

import contextlib

import psutil
import pytest
from cryptography import x509

from sandbox import manifests, tls
from sandbox.api import wait_until
from sandbox.install import NAME
from sandbox.namespace import is_gated, is_running
from sandbox.pod_stream import PodCreationStream

CHART_VALUES = {"failurePolicy": "Fail", "drain": "2s"}


def get_lease_holder(muster):
    return muster.api.get("Lease", NAME)["spec"].get("holderIdentity")


def wait_for_new_leader(muster, old_holder, timeout):
    wait_until(
        lambda: get_lease_holder(muster) not in (None, "", old_holder), timeout, description="another leader"
    )
    return muster.wait_for_leader()


def build_team_member():
    return manifests.build_pod(settings={"group": "team", "group-size": 2})


def read_ca_certificates(muster):
    return set(x509.load_pem_x509_certificates(tls.read_tls_secret(muster)["ca.crt"].encode()))


def test_no_pod_creation_fails_from_install_to_uninstall(cluster_factory, muster_log):
    cluster = cluster_factory()
    muster = cluster.install_muster(
        CHART_VALUES | {"certificates": {"caLifetime": "30s", "lifetime": "30s"}}, replicas=2
    )
    namespace = cluster.create_namespace()
    namespace.add_nodes()
    namespace.create(build_team_member())

    with PodCreationStream(namespace.api) as stream:
        initial_bundle = tls.read_tls_secret(muster)["ca.crt"]
        pids = [replica.list_pids() for replica in muster.list_live_replicas()]
        initial_authorities = read_ca_certificates(muster)
        wait_until(
            lambda: read_ca_certificates(muster) > initial_authorities,
            60,
            description="a bundle with the old and a new CA",
        )
        wait_until(
            lambda: (
                not any(
                    tls.fetch_served_certificate(replica, initial_bundle)
                    for replica in muster.list_live_replicas()
                )
            ),
            description="new certificates",
        )
        stream.assert_no_failures("a CA rotation")
        assert [replica.list_pids() for replica in muster.list_live_replicas()] == pids

        muster.restart_replicas()
        stream.assert_no_failures("a rolling restart")

        lifetimes = {"caLifetime": "8760h", "lifetime": "2160h"}
        muster.upgrade_release({"certificates": lifetimes, "defaults": {"min-members": "all"}})
        stream.assert_no_failures("a helm upgrade")
    job = namespace.create(manifests.build_job("upgraded", 2))
    assert namespace.wait_for_phase(job, "Running")["spec"]["minMembers"] == 2

    leader, old_holder = muster.wait_for_leader(), get_lease_holder(muster)
    leader.kill()
    muster.wait_for_webhook()
    namespace.create(build_team_member())
    wait_for_new_leader(muster, old_holder, timeout=20)
    namespace.wait_for_pods("team", 2, is_running)
    assert not initial_authorities & read_ca_certificates(muster)

    gated_pod = namespace.create(manifests.build_pod(settings={"group": "incomplete", "group-size": 2}))
    assert is_gated(gated_pod)
    muster_log.expect_uninstall()
    muster.uninstall_release()
    namespace.wait_for_pods(gated_pod, 1, is_running)
    wait_until(lambda: namespace.create(manifests.build_pod()), description="a pod creation without muster")


@pytest.fixture(scope="module")
def shared_cluster(module_cluster_factory):
    return module_cluster_factory(scheduler=False, controller_manager=False)


@pytest.fixture(scope="module")
def installation(shared_cluster):
    return shared_cluster.install_muster(CHART_VALUES, replicas=2)


@pytest.fixture
def muster(installation, muster_log):
    """The module's installation, restored to two replicas after each test."""
    muster_log.watch_installation(installation)
    yield installation
    while len(installation.list_live_replicas()) < 2:
        installation.start_replica()


@pytest.fixture
def namespace(shared_cluster, muster):
    with contextlib.closing(shared_cluster.create_namespace()) as namespace:
        yield namespace


def get_controller_process(muster, replica):
    """Return the child of the gunicorn master of `replica` that has no connection on the webhook port."""
    with tls.create_connection_pool(replica, tls.read_tls_secret(muster)["ca.crt"]) as pool:
        pool.request("GET", "/healthz")
        [process] = [
            child
            for child in psutil.Process(replica.pid).children()
            if not any(
                connection.raddr and connection.laddr.port == replica.port
                for connection in child.net_connections()
            )
        ]
    return process


def test_all_replicas_are_ready_and_one_is_leader(muster):
    leader = muster.wait_for_leader()
    wait_until(
        lambda: {replica: replica.fetch_metric("muster_leader") for replica in muster.list_live_replicas()},
        predicate=lambda leader_metrics: (
            leader_metrics == {replica: replica is leader for replica in muster.list_live_replicas()}
        ),
    )
    assert [
        (replica.get_probe_status("/healthz"), replica.get_probe_status("/readyz"))
        for replica in muster.list_live_replicas()
    ] == [(200, 200)] * 2


def test_stopping_leader_releases_the_lease_and_drains(muster, namespace):
    leader, old_holder = muster.wait_for_leader(), get_lease_holder(muster)
    with (
        tls.create_connection_pool(leader, tls.read_tls_secret(muster)["ca.crt"]) as pool,
        PodCreationStream(namespace.api) as stream,
    ):
        assert pool.request("GET", "/readyz").status == 200
        leader.stop(wait=False)
        drain_response = wait_until(
            lambda: pool.request("GET", "/readyz"), predicate=lambda response: response.status == 503
        )
        assert drain_response.headers["Connection"] == "close"

        assert wait_for_new_leader(muster, old_holder, timeout=3) is not leader
        assert leader.process.wait(leader.container.grace_period_seconds) == 0
        stream.assert_no_failures("a graceful shutdown")
    namespace.wait_for_gang(namespace.create(manifests.build_pod()), pods=1)


def test_deleted_lease_is_recreated(muster, namespace):
    muster.api.delete("Lease", NAME)
    muster.wait_for_leader()
    namespace.wait_for_gang(namespace.create(manifests.build_pod()), pods=1)
    wait_until(
        lambda: sum(replica.fetch_metric("muster_leader") for replica in muster.list_live_replicas()) == 1,
        description="one leader",
    )


def test_killed_or_hung_controller_restarts_without_downtime(muster, namespace):
    leader = muster.wait_for_leader()
    [follower] = set(muster.list_live_replicas()) - {leader}
    hung_process, killed_process = (
        get_controller_process(muster, leader),
        get_controller_process(muster, follower),
    )
    with PodCreationStream(namespace.api) as stream:
        hung_process.suspend()
        killed_process.kill()
        pod = namespace.create(manifests.build_pod())
        namespace.wait_for_gang(pod, pods=1)
        wait_until(
            lambda: not hung_process.is_running() or leader.get_probe_status("/healthz") != 200,
            90,
            description="a restart",
        )
        stream.assert_no_failures("the loss of both controllers")
    wait_until(
        lambda: [len(replica.list_pids()) for replica in (leader, follower)] == [3, 3],
        description="new controllers",
    )
