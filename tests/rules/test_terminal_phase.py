"""The outcome of deleted work is retained, in whatever order the watches report the deletions."""

from itertools import permutations

import pytest

from sandbox.manifests import build_pod
from tests.support.scenarios import get_workload, set_condition, start_group, submit_gang


def find_terminal_phase(cluster, key):
    cluster.deliver_events()
    return cluster.manager.store.index.last_terminal_phases.get(key)


@pytest.mark.parametrize("order", list(permutations(["job", "pods", "gang"])))
@pytest.mark.parametrize(
    ("condition_type", "expected"), [("Complete", "Succeeded"), ("Failed", "Failed"), ("Suspended", None)]
)
def test_job_outcome_overrides_that_of_its_pods(cluster, order, condition_type, expected):
    key = start_group(cluster, submit_gang(cluster, 2))
    job, pods = get_workload(cluster, key), cluster.list_pods(key)
    for resource in order:
        if resource == "job":
            set_condition(cluster, job, condition_type)
            cluster.api.delete_object(job)
        elif resource == "gang":
            cluster.delete_gang(key)
        else:
            for pod, phase in zip(pods, ["Failed", "Succeeded"], strict=True):
                cluster.kubelet.finish_pod(pod, phase)
                cluster.remove_pod(pod)
    assert find_terminal_phase(cluster, key) == expected


@pytest.mark.parametrize(
    ("events", "expected"),
    [
        (["Succeeded", "deletion"], "Succeeded"),
        (["Failed"], "Failed"),
        (["deletion", "Failed"], None),
        ([], None),
    ],
)
def test_standalone_pod_has_an_outcome_unless_deleted_first(cluster, events, expected):
    manifest = build_pod(gpus=1)
    manifest["metadata"]["finalizers"] = ["example.com/test"]
    pod = cluster.create_object(manifest)
    key = start_group(cluster, cluster.get_group_key(pod))
    for event in events:
        if event == "deletion":
            cluster.api.delete_object(pod)
        else:
            cluster.kubelet.finish_pod(pod, event)
    cluster.api.patch_object(pod, {"metadata": {"finalizers": None}})
    if cluster.api.find_object(pod):
        cluster.remove_pod(pod)
    assert find_terminal_phase(cluster, key) == expected
