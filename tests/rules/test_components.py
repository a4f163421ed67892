"""Workloads from submission to completion, with every fake Kubernetes component running."""

import pytest

from sandbox.manifests import build_replicaset
from tests.support.fake_cluster import is_gated
from tests.support.scenarios import build_priority_options, get_workload, submit_gang


def run_steps(cluster, step_count):
    for _ in range(step_count):
        cluster.step()


def test_gangs_run_in_order_beside_a_service(cluster):
    service = cluster.submit_workload(build_replicaset("web", 2), pod_count=0)
    keys = [service, *(submit_gang(cluster, 8, pod_count=0, run_seconds=5) for _ in range(2))]
    run_steps(cluster, 3)
    assert [cluster.find_gang(key).status.phase for key in keys] == ["Running", "Running", "Queued"]
    run_steps(cluster, 11)
    assert [cluster.find_gang(key).status.phase for key in keys] == ["Running", "Succeeded", "Succeeded"]


@pytest.mark.parametrize("crash_after", range(3))
def test_preemption_with_a_crash_spends_no_retry(cluster, crash_after):
    victim = submit_gang(cluster, 8, backoff_limit=0, run_seconds=20, terminate_seconds=3)
    run_steps(cluster, 2)
    urgent = submit_gang(cluster, 8, run_seconds=5, **build_priority_options(10))
    cluster.reconcile(victim, crash_after=crash_after)
    run_steps(cluster, 3)
    assert all(map(is_gated, cluster.list_pods(urgent)))
    run_steps(cluster, 12)
    assert [cluster.find_gang(key).status.phase for key in (victim, urgent)] == ["Running", "Succeeded"]
    assert get_workload(cluster, victim)["status"]["failed"] == 0
