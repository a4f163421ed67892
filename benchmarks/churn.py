"""Detects resource leaks in muster while workloads are created, finish and are deleted at a constant rate."""

import argparse
import collections
import itertools
import random
import time
from statistics import median
from typing import NamedTuple

from benchmarks import usage
from benchmarks.campaign import invariants, workloads
from benchmarks.report import Report
from sandbox import program
from sandbox.autoscaler import FakeAutoscaler
from sandbox.contention import find_terminal_condition
from sandbox.controlplane import ControlPlane
from sandbox.install import Installation
from sandbox.kubelet import FakeKubelet


class Tolerance(NamedTuple):
    """The growth that counts as noise: `absolute`, plus `relative` times the initial value."""

    absolute: float
    relative: float = 0


NAMESPACE = "churn"
# Small enough that gangs often queue.
NODE_COUNT = 4
WORKLOAD_LIFETIME_SECONDS = 30
SAMPLE_COUNT = 120
WARM_UP_FRACTION = 1 / 3
# PSS also changes when other processes map or unmap muster's shared libraries, so RSS has the strict limit.
PROCESS_TOLERANCES = {
    "PSS MiB": Tolerance(absolute=2, relative=0.1),
    "RSS MiB": Tolerance(absolute=2, relative=0.01),
    "threads": Tolerance(absolute=2),
    "file descriptors": Tolerance(absolute=4),
}
CACHE_TOLERANCE = Tolerance(absolute=10, relative=0.25)
# The workload types whose Jobs must finish within `WORKLOAD_LIFETIME_SECONDS`.
FINISHING_TYPES = ("gang", "single", "urgent", "within", "named", "provisioned")


def sample_usage(replica):
    processes = usage.list_processes(replica)
    process_usage = {
        "PSS MiB": replica.measure_pss_mib(),
        "RSS MiB": sum(process.memory_info().rss for process in processes) / 2**20,
        "threads": sum(process.num_threads() for process in processes),
        "file descriptors": sum(process.num_fds() for process in processes),
    }
    cache_sizes = collections.Counter()
    for labels, value in replica.fetch_metrics().get("muster_cache_entries", []):
        cache_sizes[f"cache {labels['cache']}"] += value
    return process_usage | cache_sizes


def print_sample(sample, elapsed_seconds):
    process_usage = ", ".join(f"{name} {sample[name]:.1f}" for name in PROCESS_TOLERANCES)
    entry_count = sum(value for name, value in sample.items() if name not in PROCESS_TOLERANCES)
    print(f"{elapsed_seconds / 60:6.1f} min: {process_usage}, cache entries {entry_count:.0f}")


def run_churn(api, replica, workload_count, rate):
    """Create `workload_count` workloads at `rate` per second, and delete each after its lifetime.

    Return the usage samples, and the keys of the workloads that should have finished before their deletion
    but had not.
    """
    start, live_workloads, samples, unfinished_keys = time.monotonic(), collections.deque(), [], []
    generator = workloads.generate_workloads(random.Random(1))
    for index, workload in enumerate(itertools.islice(generator, workload_count)):
        time.sleep(max(0, start + index / rate - time.monotonic()))
        workload.create(api)
        live_workloads.append((time.monotonic(), workload))
        while time.monotonic() - live_workloads[0][0] > WORKLOAD_LIFETIME_SECONDS:
            _, expired = live_workloads.popleft()
            if expired.type in FINISHING_TYPES and not all(
                find_terminal_condition(api.get(job)) for job in expired.objects
            ):
                unfinished_keys.append(expired.key)
            expired.delete(api)
        if index >= len(samples) * workload_count / SAMPLE_COUNT:
            samples.append(sample_usage(replica))
            if len(samples) % 10 == 1:
                print_sample(samples[-1], time.monotonic() - start)
    for _, workload in live_workloads:
        workload.delete(api)
    return samples, unfinished_keys


def check_growth(report, samples):
    report.start_section("After warm-up: the median of the first quarter of the samples, then of the last")
    steady_samples = samples[int(len(samples) * WARM_UP_FRACTION) :]
    window_size = max(1, len(steady_samples) // 4)
    for name in samples[-1]:
        values = [sample.get(name, 0) for sample in steady_samples]
        initial, final = median(values[:window_size]), median(values[-window_size:])
        tolerance = PROCESS_TOLERANCES.get(name, CACHE_TOLERANCE)
        limit = initial * (1 + tolerance.relative) + tolerance.absolute
        title = f"{name}: {initial:.1f}, then {final:.1f} (limit {limit:.1f})"
        report.record_check(title, final <= limit, "growth exceeds the tolerance")
    report.record_check("muster exports muster_cache_entries", len(samples[-1]) > len(PROCESS_TOLERANCES))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--rate", type=float, default=1, help="new workloads per second")
    options = parser.parse_args()
    if min(options.minutes, options.rate) <= 0:
        parser.error("--minutes and --rate must be greater than 0")
    report, workload_count = Report(), max(1, round(options.minutes * 60 * options.rate))
    with ControlPlane() as control_plane, FakeKubelet(control_plane.api):
        api = control_plane.api.with_namespace(NAMESPACE)
        workloads.prepare_cluster(api)
        for index in range(NODE_COUNT):
            api.create(workloads.build_node(index))
        with FakeAutoscaler(control_plane.api), Installation(control_plane, direct=True) as muster:
            replica = muster.wait_for_leader()
            initial_pids, cpu_start = set(replica.list_pids()), usage.measure_cpu_seconds(replica)
            samples, unfinished_keys = run_churn(api, replica, workload_count, options.rate)
            check_growth(report, samples)
            report.start_section(f"{workload_count:,} workloads")
            cpu_ms = 1000 * (usage.measure_cpu_seconds(replica) - cpu_start)
            report.print_measurement("CPU time of muster per workload", cpu_ms / workload_count, "ms")
            report.record_check(
                f"every Job that can finish does so within {WORKLOAD_LIFETIME_SECONDS} s",
                not unfinished_keys,
                unfinished_keys[:20],
            )
            leaks = invariants.wait_for_convergence(lambda: invariants.find_leaks(api), 60)
            report.record_check(invariants.NO_LEAKS, not leaks, [leak.key for leak in leaks[:20]])
            # A restart would hide a leak.
            report.record_check("no process restarted", initial_pids == set(replica.list_pids()))
            report.check_logs(muster)
    return report.exit_code


if __name__ == "__main__":
    program.run_main(main)
