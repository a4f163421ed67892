"""Times each `kubectl muster` command, including process startup, on a cluster with many Gangs."""

import argparse
import os
import resource
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

from benchmarks.report import format_target
from sandbox import binaries, manifests, program
from sandbox.api import wait_until
from sandbox.controlplane import ControlPlane
from sandbox.install import Installation
from sandbox.kubelet import FakeKubelet

NAMESPACE, NODE_COUNT, GPUS_PER_NODE, RUN_COUNT = "team", 50, 8, 5
# The time for the controllers to finish reconciling the new Jobs.
WARM_UP_SECONDS = 30
MAX_COMMAND_SECONDS = 1
COMMANDS = ("queue", "queue -o json", "nodes", "explain job/last", "hold job/last", "resume job/last")


def create_jobs(control_plane, job_count):
    """Create `job_count` Jobs, and wait until one runs on each node and the rest are queued."""
    control_plane.api.create(manifests.build_namespace(NAMESPACE))
    api = control_plane.api.with_namespace(NAMESPACE)
    names = [*(f"train-{index}" for index in range(job_count - 1)), "last"]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda name: api.create(manifests.build_job(name, gpus=GPUS_PER_NODE)), names))

    def count_queued_or_ready():
        statuses = [gang.get("status", {}) for gang in api.list("Gang")]
        return sum(bool(status.get("position") or status.get("ready")) for status in statuses)

    wait_until(
        count_queued_or_ready,
        900,
        predicate=lambda count: count == job_count,
        description="every Gang to have a queue position or a ready pod",
        interval=10,
    )


def measure_child_cpu_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure_command(title, command, limit_seconds=None):
    """Print the median, minimum and maximum duration of `command`, its median CPU time and the load."""
    durations, cpu_times = [], []
    for _ in range(RUN_COUNT):
        start, cpu_start = time.perf_counter(), measure_child_cpu_seconds()
        subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
        durations.append(time.perf_counter() - start)
        cpu_times.append(measure_child_cpu_seconds() - cpu_start)
    values = median(durations), min(durations), max(durations), median(cpu_times), os.getloadavg()[0]
    row = f"{title:20}" + "".join(f"{value:8.2f}" for value in values)
    if limit_seconds is not None:
        row += "   " + format_target(f"at most {limit_seconds} s", median(durations) <= limit_seconds)
    print(row)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gangs", type=int, default=5000)
    gang_count = parser.parse_args().gangs
    with (
        ControlPlane() as control_plane,
        FakeKubelet(control_plane.api) as kubelet,
        Installation(control_plane, direct=True),
    ):
        kubelet.add_nodes(NODE_COUNT, gpus=GPUS_PER_NODE)
        create_jobs(control_plane, gang_count)
        time.sleep(WARM_UP_SECONDS)
        plugin = Path(sys.executable).with_name("kubectl-muster")
        flags = ["-n", NAMESPACE, f"--kubeconfig={control_plane.kubeconfig}"]
        print(f"{gang_count} Gangs; seconds\n{'':20}{'median':>8}{'min':>8}{'max':>8}{'CPU':>8}{'load':>8}")
        for command in COMMANDS:
            measure_command(command, [plugin, *command.split(), *flags], MAX_COMMAND_SECONDS)
        measure_command("(kubectl get gangs)", [binaries.get_program_path("kubectl"), "get", "gangs", *flags])


if __name__ == "__main__":
    program.run_main(main)
