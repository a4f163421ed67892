"""A discrete-event simulation, and the policies that it drives.

A policy has three methods: `submit_job(job_index, job)`, `finish_job(job_index, run_seconds, now)`, and
`schedule_jobs(now)`, which returns a `SchedulingResult`. It learns a job's run time only when the job ends.
"""

import dataclasses
import heapq
import math
from typing import NamedTuple

import msgspec

from benchmarks.replay.trace import GPUS_PER_NODE, Start
from webhook.api.nodes import Node
from webhook.api.pod_spec import SchedulingSpec
from webhook.api.requirements import compute_requirements
from webhook.scheduler.decisions import Admission
from webhook.scheduler.estimates import build_runtime_keys
from webhook.scheduler.scheduler import Scheduler
from webhook.scheduler.types import BoundPod, Entry, EntryKey, PlacementRequest, PodSetRequest

GPU = "nvidia.com/gpu"
# Added to the trace's times, because the scheduler treats a time of 0 as unset.
TIME_OFFSET_SECONDS = 1_000_000


class SchedulingResult(NamedTuple):
    # For the index of each job that starts, the node index of each of its pods.
    nodes_by_job: dict[int, list[int]]
    # When to schedule again if no job is submitted or ends before.
    recheck_at: float = math.inf


def simulate_trace(jobs, policy):
    """Return the `Start` of each of `jobs` under `policy`, in the same order."""
    # The next arrival is last.
    arrivals = sorted(range(len(jobs)), key=lambda index: (jobs[index].submit, index), reverse=True)
    starts, ends, recheck_at = [None] * len(jobs), [], math.inf
    while arrivals or ends:
        next_arrival = jobs[arrivals[-1]].submit if arrivals else math.inf
        now = min(next_arrival, ends[0][0] if ends else math.inf, recheck_at)
        while ends and ends[0][0] <= now:
            _, job_index = heapq.heappop(ends)
            policy.finish_job(job_index, now - starts[job_index].time, now)
        while arrivals and jobs[arrivals[-1]].submit <= now:
            job_index = arrivals.pop()
            policy.submit_job(job_index, jobs[job_index]._replace(seconds=None))
        nodes_by_job, recheck_at = policy.schedule_jobs(now)
        for job_index, nodes in nodes_by_job.items():
            starts[job_index] = Start(now, nodes)
            heapq.heappush(ends, (now + jobs[job_index].seconds, job_index))
    return starts


class MusterPolicy:
    """muster's `Scheduler`. If `limits`, it gets the jobs' time limits. `racks` has the rack of each node."""

    def __init__(self, node_count, policy, *, limits=False, racks=None):
        self._scheduler = Scheduler(dataclasses.replace(policy, topology_levels=("rack",)))
        self._uses_time_limits = limits
        self._node_indices = {f"node-{index:05}": index for index in range(node_count)}
        allocatable = {GPU: GPUS_PER_NODE, "pods": 110}
        self._scheduler.usage.set_nodes(
            [
                Node(
                    name=name, labels={"rack": f"{racks[index]:05}"} if racks else {}, allocatable=allocatable
                )
                for name, index in self._node_indices.items()
            ]
        )
        self._requirements_by_gpus = {gpus: _build_requirements(gpus) for gpus in range(1, GPUS_PER_NODE + 1)}
        self._job_index_by_key = {}
        # The entry and the pod UIDs of each running job, by job index.
        self._running_jobs = {}
        self._last_created_at = 0

    def submit_job(self, job_index, job):
        name, requirements = f"job-{job_index:09}", self._requirements_by_gpus[job.gpus_per_pod]
        key = EntryKey(job.tenant, name, name if job.pod_count == 1 else "")
        self._job_index_by_key[key] = job_index
        # Creation timestamps have microsecond resolution, so jobs of the same second keep the trace's order.
        self._last_created_at = max(TIME_OFFSET_SECONDS + job.submit, self._last_created_at + 1e-6)
        self._scheduler.entries[key] = Entry(
            key=key,
            request=PlacementRequest((PodSetRequest(requirements, job.pod_count),)),
            created_at=self._last_created_at,
            time_limit_seconds=job.limit if self._uses_time_limits else math.inf,
            runtime_keys=build_runtime_keys(key.group_key, job.pod_count, requirements),
        )

    def finish_job(self, job_index, run_seconds, now):
        entry, uids = self._running_jobs.pop(job_index)
        # The first key is for job arrays, which a trace does not have.
        self._scheduler.history.record_runtime(entry.runtime_keys[1:], run_seconds)
        for uid in uids:
            self._scheduler.set_pod(uid, None, TIME_OFFSET_SECONDS + now)

    def schedule_jobs(self, now):
        scheduler, scheduler_now = self._scheduler, TIME_OFFSET_SECONDS + now
        result, nodes_by_job = scheduler.run_cycle(scheduler_now), {}
        for key, decision in result.decisions.items():
            if not isinstance(decision, Admission):
                continue
            entry, job_index = scheduler.entries.pop(key), self._job_index_by_key.pop(key)
            run = entry.build_run(scheduler.history.estimate_runtime(entry.runtime_keys), scheduler_now)
            pods = [
                BoundPod(node_name, requirements, run)
                for node_name, requirements, pod_count in decision.assignments
                for _ in range(pod_count)
            ]
            uids = [f"{key.group}-{index}" for index in range(len(pods))]
            for uid, pod in zip(uids, pods, strict=True):
                scheduler.set_pod(uid, pod, scheduler_now)
            self._running_jobs[job_index] = entry, uids
            nodes_by_job[job_index] = [self._node_indices[pod.node_name] for pod in pods]
        return SchedulingResult(nodes_by_job, result.recheck_at - TIME_OFFSET_SECONDS)


def _build_requirements(gpu_count):
    spec = {"containers": [{"resources": {"requests": {GPU: gpu_count}}}]}
    return compute_requirements(msgspec.convert(spec, SchedulingSpec))


class FifoPolicy:
    """A model of a FIFO queue with no reservations and best-fit placement.

    If `is_strict`, a job that does not fit blocks all later jobs; otherwise any job that fits starts. With
    `spread_rng`, it places as kube-scheduler does: on the least allocated nodes, breaking ties at random.
    """

    def __init__(self, node_count, *, is_strict, spread_rng=None):
        self._free_gpus = [GPUS_PER_NODE] * node_count
        self._is_strict = is_strict
        self._spread_rng = spread_rng
        self._waiting_jobs = {}
        self._running_jobs = {}

    def submit_job(self, job_index, job):
        self._waiting_jobs[job_index] = job

    def finish_job(self, job_index, _run_seconds, _now):
        job, nodes = self._running_jobs.pop(job_index)
        for node in nodes:
            self._free_gpus[node] += job.gpus_per_pod

    def schedule_jobs(self, _now):
        nodes_by_job, min_unfitting_gpus = {}, math.inf
        for job_index, job in self._waiting_jobs.items():
            if job.gpus >= min_unfitting_gpus:
                continue
            if nodes := self._select_nodes(job):
                for node in nodes:
                    self._free_gpus[node] -= job.gpus_per_pod
                self._running_jobs[job_index] = job, nodes
                nodes_by_job[job_index] = nodes
            elif self._is_strict:
                break
            else:
                min_unfitting_gpus = job.gpus
        for job_index in nodes_by_job:
            del self._waiting_jobs[job_index]
        return SchedulingResult(nodes_by_job)

    def _select_nodes(self, job):
        """Return a node index for each pod of `job`, or None if it does not fit."""
        free_gpus, gpus_per_pod = self._free_gpus, job.gpus_per_pod
        nodes = [node for node, gpu_count in enumerate(free_gpus) if gpu_count >= gpus_per_pod]
        if len(nodes) < job.pod_count:
            return None
        nodes.sort(key=free_gpus.__getitem__)
        if self._spread_rng:
            nodes.sort(key=lambda node: (-free_gpus[node], self._spread_rng.random()))
        return nodes[: job.pod_count]
