"""muster on a large cluster, with a very large gang, and under many concurrent clients.

--fraction 1 is 1,000 nodes in racks, over 30,000 pods, and 5,000 queued gangs with distinct requests.
"""

import argparse
import collections
import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from statistics import median
from typing import NamedTuple

import urllib3

from benchmarks import population, usage
from benchmarks.admission_client import AdmissionClient, encode_review
from benchmarks.population import (
    PODS_PER_GANG,
    QUEUED_GANGS_PER_NODE,
    RUNNING_GANGS_PER_NODE,
    Population,
    SimulatedJob,
    map_concurrently,
)
from benchmarks.report import Report, compute_percentile
from sandbox import program
from sandbox.api import TRANSIENT_ERRORS, wait_until
from sandbox.controlplane import ControlPlane
from sandbox.install import NAME, Installation
from sandbox.namespace import GROUP_LABEL, GROUP_SIZE_KEY, is_gated
from sandbox.timeline import PodTimeline


class Targets(NamedTuple):
    memory_mib: int
    # From freeing capacity until the next gang is ungated, at p99.
    release_ms: int
    # These two have no target above `BASE_NODE_COUNT`.
    sync_seconds: int | None = None
    event_loop_lag_ms: int | None = None


BASE_NODE_COUNT = 1000
BASE_TARGETS = Targets(memory_mib=220, release_ms=250, sync_seconds=15, event_loop_lag_ms=100)
# Kubernetes supports up to 5,000 nodes and 150,000 pods, which is --fraction 5.
MAX_NODE_COUNT = 5000
LARGE_CLUSTER_TARGETS = Targets(memory_mib=600, release_ms=1000)
# The limit on cost growth from `BASE_NODE_COUNT` to `MAX_NODE_COUNT`. Between other sizes it is linear.
MAX_LARGE_CLUSTER_GROWTH = 6
# Longer than muster delays any status write.
QUIESCE_SECONDS = 5


@contextlib.contextmanager
def start_cluster(report):
    """Yield a client and the `Installation`, on a control plane without a scheduler or controllers."""
    with (
        ControlPlane(scheduler=False, controller_manager=False, audit=True) as control_plane,
        Installation(control_plane, {"drain": "1s"}, direct=True) as muster,
    ):
        yield control_plane.api, muster
        report.check_logs(muster)


def wait_for_steady_state(api, node_count):
    """Wait until every Gang of the `Population` has its expected phase and no new Events are created."""
    expected = {"Running": RUNNING_GANGS_PER_NODE * node_count, "Queued": QUEUED_GANGS_PER_NODE * node_count}
    wait_until(
        lambda: collections.Counter(gang.get("status", {}).get("phase") for gang in api.list("Gang")),
        600,
        predicate=lambda phase_counts: phase_counts == expected,
        description=f"the Gang phase counts {expected}",
        interval=10,
    )

    def is_event_count_stable():
        event_count = len(api.list("Event"))
        time.sleep(QUIESCE_SECONDS)
        return len(api.list("Event")) == event_count

    wait_until(is_event_count_stable, 300, description="the Event count to stop changing")


def measure_idle_usage(report, muster, seconds):
    replica, start = muster.wait_for_leader(), time.time()
    cpu_start = usage.measure_cpu_seconds(replica)
    time.sleep(seconds)
    cpu_percent = 100 * (usage.measure_cpu_seconds(replica) - cpu_start) / seconds
    report.print_measurement(f"idle for {seconds} s: CPU", cpu_percent, "% core", limit=2)
    write_counts = usage.count_writes(muster, start)
    report.record_check("idle: no writes except to the Lease", not write_counts, write_counts)


def measure_failover(report, muster, pod, targets):
    """Replace the leader, and send reviews of `pod` to the new one during its initial list."""
    muster.wait_for_leader().stop()
    start, body, results = time.time(), encode_review(pod), []
    replica = muster.start_replica()
    client = AdmissionClient(muster, replica)

    def send_reviews_and_check_sync():
        for _ in range(10):
            results.append(client.send_review("/mutate", body))
            time.sleep(0.005)
        return replica.fetch_metric("muster_caught_up")

    wait_until(send_reviews_and_check_sync, 180, description="the new leader to sync", interval=0)
    end, cpu_seconds = time.time(), usage.measure_cpu_seconds(replica)
    acquired_at = datetime.fromisoformat(muster.api.get("Lease", NAME)["spec"]["acquireTime"]).timestamp()
    sync_seconds = end - acquired_at
    report.print_measurement(
        "new leader: from acquiring the Lease until synced", sync_seconds, "s", limit=targets.sync_seconds
    )
    report.print_measurement("new leader: from process start until synced", end - start, "s")
    p99_ms = compute_percentile([result.latency_ms for result in results], 99)
    report.print_measurement(f"admission during the sync, p99 of {len(results)}", p99_ms, "ms", limit=25)
    are_labelled = all(GROUP_LABEL in result.compute_patched_labels(pod) for result in results)
    report.record_check("each of those responses sets the group label", are_labelled)
    time.sleep(QUIESCE_SECONDS)
    write_counts = usage.count_writes(muster, start)
    report.record_check("new leader: no writes except to the Lease", not write_counts, write_counts)
    memory_mib = replica.measure_pss_mib()
    report.print_measurement("new leader: memory (PSS)", memory_mib, "MiB", limit=targets.memory_mib)
    return {"new leader: sync time": sync_seconds, "new leader: CPU time": cpu_seconds}


def measure_release_latency(jobs, timeline):
    """Complete the oldest GPU Job of the `Population` `jobs`, start the queue head, and enqueue a new Job.

    Return the milliseconds from that completion until the queue head's first and last pod are ungated.
    """
    completing_job, next_job = jobs.running_gpu_jobs.popleft(), jobs.queued_jobs.popleft()
    for index in range(1, PODS_PER_GANG):
        completing_job.set_pod_status(index, population.SUCCEEDED_STATUS)
    time.sleep(0.1)
    start = time.monotonic()
    completing_job.set_pod_status(0, population.SUCCEEDED_STATUS)
    release_times = timeline.released_at[next_job.name]
    wait_until(
        lambda: len(release_times) == PODS_PER_GANG,
        description=f"the pods of {next_job.name} to be ungated",
        interval=0.02,
    )
    next_job.start_pods(completing_job.node_names)
    jobs.running_gpu_jobs.append(next_job)
    jobs.enqueue_job()
    return 1000 * (min(release_times.values()) - start), 1000 * (max(release_times.values()) - start)


@contextlib.contextmanager
def probe_event_loop_lag(replica):
    """Yield a list that collects the latencies, in ms, of HTTP requests to the controller's process.

    A request waits until the controller yields, so its latency is an upper bound on that wait.
    """
    latencies_ms, stop_event = [], threading.Event()

    def send_probes():
        while not stop_event.wait(0.02):
            start = time.monotonic()
            # The only path on the metrics port that does not collect the metrics.
            urllib3.request("GET", f"http://{replica.host}:{replica.metrics_port}/favicon.ico")
            latencies_ms.append(1000 * (time.monotonic() - start))

    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(send_probes)
        try:
            yield latencies_ms
        finally:
            stop_event.set()
        future.result()


def measure_releases(report, muster, jobs, sample_count, targets):
    replica = muster.wait_for_leader()
    cpu_start = usage.measure_cpu_seconds(replica)
    with PodTimeline(muster.control_plane.api) as timeline, probe_event_loop_lag(replica) as lags_ms:
        samples = [measure_release_latency(jobs, timeline) for _ in range(sample_count)]
    cpu_ms = 1000 * (usage.measure_cpu_seconds(replica) - cpu_start) / sample_count
    first_pod_ms, last_pod_ms = zip(*samples, strict=True)
    report.print_measurement(
        "freed capacity until the next gang's first pod, median", median(first_pod_ms), "ms"
    )
    for title, latencies_ms in (("its first pod", first_pod_ms), (f"all {PODS_PER_GANG} pods", last_pod_ms)):
        p99_ms = compute_percentile(latencies_ms, 99)
        report.print_measurement(
            f"freed capacity until {title}, p99 of {sample_count}", p99_ms, "ms", limit=targets.release_ms
        )
    report.print_measurement("CPU time to complete one gang, start one and enqueue one", cpu_ms, "ms")
    report.print_measurement("maximum event loop lag", max(lags_ms), "ms", limit=targets.event_loop_lag_ms)
    report.print_measurement("memory (PSS)", replica.measure_pss_mib(), "MiB", limit=targets.memory_mib)
    premature_names = [job.name for job in jobs.queued_jobs if timeline.released_at[job.name]]
    report.record_check(
        "no gang is ungated out of order or without free capacity",
        min(first_pod_ms) > 0 and not premature_names,
        premature_names[:5],
    )
    return {"release latency": median(first_pod_ms), "CPU time per gang": cpu_ms}


def measure_population(report, node_count, options):
    """Measure a cluster of `node_count` nodes. Return, by name, the costs whose growth is limited."""
    targets = BASE_TARGETS if node_count <= BASE_NODE_COUNT else LARGE_CLUSTER_TARGETS
    report.start_section(
        f"{node_count:,} nodes, {RUNNING_GANGS_PER_NODE * node_count * PODS_PER_GANG:,} running pods, "
        f"{QUEUED_GANGS_PER_NODE * node_count:,} queued gangs"
    )
    with start_cluster(report) as (api, muster):
        start = time.monotonic()
        jobs = Population(api, node_count, full_size_count=options.samples)
        wait_for_steady_state(api, node_count)
        report.print_measurement("time to populate the cluster", time.monotonic() - start, "s")
        memory_mib = muster.wait_for_leader().measure_pss_mib()
        report.print_measurement("memory (PSS) once populated", memory_mib, "MiB", limit=targets.memory_mib)
        measure_idle_usage(report, muster, options.idle_seconds)
        costs = {"memory": memory_mib}
        costs |= measure_failover(report, muster, jobs.queued_jobs[0].build_pod(PODS_PER_GANG), targets)
        return costs | measure_releases(report, muster, jobs, options.samples, targets)


def measure_cluster_sizes(report, options):
    # With a multiple of 5 nodes, the GPU count is a multiple of `PODS_PER_GANG`.
    node_counts = sorted({5 * max(1, round(BASE_NODE_COUNT * fraction / 5)) for fraction in options.fraction})
    costs = [measure_population(report, node_count, options) for node_count in node_counts]
    if len(node_counts) > 1:
        smallest, largest = node_counts[0], node_counts[-1]
        is_base_to_max = (smallest, largest) == (BASE_NODE_COUNT, MAX_NODE_COUNT)
        limit = MAX_LARGE_CLUSTER_GROWTH if is_base_to_max else largest / smallest
        report.start_section(f"Growth from {smallest:,} to {largest:,} nodes")
        for name, cost in costs[0].items():
            report.print_measurement(name, costs[-1][name] / cost, "times", limit=limit)


def measure_large_gangs(report, sizes):
    report.start_section("One large gang within a zone, from its last pod's creation until all are ungated")
    durations = []
    for size in sizes:
        with start_cluster(report) as (api, _):
            population.create_namespaces(api)
            population.create_nodes(api, 3 * (size // population.GPUS_PER_NODE + population.NODES_PER_RACK))
            job = SimulatedJob(api, 0, size, settings={"within": population.ZONE_LABEL})
            durations.append(measure_ungate_seconds(job))
            report.print_measurement(f"{size:,} pods", durations[-1], "s")
    report.print_measurement("growth", durations[1] / durations[0], "times", limit=sizes[1] / sizes[0])


def measure_ungate_seconds(job):
    map_concurrently(job.create_pod, range(1, job.size))
    time.sleep(2)
    with PodTimeline(job.api) as timeline:
        assert all(map(is_gated, job.api.list("Pod"))), f"incomplete gang {job.name} has an ungated pod"
        start, release_times = time.monotonic(), timeline.released_at[job.name]
        job.create_pod(0)
        wait_until(
            lambda: len(release_times),
            120,
            predicate=lambda count: count == job.size,
            description=f"{job.size} ungated pods",
        )
    return max(release_times.values()) - start


def measure_concurrent_clients(report, client_count):
    report.start_section(
        f"{client_count} concurrent clients, each creating the {PODS_PER_GANG} pods of a Job"
    )
    latencies_ms, errors, unmutated_names = [], [], []
    barrier = threading.Barrier(client_count, timeout=60)

    def create_pods(job):
        barrier.wait()
        for index in range(PODS_PER_GANG):
            start = time.monotonic()
            try:
                pod = job.create_pod(index)
            except TRANSIENT_ERRORS as error:
                errors.append(error)
                continue
            latencies_ms.append(1000 * (time.monotonic() - start))
            labels = pod["metadata"]["labels"]
            has_labels = GROUP_LABEL in labels and labels.get(GROUP_SIZE_KEY) == str(PODS_PER_GANG)
            if not (has_labels and is_gated(pod)):
                unmutated_names.append(pod["metadata"]["name"])

    with start_cluster(report) as (api, _):
        population.create_namespaces(api)
        map_concurrently(
            create_pods, [SimulatedJob(api, index) for index in range(client_count)], client_count
        )
        report.record_check("no create request fails", not errors, f"{len(errors)}, such as {errors[:1]}")
        report.record_check(
            "every pod has its labels and its gate",
            not unmutated_names,
            f"{len(unmutated_names)} do not, such as {unmutated_names[:3]}",
        )
        p99_ms = compute_percentile(latencies_ms or [0], 99)
        report.print_measurement("pod creation through the API server, p99", p99_ms, "ms")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["population", "gang", "clients"])
    parser.add_argument(
        "--fraction", type=float, nargs="+", default=[0.1, 1], help="cluster sizes, in units of 1,000 nodes"
    )
    parser.add_argument("--samples", type=int, default=100, help="number of times that capacity is freed")
    parser.add_argument("--idle-seconds", type=int, default=30)
    parser.add_argument("--gang-sizes", type=int, nargs=2, default=[200, 2000])
    parser.add_argument("--clients", type=int, default=200)
    options = parser.parse_args()
    if min(options.samples, options.idle_seconds, options.clients, min(options.gang_sizes) - 1) < 1:
        parser.error(
            "--samples, --idle-seconds and --clients must be at least 1, and --gang-sizes at least 2"
        )
    report = Report()
    if options.only in (None, "population"):
        measure_cluster_sizes(report, options)
    if options.only in (None, "gang"):
        measure_large_gangs(report, options.gang_sizes)
    if options.only in (None, "clients"):
        measure_concurrent_clients(report, options.clients)
    return report.exit_code


if __name__ == "__main__":
    program.run_main(main)
