"""Reservations for the queue head, and backfill around them."""

import itertools
import time

from benchmarks.replay.simulation import MusterPolicy, simulate_trace
from benchmarks.replay.trace import Job
from sandbox import manifests
from sandbox.api import assert_consistently, wait_until
from sandbox.namespace import is_bound, is_running
from tests.cluster.gangs import (
    assert_stays_gated,
    build_gang_job,
    get_name,
    get_node_names,
    get_phase,
    start_unqueued_job,
    wait_for_completion,
)
from webhook.api import names
from webhook.api.policy import parse_policy


def test_gang_is_not_starved_by_small_jobs(namespace):
    namespace.add_nodes(2, gpus=8)
    indexes = itertools.count()

    def submit_small_job():
        namespace.create(manifests.build_job(f"small-{next(indexes)}", gpus=1, run_seconds=2))

    for _ in range(16):
        submit_small_job()
        time.sleep(0.2)
    wide = namespace.create(build_gang_job("wide", 2, gpus=8))
    wait_until(
        lambda: submit_small_job() or len(namespace.list_pods(wide, is_running)) == 2, 25, interval=0.2
    )


def test_backfill_requires_end_before_reservation_starts(namespace):
    namespace.add_nodes(2, gpus=4)
    wait_for_completion(
        namespace, namespace.create(manifests.build_job("run-time-sample", gpus=2, run_seconds=0.1))
    )
    blocker = namespace.create(build_gang_job("blocker", 4, {"time-limit": "1h"}))
    namespace.wait_for_phase(blocker, "Running")
    head = namespace.create(build_gang_job("head", 8))
    new_namespace = namespace.create_sibling()
    no_estimate = new_namespace.create(manifests.build_job("no-estimate", gpus=1))
    too_long = namespace.create(manifests.build_job("too-long", gpus=1, settings={"time-limit": "2h"}))
    short = namespace.create(manifests.build_job("short", gpus=1, settings={"time-limit": "10m"}))
    estimated = namespace.create(manifests.build_job("estimated", gpus=2))
    (pod,) = namespace.wait_for_pods(short, 1, is_running)
    assert names.BACKFILL in pod["metadata"]["annotations"]
    namespace.wait_for_pods(estimated, 1, is_running)
    assert_stays_gated(new_namespace, no_estimate, 1, "behind")
    assert_stays_gated(namespace, too_long, 1, "behind")
    namespace.finish_pods()
    namespace.wait_for_pods(head, 8, is_running)


def test_queue_head_reserves_only_nodes_it_needs(namespace):
    nodes = namespace.add_nodes(3, gpus=2)
    for node, deadline_seconds in zip(nodes, (9000, 100, 5000), strict=True):
        start_unqueued_job(
            namespace,
            1,
            f"for-{deadline_seconds}",
            node_name=get_name(node),
            pod_spec={"activeDeadlineSeconds": deadline_seconds},
        )
    assert_stays_gated(namespace, namespace.create(manifests.build_job("head", gpus=2)), 1)
    later = namespace.create(manifests.build_job("later", 3, gpus=1))
    namespace.wait_for_gang(later, ready=2, gated=1)
    assert get_node_names(namespace.list_pods(later, is_bound)) == {get_name(nodes[0]), get_name(nodes[2])}


def test_replay_matches_cluster(namespace):
    """Simulated events are `step_seconds` apart, so that cluster latency cannot reorder them."""
    step_seconds, hour_seconds = 2, 3600
    trace = [
        Job(0, 4, 3 * step_seconds, "team", 9 * hour_seconds),
        Job(0, 8, 2 * step_seconds, "team", 2 * hour_seconds),
        Job(0, 24, step_seconds, "team", hour_seconds),
        Job(0, 8, step_seconds, "team", 20 * hour_seconds),
        Job(0, 2, step_seconds, "team", hour_seconds),
        Job(0, 8, step_seconds, "team", 3 * hour_seconds),
        Job(0, 1, step_seconds, "team", 30 * hour_seconds),
    ]
    starts = simulate_trace(trace, MusterPolicy(3, parse_policy(), limits=True))
    namespace.add_nodes(3, gpus=8)
    jobs = []
    for index, trace_job in enumerate(trace):
        settings = {"time-limit": f"{trace_job.limit}s"}
        jobs.append(
            namespace.create(
                build_gang_job(f"job-{index}", trace_job.pod_count, settings, gpus=trace_job.gpus_per_pod)
            )
        )
        namespace.wait_for_gang(jobs[-1], lambda gang: get_phase(gang) in ("Queued", "Running"))
    runs = list(
        zip(
            jobs,
            starts,
            [start.time + trace_job.seconds for trace_job, start in zip(trace, starts, strict=True)],
            strict=True,
        )
    )

    def group_jobs_by_node(placements):
        """Omit node names: the cluster frees identical nodes one at a time, so it may choose others."""
        return sorted(
            sorted(job for job, job_node in placements if job_node == node)
            for node in {node for _, node in placements}
        )

    def get_actual_colocation():
        return group_jobs_by_node(
            [
                (pod["metadata"]["labels"]["job-name"], pod["spec"]["nodeName"])
                for pod in namespace.list_pods(predicate=is_running)
            ]
        )

    for now in sorted({0, *(end for _, _, end in runs)}):
        for job in [job for job, _, end in runs if end == now]:
            namespace.finish_pods(job)
        expected = group_jobs_by_node(
            [
                (get_name(job), node)
                for job, start, end in runs
                if start.time <= now < end
                for node in start.nodes
            ]
        )
        wait_until(get_actual_colocation, predicate=expected.__eq__, description=f"{expected} at {now}")
        assert_consistently(get_actual_colocation, 0.5, predicate=expected.__eq__)
