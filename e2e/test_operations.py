"""Operator actions on a cluster with no free capacity."""

import pytest

from e2e.cluster import NODE_NAMES, Cluster
from e2e.gang import CONTAINER_TIMEOUT_SECONDS, GangJob
from e2e.release import HelmRelease
from sandbox import manifests, tls
from sandbox.api import Api, assert_consistently, wait_until
from sandbox.install import CHART, NAME
from sandbox.namespace import is_gated, is_running
from sandbox.pod_stream import PodCreationStream
from webhook.api.quantity import parse_quantity


def get_allocatable_millicores(cluster: Cluster, node: str) -> int:
    return parse_quantity("cpu", cluster.api.get("Node", node)["status"]["allocatable"]["cpu"])


def fill_nodes(cluster: Cluster, api: Api) -> None:
    """Request all free CPU on every node, with Deployments so that preempted pods are re-created."""
    for node in NODE_NAMES:
        pods = cluster.api.list("Pod", fields=f"spec.nodeName={node},status.phase=Running")
        requests = [
            container["resources"]["requests"]["cpu"]
            for pod in pods
            for container in pod["spec"]["containers"]
        ]
        free_millicores = get_allocatable_millicores(cluster, node) - sum(
            parse_quantity("cpu", request) for request in requests
        )
        filler = manifests.build_deployment(
            node, cpu=f"{free_millicores}m", node_selector={"kubernetes.io/hostname": node}
        )
        filler["spec"]["template"]["spec"]["containers"][0]["image"] = "localhost/pause:1"
        api.create(filler)
    wait_until(
        lambda: sum(map(is_running, api.list("Pod", labels="app"))) == len(NODE_NAMES),
        CONTAINER_TIMEOUT_SECONDS,
    )


def test_highest_priority_gang_does_not_preempt_muster(
    cluster: Cluster, muster: HelmRelease, api: Api
) -> None:
    replica_names = muster.list_replica_names()
    api.create(manifests.build_object("scheduling.k8s.io/v1", "PriorityClass", "urgent", value=10**9))
    # The gang requests all the CPU of every node, and is released although it does not fit.
    options = {"priority_class": "urgent", "pod_settings": {"wait-for-room": False}}
    urgent_gang = GangJob(
        api, "urgent", len(NODE_NAMES), f"{get_allocatable_millicores(cluster, NODE_NAMES[0])}m", **options
    )
    wait_until(
        lambda: "preemption" in str([pod["status"] for pod in urgent_gang.list_pods()]),
        description="the scheduler",
    )
    assert_consistently(muster.list_replica_names, 10, predicate=lambda names: names == replica_names)
    later_gang = GangJob(api, "later", 5)
    later_gang.wait_for_phase("Queued")
    assert later_gang.is_fully_gated()


@pytest.mark.parametrize("helm", [3, 4])
def test_rejected_certificate_mode_change_keeps_admission(muster: HelmRelease, api: Api, helm: int) -> None:
    replica_names = muster.list_replica_names()
    flags = ["--set=certificates.mode=secret,certificates.secretName=own"]
    flags += [f"--set-literal=certificates.caBundle={tls.CertificateAuthority('own').pem}"]
    with PodCreationStream(api) as stream:
        result = muster.run_helm("upgrade", NAME, CHART, *flags, version=helm, check=False)
        stream.assert_no_failures("the rejected upgrade")
    assert result.returncode
    assert "cannot change from managed to secret" in result.stderr
    assert muster.list_replica_names() == replica_names


def test_upgrade_and_uninstall_finish_on_a_full_cluster(
    cluster: Cluster, muster: HelmRelease, api: Api
) -> None:
    fill_nodes(cluster, api)
    with PodCreationStream(api, client_count=1, interval_seconds=0.2) as stream:
        muster.upgrade_release("--set=logLevel=warning")
        stream.assert_no_failures("the upgrade")
    for node in NODE_NAMES:
        api.delete("Deployment", node)
    wait_until(lambda: not api.list("Pod"), CONTAINER_TIMEOUT_SECONDS)

    fill_nodes(cluster, api)
    fillers = api.list("Pod")
    waiting = GangJob(api, "waiting")
    waiting.wait_for_phase("Queued")
    muster.uninstall_release()
    assert not any(map(is_gated, waiting.list_pods()))
    assert api.list("Pod", labels="app") == fillers


def test_timed_out_uninstall_hook_never_runs(cluster: Cluster, muster: HelmRelease, api: Api) -> None:
    cluster.run_kubectl("cordon", *NODE_NAMES)
    try:
        assert muster.run_helm("uninstall", NAME, "--timeout=5s", check=False).returncode
        wait_until(
            lambda: not muster.api.list("Pod", labels="job-name"), description="the hook's pod to be deleted"
        )
    finally:
        cluster.run_kubectl("uncordon", *NODE_NAMES)
    with PodCreationStream(api) as stream:
        assert_consistently(lambda: muster.api.list("Job"), 5, predicate=lambda jobs: not jobs)
        stream.assert_no_failures("the abandoned uninstall")
    muster.uninstall_release()
