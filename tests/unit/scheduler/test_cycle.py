"""Aborting a scheduling cycle."""

import pytest

from tests.unit.scheduler.builders import assign_names, build_node, build_requirements
from webhook.api.policy import parse_policy
from webhook.scheduler.scheduler import Scheduler
from webhook.scheduler.types import (
    BoundPod,
    Entry,
    EntryKey,
    PendingPod,
    PlacementRequest,
    PodSetRequest,
    Run,
)

NOW = 1000
NODE_COUNT = 4
# One for the pending pod, one for each node of the queue head's reservation search, and one for each entry.
ABORT_CHECK_COUNT = 1 + NODE_COUNT + 2


@pytest.fixture
def scheduler():
    """A full cluster with a pending pod and two waiting gangs."""
    scheduler, requirements = Scheduler(parse_policy()), build_requirements(cpu=1, gpus=8)
    nodes = assign_names([build_node(cpu=8, gpus=8)] * NODE_COUNT)
    scheduler.usage.set_nodes(nodes)
    for node in nodes:
        scheduler.set_pod(node.name, BoundPod(node.name, requirements, Run(started_at=NOW)), NOW)
    pending_pod = PendingPod(key=EntryKey("team", "", "pending"), requirements=requirements, run=Run())
    scheduler.set_pod("pending", pending_pod, NOW)
    for name in ("first", "second"):
        key, request = EntryKey("team", name, ""), PlacementRequest((PodSetRequest(requirements, 2),))
        scheduler.entries[key] = Entry(key=key, request=request, created_at=NOW)
    return scheduler


@pytest.mark.parametrize("check_index", range(ABORT_CHECK_COUNT))
def test_aborted_cycle_stops_and_keeps_the_last_result(scheduler, check_index):
    previous_result = scheduler.run_cycle(NOW)
    responses = [False] * check_index + [True, False]
    assert scheduler.run_cycle(NOW, lambda _: responses.pop(0)) is None
    assert responses == [False]
    assert scheduler.last_result is previous_result


def test_abort_is_checked_per_node_of_a_reservation_search(scheduler):
    decision_counts = []

    def should_abort(partial_result):
        decision_counts.append(len(partial_result.decisions))
        return False

    assert scheduler.run_cycle(NOW, should_abort) is scheduler.last_result
    assert decision_counts == [0] * (1 + NODE_COUNT) + [1, 2]
