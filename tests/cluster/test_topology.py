"""Placement under topology domains, pod affinity and host ports."""

import concurrent.futures
import itertools
import random

import pytest

from sandbox import manifests
from sandbox.api import wait_until
from sandbox.manifests import GPU
from sandbox.namespace import is_bound, is_running
from tests.cluster.dra import create_claim_template, create_device_class, create_resource_slice
from tests.cluster.gangs import (
    assert_stays_gated,
    build_gang_job,
    get_group_name,
    get_name,
    get_phase,
    list_object_versions,
    start_unqueued_job,
)
from tests.kinds import manifests as kinds
from tests.kinds.submit import submit_workload

RACK_LABEL = "network.topology.nvidia.com/leaf"
SEEDS = range(16)


def build_affinity(affinity_type, topology_key):
    term = {"topologyKey": topology_key, "labelSelector": {"matchLabels": {"app": "gang"}}}
    return {affinity_type: {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}


def get_rack(namespace, pod):
    return namespace.api.get("Node", pod["spec"]["nodeName"])["metadata"]["labels"][RACK_LABEL]


def add_racks(namespace, *node_counts):
    return [
        namespace.add_nodes(node_count, gpus=8, labels={RACK_LABEL: f"{namespace.name}-{rack}"})
        for rack, node_count in enumerate(node_counts)
    ]


def generate_scenario(namespace, create_object, rng):
    """Create random nodes. Return a pod spec and its rack colocation: "setting", "affinity" or None."""
    port = {"containerPort": 29500, "hostPort": 29500}
    for rack in range(rng.randint(2, 3)):
        for node in namespace.add_nodes(
            rng.randint(1, 3),
            gpus=rng.choice([2, 4]),
            pods=4,
            labels={RACK_LABEL: f"{namespace.name}-{rack}"},
        ):
            create_resource_slice(
                namespace, create_object, get_name(node), rng.randint(1, 4), rng.randint(0, 2)
            )
            if rng.random() < 0.3:
                container = {"name": "main", "image": "x", "ports": [port], "resources": {"limits": {GPU: 1}}}
                namespace.create(
                    manifests.build_pod(node_name=get_name(node), spec={"containers": [container]})
                )
    create_device_class(namespace, create_object)
    container = {"name": "main", "image": "x", "resources": {"limits": {GPU: rng.randint(0, 2)}}}
    spec = {"containers": [container], "affinity": {}}
    if rng.random() < 0.3:
        container["ports"], spec["hostNetwork"] = [port], rng.random() < 0.5
    if rng.random() < 0.4:
        spec |= create_claim_template(namespace, rng.randint(1, 2))
    colocation = rng.choice([None, None, "setting", "affinity"])
    if colocation == "affinity":
        spec["affinity"] |= build_affinity("podAffinity", RACK_LABEL)
    if rng.random() < 0.4:
        spec["affinity"] |= build_affinity(
            "podAntiAffinity", rng.choice(["kubernetes.io/hostname", *([] if colocation else [RACK_LABEL])])
        )
    return spec, colocation


def measure_scheduler_capacity(namespace, spec, node_selector):
    """Return how many pods with `spec` kube-scheduler binds, one at a time, before one is unschedulable."""
    probes = []
    while not probes or is_bound(probes[-1]):
        labels = {"muster.dev/ignore": "true", "app": "gang"}
        probe = namespace.create(manifests.build_pod(spec=spec, labels=labels, node_selector=node_selector))
        probes.append(
            wait_until(
                lambda probe=probe: namespace.api.get(probe),
                predicate=lambda pod: pod["status"].get("conditions"),
            )
        )
    for probe in reversed(probes):
        namespace.api.delete(probe, grace_period_seconds=0)
    wait_until(
        lambda: not namespace.api.list("ResourceClaim"),
        description="deletion of the probe pods' ResourceClaims",
    )
    return len(probes) - 1


def find_scheduler_mismatch(namespace, create_object, seed):
    """Describe how muster and kube-scheduler disagree on the scenario for `seed`, or return None."""
    spec, colocation = generate_scenario(namespace, create_object, random.Random(seed))
    racks = {
        node["metadata"]["labels"][RACK_LABEL]
        for node in namespace.api.list("Node", labels=f"{manifests.POOL_LABEL}={namespace.pool}")
    }
    capacity = max(
        measure_scheduler_capacity(namespace, spec, selector)
        for selector in ([{RACK_LABEL: rack} for rack in racks] if colocation else [None])
    )
    settings = {"within": RACK_LABEL} if colocation == "setting" else {}
    size = max(2, capacity + 1)
    job = namespace.create(
        build_gang_job("gang", size, settings, gpus=None, pod_spec=spec, pod_labels={"app": "gang"})
    )
    status = namespace.wait_for_gang(job, lambda gang: get_phase(gang) in ("Queued", "Starting", "Running"))[
        "status"
    ]
    if status["phase"] != "Queued":
        return f"released {size} pods, but only {capacity} fit: {spec}"
    if capacity < 2:
        return None
    namespace.api.delete(job)
    job = namespace.create(
        build_gang_job("fitting", capacity, settings, gpus=None, pod_spec=spec, pod_labels={"app": "gang"})
    )
    try:
        pods = namespace.wait_for_pods(job, capacity, is_bound)
    except AssertionError:
        message = namespace.find_gang(job)["status"]["message"]
        return f"{capacity} pods fit but were not bound (status.message: {message!r}): {spec}"
    nominated_nodes = {
        get_name(pod): node
        for pod in list_object_versions(namespace, "Pod")
        if (node := pod["status"].get("nominatedNodeName"))
    }
    misplaced = [
        get_name(pod)
        for pod in pods
        if nominated_nodes.get(get_name(pod), pod["spec"]["nodeName"]) != pod["spec"]["nodeName"]
    ]
    return f"{misplaced} were not bound to their nominated nodes: {spec}" if misplaced else None


def test_placement_matches_scheduler_on_random_topologies(namespace, cluster_object_factory):
    """With host ports, affinity and claims, a gang is released only if it fits, and binds as nominated."""
    namespaces = {seed: namespace.create_sibling(share_nodes=False) for seed in SEEDS}
    with concurrent.futures.ThreadPoolExecutor(4) as executor:
        mismatches = executor.map(
            lambda seed: find_scheduler_mismatch(namespaces[seed], cluster_object_factory, seed), SEEDS
        )
        assert [
            f"seed {seed}: {mismatch}" for seed, mismatch in zip(SEEDS, mismatches, strict=True) if mismatch
        ] == []


def test_gang_uses_best_fit_rack_in_rank_order(namespace):
    racks = add_racks(namespace, 4, 2, 3)
    job = namespace.create(build_gang_job("ring", 6, gpus=4, spec={"completionMode": "Indexed"}))
    pods = sorted(namespace.wait_for_pods(job, 6, is_running), key=get_name)
    assert [pod["spec"]["nodeName"] for pod in pods] == [
        get_name(node) for node in racks[2] for _ in range(2)
    ]
    assert not any(RACK_LABEL in pod["spec"]["nodeSelector"] for pod in pods)


@pytest.mark.parametrize(
    "options",
    [
        {"settings": {"within": RACK_LABEL}},
        {"pod_spec": {"affinity": build_affinity("podAffinity", RACK_LABEL)}},
    ],
    ids=["within", "affinity"],
)
def test_required_rack_applies_to_gang_and_replacement(namespace, options):
    racks = add_racks(namespace, 2, 3)
    blockers = [
        start_unqueued_job(namespace, 1, f"on-{index}", node_name=get_name(node))
        for index, node in enumerate((racks[0][0], *racks[1][:2]))
    ]
    job = namespace.create(build_gang_job("colocated", 2, gpus=8, pod_labels={"app": "gang"}, **options))
    assert_stays_gated(namespace, job, 2, f"within one {RACK_LABEL}")
    namespace.finish_pods(blockers[1])
    deleted_pod, _ = namespace.wait_for_pods(job, 2, is_running)
    namespace.finish_pods(blockers[2])
    namespace.api.patch("Node", {"spec": {"unschedulable": True}}, deleted_pod["spec"]["nodeName"])
    namespace.api.patch(deleted_pod, {"metadata": {"finalizers": None}})
    namespace.api.delete(deleted_pod, grace_period_seconds=0)
    assert {
        pod["spec"]["nodeSelector"][RACK_LABEL] for pod in namespace.wait_for_pods(job, 2, is_running)
    } == {f"{namespace.name}-1"}


def test_leaderworkerset_replicas_have_separate_domains(namespace):
    for rack in range(2):
        namespace.add_nodes(3, pods=1, labels={RACK_LABEL: f"{namespace.name}-{rack}"})
    submit_workload(
        namespace, kinds.build_leaderworkerset(2, replicas=2, annotations={"muster.dev/within": RACK_LABEL})
    )
    pods = sorted(namespace.wait_for_pods(None, 4, is_running), key=get_group_name)
    replicas = itertools.groupby(pods, get_group_name)
    assert sorted(
        sorted(get_rack(namespace, pod)[-1] for pod in replica_pods) for _, replica_pods in replicas
    ) == [["0", "0"], ["1", "1"]]
