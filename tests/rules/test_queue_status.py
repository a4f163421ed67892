"""What a waiting Gang shows, and how an operator changes its position."""

import pytest

from sandbox.manifests import GPU
from tests.support.scenarios import (
    HOUR_SECONDS,
    create_bound_pod,
    get_workload,
    list_admitted_nodes,
    list_node_names,
    remove_pods,
    start_group,
    submit_gang,
    submit_single,
)
from webhook.api import names
from webhook.api.gang import Reason
from webhook.api.times import parse_timestamp

ONE_HOUR = {"time-limit": "1h"}


def test_status_has_position_requests_and_estimated_start(cluster):
    start_group(cluster, submit_gang(cluster, 8, ONE_HOUR))
    started_at = cluster.now
    keys = [
        submit_gang(cluster, 8, ONE_HOUR, cpu="500m"),
        submit_gang(cluster, 4, ONE_HOUR),
        submit_gang(cluster, 4),
        submit_gang(cluster, 8, ONE_HOUR),
    ]
    cluster.grant_position_writes()
    statuses = cluster.sync_statuses(keys)
    assert [status.position for status in statuses] == [1, 2, 3, 4]
    hours = [
        status.estimated_start
        and round((parse_timestamp(status.estimated_start) - started_at) / HOUR_SECONDS, 2)
        for status in statuses
    ]
    assert hours == [1, 2, 2, ""]
    assert (statuses[0].requests, statuses[0].devices) == ({"cpu": "4", GPU: "8"}, f"8 {GPU}")
    assert [status.reserved_nodes for status in statuses[:2]] == [("node-0", "node-1"), ()]


def test_no_estimate_behind_a_pod_of_unknown_duration(cluster):
    create_bound_pod(cluster, "node-0", 4)
    key = submit_gang(cluster, 8, ONE_HOUR)
    cluster.grant_position_writes()
    status = cluster.sync_status(key)
    assert (status.position, status.estimated_start) == (1, "")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": 8}, f"Insufficient {GPU}: requested 8, free 6"),
        ({"size": 3, "gpus": 2}, f"Insufficient {GPU}: requested 6, free 6, fragmented across nodes"),
        ({"size": 2, "cpu": 3}, "Insufficient cpu: requested 6, free 4"),
        ({"size": 9}, f"Insufficient {GPU}: requested 9, but matching nodes have 8"),
    ],
)
def test_message_has_the_insufficient_resource_in_totals(cluster, options, message):
    for node_name in list_node_names(cluster):
        create_bound_pod(cluster, node_name, 1, cpu=30)
    assert cluster.sync_status(submit_gang(cluster, **options)).message == message


def test_blocker_is_named_only_within_its_namespace(cluster):
    create_bound_pod(cluster, "node-0", 4)
    head = submit_gang(cluster, 8)
    same, other = cluster.sync_statuses([submit_gang(cluster, 2), submit_gang(cluster, 2, namespace="other")])
    assert same.reason == other.reason == Reason.BEHIND_EARLIER_ENTRY
    assert (same.blocked_by, other.blocked_by) == (head.name, "")
    assert same.message == f"{other.message} ({head.name})"
    assert head.name not in other.message


def test_spec_priority_reorders_but_does_not_preempt(cluster):
    running = start_group(cluster, submit_gang(cluster, 8))
    first, second = submit_gang(cluster, 8), submit_gang(cluster, 8)
    cluster.sync_status(second)
    cluster.patch_gang(second, priority=5)
    assert [cluster.sync_status(key).position for key in (first, second)] == [2, 1]
    assert cluster.find_gang(second).spec.priority == cluster.sync_status(second).priority == 5
    assert cluster.sync_status(running).phase == "Running"


@pytest.mark.parametrize("kind", ["gang", "single"])
def test_hold_dequeues_an_entry_and_keeps_its_position(cluster, kind):
    bound_pods = [create_bound_pod(cluster, node_name, 4) for node_name in list_node_names(cluster)]
    key = submit_gang(cluster, 8) if kind == "gang" else submit_single(cluster, gpus=4)
    job, later = get_workload(cluster, key), submit_gang(cluster, 8)
    cluster.api.patch_object(job, {"metadata": {"annotations": {names.HOLD: "true"}}})
    status = cluster.sync_status(key)
    assert (status.phase, status.reason, status.position) == ("Queued", Reason.ON_HOLD, 0)
    assert cluster.sync_status(later).position == 1
    cluster.api.patch_object(job, {"metadata": {"annotations": {names.HOLD: None}}})
    remove_pods(cluster, bound_pods)
    assert list_admitted_nodes(cluster, key)
    assert list_admitted_nodes(cluster, later) == []
