"""The incrementally updated `ClusterUsage`, compared with a computation from scratch."""

from math import inf

import msgspec
from hypothesis import given
from hypothesis import strategies as st

from tests.support.reviews import build_hypothesis_settings
from tests.unit.scheduler.builders import NODES, REQUIREMENTS, fits_on_node
from webhook.scheduler.nodes import iter_node_indices
from webhook.scheduler.snapshot import ClusterUsage
from webhook.scheduler.types import BoundPod, Run

NOW = 10
NODE_NAMES = st.sampled_from("mno")
RUNS = st.builds(Run, unbounded_at=st.sampled_from([0, 5, 50, inf]))
BOUND_PODS = st.builds(BoundPod, NODE_NAMES, REQUIREMENTS, RUNS)
# A node's name or a pod's UID (an integer), with the new object or None for a deletion.
UPDATES = st.tuples(NODE_NAMES, NODES | st.none()) | st.tuples(st.integers(0, 5), BOUND_PODS | st.none())


@build_hypothesis_settings(100)
@given(st.lists(UPDATES, min_size=10, max_size=30), REQUIREMENTS)
def test_snapshots_are_correct_and_unaffected_by_updates(updates, requirements):
    usage, nodes, pods, checks = ClusterUsage(), {}, {}, []
    deletions = [(key, None) for key, _ in updates]
    for key, value in updates + deletions:
        if isinstance(key, str):
            nodes[key] = value and msgspec.structs.replace(value, name=key)
            usage.set_nodes(list(filter(None, nodes.values())))
        else:
            pods[key] = value
            usage.set_bound_pod(key, value)
        snapshot = usage.build_snapshot(NOW)
        for free, max_unbounded_at in ((snapshot.free, inf), (snapshot.eventually_free, NOW)):
            counted_pods = [pod for pod in pods.values() if pod and pod.run.unbounded_at <= max_unbounded_at]
            expected_names = {
                name
                for name, node in nodes.items()
                if node
                and fits_on_node(
                    requirements, node, [pod.requirements for pod in counted_pods if pod.node_name == name]
                )
            }
            checks.append((snapshot, free, expected_names))
    for snapshot, free, expected_names in checks:
        matching_nodes = snapshot.nodes.get_matching_nodes(requirements.constraints)
        fitting_nodes = free.filter_fitting_nodes(requirements, matching_nodes)
        assert {snapshot.nodes.names[index] for index in iter_node_indices(fitting_nodes)} == expected_names
    assert usage.bound_pods == {}
    assert usage.build_snapshot(NOW).pods_by_node == {}
