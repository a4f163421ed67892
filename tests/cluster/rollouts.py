"""Rollouts of Deployments and StatefulSets."""

from sandbox.api import wait_until
from sandbox.namespace import is_running
from tests.cluster.gangs import get_uids


def run_rollout(namespace, workload, replicas):
    """Change the pod template, and wait until `workload` has exactly `replicas` pods, all new and running."""
    old_uids = get_uids(namespace.list_pods(workload))
    namespace.api.patch(workload, {"spec": {"template": {"metadata": {"annotations": {"revision": "2"}}}}})
    wait_until(
        lambda: [
            is_running(pod) and pod["metadata"]["uid"] not in old_uids
            for pod in namespace.list_pods(workload)
        ],
        predicate=lambda is_updated: is_updated == [True] * replicas,
        description="the rollout",
    )
