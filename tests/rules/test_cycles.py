"""When a scheduling cycle is urgent, and when a long one is aborted."""

import pytest
from msgspec.structs import replace

from tests.support.fake_controllers import get_uid
from tests.support.scenarios import (
    delete_node,
    finish_pods,
    get_workload,
    list_admitted_nodes,
    list_node_names,
    start_group,
    submit_gang,
)
from webhook.cache.driver import CyclePacer


class YieldingPacer(CyclePacer):
    """Yields at every opportunity, during which `on_yield` runs, and always allows an abort."""

    def __init__(self, cluster, on_yield):
        self._cluster, self._on_yield = cluster, on_yield

    def yield_if_due(self):
        self._on_yield()
        self._cluster.deliver_events()
        return True

    def can_abort(self):
        return True


def test_admission_in_mid_cycle_survives_an_abort(cluster):
    keys = [submit_gang(cluster, 5), submit_gang(cluster, 5), submit_gang(cluster, 3, {"time-limit": "100h"})]
    assumed = cluster.manager.assumed

    def add_node_after_admission():
        if assumed.get(keys[0]).admissions and "new" not in list_node_names(cluster):
            cluster.add_node("new", gpus=4)

    assert cluster.run_cycle(YieldingPacer(cluster, add_node_after_admission)) is None
    assert [len(assumed.get(key).admissions) for key in keys] == [5, 0, 0]
    delete_node(cluster, "new")
    assert [len(list_admitted_nodes(cluster, key)) for key in keys] == [5, 0, 0]


@pytest.mark.parametrize(("finished_count", "is_aborted"), [(4, False), (5, True)])
def test_cycle_is_aborted_only_if_the_queue_head_now_fits(cluster, finished_count, is_aborted):
    running_pods = cluster.list_pods(start_group(cluster, submit_gang(cluster, 8)))
    head, _ = submit_gang(cluster, 5), submit_gang(cluster, 8)
    # The pacer must first yield after the cycle's snapshot, and not while the input is being synced.
    cluster.deliver_events()
    cluster.manager.driver.sync_all()
    pacer = YieldingPacer(cluster, lambda: finish_pods(cluster, running_pods[:finished_count]))
    assert (cluster.run_cycle(pacer) is None) is is_aborted
    assert bool(list_admitted_nodes(cluster, head)) is is_aborted


def test_only_a_complete_quorum_or_freed_capacity_is_urgent(cluster):
    can_unblock_entry = cluster.manager.driver.can_unblock_entry

    def get_cached_pod(pod):
        cluster.deliver_events()
        return cluster.manager.store.pods[get_uid(pod)]

    running = get_cached_pod(cluster.list_pods(start_group(cluster, submit_gang(cluster, 8)))[0])
    job = get_workload(cluster, submit_gang(cluster, 3, pod_count=1))
    assert [can_unblock_entry(None, get_cached_pod(*cluster.create_pods(job))) for _ in range(2)] == [
        False,
        True,
    ]
    cluster.run_cycle()
    versions = (replace(running, ready=False), replace(running, phase="Succeeded"), None)
    assert [can_unblock_entry(running, new) for new in versions] == [False, True, True]
