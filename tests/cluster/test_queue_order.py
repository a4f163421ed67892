"""Queue order: priority, creation time and fair sharing."""

import contextlib
import time

from sandbox import manifests
from sandbox.api import wait_until
from sandbox.namespace import is_bound, is_gated, is_running
from tests.cluster.gangs import (
    assert_stays_gated,
    build_gang_job,
    build_member_pod,
    get_group_name,
    get_name,
    get_release_order,
    set_gpu_limit,
    start_unqueued_job,
    wait_for_completion,
)
from tests.kinds import children
from tests.kinds import manifests as kinds
from tests.kinds.submit import submit_workload


def test_priority_precedes_creation_time(namespace, priority_class_factory):
    namespace.add_nodes(1, gpus=2)
    blocker = start_unqueued_job(namespace, 2)
    early = namespace.create(build_gang_job("early", 2, run_seconds=0.1))
    urgent = namespace.create(
        build_gang_job("urgent", 2, run_seconds=0.1, priority_class=priority_class_factory("Never"))
    )
    assert_stays_gated(namespace, urgent, 2, "Insufficient nvidia.com/gpu: requested 2, free 0")
    namespace.finish_pods(blocker)
    wait_for_completion(namespace, early)
    assert get_release_order(namespace) == ["urgent"] * 2 + ["early"] * 2


def test_queue_head_blocks_only_work_for_same_gpus(namespace):
    for zone in ("a", "b"):
        namespace.add_nodes(1, gpus=6, labels={"zone": zone})
    zone_a, zone_b = ({"node_selector": {"zone": zone}} for zone in ("a", "b"))
    start_unqueued_job(namespace, 1, **zone_a)
    head = namespace.create(build_gang_job("head", 6, cpu=1, **zone_a))
    competitor = namespace.create(build_gang_job("competitor", 2, **zone_a))
    assert_stays_gated(namespace, competitor, 2, "behind an earlier entry")

    for manifest, pod_count in [
        (build_gang_job("cpu-only", 3, gpus=None, cpu=1, **zone_a), 3),
        (build_gang_job("other-pool", 6, **zone_b), 6),
        (manifests.build_job("opted-out", 2, gpus=1, settings={"queue": False}, **zone_a), 2),
    ]:
        namespace.wait_for_pods(namespace.create(manifest), pod_count, is_running)
    assert set(get_release_order(namespace)) == {"cpu-only", "other-pool"}
    assert_stays_gated(namespace, head, 6)


def test_large_gang_keeps_position_during_pod_creation(namespace):
    namespace.add_nodes(2, gpus=30)
    large = namespace.create(build_gang_job("large", 60))
    small = namespace.create(build_gang_job("small", 2))
    namespace.wait_for_pods(large, 60, is_bound)
    assert_stays_gated(namespace, small, 2)


def test_spec_priority_reorders_queued_gang(namespace):
    namespace.add_nodes(1, gpus=2)
    blocker = start_unqueued_job(namespace, 2)
    _, second = (namespace.create(build_gang_job(name, 2)) for name in ("first", "second"))
    namespace.api.patch(namespace.wait_for_gang(second, position=2), {"spec": {"priority": 1}})
    namespace.wait_for_gang(second, position=1, priority=1)
    namespace.finish_pods(blocker)
    namespace.wait_for_pods(second, 2, is_running)


def test_high_priority_gang_precedes_single_pods(namespace, priority_class_factory):
    namespace.add_nodes(1, gpus=2)
    blocker = start_unqueued_job(namespace, 2)
    single = namespace.create(manifests.build_job("single", 2, gpus=1))
    urgent = namespace.create(build_gang_job("urgent", 2, priority_class=priority_class_factory("Never")))
    assert_stays_gated(namespace, urgent, 2)
    namespace.finish_pods(blocker)
    namespace.wait_for_pods(urgent, 2, is_running)
    assert_stays_gated(namespace, single, 2)


def test_fair_order_keeps_usage_across_leader_change(cluster_factory):
    cluster = cluster_factory()
    muster = cluster.install_muster({"order": "fair", "drain": "1s"}, direct=True)
    with contextlib.closing(cluster.create_namespace()) as heavy_namespace:
        heavy_namespace.add_nodes(1, gpus=2)
        light_namespace, third_namespace = heavy_namespace.create_sibling(), heavy_namespace.create_sibling()
        wait_for_completion(
            heavy_namespace, heavy_namespace.create(manifests.build_job("past", gpus=2, run_seconds=1))
        )
        blocker = start_unqueued_job(third_namespace, 2)
        wait_until(
            lambda: (
                third_namespace.name
                in muster.api.get("ConfigMap", "muster-usage").get("data", {}).get("usage.json", "")
            )
        )
        job_array = heavy_namespace.create(manifests.build_job("array", 50, gpus=2))
        heavy_namespace.wait_for_pods(job_array, 50, is_gated)
        muster.restart_replicas()
        muster.wait_for_webhook()
        single_job = light_namespace.create(manifests.build_job("single", gpus=2))
        assert_stays_gated(light_namespace, single_job, 1)
        third_namespace.finish_pods(blocker)
        light_namespace.wait_for_pods(single_job, 1, is_running)
        assert get_release_order(heavy_namespace) == ["past"]


def test_slowly_created_bare_pods_keep_queue_position(namespace):
    namespace.add_nodes(1, gpus=3)
    namespace.create(build_member_pod("slow", 3))
    later = namespace.create(build_gang_job("later", 2))
    for _ in range(2):
        time.sleep(1.5)
        assert namespace.list_pods(predicate=is_bound) == []
        namespace.create(build_member_pod("slow", 3))
    namespace.wait_for_pods("slow", 3, is_running)
    namespace.finish_pods("slow")
    namespace.wait_for_pods(later, 2, is_running)


def test_later_jobset_stage_keeps_workload_queue_position(namespace):
    namespace.add_nodes(1, gpus=3)
    blocker = start_unqueued_job(namespace, 1)
    trainers = kinds.build_replicated_job(
        "trainers", 1, 3, dependsOn=[{"name": "init", "status": "Complete"}]
    )
    set_gpu_limit(trainers["template"]["spec"]["template"])
    jobset, init = submit_workload(
        namespace, kinds.build_jobset(kinds.build_replicated_job("init"), trainers)
    )
    group = get_group_name(namespace.wait_for_pods(init, 1, is_running)[0])
    younger = namespace.create(build_gang_job("younger", 3))
    namespace.finish_pods(init)
    (stage,) = map(namespace.create, children.build_jobset_jobs(jobset, [trainers]))
    assert_stays_gated(namespace, group, 3, "Insufficient nvidia.com/gpu: requested 3, free 2")
    namespace.finish_pods(blocker)
    namespace.wait_for_pods(stage, 3, is_running)
    namespace.wait_for_phase(group, "Running")
    assert_stays_gated(namespace, younger, 3)


def test_member_with_node_name_does_not_bypass_priority(namespace, priority_class_factory):
    (node,) = namespace.add_nodes(1, gpus=2)
    blocker = start_unqueued_job(namespace, 2)
    urgent = namespace.create(build_gang_job("urgent", 2, priority_class=priority_class_factory("Never")))
    namespace.create(build_member_pod("pinned", 3, gpus=None, node_name=get_name(node)))
    for _ in range(2):
        namespace.create(build_member_pod("pinned", 3))
    namespace.wait_for_phase("pinned", "Queued")
    namespace.finish_pods(blocker)
    namespace.wait_for_pods(urgent, 2, is_running)
    assert len(namespace.list_pods("pinned", is_gated)) == 2


def test_edit_to_created_at_is_reverted(namespace):
    namespace.add_nodes(1, gpus=2)
    blocker = start_unqueued_job(namespace, 2)
    first, second = (namespace.create(build_gang_job(name, 2)) for name in ("first", "second"))
    gang = assert_stays_gated(namespace, second, 2)
    namespace.api.patch(gang, {"spec": {"createdAt": "2001-01-01T00:00:00.000000Z"}})
    namespace.finish_pods(blocker)
    namespace.wait_for_pods(first, 2, is_running)
    namespace.wait_for_gang(second, lambda current: current["spec"] == gang["spec"])
