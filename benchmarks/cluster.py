"""End-to-end workloads on a real control plane: without muster, with this checkout, and with a reference.

Each run starts a new control plane, so that objects from one run cannot slow down the next.
"""

import argparse
import collections
import contextlib
import math
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median
from typing import NamedTuple

from benchmarks import usage
from benchmarks.report import compute_percentile, run_scenarios
from sandbox import contention, manifests, previous, program
from sandbox.api import wait_until
from sandbox.binaries import ROOT
from sandbox.controlplane import ControlPlane
from sandbox.install import Installation
from sandbox.kubelet import FakeKubelet
from sandbox.timeline import PodTimeline

# This checkout must be no slower than this commit in the contention, burst and singles scenarios.
REFERENCE_COMMIT = "a1dc105"
GPUS_PER_NODE, GANG_SIZE, CLIENT_COUNT = 8, 8, 8
MAX_IDLE_MEMORY_MIB = 110
GANG_TIMEOUT_SECONDS = 60
# Longer than muster delays any status write, so that request counts include all of them.
QUIESCE_SECONDS = 5


@contextlib.contextmanager
def start_cluster(report, source):
    """Yield a client for an enabled namespace, the kubelet, and the `Installation` of `source`.

    If `source` is None, muster is not installed and the `Installation` is None.
    """
    with (
        ControlPlane(audit=True) as control_plane,
        FakeKubelet(control_plane.api) as kubelet,
        Installation(control_plane, direct=True, source=source)
        if source
        else contextlib.nullcontext() as muster,
    ):
        control_plane.api.create(manifests.build_namespace("bench"))
        time.sleep(QUIESCE_SECONDS)  # The controllers are still starting.
        yield control_plane.api.with_namespace("bench"), kubelet, muster
        if muster and "Traceback" in muster.read_logs():
            report.check_logs(muster)


def measure_round_robin(measure, sources, round_count):
    """Return a list of `round_count` results of `measure(source)` for each of `sources`.

    The order rotates each round, so that drift in machine speed affects all sources equally.
    """
    results, order = {source: [] for source in sources}, collections.deque(sources)
    for _ in range(round_count):
        for source in order:
            results[source].append(measure(source))
        order.rotate()
    return results.values()


def compute_median(field, runs):
    return median(getattr(run, field) for run in runs)


def compute_median_ratio(field, runs, baseline_runs):
    """Return the median over the rounds of `field` in `runs` divided by `field` in `baseline_runs`."""
    pairs = zip(runs, baseline_runs, strict=True)
    return median(getattr(run, field) / getattr(baseline, field) for run, baseline in pairs)


def print_comparison(report, title, field, runs, reference_runs, *, max_ratio=None):
    """Print the median seconds in `field` for this checkout and for the reference, and their ratio."""
    report.print_measurement(f"{REFERENCE_COMMIT}: {title}", compute_median(field, reference_runs), "s")
    report.print_measurement(f"muster: {title}", compute_median(field, runs), "s")
    ratio = compute_median_ratio(field, runs, reference_runs)
    report.print_measurement(f"  relative to {REFERENCE_COMMIT}", ratio, "times", limit=max_ratio)


def measure_contention(report, options):
    job_count = contention.JOB_COUNT
    report.start_section(f"Contention: {job_count} Jobs of {contention.PODS_PER_JOB} one-GPU pods on 8 GPUs")

    def run_contention(source):
        with start_cluster(report, source) as (api, kubelet, _):
            contention.add_nodes(kubelet)
            return contention.run_scenario(api)

    report.print_measurement("bare cluster: Jobs finished", run_contention(None).finished, f"of {job_count}")
    sources = [ROOT, previous.extract_source(REFERENCE_COMMIT)]
    runs, reference_runs = measure_round_robin(run_contention, sources, options.rounds)
    is_fifo = all((run.finished, run.order) == (job_count, contention.JOB_NAMES) for run in runs)
    report.record_check(f"muster: all {job_count} Jobs finish in submission order", is_fifo, runs)
    print_comparison(report, "until all Jobs have finished", "seconds", runs, reference_runs, max_ratio=1)


class BurstResult(NamedTuple):
    # From the first submission until every pod is bound.
    bound_seconds: float
    # From the first submission until every pod is bound and every Gang is written with the phase Running.
    written_seconds: float = 0
    cpu_seconds: float = 0
    request_counts: collections.Counter | None = None
    idle_memory_mib: float = 0


def wait_for_running_gangs(api, gang_count):
    """Wait until `gang_count` Gangs are Running. Uses a watch, since polling adds load and timing error."""
    names = set()
    for _, gang in api.watch("Gang", fields="status.phase=Running", timeout=GANG_TIMEOUT_SECONDS):
        names.add(gang["metadata"]["name"])
        if len(names) == gang_count:
            return
    raise TimeoutError(f"{len(names)} of {gang_count} Gangs were Running after {GANG_TIMEOUT_SECONDS} s")


def run_burst(report, source, job_count, pods_per_job):
    names, pod_count = [f"burst-{index}" for index in range(job_count)], job_count * pods_per_job
    settings = {"min-members": "all"} if pods_per_job > 1 else {}
    jobs = [manifests.build_job(name, pods_per_job, gpus=1, settings=settings) for name in names]
    with start_cluster(report, source) as (api, kubelet, muster):
        kubelet.add_nodes(math.ceil(pod_count / GPUS_PER_NODE), gpus=GPUS_PER_NODE)
        if muster:
            replica, audit_start = muster.wait_for_leader(), time.time()
            idle_memory_mib, cpu_start = replica.measure_pss_mib(), usage.measure_cpu_seconds(replica)
        with PodTimeline(api) as timeline, ThreadPoolExecutor(CLIENT_COUNT) as pool:
            start = time.monotonic()
            list(pool.map(api.create, jobs))
            wait_until(
                lambda: sum(len(timeline.bound_at[name]) for name in names),
                180,
                predicate=lambda bound_count: bound_count >= pod_count,
                description="every pod to be bound",
            )
        bound_seconds = max(max(timeline.bound_at[name].values()) for name in names) - start
        if not muster:
            return BurstResult(bound_seconds)
        wait_for_running_gangs(api, job_count)
        written_seconds = time.monotonic() - start
        time.sleep(QUIESCE_SECONDS)
        return BurstResult(
            bound_seconds=bound_seconds,
            written_seconds=written_seconds,
            cpu_seconds=usage.measure_cpu_seconds(replica) - cpu_start,
            request_counts=usage.count_requests(muster, audit_start),
            idle_memory_mib=idle_memory_mib,
        )


def compare_bursts(report, *, job_count, pods_per_job, round_count, target_field):
    """Compare this checkout with the bare cluster and the reference.

    `target_field` names the `BurstResult` duration that must not exceed the reference's.
    """
    bare_runs, runs, reference_runs = measure_round_robin(
        lambda source: run_burst(report, source, job_count, pods_per_job),
        [None, ROOT, previous.extract_source(REFERENCE_COMMIT)],
        round_count,
    )
    bare_seconds = compute_median("bound_seconds", bare_runs)
    report.print_measurement("bare cluster: until every pod is bound", bare_seconds, "s")
    for name, source_runs in ((REFERENCE_COMMIT, reference_runs), ("muster", runs)):
        ratio = compute_median_ratio("bound_seconds", source_runs, bare_runs)
        report.print_measurement(f"  {name} relative to the bare cluster", ratio, "times")
    for field, title in (
        ("bound_seconds", "until every pod is bound"),
        ("written_seconds", "until every pod is bound and every Gang is Running"),
        ("cpu_seconds", "CPU time"),
    ):
        max_ratio = 1 if field == target_field else None
        print_comparison(report, title, field, runs, reference_runs, max_ratio=max_ratio)
    idle_memory_mib = compute_median("idle_memory_mib", runs)
    report.print_measurement("idle memory (PSS)", idle_memory_mib, "MiB", limit=MAX_IDLE_MEMORY_MIB)
    print_request_counts(report, runs, job_count=round_count * job_count, pods_per_job=pods_per_job)


def print_request_counts(report, runs, *, job_count, pods_per_job):
    """Print muster's API requests per pod and per Job. `job_count` is the total over all `runs`."""
    counts, pod_count = (
        sum((run.request_counts for run in runs), collections.Counter()),
        job_count * pods_per_job,
    )
    pod_patches, status_patches = counts.pop(("patch", "pods"), 0), counts.pop(("patch", "pods/status"), 0)
    report.record_check("every pod was gated and ungated", pod_patches >= pod_count, f"{pod_patches} patches")
    report.print_measurement("writes per pod", (pod_patches + status_patches) / pod_count, limit=2)
    report.print_measurement(
        "other requests per Job, excluding the Lease", counts.total() / job_count, limit=4
    )
    for (verb, resource), count in counts.most_common():
        report.print_measurement(f"  {verb} {resource}", count / job_count)


def measure_burst(report, options):
    report.start_section(
        f"Burst: {options.jobs} Jobs of {GANG_SIZE} pods from {CLIENT_COUNT} clients, with capacity for all"
    )
    compare_bursts(
        report,
        job_count=options.jobs,
        pods_per_job=GANG_SIZE,
        round_count=options.rounds,
        target_field="bound_seconds",
    )


def measure_single_pod_jobs(report, options):
    job_count = 4 * options.jobs
    report.start_section(f"{job_count} single-pod Jobs from {CLIENT_COUNT} clients, with capacity for all")
    compare_bursts(
        report,
        job_count=job_count,
        pods_per_job=1,
        round_count=options.rounds,
        target_field="written_seconds",
    )


def measure_latency(report, options):
    job_count = 2 * options.jobs
    report.start_section(f"{job_count} single-pod Jobs at 5 per second, with capacity for all")
    with start_cluster(report, ROOT) as (api, kubelet, _), PodTimeline(api) as timeline:
        kubelet.add_nodes(job_count // GPUS_PER_NODE + 1, gpus=GPUS_PER_NODE)
        names = [f"single-{index}" for index in range(job_count)]
        for name in names:
            api.create(manifests.build_job(name, gpus=1))
            time.sleep(0.2)
        wait_until(
            lambda: all(timeline.released_at[name] for name in names), description="every pod to be ungated"
        )
    latencies_ms = [
        1000 * (released_at - timeline.first_seen_at[job_name][pod_name])
        for job_name in names
        for pod_name, released_at in timeline.released_at[job_name].items()
    ]
    title = "from a pod's creation until it is ungated"
    report.print_measurement(f"{title}, median", median(latencies_ms), "ms")
    report.print_measurement(f"{title}, p99", compute_percentile(latencies_ms, 99), "ms", limit=100)


SCENARIOS = {
    "contention": measure_contention,
    "burst": measure_burst,
    "singles": measure_single_pod_jobs,
    "latency": measure_latency,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SCENARIOS, default=list(SCENARIOS))
    parser.add_argument(
        "--jobs", type=int, default=100, help="Jobs in burst; singles runs 4 times as many, latency twice"
    )
    parser.add_argument("--rounds", type=int, default=3, help="runs per source; the median is reported")
    options = parser.parse_args()
    if min(options.jobs, options.rounds) < 1:
        parser.error("--jobs and --rounds must be at least 1")
    return run_scenarios(SCENARIOS, options)


if __name__ == "__main__":
    program.run_main(main)
