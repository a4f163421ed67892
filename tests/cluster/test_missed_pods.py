"""The count of pods that bypass the webhook under `failurePolicy: Ignore`."""

import time

from sandbox import manifests
from sandbox.api import assert_consistently, wait_until
from sandbox.namespace import GROUP_LABEL

MISSED_PODS_METRIC = "muster_missed_pods_total"


def test_only_in_scope_pods_from_an_outage_count_as_missed(cluster_factory):
    cluster = cluster_factory(scheduler=False, controller_manager=False)
    api = cluster.api.with_namespace("team")
    api.create(manifests.build_namespace("team"))
    api.create(manifests.build_namespace("later", enabled=False))
    pod_before_install = api.create(manifests.build_pod())
    muster = cluster.install_muster(direct=True)
    [replica] = muster.list_live_replicas()
    # creationTimestamp has a resolution of one second.
    time.sleep(1)
    api.create(manifests.build_pod())
    api.create(manifests.build_pod(labels={"muster.dev/ignore": "true"}))
    pod_before_enabling = api.create(manifests.build_pod(namespace="later"))

    replica.stop()
    missed_pods = [api.create(manifests.build_pod()) for _ in range(3)]
    replica.start()
    wait_until(lambda: replica.fetch_metric("muster_caught_up"))
    api.patch("Namespace", {"metadata": {"labels": {"muster.dev/enabled": "true"}}}, "later")

    for pod in (pod_before_install, pod_before_enabling, *missed_pods):
        wait_until(lambda pod=pod: api.get(pod)["metadata"].get("labels", {}).get(GROUP_LABEL))
    assert_consistently(
        lambda: replica.fetch_metric(MISSED_PODS_METRIC), 0.5, predicate=lambda count: count == 3
    )
    assert all(pod["metadata"]["name"] in replica.read_logs() for pod in missed_pods)
