"""Fault injection. Faults of one category run sequentially, and categories run concurrently.

The seed determines the order and parameters of each category's faults. Their targets also depend on timing.
"""

import collections
import contextlib
import random
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import psutil

from benchmarks.campaign import tenant, workloads
from benchmarks.campaign.proxy import LOST_RESPONSE
from benchmarks.campaign.workloads import API_TIMEOUT_SECONDS, retry_until_success
from sandbox import manifests

LEASE_DURATION_SECONDS = 15


class StoppedError(Exception):
    """The injector's `stop_event` was set during a sleep."""


class FaultInjector:
    """Has a method for each fault, which takes a `random.Random` and returns the details for `journal`.

    `api` authenticates as the campaign's user. `proxies` maps each replica to its `FaultProxy`.
    """

    def __init__(self, *, muster, api, proxies, submitted_workloads, stop_event):
        self._muster, self._api, self._proxies = muster, api, proxies
        self._submitted_workloads, self._stop_event = submitted_workloads, stop_event
        self.journal, self.fault_counts = [], collections.Counter()

    def inject_faults(self, category, seed, seconds, enabled_names):
        """Inject the faults of `category` that are in `enabled_names`, in shuffled rounds, for `seconds`.

        Continue past the deadline until reaching a fault that has already been injected.
        """
        rng, deadline = random.Random(f"{seed} {category}"), time.monotonic() + seconds
        interval_range_seconds, faults = CATEGORIES[category]
        names = [name for name in faults if name in enabled_names]
        with contextlib.suppress(StoppedError):
            while names:
                for name in rng.sample(names, len(names)):
                    self._sleep_unless_stopped(rng.uniform(*interval_range_seconds))
                    if self.fault_counts[name] and time.monotonic() > deadline:
                        return
                    start = time.strftime("%H:%M:%S", time.gmtime())
                    # A separate generator, so that this fault's number of draws does not affect later faults.
                    detail = faults[name](self, random.Random(rng.random()))
                    self.fault_counts[name] += 1
                    self.journal.append(f"{start}-{time.strftime('%H:%M:%S', time.gmtime())} {name} {detail}")

    def kill_leader(self, _rng):
        return self._restart_replica(self._wait_for_leader())

    def kill_standby(self, _rng):
        leader = self._wait_for_leader()
        return self._restart_replica(next(replica for replica in self._proxies if replica is not leader))

    def stop_leader(self, _rng):
        leader = self._wait_for_leader()
        leader.stop()
        return self._restart_replica(leader)

    def kill_children(self, rng):
        """Kill one replica's admission worker and controller process, 2 s apart, but not their master."""
        replica = rng.choice(list(self._proxies))
        children = psutil.Process(replica.pid).children()
        for child in rng.sample(children, len(children)):
            with contextlib.suppress(psutil.NoSuchProcess):
                child.kill()
            self._sleep_unless_stopped(2)
        return replica.name

    def pause_leader(self, rng):
        leader = self._wait_for_leader()
        leader.pause_processes()
        self._sleep_unless_stopped(LEASE_DURATION_SECONDS + rng.uniform(3, 6))
        leader.resume_processes()
        return leader.name

    def restart_apiserver(self, _rng):
        self._muster.control_plane.restart_apiserver()
        return ""

    def compact_etcd(self, _rng):
        """Compact etcd and close all watches, so that they reconnect with compacted resource versions."""
        revision = self._muster.control_plane.compact_etcd()
        self._sleep_unless_stopped(1)
        for proxy in self._proxies.values():
            proxy.close_watches()
        return f"to revision {revision}"

    def stall_traffic(self, rng):
        replicas, seconds = rng.sample(list(self._proxies), rng.randint(1, 2)), rng.choice([2, 5, 8, 18])
        for replica in replicas:
            self._proxies[replica].stall_traffic(seconds)
        self._sleep_unless_stopped(seconds)
        return " ".join(replica.name for replica in replicas)

    def fail_requests(self, rng, *, fault):
        """Fail a fraction of each replica's API requests with `fault`: an HTTP status or `LOST_RESPONSE`."""
        probability, seconds = rng.choice([0.2, 0.5, 0.8]), rng.uniform(3, 6)
        for proxy in self._proxies.values():
            proxy.inject_fault(fault, probability, seconds)
        self._sleep_unless_stopped(seconds)
        return f"{probability:.0%} of requests"

    def delete_gang(self, rng):
        """Delete a Gang of a uniformly chosen phase, because a uniformly chosen Gang is usually finished."""
        gangs_by_phase = collections.defaultdict(list)
        for gang in retry_until_success(lambda: self._api.list("Gang")):
            gangs_by_phase[gang.get("status", {}).get("phase", "")].append(gang)
        if not gangs_by_phase:
            return "none"
        phase = rng.choice(sorted(gangs_by_phase))
        gang = rng.choice(gangs_by_phase[phase])
        retry_until_success(lambda: self._api.delete(gang), ignored_code=404)
        return f"{gang['metadata']['name']} in {phase}"

    def recreate_workload(self, rng):
        if not self._submitted_workloads:
            return "none"
        workload = rng.choice(self._submitted_workloads[-30:])
        workload.delete(self._api)
        workload.wait_until_deleted(self._api)
        workload.create(self._api)
        return workload.key

    def edit_setting(self, rng):
        """Set a setting that must stop nothing on a workload or the namespace, and remove it again."""
        recent_workloads = self._submitted_workloads[-30:]
        objects = [*workload.objects for workload in recent_workloads if workload.type != "limited"]
        namespace = manifests.build_namespace(self._api.namespace)
        edits = [(namespace, "time-limit", "1h")]
        if jobs := [obj for obj in objects if obj["kind"] == "Job"]:
            edits += [(rng.choice(jobs), "time-limit", "1h"), (rng.choice(jobs), "hold", "true")]
        obj, key, value = rng.choice(edits)
        workloads.set_setting(self._api, obj, key, value)
        self._sleep_unless_stopped(rng.uniform(0.5, 2))
        workloads.set_setting(self._api, obj, key, None)
        return f"{key} on {obj['metadata']['name']}"

    def delete_node(self, rng):
        """Delete a node and its pods, which Kubernetes would delete a minute later. Re-create it empty."""
        node = workloads.build_node(rng.randrange(workloads.NODE_COUNT))
        retry_until_success(lambda: self._api.delete(node), ignored_code=404)
        self._sleep_unless_stopped(0.5)
        for pod in self._list_active_pods(node):
            retry_until_success(partial(self._api.delete, pod), ignored_code=404)
        self._sleep_unless_stopped(rng.uniform(1, 3))
        retry_until_success(lambda: self._api.create(node), ignored_code=409)
        return node["metadata"]["name"]

    def drain_node(self, rng):
        node = workloads.build_node(rng.randrange(workloads.NODE_COUNT))
        retry_until_success(lambda: self._api.patch(node, {"spec": {"unschedulable": True}}))
        for pod in self._list_active_pods(node):
            eviction = manifests.build_object("policy/v1", "Eviction", pod["metadata"]["name"])
            path = f"{self._api.build_path(pod)}/eviction"
            retry_until_success(partial(self._api.send_request, "POST", path, eviction), ignored_code=404)
        self._sleep_unless_stopped(rng.uniform(3, 10))
        retry_until_success(lambda: self._api.patch(node, {"spec": {"unschedulable": False}}))
        return node["metadata"]["name"]

    def submit_unschedulable_workload(self, rng):
        return tenant.submit_unschedulable_workload(self._api, rng)

    def _list_active_pods(self, node):
        selector = f"spec.nodeName={node['metadata']['name']},{workloads.NON_TERMINAL_SELECTOR}"
        return retry_until_success(lambda: self._api.list("Pod", fields=selector))

    def _wait_for_leader(self):
        return self._muster.wait_for_leader(API_TIMEOUT_SECONDS)

    def _restart_replica(self, replica):
        replica.kill()
        self._sleep_unless_stopped(1)
        retry_until_success(lambda: replica.start(wait=False))
        replica.wait_until_ready(API_TIMEOUT_SECONDS)
        return replica.name

    def _sleep_unless_stopped(self, seconds):
        if self._stop_event.wait(seconds):
            raise StoppedError


class FaultCategory(NamedTuple):
    # The minimum and maximum delay before each fault.
    interval_range_seconds: tuple[float, float]
    # `FaultInjector` methods, by the name that --faults accepts.
    faults: dict[str, Callable[[FaultInjector, random.Random], str]]


CATEGORIES = {
    "processes": FaultCategory(
        (3, 7),
        {
            "kill_leader": FaultInjector.kill_leader,
            "kill_standby": FaultInjector.kill_standby,
            "kill_children": FaultInjector.kill_children,
            "stop_leader": FaultInjector.stop_leader,
            "pause_leader": FaultInjector.pause_leader,
        },
    ),
    "server": FaultCategory(
        (10, 25),
        {"restart_apiserver": FaultInjector.restart_apiserver, "compact_etcd": FaultInjector.compact_etcd},
    ),
    "network": FaultCategory(
        (2, 6),
        {
            "stall": FaultInjector.stall_traffic,
            "throttle": partial(FaultInjector.fail_requests, fault=429),
            "fail": partial(FaultInjector.fail_requests, fault=500),
            "conflict": partial(FaultInjector.fail_requests, fault=409),
            "lose_answers": partial(FaultInjector.fail_requests, fault=LOST_RESPONSE),
        },
    ),
    "objects": FaultCategory(
        (0.5, 2),
        {"delete_gang": FaultInjector.delete_gang, "recreate_workload": FaultInjector.recreate_workload},
    ),
    "nodes": FaultCategory(
        (3, 8), {"delete_node": FaultInjector.delete_node, "drain_node": FaultInjector.drain_node}
    ),
    "settings": FaultCategory((1, 3), {"edit_setting": FaultInjector.edit_setting}),
    "tenant": FaultCategory((4, 10), {"misbehave": FaultInjector.submit_unschedulable_workload}),
}
# The categories that leave muster and the control plane healthy.
EXTERNAL_CATEGORIES = ("nodes", "settings", "tenant")
FAULT_NAMES = [*category.faults for category in CATEGORIES.values()]
