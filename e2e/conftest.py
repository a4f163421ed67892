import secrets
import socket
from collections.abc import Iterator

import pytest

from e2e.cluster import Cluster, start_cluster
from e2e.gang import CONTAINER_TIMEOUT_SECONDS
from e2e.release import HelmRelease
from sandbox import manifests
from sandbox.api import Api, wait_until
from sandbox.install import NAMESPACE


@pytest.fixture(scope="session")
def cluster() -> Iterator[Cluster]:
    if not socket.gethostname().startswith("muster-e2e-"):
        pytest.exit("Run these tests with `make e2e`, which isolates them.")
    with start_cluster() as cluster:
        restricted = {"pod-security.kubernetes.io/enforce": "restricted"}
        cluster.api.create(manifests.build_namespace(NAMESPACE, enabled=False, labels=restricted))
        cluster.api.create(manifests.build_namespace("probe"))
        yield cluster


@pytest.fixture
def muster(cluster: Cluster) -> HelmRelease:
    """The release of this chart with default values. It stays installed between tests."""
    release = HelmRelease(cluster)
    if not release.is_installed():
        release.install_release()
    return release


@pytest.fixture
def api(cluster: Cluster) -> Iterator[Api]:
    """A client for a new muster-enabled namespace. Teardown waits until the namespace's pods are deleted."""
    client = cluster.api.with_namespace(f"team-{secrets.token_hex(2)}")
    client.create(manifests.build_namespace(client.namespace))
    wait_until(lambda: client.get("ServiceAccount", "default"))
    yield client
    print(cluster.run_kubectl("get", "pods,gangs,events", "--all-namespaces", check=False).stdout)
    client.delete("Namespace", client.namespace)
    wait_until(
        lambda: not client.list("Pod"),
        CONTAINER_TIMEOUT_SECONDS,
        description="the pods to be deleted",
        interval=0.5,
    )
