"""Builders and Hypothesis strategies for the scheduler's inputs, and a reference implementation of fit."""

import msgspec
from hypothesis import strategies as st

from webhook.api.nodes import Node
from webhook.api.pod_spec import SchedulingSpec
from webhook.api.requirements import compute_requirements

GPU = "nvidia.com/gpu"


def build_requirements(*, cpu, gpus, zone=None):
    spec = {
        "containers": [{"resources": {"requests": {"cpu": cpu, GPU: gpus}}}],
        "nodeSelector": {"zone": zone} if zone else None,
    }
    return compute_requirements(msgspec.convert(spec, SchedulingSpec))


def build_node(*, cpu, gpus, max_pods=9, zone="a"):
    return Node(labels={"zone": zone}, allocatable={"cpu": cpu * 1000, GPU: gpus, "pods": max_pods})


def assign_names(nodes):
    """Return `nodes`, each named after its index."""
    return [msgspec.structs.replace(node, name=str(index)) for index, node in enumerate(nodes)]


def fits_on_node(requirements, node, other_pods):
    """Return whether a pod with `requirements` fits on `node` beside `other_pods`, their requirements."""
    return requirements.constraints.node_selector <= node.labels.items() and all(
        amount + sum(other.requests.get(resource, 0) for other in other_pods) <= node.allocatable[resource]
        for resource, amount in requirements.requests.items()
    )


REQUIREMENTS = st.builds(
    build_requirements, cpu=st.integers(0, 3), gpus=st.integers(0, 2), zone=st.sampled_from([None, None, "a"])
)
NODES = st.builds(
    build_node,
    cpu=st.integers(2, 9),
    gpus=st.integers(0, 6),
    max_pods=st.integers(2, 7),
    zone=st.sampled_from("aab"),
)
