"""A gated pod that is in no group is ungated."""

from sandbox.manifests import build_pod
from tests.support.fake_cluster import is_gated
from tests.support.scenarios import get_workload, submit_gang
from webhook.api import names
from webhook.api.meta import Key
from webhook.cache.group_index import NO_GROUP


def test_pod_of_a_deleted_owner_is_ungated_after_a_timeout(cluster):
    key = submit_gang(cluster, 2, pod_count=1)

    def is_gated_after(seconds):
        cluster.advance_clock(seconds)
        cluster.reconcile(key)
        (pod,) = cluster.list_pods(key)
        return is_gated(pod)

    assert is_gated_after(0)
    cluster.api.delete_object(get_workload(cluster, key))
    # The 90 s that the garbage collector gets start at the first reconcile.
    assert [is_gated_after(seconds) for seconds in (10, 89, 1)] == [True, True, False]


def test_ignored_pod_is_ungated_immediately(cluster):
    pod = cluster.create_object(build_pod(labels={names.IGNORE: "true"}, gates=[names.GATE]))
    cluster.reconcile(Key("team", NO_GROUP))
    assert not is_gated(cluster.api.get_object(pod))
