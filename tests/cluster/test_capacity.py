"""The capacity check: a gang is released exactly when kube-scheduler can bind all its pods."""

import concurrent.futures
import random
import time

import pytest

from sandbox import manifests
from sandbox.api import wait_until
from sandbox.manifests import GPU
from sandbox.namespace import is_bound, is_gated, is_running
from tests.cluster.gangs import (
    UNBLOCK_TIMEOUT_SECONDS,
    assert_stays_gated,
    build_gang_job,
    build_member_pod,
    get_name,
    get_phase,
    start_unqueued_job,
)
from tests.kinds import manifests as kinds
from tests.kinds.submit import submit_workload

SEEDS = range(20)
TAINT_EFFECTS = ("NoSchedule", "NoExecute", "PreferNoSchedule")
# These labels satisfy every selector and affinity from `generate_constraints`.
MATCHING_NODE_LABELS = {"zone": "a", "generation": "5", "fast": "yes"}
NODE_REQUIREMENTS = (
    {"key": "zone", "operator": "In", "values": ["a", "b"]},
    {"key": "zone", "operator": "NotIn", "values": ["b"]},
    {"key": "fast", "operator": "Exists"},
    {"key": "spot", "operator": "DoesNotExist"},
    {"key": "generation", "operator": "Gt", "values": ["3"]},
    {"key": "generation", "operator": "Lt", "values": ["6"]},
)
TOLERATIONS = (
    {"key": "team", "operator": "Exists"},
    {"key": "team", "value": "red"},
    {"key": "team", "value": "blue", "effect": "NoSchedule"},
    {"key": "node.kubernetes.io/unschedulable", "operator": "Exists"},
    {"operator": "Exists", "effect": "NoSchedule"},
)
GPU_POD_SPEC = {
    "containers": [{"name": "main", "image": "example", "resources": {"limits": {manifests.GPU: "1"}}}]
}


@pytest.fixture
def runtime_class(namespace):
    """The name of a RuntimeClass that adds overhead to a pod."""
    overhead = {"podFixed": {"cpu": "750m", "memory": "600Mi"}}
    kind = ("node.k8s.io/v1", "RuntimeClass")
    runtime_class_object = namespace.create(
        manifests.build_object(*kind, namespace.name, handler="vm", overhead=overhead)
    )
    yield namespace.name
    namespace.api.delete(runtime_class_object)


def generate_container(rng, name, scale=1, **fields):
    amounts = {
        "cpu": f"{rng.randrange(100, 900, 50) * scale}m",
        "memory": f"{rng.randrange(100, 900) * scale}{rng.choice(['M', 'Mi'])}",
    }
    resources = {rng.choice(["requests", "requests", "limits"]): amounts}
    if rng.random() < 0.2:
        resources.setdefault("limits", {})[GPU] = "1"
    return {"name": name, "image": "busybox", "resources": resources, **fields}


def generate_resource_spec(rng, runtime_class):
    """Return random pod spec fields that consume resources. Init container and sidecar order matters."""
    spec = {"containers": [generate_container(rng, f"main-{index}") for index in range(rng.randint(1, 2))]}
    spec["initContainers"] = [
        generate_container(rng, f"init-{index}", **rng.choice([{"scale": 3}, {"restartPolicy": "Always"}]))
        for index in range(rng.randint(0, 3))
    ]
    if rng.random() < 0.4:
        spec["runtimeClassName"] = runtime_class
    if rng.random() < 0.3:
        # Pod-level requests must be at least the sum of the containers' requests.
        del spec["initContainers"]
        spec["resources"] = {"requests": rng.choice([{"cpu": "2250m"}, {"memory": "2.5Gi"}])}
    return spec


def generate_constraints(rng):
    spec = {"tolerations": rng.sample(TOLERATIONS, rng.randint(0, 2))}
    if rng.random() < 0.2:
        spec["nodeSelector"] = {"fast": "yes"}
    if terms := [{"matchExpressions": rng.sample(NODE_REQUIREMENTS, 2)} for _ in range(rng.randint(0, 2))]:
        required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}
        spec["affinity"] = {"nodeAffinity": required}
    return spec


def generate_nodes(namespace, rng, runtime_class):
    blockers = []
    for index in range(rng.randint(4, 6)):
        labels = {"zone": rng.choice("abc"), "generation": str(rng.randint(2, 7))}
        labels |= {
            key: "yes" for key, probability in (("fast", 0.7), ("spot", 0.3)) if rng.random() < probability
        }
        taint = {"key": "team", "value": rng.choice(["red", "blue"]), "effect": rng.choice(TAINT_EFFECTS)}
        (node,) = namespace.add_nodes(
            cpu=f"{rng.randrange(3000, 12000, 250)}m",
            memory=f"{rng.randrange(3000, 12000)}Mi",
            gpus=rng.choice([0, 2, 4, 8]),
            pods=rng.randint(2, 6),
            labels=labels,
            taints=[taint] if rng.random() < 0.4 else [],
        )
        if rng.random() < 0.2:
            namespace.api.patch(node, {"spec": {"unschedulable": True}})
        if rng.random() < 0.4:
            spec = generate_resource_spec(rng, runtime_class) | {"tolerations": [{"operator": "Exists"}]}
            blockers.append(manifests.build_job(f"blocker-{index}", node_name=get_name(node), pod_spec=spec))
    # The first node ensures a capacity of at least 2, so that every Job is a gang. The second is full
    # only until its pod ends, so a gang of `capacity + 1` pods is admissible.
    namespace.add_nodes(gpus=16, pods=2, labels=MATCHING_NODE_LABELS)
    (full_node,) = namespace.add_nodes(gpus=16, pods=1, labels=MATCHING_NODE_LABELS)
    for job in [*blockers, manifests.build_job("filler", node_name=get_name(full_node))]:
        namespace.create(job)
    namespace.wait_for_pods(None, len(blockers) + 1, is_running)


def measure_scheduler_capacity(namespace, spec):
    """Return how many pods with `spec` kube-scheduler binds, one at a time, before one is unschedulable."""

    def has_scheduling_result(pod):
        conditions = pod["status"].get("conditions", [])
        return is_bound(pod) or any(condition.get("reason") == "Unschedulable" for condition in conditions)

    probes = []
    while not probes or is_bound(probes[-1]):
        probe = namespace.create(manifests.build_pod(spec=spec, labels={"muster.dev/ignore": "true"}))
        probes.append(
            wait_until(lambda probe=probe: namespace.api.get(probe), predicate=has_scheduling_result)
        )
    for probe in reversed(probes):
        namespace.api.delete(probe, grace_period_seconds=0)
    return len(probes) - 1


def find_scheduler_mismatch(namespace, seed, runtime_class):
    """Describe how muster and kube-scheduler disagree on the scenario for `seed`, or return None."""
    rng = random.Random(seed)
    generate_nodes(namespace, rng, runtime_class)
    spec = generate_resource_spec(rng, runtime_class) | generate_constraints(rng)
    capacity = measure_scheduler_capacity(namespace, spec)
    job = namespace.create(build_gang_job("gang", capacity + 1, gpus=None, pod_spec=spec))
    status = namespace.wait_for_gang(job, lambda gang: get_phase(gang) in ("Queued", "Starting"))["status"]
    if status["phase"] != "Queued" or len(namespace.list_pods(job, is_gated)) != capacity + 1:
        return f"released {capacity + 1} pods, but only {capacity} fit: {spec}"
    namespace.api.patch(job, {"spec": {"parallelism": capacity}})
    try:
        namespace.wait_for_pods(job, capacity, is_bound)
    except AssertionError:
        message = namespace.find_gang(job)["status"]["message"]
        return f"{capacity} pods fit but were not bound (status.message: {message!r}): {spec}"
    return None


def test_capacity_matches_scheduler_on_random_clusters(namespace, runtime_class):
    """A gang of as many pods as kube-scheduler can bind must start, and a gang of one more must wait."""
    namespaces = {seed: namespace.create_sibling(share_nodes=False) for seed in SEEDS}
    with concurrent.futures.ThreadPoolExecutor(5) as executor:
        mismatches = executor.map(
            lambda seed: find_scheduler_mismatch(namespaces[seed], seed, runtime_class), SEEDS
        )
        assert [
            f"seed {seed}: {mismatch}" for seed, mismatch in zip(SEEDS, mismatches, strict=True) if mismatch
        ] == []


def test_gang_stays_gated_when_capacity_is_fragmented(namespace):
    nodes = namespace.add_nodes(4, gpus=2)
    blockers = [
        start_unqueued_job(namespace, 1, f"on-{index}", node_name=get_name(node))
        for index, node in enumerate(nodes[:3])
    ]
    job = namespace.create(build_gang_job("wide", 2, gpus=2))
    assert_stays_gated(namespace, job, 2)
    namespace.finish_pods(blockers[0])
    namespace.wait_for_pods(job, 2, is_running)


def test_heterogeneous_gang_needs_capacity_for_all_members(namespace):
    namespace.add_nodes(1, cpu=4, labels={"role": "head"})
    namespace.add_nodes(2, gpus=2)
    head_options = {"gpus": None, "cpu": 3, "node_selector": {"role": "head"}}
    blocker = start_unqueued_job(namespace, 1, **head_options)
    for options in (head_options, {"gpus": 2}, {"gpus": 2}):
        namespace.create(build_member_pod("mixed", 3, **options))
    assert_stays_gated(namespace, "mixed", 3, "cpu")
    namespace.finish_pods(blocker)
    namespace.wait_for_pods("mixed", 3, is_running)


@pytest.mark.parametrize(
    "node_spec",
    [{"unschedulable": True}, {"taints": [{"key": "repair", "effect": "NoSchedule"}]}],
    ids=["cordon", "taint"],
)
def test_gang_is_released_when_node_becomes_schedulable(namespace, node_spec):
    namespace.add_nodes(1, gpus=2)
    start_unqueued_job(namespace, 2)
    (idle_node,) = namespace.add_nodes(1, gpus=2)
    namespace.api.patch(idle_node, {"spec": node_spec})
    job = namespace.create(build_gang_job("waiting", 2))
    assert_stays_gated(namespace, job, 2, "Insufficient nvidia.com/gpu: requested 2, free 0")
    namespace.api.patch(idle_node, {"spec": dict.fromkeys(node_spec)})
    namespace.wait_for_pods(job, 2, is_running)


def test_gang_does_not_wait_for_deployment_pods(namespace):
    namespace.add_nodes(1, gpus=2)
    namespace.wait_for_pods(namespace.create(manifests.build_deployment("server", 1, gpus=1)), 1, is_running)
    job = namespace.create(build_gang_job("inadmissible", 2))
    assert_stays_gated(namespace, job, 2, "have 1 after subtracting long-running pods")
    namespace.wait_for_pods(namespace.create(manifests.build_job("later", gpus=1)), 1, is_running)


def test_terminating_pod_uses_capacity_until_deleted(namespace):
    namespace.add_nodes(1, gpus=2)
    # A Deployment's pod counts as long-running only until it is terminating.
    server = namespace.create(manifests.build_deployment("server", 1, gpus=1, terminate_seconds=600))
    (terminating_pod,) = namespace.wait_for_pods(server, 1, is_running)
    namespace.api.delete(server)
    wait_until(lambda: namespace.api.get(terminating_pod)["metadata"].get("deletionTimestamp"))
    job = namespace.create(build_gang_job("next", 2))
    assert_stays_gated(namespace, job, 2, "Insufficient nvidia.com/gpu: requested 2, free 1")
    namespace.api.delete(terminating_pod, grace_period_seconds=0)
    namespace.wait_for_pods(job, 2, is_running)


@pytest.mark.parametrize("kind", ["RayCluster", "MPIJob"])
def test_gang_does_not_wait_for_long_running_operator_pods(namespace, kind):
    namespace.add_nodes(1, gpus=4)
    if kind == "RayCluster":
        manifest = kinds.build_raycluster(kinds.build_ray_worker_group("gpu", 1))
        manifest["spec"]["workerGroupSpecs"][0]["template"]["spec"] = GPU_POD_SPEC | {
            "restartPolicy": "Never"
        }
    else:
        manifest = kinds.build_kubeflow_job(kind, {"Launcher": 1, "Worker": 1})
        manifest["spec"]["mpiReplicaSpecs"]["Worker"]["template"]["spec"] |= GPU_POD_SPEC
    owner, *_ = submit_workload(namespace, manifest)
    namespace.wait_for_pods(None, 2, is_running)
    if kind == "MPIJob":
        now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
        namespace.api.patch_status(
            owner, {"conditions": [{"type": "Succeeded", "status": "True", "lastTransitionTime": now}]}
        )
    head = namespace.create(build_gang_job("head", 4))
    namespace.wait_for_pods(
        namespace.create(build_gang_job("later", 3)), 3, is_running, UNBLOCK_TIMEOUT_SECONDS
    )
    assert_stays_gated(namespace, head, 4, "have 3 after subtracting long-running pods")
