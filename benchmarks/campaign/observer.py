"""Checks the scheduling invariants that hold under node and tenant faults while muster is healthy.

It reads pods, nodes and Gang statuses, not the scheduler's state. It ignores the nodes of `trials`.
Every pod on the other nodes requests at most 1 GPU.
"""

import collections
import contextlib
import json
import threading
import time
from datetime import datetime

from benchmarks.campaign.invariants import (
    NO_IDLE_CAPACITY,
    NO_PARTIAL_GANGS,
    NO_WASTED_PREEMPTIONS,
    Violation,
)
from benchmarks.campaign.workloads import (
    GPUS_PER_NODE,
    HIGH_PRIORITY_CLASS,
    NON_TERMINAL_SELECTOR,
    RACK_LABEL,
    parse_workload_key,
)
from sandbox.api import TRANSIENT_ERRORS
from sandbox.manifests import GPU
from sandbox.namespace import GROUP_LABEL, is_bound, is_gated

# Longer than an incomplete gang retains its queue position, and longer than the recovery timeout.
MAX_IDLE_SECONDS = 20
# A started gang's capacity is reserved for 30 s for replacement pods. Among gangs that have lost pods, the
# newest is preempted first.
MAX_PARTIAL_SECONDS = 45
# The time for victims to terminate and the preemptor to start, even if a drain removes the freed capacity.
MAX_PREEMPTOR_START_SECONDS = 30


class Observer:
    """A context manager that polls the cluster every second. `api` is scoped to the workloads' namespace."""

    def __init__(self, api, muster):
        self._api, self._muster, self._stop_event = api, muster, threading.Event()
        self._thread = threading.Thread(target=self._poll_until_stopped, name="observer", daemon=True)
        self._idle_capacity, self._partial_since, self._violations = {}, {}, {}
        self._high_priority_bind_times, self._start_time = set(), time.time()
        self.poll_count = 0

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stop_event.set()
        self._thread.join()

    def list_preemptions(self):
        """Return (Gang name, timestamp) for each preemption logged since this observer was created."""
        lines = self._muster.read_logs().splitlines()
        records = [json.loads(line) for line in lines if '"outcome":"Preempted"' in line]
        return [
            (record["gang"], preempted_at)
            for record in records
            if record["namespace"] == self._api.namespace
            and (preempted_at := datetime.fromisoformat(record["time"]).timestamp()) > self._start_time
        ]

    def list_violations(self):
        bind_times = {*self._high_priority_bind_times, *_iter_high_priority_bind_times(self._api.list("Pod"))}
        wasted_preemptions = [
            Violation(NO_WASTED_PREEMPTIONS, name, "no high-priority gang started after its preemption", [])
            for name, preempted_at in self.list_preemptions()
            if not any(
                -1 <= bound_at - preempted_at <= MAX_PREEMPTOR_START_SECONDS for bound_at in bind_times
            )
        ]
        return [*self._violations.values(), *wasted_preemptions]

    def _poll_until_stopped(self):
        while not self._stop_event.wait(1):
            with contextlib.suppress(*TRANSIENT_ERRORS):
                self._poll_cluster()

    def _poll_cluster(self):
        cluster_api = self._api.with_namespace(None)
        pods = cluster_api.list("Pod", fields=NON_TERMINAL_SELECTOR)
        gangs = cluster_api.list("Gang", fields=NON_TERMINAL_SELECTOR)
        own_pods = [pod for pod in pods if pod["metadata"]["namespace"] == self._api.namespace]
        self._high_priority_bind_times.update(_iter_high_priority_bind_times(own_pods))
        nodes = self._api.list("Node", labels=RACK_LABEL)
        snapshot = ClusterSnapshot(self._api.namespace, nodes, pods, gangs)
        now = time.monotonic()
        self.poll_count += 1
        self._idle_capacity = dict(self._iter_idle_capacity(snapshot, now))
        self._partial_since = {
            name: self._partial_since.get(name, now) for name in snapshot.iter_blocking_partial_gangs()
        }
        violated = [
            (NO_IDLE_CAPACITY, name)
            for name, (since, _) in self._idle_capacity.items()
            if now > since + MAX_IDLE_SECONDS
        ]
        violated += [
            (NO_PARTIAL_GANGS, name)
            for name, since in self._partial_since.items()
            if now > since + MAX_PARTIAL_SECONDS
        ]
        for invariant, name in violated:
            detail = f"at {time.strftime('%X')}, with free GPUs {dict(+snapshot.free_gpus)}"
            # Only the first violation includes the Gangs.
            violation = Violation(
                invariant, parse_workload_key(name), detail, [] if self._violations else gangs
            )
            self._violations.setdefault((invariant, name), violation)

    def _iter_idle_capacity(self, snapshot, now):
        """Yield (name, (since, GPUs by node)) for each queued Gang that fits on GPUs idle since `since`."""
        for name in snapshot.requested_gpus:
            unreserved_gpus = snapshot.compute_unreserved_gpus(name)
            since, previously_idle_gpus = self._idle_capacity.get(name, (now, unreserved_gpus))
            idle_gpus = unreserved_gpus & previously_idle_gpus
            if snapshot.can_fit(name, idle_gpus):
                yield name, (since, idle_gpus)


def _iter_high_priority_bind_times(pods):
    return (
        datetime.fromisoformat(condition["lastTransitionTime"]).timestamp()
        for pod in pods
        if is_bound(pod) and pod["spec"].get("priorityClassName") == HIGH_PRIORITY_CLASS
        for condition in pod["status"]["conditions"]
        if condition["type"] == "PodScheduled"
    )


class ClusterSnapshot:
    """The cluster at one poll.

    `free_gpus` is keyed by node name. `requested_gpus` maps the name of each queued Gang in `namespace` to
    the GPU count of its next entry.
    """

    def __init__(self, namespace, nodes, pods, gangs):
        self._racks = {
            node["metadata"]["name"]: node["metadata"]["labels"][RACK_LABEL]
            for node in nodes
            if not node["spec"].get("unschedulable")
        }
        self.free_gpus = collections.Counter(dict.fromkeys(self._racks, GPUS_PER_NODE))
        self._gpu_pods = collections.defaultdict(list)
        for pod in pods:
            if GPU in pod["spec"]["containers"][0]["resources"].get("limits", {}):
                self.free_gpus[pod["spec"].get("nodeName") or pod["status"].get("nominatedNodeName")] -= 1
                self._gpu_pods[pod["metadata"].get("labels", {}).get(GROUP_LABEL)].append(pod)
        self._gangs = {gang["metadata"]["name"]: gang for gang in gangs if "status" in gang}
        self.requested_gpus = {
            name: gated_count if gang["spec"]["minMembers"] > 1 else 1
            for name, gang in self._gangs.items()
            if (gang["metadata"]["namespace"], gang["status"].get("phase")) == (namespace, "Queued")
            and (gated_count := sum(map(is_gated, self._gpu_pods[name])))
        }

    def can_fit(self, gang_name, gpus_by_node):
        gpus_by_domain = collections.Counter()
        for node_name, rack in self._racks.items():
            gpus_by_domain[rack if "-within" in gang_name else ""] += max(0, gpus_by_node[node_name])
        return max(gpus_by_domain.values(), default=0) >= self.requested_gpus[gang_name]

    def compute_unreserved_gpus(self, gang_name):
        """Return `free_gpus` without the nodes that are reserved for Gangs other than `gang_name`."""
        other_gangs = (gang for name, gang in self._gangs.items() if name != gang_name)
        reserved_nodes = {*gang["status"].get("reservedNodes", ()) for gang in other_gangs}
        return collections.Counter(
            {
                node_name: count
                for node_name, count in self.free_gpus.items()
                if node_name not in reserved_nodes
            }
        )

    def iter_blocking_partial_gangs(self):
        """Yield the names of the partially scheduled gangs whose eviction would let a queued gang fit.

        Gangs of bare pods are excluded, because muster never evicts them.
        """
        for name, gang in self._gangs.items():
            pods = self._gpu_pods[name]
            allocated_gpus = collections.Counter(pod["spec"]["nodeName"] for pod in pods if is_bound(pod))
            is_partial = 0 < allocated_gpus.total() < min(len(pods), gang["spec"]["minMembers"])
            if not is_partial or "ownerReferences" not in pods[0]["metadata"]:
                continue
            if any(
                self.can_fit(queued_name, self.free_gpus + allocated_gpus)
                and not self.can_fit(queued_name, self.free_gpus)
                for queued_name in self.requested_gpus.keys() - {name}
            ):
                yield name
