"""The initial state of `make sandbox`: two racks, two teams and a queue."""

from sandbox import manifests
from sandbox.api import wait_until

TEAMS = VISION, SPEECH = "vision", "speech"
RACK_COUNT, NODES_PER_RACK, GPUS_PER_NODE = 2, 3, 8
ZONE_LABEL, RACK_LABEL = "topology.kubernetes.io/zone", "nvidia.com/gpu.clique"


def add_nodes(kubelet):
    for rack in range(1, RACK_COUNT + 1):
        labels = {ZONE_LABEL: "zone-a", RACK_LABEL: f"rack-{rack}"}
        kubelet.add_nodes(NODES_PER_RACK, f"gpu-{rack}", gpus=GPUS_PER_NODE, labels=labels)


def build_gang_job(name, pod_count, gpus, time_limit_minutes, **settings):
    """Return a gang Job that runs for 90% of `time_limit_minutes`."""
    settings = {"min-members": "all", "time-limit": f"{time_limit_minutes}m"} | settings
    return manifests.build_job(
        name, pod_count, gpus=gpus, settings=settings, run_seconds=54 * time_limit_minutes, wait_for=pod_count
    )


# (namespace, workload, expected phase), in submission order.
WORKLOADS = [
    (VISION, build_gang_job("pretrain", 2, 8, 40), "Running"),
    (SPEECH, manifests.build_deployment("transcribe", 3, gpus=1), "Running"),
    (SPEECH, build_gang_job("finetune", 2, 6, 15), "Running"),
    (VISION, build_gang_job("evaluate", 1, 2, 5), "Running"),
    (SPEECH, build_gang_job("conformer", 3, 8, 30), "Queued"),
    (VISION, build_gang_job("segment", 2, 8, 60), "Queued"),
    (VISION, build_gang_job("ablation", 4, 1, 20, hold=True), "Queued"),
    (SPEECH, build_gang_job("too-big", 8, 8, 60), "Queued"),
]


def submit_workloads(api):
    for team in TEAMS:
        api.create(manifests.build_namespace(team))
    for team, workload, phase in WORKLOADS:
        uid = api.with_namespace(team).create(workload)["metadata"]["uid"]

        def has_reached_phase(team=team, uid=uid, phase=phase):
            statuses = [gang.get("status", {}) for gang in api.list("Gang", team)]
            return any(
                status.get("phase") == phase and status["workloads"][0]["uid"] == uid for status in statuses
            )

        wait_until(has_reached_phase, 60, description=f"{workload['metadata']['name']} to be {phase}")
