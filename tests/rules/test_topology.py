"""Placement by topology domain: preferred, required by `within`, or by the gang's own pod affinity."""

import pytest

from sandbox.manifests import GPU
from tests.support.fake_cluster import is_gated
from tests.support.fake_controllers import get_node_name, get_uid
from tests.support.scenarios import (
    create_bound_pod,
    find_wait,
    get_admissions,
    get_reserved_nodes,
    get_workload,
    list_admitted_nodes,
    replace_pods,
    start_group,
    submit_gang,
    submit_single,
)
from tests.support.volumes import build_claim, build_storage_class, build_volumes_spec
from webhook.api.gang import Reason
from webhook.scheduler.decisions import WaitReason

WITHIN_RACK = {"within": "rack"}


@pytest.fixture
def create_racks(create_cluster):
    """A function that returns a cluster with racks of `sizes` nodes, in the blocks that `blocks` spells.

    Each node has 8 GPUs, and is named by block, rack and index: "a0-1". Rack names repeat in each block.
    """

    def create_cluster_with_racks(*sizes, blocks=""):
        cluster = create_cluster(node_count=0, topologyLevels=["block", "rack"])
        blocks = blocks or "a" * len(sizes)
        for rack_index, (size, block) in enumerate(zip(sizes, blocks, strict=True)):
            rack = str(blocks[:rack_index].count(block))
            for index in range(size):
                cluster.add_node(f"{block}{rack}-{index}", gpus=8, labels={"block": block, "rack": rack})
        return cluster

    return create_cluster_with_racks


def list_admitted_racks(cluster, key):
    return sorted({node_name[:2] for node_name in list_admitted_nodes(cluster, key)})


def list_ungating_selectors(cluster, key):
    """Reconcile the group, and return the `nodeSelector` of each pod that this ungated."""
    gated_pods = list(filter(is_gated, cluster.list_pods(key)))
    cluster.reconcile(key)
    pods = map(cluster.api.get_object, gated_pods)
    return [pod["spec"].get("nodeSelector") for pod in pods if not is_gated(pod)]


def build_affinity_options(kind, topology_key, app="own"):
    terms = [{"topologyKey": topology_key, "labelSelector": {"matchLabels": {"app": app}}}]
    affinity = {kind: {"requiredDuringSchedulingIgnoredDuringExecution": terms}}
    return {"pod_spec": {"affinity": affinity}, "pod_labels": {"app": "own"}}


@pytest.mark.parametrize(
    ("sizes", "blocks", "pod_count", "expected"),
    [
        pytest.param((8, 3, 4), "aaa", 3, ["a1"], id="the best-fit rack"),
        pytest.param((2, 2, 2, 3, 3), "aaabb", 5, ["a0", "a1", "a2"], id="the first of two equal blocks"),
        pytest.param((4, 4, 3, 3), "aabb", 5, ["b0", "b1"], id="the best-fit block"),
        pytest.param((1, 4, 1, 3, 2), "aaaaa", 6, ["a1", "a4"], id="the fewest racks"),
        pytest.param((2, 1, 2, 3), "aabb", 4, ["b0", "b1"], id="racks of one name in two blocks"),
        pytest.param((2, 2), "ab", 4, ["a0", "b0"], id="no domain fits"),
    ],
)
def test_gang_is_placed_in_the_smallest_domain_that_fits(create_racks, sizes, blocks, pod_count, expected):
    cluster = create_racks(*sizes, blocks=blocks)
    key = submit_gang(cluster, pod_count, gpus=8)
    assert list_admitted_racks(cluster, key) == expected
    assert list_ungating_selectors(cluster, key) == [None] * pod_count


def test_single_pod_prefers_a_partly_allocated_domain(create_racks):
    cluster = create_racks(2, 2, 2)
    create_bound_pod(cluster, "a1-0", 8)
    assert list_admitted_nodes(cluster, submit_single(cluster, gpus=8)) == ["a1-1"]


def test_adjacent_ranks_get_adjacent_nodes(create_racks):
    cluster = create_racks(2, 2)
    key = submit_gang(cluster, 8, gpus=4, pod_count=0)
    job, pod_by_rank = get_workload(cluster, key), {}
    for rank in (5, 0, 7, 2, 4, 1, 6, 3):
        (pod_by_rank[rank],) = cluster.create_pods(
            job, labels={"batch.kubernetes.io/job-completion-index": str(rank)}
        )
    admissions = get_admissions(cluster, key)
    node_names = [admissions[get_uid(pod_by_rank[rank])].node_name for rank in range(8)]
    assert node_names == list_admitted_nodes(cluster, key)


def test_within_waits_for_and_reserves_one_domain(create_racks):
    cluster = create_racks(2, 2)
    create_bound_pod(cluster, "a0-0", 8, spec={"activeDeadlineSeconds": 9000})
    short_pod = create_bound_pod(cluster, "a1-0", 8, spec={"activeDeadlineSeconds": 60})
    key = submit_gang(cluster, 2, WITHIN_RACK, gpus=8)
    status = cluster.sync_status(key)
    assert status.reason == Reason.INSUFFICIENT_CAPACITY
    assert status.message == f"Insufficient {GPU}: requested 16 within one rack, free 8"
    assert get_reserved_nodes(cluster)[key] == {"a1-0", "a1-1"}
    assert list_admitted_nodes(cluster, submit_single(cluster, gpus=8)) == ["a0-1"]
    cluster.remove_pod(short_pod)
    assert cluster.sync_status(key).domain == "1"
    assert list_ungating_selectors(cluster, key) == [{"rack": "1"}] * 2


@pytest.mark.parametrize("label", ["rack", "unknown"])
def test_within_is_inadmissible_if_no_domain_is_large_enough(create_racks, label):
    cluster = create_racks(2, 2)
    status = cluster.sync_status(submit_gang(cluster, 3, {"within": label}, gpus=8))
    assert status.reason == Reason.TOO_LARGE
    assert f"within one {label}, but the largest domain has" in status.message
    assert get_reserved_nodes(cluster) == {}


def test_domain_changes_only_if_all_pods_are_replaced(create_racks):
    cluster = create_racks(3, 4)
    key = start_group(cluster, submit_gang(cluster, 3, WITHIN_RACK, gpus=8))
    lost_pod = cluster.list_pods(key)[0]
    replace_pods(cluster, key, [lost_pod])
    other_pod = create_bound_pod(cluster, get_node_name(lost_pod), 8)
    assert find_wait(cluster, key).reason is WaitReason.INSUFFICIENT_CAPACITY
    assert cluster.sync_status(key).domain == "0"
    cluster.remove_pod(other_pod)
    assert list_ungating_selectors(cluster, key) == [{"rack": "0"}]
    create_bound_pod(cluster, get_node_name(lost_pod), 8)
    replace_pods(cluster, key)
    assert cluster.sync_status(key).domain == "1"
    assert list_ungating_selectors(cluster, key) == [{"rack": "1"}] * 3


def test_affinity_among_members_implies_within(create_racks):
    cluster = create_racks(2, 2)
    create_bound_pod(cluster, "a0-0", 8)
    key = submit_gang(cluster, 2, gpus=8, **build_affinity_options("podAffinity", "rack"))
    assert cluster.sync_status(key).domain == "1"


def test_anti_affinity_among_members_is_modeled(create_racks):
    cluster = create_racks(2, 2)
    by_node = build_affinity_options("podAntiAffinity", "kubernetes.io/hostname")
    by_rack = build_affinity_options("podAntiAffinity", "rack")
    assert len(set(list_admitted_nodes(cluster, submit_gang(cluster, 4, **by_node)))) == 4
    assert (
        find_wait(cluster, submit_gang(cluster, 3, namespace="b", **by_rack)).reason is WaitReason.TOO_LARGE
    )
    assert list_admitted_racks(cluster, submit_gang(cluster, 2, namespace="c", **by_rack)) == ["a0", "a1"]


@pytest.mark.parametrize(
    "options",
    [
        {"pod_spec": build_volumes_spec("data")},
        {"pod_spec": {"topologySpreadConstraints": [{"whenUnsatisfiable": "DoNotSchedule"}]}},
        build_affinity_options("podAntiAffinity", "rack", app="other"),
    ],
    ids=["volume", "spread", "anti-affinity to other pods"],
)
@pytest.mark.parametrize("unmodeled_index", [0, 1])
def test_gang_with_unmodeled_constraints_is_admitted_alone(cluster, options, unmodeled_index):
    cluster.api.create_object(build_storage_class("standard"))
    cluster.create_object(build_claim(storage_class="standard", access_mode="ReadWriteMany"))
    first, second = (
        submit_gang(cluster, 2, **options if index == unmodeled_index else {}) for index in range(2)
    )
    assert find_wait(cluster, second).reason is WaitReason.WAITING_FOR_SCHEDULER
    assert list_admitted_nodes(cluster, submit_gang(cluster, 2, gpus=None))
    start_group(cluster, first)
    assert list_admitted_nodes(cluster, second)
