"""With `order: fair`, the namespace with the least recent usage is admitted first."""

import pytest

from tests.support.scenarios import (
    HOUR_SECONDS,
    build_priority_options,
    find_wait,
    finish_job,
    list_admitted_nodes,
    run_job,
    start_group,
    submit_single,
)


@pytest.fixture
def cluster(create_cluster):
    return create_cluster(node_count=1, gpus=4, order="fair", fairHalfLife="1h")


def test_burst_is_charged_as_it_is_admitted(cluster):
    burst = [submit_single(cluster, namespace="burst") for _ in range(1000)]
    other = submit_single(cluster, namespace="other")
    assert list_admitted_nodes(cluster, other)
    assert [bool(list_admitted_nodes(cluster, key)) for key in burst[:4]] == [True, True, True, False]


def test_later_namespace_waits_only_for_running_pods(cluster):
    burst = [submit_single(cluster, namespace="burst") for _ in range(100)]
    for key in burst[:4]:
        start_group(cluster, key)
    other = submit_single(cluster, namespace="other")
    assert find_wait(cluster, other).position == 1
    finish_job(cluster, burst[0])
    assert list_admitted_nodes(cluster, other)
    assert list_admitted_nodes(cluster, burst[4]) == []


@pytest.mark.parametrize(("idle_seconds", "expected"), [(0, "light"), (5 * HOUR_SECONDS, "heavy")])
def test_past_usage_decays_by_the_half_life(cluster, idle_seconds, expected):
    run_job(cluster, submit_single(cluster, namespace="heavy", gpus=4), HOUR_SECONDS)
    cluster.advance_clock(idle_seconds)
    run_job(cluster, submit_single(cluster, namespace="light", gpus=1), HOUR_SECONDS)
    keys = [submit_single(cluster, namespace=namespace, gpus=4) for namespace in ("heavy", "light")]
    assert [key.namespace for key in keys if list_admitted_nodes(cluster, key)] == [expected]


def test_priority_precedes_fair_share(cluster):
    run_job(cluster, submit_single(cluster, namespace="heavy", gpus=4), HOUR_SECONDS)
    light = submit_single(cluster, namespace="light", gpus=4)
    heavy = submit_single(cluster, namespace="heavy", gpus=4, **build_priority_options(1))
    assert list_admitted_nodes(cluster, light) == []
    assert list_admitted_nodes(cluster, heavy) == ["node-0"]
