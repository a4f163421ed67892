"""Less frequent code paths: preemption, recovery, a service's new pods, a large job array, large pods."""

import argparse
import time
from functools import partial
from statistics import median

from benchmarks import cluster, population, scale, usage
from benchmarks.campaign.workloads import MIN_MEMBERS_ALL
from benchmarks.population import GPUS_PER_NODE, SimulatedJob, map_concurrently
from benchmarks.report import compute_percentile, run_scenarios
from sandbox import manifests, program
from sandbox.api import wait_until
from sandbox.binaries import ROOT
from sandbox.namespace import is_gated, is_running
from sandbox.timeline import PodTimeline


def wait_for_running_pods(api, job_name, pod_count):
    return wait_until(
        lambda: list(filter(is_running, api.list("Pod", labels=f"job-name={job_name}"))),
        60,
        predicate=lambda pods: len(pods) == pod_count,
        description=f"{pod_count} running pods of Job {job_name}",
    )


def measure_preemption(report, options):
    report.start_section("A high-priority one-GPU Job preempts a gang of 4 pods with 8 GPUs each")
    durations = []
    with cluster.start_cluster(report, ROOT) as (api, kubelet, _), PodTimeline(api) as timeline:
        kubelet.add_nodes(4, gpus=8)
        api.create(manifests.build_object("scheduling.k8s.io/v1", "PriorityClass", "urgent", value=1000))
        api.create(manifests.build_job("victim", 4, gpus=8, settings=MIN_MEMBERS_ALL, backoff_limit=0))
        for name in (f"urgent-{index}" for index in range(options.samples)):
            wait_for_running_pods(api, "victim", 4)
            time.sleep(1)
            start = time.monotonic()
            api.create(manifests.build_job(name, gpus=1, priority_class="urgent", run_seconds=0.1))
            durations.append(min(wait_until(timeline.bound_at[name].values)) - start)
    report.print_measurement("from its submission until its pod is bound, median", median(durations), "s")


def measure_recovery(report, options):
    report.start_section("One pod is deleted from each gang of 2 pods with 8 GPUs, while a gang is queued")
    names = [f"gang-{index}" for index in range(options.samples)]
    with cluster.start_cluster(report, ROOT) as (api, kubelet, _):
        kubelet.add_nodes(2 * len(names), gpus=8)
        for name in [*names, "queued"]:
            api.create(manifests.build_job(name, 2, gpus=8, settings=MIN_MEMBERS_ALL))
        pods_to_delete = [wait_for_running_pods(api, name, 2)[0] for name in names]
        with PodTimeline(api) as timeline:
            for pod in pods_to_delete:
                api.delete(pod)
                time.sleep(0.5)
            running_pod_names = {
                pod["metadata"]["name"] for name in names for pod in wait_for_running_pods(api, name, 2)
            }
        queued_pods = api.list("Pod", labels="job-name=queued")
        report.record_check("the queued gang stays gated", all(map(is_gated, queued_pods)))
    latencies_ms = [
        1000 * (bound_at - timeline.first_seen_at[job_name][pod_name])
        for job_name in names
        for pod_name, bound_at in timeline.bound_at[job_name].items()
        if pod_name in running_pod_names
    ]
    title = "from a replacement pod's creation until it is bound, median"
    report.print_measurement(title, median(latencies_ms), "ms")


def measure_service_pods(report, options):
    sample_count, service_count = 30 * options.samples, 10
    report.start_section(
        f"{sample_count} new pods of running services at 5 per second, while a gang is queued"
    )
    # `PodTimeline` groups pods by this label.
    pod_options = {"gpus": 1, "pod_labels": {"job-name": "service"}}
    builders = (manifests.build_deployment, partial(manifests.build_statefulset, policy="Parallel"))
    node_count = (service_count + sample_count) // GPUS_PER_NODE + 1
    with cluster.start_cluster(report, ROOT) as (api, kubelet, _):
        kubelet.add_nodes(node_count + 1, gpus=GPUS_PER_NODE)
        services = [
            api.create(builders[index % 2](f"service-{index}", **pod_options))
            for index in range(service_count)
        ]
        service_nodes = {
            pod["spec"]["nodeName"] for pod in wait_for_running_pods(api, "service", service_count)
        }
        api.create(manifests.build_job("blocker", gpus=GPUS_PER_NODE))
        wait_for_running_pods(api, "blocker", 1)
        # The gang reserves every idle node, so new pods use unreserved capacity first, and then reserved.
        gang_size = node_count + 1 - len(service_nodes)
        api.create(manifests.build_job("queued", gang_size, gpus=GPUS_PER_NODE, settings=MIN_MEMBERS_ALL))
        time.sleep(1)
        with PodTimeline(api) as timeline:
            for index in range(sample_count):
                api.patch(services[index % service_count], {"spec": {"replicas": 2 + index // service_count}})
                time.sleep(0.2)
            wait_for_running_pods(api, "service", service_count + sample_count)
        queued_pods = api.list("Pod", labels="job-name=queued")
        report.record_check("the queued gang stays gated", all(map(is_gated, queued_pods)))
    latencies_ms = [
        1000 * (released_at - timeline.first_seen_at["service"][pod_name])
        for pod_name, released_at in timeline.released_at["service"].items()
    ]
    # The latency of a pod that was created without the gate is 0.
    report.record_check("every new pod was gated", len(latencies_ms) == sample_count and all(latencies_ms))
    title = "from a pod's creation until it is ungated"
    report.print_measurement(f"{title}, median", median(latencies_ms), "ms")
    report.print_measurement(f"{title}, p99", compute_percentile(latencies_ms, 99), "ms", limit=100)


def measure_job_arrays(report, options):
    for size in (options.array_size // 10, options.array_size):
        measure_job_array(report, size, sample_count=2 * options.samples)


def measure_job_array(report, size, sample_count):
    report.start_section(f"A job array of {size:,} one-GPU pods on {GPUS_PER_NODE} GPUs")
    with scale.start_cluster(report) as (api, muster):
        population.create_namespaces(api)
        population.create_nodes(api, 1)
        job, replica = SimulatedJob(api, 0, size, settings={"min-members": 1}), muster.wait_for_leader()
        cpu_start = usage.measure_cpu_seconds(replica)
        with PodTimeline(job.api) as timeline:
            # The pods that will be ungated are created sequentially, so that they queue in index order.
            ordered_count = sample_count + GPUS_PER_NODE
            for index in range(ordered_count):
                job.create_pod(index)
            map_concurrently(job.create_pod, range(ordered_count, size))
            cpu_ms = 1000 * (usage.measure_cpu_seconds(replica) - cpu_start)
            report.print_measurement("CPU time per pod created", cpu_ms / size, "ms")
            release_times, latencies_ms = timeline.released_at[job.name], []
            wait_until(partial(len, release_times), predicate=lambda count: count >= GPUS_PER_NODE)
            for index in range(sample_count):
                job.start_pod(index, "node-0")
                time.sleep(0.5)
                start = time.monotonic()
                job.set_pod_status(index, population.SUCCEEDED_STATUS)
                next_pod_name = f"{job.name}-{index + GPUS_PER_NODE}"
                released_at = wait_until(partial(release_times.get, next_pod_name), interval=0.01)
                latencies_ms.append(1000 * (released_at - start))
        title = "from a pod's completion until the next is ungated, median"
        report.print_measurement(title, median(latencies_ms), "ms")


def measure_large_pods(report, _options):
    report.start_section("A new leader lists 1,000 pods of 350 KB")
    pod_spec = {
        "containers": [{"name": "main", "image": "busybox", "env": [{"name": "A", "value": "x" * 350_000}]}]
    }
    with scale.start_cluster(report) as (api, muster):
        muster.wait_for_leader().stop()
        map_concurrently(lambda _: api.create(manifests.build_pod(pod_spec=pod_spec)), range(1000))
        replica, samples_mib = muster.start_replica(wait=False), []

        def sample_memory_and_check_sync():
            samples_mib.append(replica.measure_pss_mib())
            return replica.is_ready() and replica.fetch_metric("muster_caught_up")

        wait_until(sample_memory_and_check_sync, 180, description="the new leader to sync", interval=0.01)
        time.sleep(scale.QUIESCE_SECONDS)
        steady_mib = replica.measure_pss_mib()
    report.print_measurement("steady-state memory (PSS)", steady_mib, "MiB")
    title = f"peak of {len(samples_mib)} samples relative to the steady state"
    report.print_measurement(title, max(samples_mib) / steady_mib, "times", limit=1.5)


SCENARIOS = {
    "large-pods": measure_large_pods,
    "preemption": measure_preemption,
    "recovery": measure_recovery,
    "services": measure_service_pods,
    "sweep": measure_job_arrays,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SCENARIOS, default=list(SCENARIOS))
    parser.add_argument("--samples", type=int, default=7)
    parser.add_argument(
        "--sweep", dest="array_size", type=int, default=5000, help="pods in the larger job array"
    )
    options = parser.parse_args()
    if options.samples < 1 or options.array_size // 10 < 2 * options.samples + GPUS_PER_NODE:
        parser.error("--samples must be at least 1, and --sweep at least 80 + 20 * samples")
    return run_scenarios(SCENARIOS, options)


if __name__ == "__main__":
    program.run_main(main)
