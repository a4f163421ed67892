"""Preempting the pods of a job array spends none of its retries."""

import pytest

from sandbox import manifests
from sandbox.namespace import is_running
from sandbox.pod_recorder import PodRecorder
from tests.cluster.gangs import get_node_names, get_uids
from tests.cluster.preemption import (
    assert_job_completes,
    assert_no_job_failures,
    build_job_array,
    build_urgent_job,
    ensure_priority_class,
    is_tracked,
    start_workload,
)


def test_array_that_fills_cluster_loses_only_one_node(namespace):
    namespace.add_nodes(4, gpus=8)
    low_priority = ensure_priority_class(namespace, -10)
    array = start_workload(
        namespace, manifests.build_job("array", 32, completions=100, gpus=1, priority_class=low_priority)
    )
    with PodRecorder(namespace) as recorder:
        urgent = start_workload(namespace, manifests.build_job("large", gpus=8))
        recorder.assert_stopped_pods({"array": 8})
        assert get_node_names(recorder.list_stopped_pods()) == get_node_names(namespace.list_pods(urgent))
        assert recorder.list_bindings() == ["large"]
    assert_no_job_failures(namespace)
    namespace.finish_pods(urgent)
    assert all(map(is_tracked, namespace.wait_for_pods(array, 32, is_running)))


@pytest.mark.parametrize(
    "options",
    [
        {"settings": {"queue": False}},
        {"spec": {"completionMode": "Indexed", "podReplacementPolicy": "Failed"}},
        {"backoff_limit": None, "spec": {"completionMode": "Indexed", "backoffLimitPerIndex": 0}},
    ],
    ids=["queue-false", "indexed", "limit-per-index"],
)
def test_array_without_retries_completes_after_preemption(namespace, options):
    namespace.add_nodes(1, gpus=3)
    array = start_workload(namespace, build_job_array("array", 3, terminate_seconds=1, **options))
    with PodRecorder(namespace) as recorder:
        urgent = start_workload(namespace, build_urgent_job(namespace, gpus=2))
        assert (recorder.count_stopped_pods(), recorder.list_bindings()) == ({"array": 2}, ["urgent"])
    namespace.finish_pods(urgent)
    assert_job_completes(namespace, array)


def test_concurrent_preemptors_share_no_victim(namespace):
    namespace.add_nodes(2, gpus=2)
    array = start_workload(namespace, build_job_array("array", 4, terminate_seconds=1))
    initial_uids = get_uids(namespace.list_pods(array))
    with PodRecorder(namespace) as recorder:
        start_workload(
            namespace, build_job_array("urgent", 3, priority_class=ensure_priority_class(namespace))
        )
        recorder.assert_stopped_pods({"array": 3})
        assert recorder.list_bindings() == ["urgent"] * 3
    assert len(initial_uids & get_uids(namespace.list_pods(array, is_running))) == 1
    assert_no_job_failures(namespace)
