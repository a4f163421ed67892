"""Populates a cluster that has no scheduler, controllers or kubelet, by making their API writes.

Jobs and pods still pass through muster's webhook, so they get real labels, timestamps and gates.
"""

import collections
import itertools
from concurrent.futures import ThreadPoolExecutor

from sandbox import manifests

PODS_PER_GANG, GPUS_PER_NODE, NODES_PER_RACK, TEAM_COUNT = 10, 8, 20, 10
RUNNING_GANGS_PER_NODE, QUEUED_GANGS_PER_NODE = 2, 5
ZONE_LABEL, RACK_LABEL = "topology.kubernetes.io/zone", "network.topology.nvidia.com/leaf"
RUNNING_STATUS = {
    "phase": "Running",
    "conditions": [{"type": name, "status": "True"} for name in ("PodScheduled", "ContainersReady", "Ready")],
}
SUCCEEDED_STATUS = {"phase": "Succeeded", "conditions": [{"type": "Ready", "status": "False"}]}
# No gang may time out while the cluster is being populated.
LONG_TIMEOUTS = {"gather-timeout": "1h", "schedule-timeout": "1h", "ready-timeout": "1h"}


def map_concurrently(function, items, thread_count=6):
    pool = ThreadPoolExecutor(thread_count)
    try:
        return list(pool.map(function, items))
    finally:
        pool.shutdown(cancel_futures=True)


def create_nodes(api, node_count):
    def create_node(index):
        rack = index // NODES_PER_RACK
        labels = {ZONE_LABEL: f"zone-{rack % 3}", RACK_LABEL: f"rack-{rack}", "kubernetes.io/os": "linux"}
        api.create(
            manifests.build_node(f"node-{index}", gpus=GPUS_PER_NODE, cpu=96, memory="768Gi", labels=labels)
        )

    map_concurrently(create_node, range(node_count))


def create_namespaces(api):
    for index in range(TEAM_COUNT):
        api.create(manifests.build_namespace(f"team-{index}", settings=LONG_TIMEOUTS))


class SimulatedJob:
    """Creates a gang-scheduled Job, and acts as the Job controller, scheduler and kubelet for its pods.

    Pod `index` is named `<name>-<index>` and runs on `node_names[index]`.
    """

    def __init__(self, api, job_index, size=PODS_PER_GANG, gpus=1, settings=None, **options):
        self.name, self.size, self.node_names = f"train-{job_index}", size, []
        self.api = api.with_namespace(f"team-{job_index % TEAM_COUNT}")
        # Every Job has different resource requests.
        options |= {"gpus": gpus, "cpu": 1 + job_index % 3, "memory": f"{4096 + job_index}Mi"}
        settings = {"min-members": "all"} | (settings or {})
        job = manifests.build_job(self.name, size, settings=settings, **options)
        job["spec"]["template"]["spec"]["containers"][0] |= {
            "image": f"example.com/research/trainer:1.{job_index % 50}",
            "command": ["python", "-m", "train", f"--run={self.name}"],
            "env": [{"name": "WORLD_SIZE", "value": str(size)}, {"name": "RUN", "value": self.name}],
        }
        self._job = self.api.create(job)

    def build_pod(self, index, node_name=None):
        template = self._job["spec"]["template"]
        metadata = template["metadata"] | {
            "name": f"{self.name}-{index}",
            "namespace": self.api.namespace,
            "ownerReferences": [manifests.build_owner_reference(self._job)],
        }
        spec = template["spec"] | ({"nodeName": node_name} if node_name else {})
        return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}

    def create_pod(self, index, node_name=None):
        return self.api.create(self.build_pod(index, node_name))

    def create_pods(self):
        """Create all pods: running on `node_names` if that is set, otherwise unscheduled."""
        for index in range(self.size):
            self.create_pod(index, self.node_names[index] if self.node_names else None)
        for index in range(len(self.node_names)):
            self.set_pod_status(index, RUNNING_STATUS)

    def start_pods(self, node_names):
        self.node_names = node_names
        for index, node_name in enumerate(node_names):
            self.start_pod(index, node_name)

    def start_pod(self, index, node_name):
        pod_name = f"{self.name}-{index}"
        binding = manifests.build_object("v1", "Binding", pod_name, target={"name": node_name})
        self.api.send_request("POST", self.api.build_path("Pod", pod_name) + "/binding", binding)
        self.set_pod_status(index, RUNNING_STATUS)

    def set_pod_status(self, index, status):
        # A strategic merge patch preserves the timestamp of the PodScheduled condition.
        self.api.patch(
            "Pod", {"status": status}, f"{self.name}-{index}", type="strategic", subresource="status"
        )


class Population:
    """Creates `node_count` nodes with every GPU allocated, and a queue of gangs that request GPUs.

    `running_gpu_jobs` and `queued_jobs` are ordered oldest first. The first `full_size_count` queued Jobs
    each request what one running Job frees; the rest have 2 pods.
    """

    def __init__(self, api, node_count, full_size_count):
        self._api, self._job_indexes = api, itertools.count()
        create_namespaces(api)
        create_nodes(api, node_count)
        gpu_job_count = node_count * GPUS_PER_NODE // PODS_PER_GANG
        cpu_job_count = RUNNING_GANGS_PER_NODE * node_count - gpu_job_count
        self.running_gpu_jobs = collections.deque(self._create_job() for _ in range(gpu_job_count))
        running_jobs = [*self.running_gpu_jobs, *(self._create_job(gpus=0) for _ in range(cpu_job_count))]
        node_indexes = itertools.cycle(range(node_count))
        for job in running_jobs:
            job.node_names = [f"node-{next(node_indexes)}" for _ in range(PODS_PER_GANG)]
        map_concurrently(SimulatedJob.create_pods, running_jobs)
        small_job_count = QUEUED_GANGS_PER_NODE * node_count - full_size_count
        self.queued_jobs = collections.deque(self._create_job() for _ in range(full_size_count))
        self.queued_jobs += map_concurrently(lambda _: self._create_job(size=2), range(small_job_count))
        map_concurrently(SimulatedJob.create_pods, self.queued_jobs)

    def enqueue_job(self):
        self.queued_jobs.append(self._create_job(size=2))
        self.queued_jobs[-1].create_pods()

    def _create_job(self, **options):
        return SimulatedJob(self._api, next(self._job_indexes), **options)
