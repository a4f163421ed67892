"""Invalid objects and failing writes in one group or namespace do not block muster or other gangs."""

import pytest

from sandbox import manifests
from sandbox.api import ApiError, wait_until
from sandbox.namespace import GROUP_LABEL, GROUP_SIZE_KEY, is_gated, is_running
from tests.cluster.gangs import (
    MISSING_CLAIM_SPEC,
    UNBLOCK_TIMEOUT_SECONDS,
    assert_stays_gated,
    build_gang_job,
    build_member_pod,
    get_name,
    reject_writes,
)


def test_rejected_gang_creation_does_not_block_queue(namespace, muster_log):
    muster_log.allow_pattern("refused by the test")
    namespace.add_nodes(1, gpus=2)
    with reject_writes(
        namespace, "CREATE", "gangs", match_expression="object.metadata.name.startsWith('rejected')"
    ):
        rejected = namespace.create(build_gang_job("rejected", 2, gpus=1))
        namespace.wait_for_event(rejected, "FailedCreate", "Cannot create the Gang")
        later = namespace.create(build_gang_job("later", 2, gpus=1))
        namespace.wait_for_pods(later, 2, is_running)
    namespace.finish_pods(later)
    namespace.wait_for_pods(rejected, 2, is_running, timeout=60)


def test_oversized_group_is_rejected_or_ignored(namespace):
    namespace.add_nodes(1, gpus=2)
    for manifest in (
        manifests.build_pod(labels={GROUP_LABEL: "x", GROUP_SIZE_KEY: "2000000000"}),
        build_gang_job("huge", 2_000_000_000),
    ):
        with pytest.raises(ApiError, match="100000"):
            namespace.create(manifest)
    scaled_job = namespace.create(build_gang_job("scaled", 2, suspend=True, completions=2_000_000_000))
    with pytest.raises(ApiError, match="100000"):
        namespace.api.patch(scaled_job, {"spec": {"parallelism": 2_000_000_000}})
    # A pod that has a controller is not validated.
    owner = namespace.create(manifests.build_object("v1", "ConfigMap", "owner"))
    namespace.create(
        manifests.build_pod(owner=owner, labels={GROUP_LABEL: "x", GROUP_SIZE_KEY: "2000000000"})
    )
    namespace.wait_for_pods(namespace.create(build_gang_job("next", 2)), 2, is_running)


def test_long_owner_chain_in_disabled_namespace_is_harmless(namespace):
    disabled_namespace, owner = namespace.create_sibling(enabled=False), None
    owner_chain = []
    for _ in range(520):
        owner_chain.append(
            owner := disabled_namespace.create(manifests.build_pod(owner=owner, gates=["example.com/other"]))
        )
    disabled_namespace.api.patch(
        owner_chain[0], {"metadata": {"annotations": {"muster.dev/min-members": "2"}}}
    )
    namespace.add_nodes(1, gpus=2)
    namespace.wait_for_pods(namespace.create(build_gang_job("next", 2)), 2, is_running)
    disabled_namespace.api.send_request("DELETE", disabled_namespace.api.build_path("Pod", collection=True))


def test_deeply_nested_object_does_not_break_watches(namespace):
    fields = {}
    for _ in range(4000):
        fields = {"f:a": fields}
    entry = {"manager": "deep", "operation": "Update", "fieldsType": "FieldsV1", "fieldsV1": fields}
    namespace.add_nodes(1, gpus=4)
    job = namespace.create(build_gang_job("deep", 2))
    for obj in (job, namespace.wait_for_pods(job, 2, is_running)[0]):
        entries = [entry | {"apiVersion": obj["apiVersion"]}]
        stored = namespace.api.patch(obj, {"metadata": {"managedFields": entries}})
        assert stored["metadata"]["managedFields"][0]["manager"] == "deep"
    namespace.wait_for_pods(namespace.create(build_gang_job("next", 2)), 2, is_running)
    namespace.finish_pods(job)
    namespace.wait_for_phase(job, "Succeeded")


def test_rejected_pod_updates_do_not_block_other_namespace(namespace, muster, muster_log):
    muster_log.allow_pattern("refused by the test")
    namespace.add_nodes(2, gpus=4)
    other_namespace, replica = namespace.create_sibling(), muster.wait_for_leader()
    with reject_writes(namespace, "UPDATE", "pods"):
        rejected = namespace.create(build_gang_job("rejected", 6))
        namespace.wait_for_phase(rejected, "Queued", "refused by the test")
        other_namespace.wait_for_pods(
            other_namespace.create(build_gang_job("later", 8)), 8, is_running, UNBLOCK_TIMEOUT_SECONDS
        )
        assert replica.fetch_metric("muster_unexplained_gated_pods") >= 6
        assert replica.fetch_metric("muster_failing_groups") >= 1
    assert_stays_gated(namespace, rejected, 6, "Insufficient nvidia.com/gpu: requested 6, free 0")
    other_namespace.finish_pods()
    namespace.wait_for_pods(rejected, 6, is_running)


def test_rejected_status_write_leaves_no_nominations(namespace, muster_log):
    muster_log.allow_pattern("refused by the test")
    namespace.add_nodes(2, gpus=4)
    other_namespace = namespace.create_sibling()
    with reject_writes(namespace, "UPDATE", "gangs/status"):
        rejected = namespace.create(build_gang_job("rejected", 6))
        namespace.wait_for_pods(rejected, 6, is_gated)
        other_namespace.wait_for_pods(
            other_namespace.create(build_gang_job("later", 8)), 8, is_running, UNBLOCK_TIMEOUT_SECONDS
        )
        assert [
            pod["status"].get("nominatedNodeName") for pod in namespace.list_pods(rejected, is_gated)
        ] == [None] * 6
    other_namespace.finish_pods()
    namespace.wait_for_pods(rejected, 6, is_running, 45)


@pytest.mark.parametrize("preemption_policy", ["PreemptLowerPriority", "Never"])
def test_gang_with_missing_pvc_does_not_block_queue(namespace, priority_class_factory, preemption_policy):
    namespace.add_nodes(2, gpus=4)
    unschedulable = namespace.create(
        build_gang_job(
            "unschedulable",
            6,
            pod_spec=MISSING_CLAIM_SPEC,
            priority_class=priority_class_factory(preemption_policy),
        )
    )
    other_namespace = namespace.create_sibling()
    other_namespace.wait_for_pods(
        other_namespace.create(build_gang_job("later", 8)), 8, is_running, UNBLOCK_TIMEOUT_SECONDS
    )
    namespace.wait_for_phase(unschedulable, "Queued", "PersistentVolumeClaim missing does not exist")


def test_unschedulable_pod_and_churn_do_not_block_gang(namespace):
    namespace.add_nodes(1, gpus=8)
    (cpu_node,) = namespace.add_nodes(1)
    disabled_namespace = namespace.create_sibling(enabled=False)
    disabled_namespace.create(manifests.build_pod(gpus=1, pod_spec=MISSING_CLAIM_SPEC))
    job = namespace.create(build_gang_job("wide", 8))

    def create_pod_and_check_gang():
        disabled_namespace.create(manifests.build_pod(node_name=get_name(cpu_node), run_seconds=0.1))
        return len(namespace.list_pods(job, is_running)) == 8

    wait_until(create_pod_and_check_gang, UNBLOCK_TIMEOUT_SECONDS, interval=0.3)


def test_replacing_pods_does_not_extend_incomplete_reservation(namespace):
    namespace.add_nodes(1, gpus=4)
    namespace.create(build_member_pod("incomplete", 4))
    last_pod = namespace.create(build_member_pod("incomplete", 4))
    other_namespace = namespace.create_sibling()
    later = other_namespace.create(build_gang_job("later", 4))

    def replace_pod_and_check_gang():
        nonlocal last_pod
        namespace.api.delete(last_pod)
        last_pod = namespace.create(build_member_pod("incomplete", 4))
        return len(other_namespace.list_pods(later, is_running)) == 4

    wait_until(replace_pod_and_check_gang, UNBLOCK_TIMEOUT_SECONDS, interval=2)
