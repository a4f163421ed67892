"""Runs mixed workloads on two replicas under seeded fault injection, and checks the invariants.

Two thirds of the workloads run under all faults. The rest run under node faults, tenant faults and edits of
settings only, while an observer checks the scheduling decisions. Throughout, preemption trials on separate
nodes check which pods stop and which then run. Even seeds configure muster for an autoscaler.
A failed seed writes the affected objects, the fault journal and all logs to .cache/faults/.
"""

import argparse
import collections
import contextlib
import itertools
import json
import random
import shutil
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor, as_completed

from benchmarks.campaign import injection, invariants, tenant, trials, workloads
from benchmarks.campaign.observer import Observer
from benchmarks.campaign.proxy import FaultProxy
from benchmarks.report import Report
from sandbox import manifests, program
from sandbox.api import Api, wait_until
from sandbox.autoscaler import FakeAutoscaler
from sandbox.binaries import CACHE, ROOT
from sandbox.controlplane import ControlPlane
from sandbox.install import Installation
from sandbox.kubelet import FakeKubelet
from sandbox.process import Process, create_temporary_directory

NAMESPACE = "campaign"
USER = f"system:serviceaccount:{NAMESPACE}:campaign"
CLIENT_COUNT = 8
CONCURRENT_TRIAL_COUNT = 2


class Campaign:
    """The cluster and workloads for one `seed`. Closing the ExitStack `stack` tears the cluster down."""

    def __init__(self, stack, seed, options):
        self.seed, self.options = seed, options
        generator = workloads.generate_workloads(random.Random(seed))
        self.workloads = list(itertools.islice(generator, options.workloads))
        self.control_plane = control_plane = stack.enter_context(ControlPlane(audit=True))
        workloads.prepare_cluster(control_plane.api.with_namespace(NAMESPACE))
        tenant.prepare_namespace(control_plane.api)
        trials.prepare_cluster(control_plane.api)
        for index in range(workloads.NODE_COUNT):
            control_plane.api.create(workloads.build_node(index))
        kubelet = stack.enter_context(FakeKubelet(control_plane.api))
        self.trial_runner = trials.TrialRunner(control_plane, kubelet, NAMESPACE)
        stack.enter_context(FakeAutoscaler(control_plane.api))
        self.api = stack.enter_context(contextlib.closing(_create_admin_client(control_plane)))
        proxies = [
            stack.enter_context(FaultProxy(control_plane, random.Random(f"{seed} {index}")))
            for index in range(2)
        ]
        values = {"drain": "1s", "autoscaler": has_autoscaler(seed)}
        self.muster = stack.enter_context(Installation(control_plane, values, replicas=0))
        self.proxies = {self.muster.start_replica(wait=False, server=proxy.url): proxy for proxy in proxies}
        self.muster.wait_for_webhook()
        self._submitted_workloads, self._stop_event = [], threading.Event()
        self.injector = injection.FaultInjector(
            muster=self.muster,
            api=self.api,
            proxies=self.proxies,
            submitted_workloads=self._submitted_workloads,
            stop_event=self._stop_event,
        )

    def run_stage(self, batch, seconds, categories):
        """Submit the workloads in `batch` evenly over `seconds`, while injecting faults of `categories`."""
        start = time.monotonic()
        self._stop_event.clear()

        def submit_workloads(client_index):
            for index in range(client_index, len(batch), CLIENT_COUNT):
                if self._stop_event.wait(max(0, start + seconds * index / len(batch) - time.monotonic())):
                    return
                batch[index].create(self.api)
                self._submitted_workloads.append(batch[index])

        with ThreadPoolExecutor(CLIENT_COUNT + CONCURRENT_TRIAL_COUNT + len(categories)) as pool:
            seed = f"{self.seed} {len(self._submitted_workloads)}"
            futures = [
                pool.submit(self.injector.inject_faults, category, seed, seconds, self.options.faults)
                for category in categories
            ]
            is_healthy = set(categories) <= set(injection.EXTERNAL_CATEGORIES)
            futures += [
                pool.submit(self.trial_runner.run_trials, f"{seed} {index}", seconds, is_healthy)
                for index in range(CONCURRENT_TRIAL_COUNT)
            ]
            try:
                futures += [pool.submit(submit_workloads, index) for index in range(CLIENT_COUNT)]
                for future in as_completed(futures):
                    future.result()
            finally:
                self._stop_event.set()

    def run(self, report):
        """Run both stages, delete the workloads, and return the invariant violations."""
        split_index = 2 * len(self.workloads) // 3
        seconds, timeout = self.options.seconds, self.options.convergence_timeout
        self.run_stage(self.workloads[:split_index], seconds, injection.CATEGORIES)
        # The faults also leave kube-controller-manager stuck. Its garbage collector misses owners that were
        # created and deleted during an API server restart, and its Job controller waits 5 minutes for the
        # pods of an earlier Job with the same name.
        self.control_plane.restart_controller_manager()
        wait_until(
            lambda: self.muster.wait_for_leader().fetch_metric("muster_caught_up"),
            workloads.API_TIMEOUT_SECONDS,
            description="a synced leader",
        )
        with Observer(self.api, self.muster) as observer:
            self.run_stage(self.workloads[split_index:], seconds / 2, injection.EXTERNAL_CATEGORIES)
            start = time.monotonic()
            violations = invariants.wait_for_convergence(
                lambda: invariants.find_state_violations(self.api, self.workloads), timeout
            )
        violations += observer.list_violations() + self.trial_runner.violations
        print(f"  preemption trials: {_format_counts(self.trial_runner.outcome_counts)}")
        print(f"  observer: {observer.poll_count} polls, {len(observer.list_preemptions())} preemptions")
        print(f"  faults: {_format_counts(self.injector.fault_counts)}")
        request_faults = sum((proxy.fault_counts for proxy in self.proxies.values()), collections.Counter())
        print(f"  injected request failures: {_format_counts(request_faults)}")
        report.print_measurement("time to converge", time.monotonic() - start, "s")
        phases = collections.Counter(gang.get("status", {}).get("phase") for gang in self.api.list("Gang"))
        print(f"  Gangs: {_format_counts(phases)}")
        violations += invariants.find_history_violations(self.api, self.workloads, self.muster, USER)
        for workload in self.workloads:
            workload.delete(self.api)
        return violations + invariants.wait_for_convergence(lambda: invariants.find_leaks(self.api), timeout)

    def save_artifacts(self, violations):
        directory = CACHE / "faults" / f"seed-{self.seed}-{time.strftime('%Y%m%d-%H%M%S')}"
        directory.mkdir(parents=True)
        for log_file in self.control_plane.directory.glob("*.log"):
            shutil.copy(log_file, directory)
        journal = sorted(self.injector.journal + self.trial_runner.journal)
        (directory / "faults.txt").write_text("".join(f"{line}\n" for line in journal))
        records = [violation._asdict() for violation in violations]
        (directory / "violations.json").write_text(json.dumps(records, indent=1))
        print(f"  Saved the objects, the fault journal and the logs to {directory}")


def has_autoscaler(seed):
    return seed % 2 == 0


def _create_admin_client(control_plane):
    """Return a cluster-admin client for `USER`, so the audit log separates its deletes from the kubelet's."""
    api = control_plane.api.with_namespace(NAMESPACE)
    api.create(manifests.build_object("v1", "ServiceAccount", "campaign"))
    binding = manifests.build_object(
        "rbac.authorization.k8s.io/v1",
        "ClusterRoleBinding",
        "campaign",
        roleRef={"kind": "ClusterRole", "name": "cluster-admin"},
        subjects=[{"kind": "User", "name": USER}],
    )
    api.create(binding)
    token = control_plane.create_token(NAMESPACE, "campaign")
    return Api(control_plane.url, token, control_plane.ca_file).with_namespace(NAMESPACE)


def _format_counts(counts):
    return ", ".join(f"{name} {count}" for name, count in counts.most_common()) or "none"


def run_seed(seed, options):
    report, start = Report(), time.monotonic()
    suffix = ", with an autoscaler" if has_autoscaler(seed) else ""
    report.start_section(f"Seed {seed}: {options.workloads} workloads{suffix}")
    with contextlib.ExitStack() as stack:
        campaign = Campaign(stack, seed, options)
        try:
            violations = campaign.run(report)
        except Exception:
            campaign.save_artifacts([])
            raise
        for invariant in invariants.INVARIANTS:
            lines = [
                f"\n    {violation.key}: {violation.detail}"
                for violation in violations
                if violation.invariant == invariant
            ]
            report.record_check(invariant, not lines, f"{len(lines)} violations{''.join(lines[:20])}")
        report.record_check(
            "both replicas are ready", all(replica.is_ready() for replica in campaign.proxies)
        )
        report.check_logs(campaign.muster)
        if report.exit_code:
            campaign.save_artifacts(violations)
    report.print_measurement("total time", time.monotonic() - start, "s")
    return report.exit_code


def run_seeds(seeds, max_process_count):
    """Run each seed in a subprocess and print its output when it exits. Return the seeds that failed."""
    pending_seeds, processes, failed_seeds = collections.deque(seeds), {}, []
    with create_temporary_directory() as directory, contextlib.ExitStack() as stack:
        while pending_seeds or processes:
            if pending_seeds and len(processes) < max_process_count:
                seed = pending_seeds.popleft()
                command = [sys.executable, "-m", "benchmarks.faults", *sys.argv[1:], f"--seeds={seed}"]
                processes[seed] = Process(command, directory / f"{seed}.log", cwd=ROOT)
                stack.callback(processes[seed].kill)
            time.sleep(0.5)
            for seed in [seed for seed, process in processes.items() if not process.alive]:
                process = processes.pop(seed)
                print(process.log.read_text(), end="")
                if process.kill() != 0:
                    failed_seeds.append(seed)
    return sorted(failed_seeds)


def parse_seeds(text):
    ranges = [[int(bound) for bound in part.split("-", 1)] for part in text.split(",")]
    return sorted({*range(min(bounds), max(bounds) + 1) for bounds in ranges})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=parse_seeds, default="1-10", help="such as 3, 1-10 or 2,5")
    parser.add_argument("--workloads", type=int, default=300)
    parser.add_argument("--jobs", type=int, default=1, help="number of seeds to run in parallel")
    parser.add_argument(
        "--seconds", type=int, default=60, help="duration of the first stage; the second lasts half as long"
    )
    parser.add_argument(
        "--settle", dest="convergence_timeout", type=int, default=300, help="timeout in seconds"
    )
    parser.add_argument("--faults", nargs="*", choices=injection.FAULT_NAMES, default=injection.FAULT_NAMES)
    options = parser.parse_args()
    if min(options.workloads, options.jobs) < 1:
        parser.error("--workloads and --jobs must be at least 1")
    if len(options.seeds) == 1:
        return run_seed(options.seeds[0], options)
    failed_seeds = run_seeds(options.seeds, options.jobs)
    print(f"\nFailed seeds: {failed_seeds}" if failed_seeds else f"\nAll {len(options.seeds)} seeds passed.")
    return 1 if failed_seeds else 0


if __name__ == "__main__":
    program.run_main(main)
