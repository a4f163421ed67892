"""Fit and placement, compared with exhaustive search on small clusters."""

from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from tests.support.reviews import build_hypothesis_settings
from tests.unit.scheduler.builders import (
    GPU,
    NODES,
    REQUIREMENTS,
    assign_names,
    build_node,
    build_requirements,
    fits_on_node,
)
from webhook.scheduler.decisions import InsufficientResource
from webhook.scheduler.fit import find_insufficient_resource
from webhook.scheduler.placement import place_request
from webhook.scheduler.snapshot import ClusterUsage
from webhook.scheduler.types import PlacementRequest, PodSetRequest


def build_snapshot(nodes):
    usage = ClusterUsage()
    usage.set_nodes(assign_names(nodes))
    return usage.build_snapshot(0)


def build_request(pod_counts):
    return PlacementRequest(tuple(map(PodSetRequest._make, pod_counts.items())))


def place_pods(pod_counts, nodes):
    snapshot = build_snapshot(nodes)
    return place_request(build_request(pod_counts), snapshot.free, snapshot, snapshot.nodes.all_nodes)


def list_all_placements(pod_counts, nodes):
    """Return every feasible placement of `pod_counts`, each as a tuple of the pods on each of `nodes`."""
    placements = {((),) * len(nodes)}
    for pod in Counter(pod_counts).elements():
        placements = {
            (*placement[:index], (*placement[index], pod), *placement[index + 1 :])
            for placement in placements
            for index, node in enumerate(nodes)
            if fits_on_node(pod, node, placement[index])
        }
    return placements


@build_hypothesis_settings(200)
@given(
    st.lists(NODES, min_size=1, max_size=3),
    st.dictionaries(REQUIREMENTS, st.integers(1, 3), min_size=1, max_size=2),
)
def test_placement_is_feasible_and_exact_for_identical_pods(nodes, pod_counts):
    placement = place_pods(pod_counts, nodes)
    if placement is None:
        assert len(pod_counts) > 1 or not list_all_placements(pod_counts, nodes)
        return
    pods_by_node = [[] for _ in nodes]
    for node_index, pod, pod_count in placement:
        for _ in range(pod_count):
            assert fits_on_node(pod, nodes[node_index], pods_by_node[node_index])
            pods_by_node[node_index].append(pod)
    assert Counter(pod for pods in pods_by_node for pod in pods) == pod_counts


def test_launcher_does_not_take_the_only_node_of_a_worker():
    launcher, worker = build_requirements(cpu=1, gpus=0), build_requirements(cpu=4, gpus=1)
    assert place_pods({launcher: 1, worker: 1}, [build_node(cpu=4, gpus=1), build_node(cpu=4, gpus=0)])


def find_shortage(pod_counts, nodes):
    snapshot = build_snapshot(nodes)
    return find_insufficient_resource(build_request(pod_counts), snapshot.free, snapshot)


def test_insufficient_resource_is_reported_in_totals():
    shortage = find_shortage({build_requirements(cpu=1, gpus=1): 8}, [build_node(cpu=9, gpus=2)])
    assert shortage == InsufficientResource(GPU, requested=8, available=2)
    shortage = find_shortage({build_requirements(cpu=1, gpus=2): 3}, [build_node(cpu=9, gpus=3)] * 2)
    assert shortage == InsufficientResource(GPU, requested=6, available=6)
    shortage = find_shortage({build_requirements(cpu=3, gpus=1): 2}, [build_node(cpu=4, gpus=8)])
    assert shortage == InsufficientResource("cpu", requested=6000, available=4000)
