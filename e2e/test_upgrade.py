"""`helm upgrade` from the previous release, with gangs running and queued."""

import pytest

from e2e.artifacts import IMAGE_TAG
from e2e.cluster import Cluster
from e2e.gang import GangJob
from e2e.release import HelmRelease
from sandbox import previous
from sandbox.api import Api, assert_consistently
from sandbox.pod_stream import PodCreationStream


@pytest.mark.parametrize(("values_flag", "pass_after"), [("--reset-values", ""), ("--reuse-values", "1h")])
def test_upgrade_preserves_pods_and_queue_order(
    cluster: Cluster, api: Api, values_flag: str, pass_after: str
) -> None:
    muster = HelmRelease(cluster)
    if muster.is_installed():
        muster.uninstall_release()
    # The CRD survives an uninstall, and the previous release must install its own version.
    cluster.run_kubectl("delete", "crd", "gangs.muster.dev", "--ignore-not-found")
    muster.install_release(
        f"--set-string=image.tag={previous.COMMIT}", chart=previous.extract_source() / "charts/muster"
    )
    gangs = running, second, third = [GangJob(api, name) for name in ("running", "second", "a-third")]
    running.wait_for_rendezvous()
    second.wait_for_phase("Queued")
    third.wait_for_phase("Queued")
    pod_uids = [gang.get_pod_uids() for gang in gangs]

    with PodCreationStream(api, client_count=1, interval_seconds=0.2) as stream:
        muster.upgrade_release(values_flag, f"--set-string=image.tag={IMAGE_TAG}")
        stream.assert_no_failures("the upgrade")

    assert muster.get_policy()["passAfter"] == pass_after
    assert_consistently(lambda: [second.is_fully_gated(), third.is_fully_gated()], 3, predicate=all)
    running.run_to_completion()
    second.wait_for_rendezvous()
    assert third.is_fully_gated()
    second.run_to_completion()
    third.run_to_completion()
    assert [gang.get_pod_uids() for gang in gangs] == pod_uids
