"""Twelve Jobs deadlock a local cluster with simulated GPUs, then finish in order with muster."""

import argparse
import json
import signal
import subprocess
import sys
from pathlib import Path

from sandbox import binaries, contention, manifests, program, starvation, teams
from sandbox.api import wait_until
from sandbox.contention import GPUS_PER_NODE, JOB_COUNT, JOB_NAMES, NODE_COUNT, PODS_PER_JOB
from sandbox.controlplane import ControlPlane
from sandbox.install import Installation
from sandbox.kubelet import FakeKubelet

NAMESPACE = "demo"
USAGE = """
The cluster is running, with muster installed. Your namespace is "{namespace}". In another terminal:

  export KUBECONFIG={kubeconfig}
  export PATH={path}:$PATH
  kubectl muster queue -A --watch
  kubectl muster nodes
  kubectl muster explain job/segment
  kubectl muster resume job/ablation
  kubectl create -f {example}    # a short Job, which may be backfilled

Containers are simulated: sandbox/kubelet.py lists the annotations that control a pod.
muster's log is {log}
Ctrl-C here stops and removes everything."""


def print_progress(elapsed_seconds, bound_counts, completed_names):
    cells = "".join(
        f"{'done' if name in completed_names else f'{bound_counts[name]}/{PODS_PER_JOB}':>5}"
        for name in JOB_NAMES
    )
    print(f"{elapsed_seconds:6.1f} s {cells}", end="\r" if sys.stdout.isatty() else "\n", flush=True)


def run_contention(api, namespace):
    api.create(manifests.build_namespace(namespace))
    print(
        f"{'Job':>8} " + "".join(f"{number:>5}" for number in range(1, JOB_COUNT + 1)) + "   (pods on a node)"
    )
    result = contention.run_scenario(api.with_namespace(namespace), print_progress)
    print()
    return result


def run_without_muster(control_plane):
    print(f"\nWithout muster: {JOB_COUNT} Jobs, each of which needs {PODS_PER_JOB} GPUs at once.")
    result = run_contention(control_plane.api, "before")
    if result.finished < JOB_COUNT:
        print(
            f"Deadlock: {result.finished} of {JOB_COUNT} finished. "
            "All GPUs are allocated and no Job has enough."
        )
    else:
        print("No deadlock in this run: no two Jobs split the GPUs between them.")
    api = control_plane.api.with_namespace("before")
    for name in JOB_NAMES:
        api.delete("Job", name)
    wait_until(lambda: not api.list("Pod"), 60, description="the deadlocked pods to be deleted")


def run_starvation(control_plane):
    print(
        f"\nWith muster: a gang that needs all {NODE_COUNT * GPUS_PER_NODE} GPUs, "
        "amid a stream of one-GPU Jobs."
    )
    control_plane.api.create(manifests.build_namespace("stream"))
    api = control_plane.api.with_namespace("stream")
    wait_seconds, later_job_count = starvation.run_scenario(api)
    print(
        "It did not start."
        if wait_seconds is None
        else f"It started after {wait_seconds:.1f} s, as {later_job_count} more Jobs arrived."
    )
    wait_until(
        lambda: all(map(contention.find_terminal_condition, api.list("Job"))),
        60,
        description="the stream to finish",
    )
    return wait_seconds is not None


def run_with_muster(control_plane):
    print("\nWith muster: the twelve Jobs, whose annotation muster.dev/min-members: all now takes effect.")
    result = run_contention(control_plane.api, NAMESPACE)
    print(control_plane.run_kubectl("get", "gangs", f"--namespace={NAMESPACE}").stdout)
    order = (
        "in the order submitted" if result.order == JOB_NAMES else f"in the order {', '.join(result.order)}"
    )
    print(f"{result.finished} of {JOB_COUNT} finished in {result.seconds:.1f} s, {order}.")
    return result.finished == JOB_COUNT and result.order == JOB_NAMES


def run_muster_command(control_plane, *arguments):
    print(f"\n$ kubectl muster {' '.join(arguments)}", flush=True)
    subprocess.run(
        [sys.executable, "-m", "webhook", *arguments, f"--kubeconfig={control_plane.kubeconfig}"], check=True
    )


def run_interactive_sandbox():
    nodes = (
        f"{teams.RACK_COUNT} racks of {teams.NODES_PER_RACK} simulated nodes "
        f"with {teams.GPUS_PER_NODE} GPUs each"
    )
    print(f"Starting a control plane on loopback, with {nodes}...")
    with ControlPlane() as control_plane, FakeKubelet(control_plane.api) as kubelet:
        teams.add_nodes(kubelet)
        print("Installing muster from its chart, and submitting two teams' workloads...")
        with Installation(control_plane, direct=True) as muster:
            teams.submit_workloads(control_plane.api)
            control_plane.run_kubectl("config", "set-context", "--current", f"--namespace={teams.VISION}")
            example_file, bin_directory = (
                control_plane.directory / "job.json",
                control_plane.directory / "bin",
            )
            example_file.write_text(json.dumps(teams.build_gang_job("quick-", 2, 4, 1), indent=2))
            bin_directory.mkdir()
            for executable in (
                Path(binaries.get_program_path("kubectl")),
                Path(sys.executable).with_name("kubectl-muster"),
            ):
                (bin_directory / executable.name).symlink_to(executable)
            run_muster_command(control_plane, "queue", "-A")
            run_muster_command(control_plane, "nodes")
            paths = {"kubeconfig": control_plane.kubeconfig, "path": bin_directory, "example": example_file}
            print(
                USAGE.format(namespace=teams.VISION, log=muster.wait_for_leader().container.log, **paths),
                flush=True,
            )
            signal.pause()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keep", action="store_true", help="keep a cluster with a queue in it until Ctrl-C")
    if parser.parse_args().keep:
        return run_interactive_sandbox()
    print(
        f"Starting a control plane on loopback, with {NODE_COUNT} simulated nodes of {GPUS_PER_NODE} GPUs..."
    )
    with ControlPlane() as control_plane, FakeKubelet(control_plane.api) as kubelet:
        contention.add_nodes(kubelet)
        run_without_muster(control_plane)
        print("\nInstalling muster from its chart...")
        with Installation(control_plane, direct=True):
            return 0 if run_starvation(control_plane) and run_with_muster(control_plane) else 1


if __name__ == "__main__":
    program.run_main(main)
