"""Gangs of real processes."""

from e2e.cluster import Cluster
from e2e.gang import CONTAINER_TIMEOUT_SECONDS, GangJob
from e2e.release import HelmRelease
from sandbox.api import Api
from sandbox.pod_stream import PodCreationStream


def test_competing_gangs_complete_in_order(muster: HelmRelease, api: Api) -> None:
    first, second = GangJob(api, "first"), GangJob(api, "second")
    first.wait_for_rendezvous()
    second.wait_for_phase("Queued")
    assert second.is_fully_gated()
    first.run_to_completion()
    second.run_to_completion()


def test_drained_gang_recovers_before_queued_gang(cluster: Cluster, muster: HelmRelease, api: Api) -> None:
    running, waiting = GangJob(api, "running"), GangJob(api, "waiting")
    running.wait_for_rendezvous()
    # Drain the node with one rank. The other node has no free GPU for that rank.
    nodes = [pod["spec"]["nodeName"] for pod in running.list_pods()]
    node = min(nodes, key=nodes.count)
    surviving_uids = {
        pod["metadata"]["uid"] for pod in running.list_pods() if pod["spec"]["nodeName"] != node
    }
    with PodCreationStream(api, client_count=1, interval_seconds=0.2) as stream:
        try:
            cluster.run_kubectl("drain", node, "--delete-emptydir-data", timeout=CONTAINER_TIMEOUT_SECONDS)
            running.wait_for_phase("Recovering")
            stream.assert_no_failures("the drain")
        finally:
            cluster.run_kubectl("uncordon", node)
    running.wait_for_phase("Running")
    assert surviving_uids <= running.get_pod_uids()
    assert waiting.is_fully_gated()
    running.run_to_completion()
    waiting.run_to_completion()
