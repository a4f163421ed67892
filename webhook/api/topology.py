"""Network topology: the node labels that describe it, and a pod's rank within its role."""

from collections.abc import Mapping

# Widest level first. A cluster uses one provider's labels, so the order between providers is irrelevant.
DEFAULT_TOPOLOGY_LEVELS = (
    "topology.kubernetes.io/zone",
    *(f"cloud.google.com/gce-topology-{level}" for level in ("block", "subblock", "host")),
    *(f"topology.k8s.aws/network-node-layer-{layer}" for layer in (1, 2, 3, 4)),
    *(f"network.topology.nvidia.com/{level}" for level in ("core", "spine", "leaf", "accelerator")),
    *(f"fabric.topograph.run/tier-{tier}" for tier in (3, 2, 1, 0)),
    "accelerator.topograph.run/domain",
    "nvidia.com/gpu.clique",
)
HOSTNAME_LABEL = "kubernetes.io/hostname"

_JOB_INDEX_LABEL = "jobset.sigs.k8s.io/job-index"
_POD_INDEX_LABELS = (
    "batch.kubernetes.io/job-completion-index",
    "training.kubeflow.org/replica-index",
    "leaderworkerset.sigs.k8s.io/worker-index",
    "apps.kubernetes.io/pod-index",
)


def compute_rank(labels: Mapping[str, str]) -> int:
    """Return a sort key for the pods of one role: the JobSet job index, then the pod index in `labels`."""
    job_text = labels.get(_JOB_INDEX_LABEL, "")
    pod_text = next((labels[key] for key in _POD_INDEX_LABELS if key in labels), "")
    job_index, pod_index = (int(text) if text.isdecimal() else 0 for text in (job_text, pod_text))
    return job_index << 32 | pod_index
